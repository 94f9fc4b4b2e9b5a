"""allsum.Communicator on NumPy arrays and other buffers, against NumPy's own results."""

import array
import gc
import mmap
import os
import re
import secrets
import sys
import weakref
from functools import reduce

import numpy as np
import pytest
from int8_reference import int8_sum
from ranks import meet, wait_for

import allsum
from support.forked import fork_ranks
from support.paths import REPOSITORY

RANKS = 3
FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def on_ranks(body, count=RANKS, doomed=(), **env):
    job = secrets.token_hex(8)

    def joined(rank):
        os.environ.update(env, RANK=str(rank))
        with allsum.Communicator(rank=rank, world_size=count, job=job) as communicator:
            assert (communicator.rank, communicator.world_size) == (rank, count)
            return body(communicator)

    return fork_ranks(joined, count, doomed=doomed)


def values(rank, shape, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact in every type and order."""
    numbers = np.random.default_rng(rank).integers(0, 6, (2, *shape))
    return (numbers[0] + 1j * numbers[1] if np.dtype(dtype).kind == "c" else numbers[0]).astype(dtype)


def of_all_ranks(shape, dtype=np.float32):
    return [values(rank, shape, dtype) for rank in range(RANKS)]


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("shared_memory", ["0", "1"])
@pytest.mark.parametrize("count", [0, 1, 70_001])
def test_every_collective(shared_memory, count):
    def body(comm):
        inputs = of_all_ranks((RANKS, count))
        mine, total = inputs[comm.rank], sum(inputs)
        mine.flags.writeable = False
        summed, mean, shared, at_root = mine.copy(), np.empty_like(mine), mine.copy(), mine.copy()
        part, whole = np.empty(count, np.float32), np.empty((RANKS, RANKS, count), np.float32)
        comm.all_reduce(summed)
        comm.all_reduce(mine, out=mean, op="avg")
        comm.reduce_scatter(mine, out=part)
        comm.all_gather(mine, out=whole)
        comm.broadcast(shared, root=1)
        comm.reduce(at_root if comm.rank == 2 else mine, root=2)
        comm.barrier()
        for actual, expected in (
            (summed, total),
            (mean, total / np.float32(RANKS)),
            (part, total[comm.rank]),
            (whole, np.stack(inputs)),
            (shared, inputs[1]),
            (at_root, total if comm.rank == 2 else mine),
        ):
            assert_equal(actual, expected)
        counters = comm.counters()
        assert counters == allsum.counters()
        route = counters.local if shared_memory == "1" else counters.reducers
        assert len(route) == 6 and route["all_reduce"] == (2, 2 * mine.nbytes)

    on_ranks(body, ALLSUM_SHARED_MEMORY=shared_memory)


def test_every_type_and_operator():
    def body(comm):
        for dtype in ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "?", "c8", "c16"):
            inputs = of_all_ranks((100,), dtype)
            for op in ["sum"] if dtype[0] == "c" else FOLDS:
                data = inputs[comm.rank].copy()
                comm.all_reduce(data, op=op)
                assert_equal(data.view("u1"), reduce(FOLDS[op], inputs).view("u1"))
        # A bfloat16 is the upper half of a float32.
        halves = [
            each.view("u2")[1::2].copy() for each in (values(comm.rank, (50,)), sum(of_all_ranks((50,))))
        ]
        comm.all_reduce(halves[0], dtype="bfloat16")
        assert_equal(*halves)

    on_ranks(body)


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_other_buffers(shared_memory, tmp_path):
    (tmp_path / "weights").write_bytes(weights := np.random.default_rng(0).bytes(300_000))

    def body(comm):
        numbers, names = array.array("d", [comm.rank, 0.5]), bytearray(2 * RANKS)
        comm.all_reduce(numbers)
        comm.all_gather(b"r%d" % comm.rank, out=names)
        assert (numbers.tolist(), names) == ([3, 1.5], b"r0r1r2")
        with (tmp_path / "weights").open("rb") as file:  # a write to this mapping would end the process
            data = (
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
                if comm.rank == 0
                else bytearray(len(weights))
            )
            comm.broadcast(data, root=0)
        assert data[:] == weights
        records = np.array([(comm.rank, b"x")], dtype=[("Order", ">i2"), ("name", "S3")])
        comm.broadcast(records, root=2)
        assert records.tolist() == [(2, b"x")]

    on_ranks(body, ALLSUM_SHARED_MEMORY=shared_memory)


def test_an_async_call_holds_its_buffers_until_it_has_ended(tmp_path):
    def body(comm):
        data, dropped = bytearray([comm.rank + 1]), values(comm.rank, (9,))
        if comm.rank:
            wait_for(tmp_path / "posted")
        call, watch = comm.all_reduce(data, async_op=True), weakref.ref(dropped)
        comm.all_reduce(dropped, async_op=True)
        del dropped
        if comm.rank == 0:
            with pytest.raises(TimeoutError):
                call.wait(0.01)
            with pytest.raises(BufferError):
                data.append(0)
            gc.collect()
            assert not call.done() and watch() is not None
            (tmp_path / "posted").touch()
        comm.close()
        assert call.done() and watch() is None
        data.append(0)
        assert list(data) == [6, 0]
        with pytest.raises(allsum.Error, match="closed"):
            comm.barrier()

    on_ranks(body)


@pytest.mark.parametrize(("usual", "named", "count"), [("exact", "int8", 45), ("int8", "exact", 20_000)])
def test_a_call_names_its_wire_at_any_size(usual, named, count):
    def body(comm):
        inputs = [
            np.random.default_rng(rank).normal(size=(RANKS, count)).astype("f4") for rank in range(RANKS)
        ]
        fold, mine = int8_sum if named == "int8" else sum, inputs[comm.rank]
        summed, at_root, part = mine.copy(), mine.copy(), np.empty(count, np.float32)
        comm.all_reduce(summed, wire=named)
        comm.reduce(at_root, root=1, wire=named)
        comm.reduce_scatter(mine, out=part, wire=named)
        assert_equal(summed, fold(inputs))
        assert_equal(at_root, summed if comm.rank == 1 else mine)
        assert_equal(part, fold([each[comm.rank] for each in inputs]))
        comm.all_reduce(mine.copy(), out=at_root)
        assert_equal(at_root, sum(inputs) if usual == "exact" else int8_sum(inputs))

    on_ranks(body, ALLSUM_WIRE=usual)


def test_a_bad_argument_is_named_and_leaves_the_communicator_usable():
    def body(comm):
        good = np.ones(4, np.float32)
        for kind, message, call in (
            (TypeError, "must be a buffer", lambda: comm.all_reduce([1.0])),
            (ValueError, "contiguous", lambda: comm.all_reduce(good[::2])),
            (ValueError, "contiguous", lambda: comm.all_reduce(good.reshape(2, 2).T)),
            (ValueError, "data is read-only", lambda: comm.all_reduce(b"1234")),
            (TypeError, "no sum of int16", lambda: comm.all_reduce(np.ones(2, np.int16))),
            (TypeError, "no sum of the format '>f'", lambda: comm.all_reduce(np.ones(2, ">f4"))),
            (TypeError, "no max of complex64", lambda: comm.all_reduce(np.ones(2, "c8"), op="max")),
            (TypeError, "Python objects", lambda: comm.broadcast(np.array([None]), root=0)),
            (TypeError, "float32, but out has int32", lambda: comm.all_reduce(good, out=np.ones(4, "i4"))),
            (ValueError, "out has 16", lambda: comm.all_gather(good, out=good.copy())),
            (ValueError, "op is 'mean'", lambda: comm.all_reduce(good, op="mean")),
            (ValueError, "dtype is 'half'", lambda: comm.all_reduce(good, dtype="half")),
            (ValueError, "wire is 'int4'; expected one of", lambda: comm.all_reduce(good, wire="int4")),
            (ValueError, r"wire is \[8\]", lambda: comm.reduce(good, root=0, wire=[8])),
            (ValueError, "int8 wire .* max of float32", lambda: comm.all_reduce(good, op="max", wire="int8")),
            (ValueError, "bf16 wire .* sum of float64", lambda: comm.all_reduce(np.ones(2), wire="bf16")),
            (ValueError, "3 bytes", lambda: comm.all_reduce(bytearray(3), dtype="bfloat16")),
            (ValueError, "root 2", lambda: comm.broadcast(good, root=2)),
            (ValueError, "overlap", lambda: comm.all_reduce(good[:3], out=good[1:])),
            (ValueError, "align", lambda: comm.all_reduce(np.frombuffer(bytearray(9), "f4", offset=1))),
            (ValueError, "rank is -1", lambda: allsum.Communicator(rank=-1)),
            (ValueError, "host_silence is -1", lambda: allsum.Communicator.join(host_silence=-1)),
            (ValueError, "cannot exclude", lambda: comm.exclude([comm.rank])),
            (ValueError, "cannot exclude 4294967296", lambda: comm.exclude([2**32])),
            (ValueError, "timeout is 0", lambda: allsum.Communicator(timeout=0)),
        ):
            with pytest.raises(kind, match=message):
                call()
        comm.all_reduce(good)
        assert good.tolist() == [2] * 4

    on_ranks(body, 2)


@pytest.mark.parametrize(
    ("fate", "status"), [("dies", "peer lost"), ("raises", "peer lost"), ("disagrees", "mismatch")]
)
def test_a_failure_names_its_rank(fate, status, tmp_path):
    def body(comm):
        meet(tmp_path, 2)
        if comm.rank == 1 and fate == "dies":
            os._exit(0)
        if comm.rank == 1 and fate == "raises":
            with pytest.raises(KeyError), comm:
                raise KeyError
            return
        with pytest.raises(allsum.Error, match="rank 1") as caught:
            comm.all_reduce(np.ones(1 + comm.rank))
        assert caught.value.status == status and 1 in caught.value.ranks
        assert isinstance(caught.value, allsum.PeerLost) == (status == "peer lost")

    on_ranks(body, 2, doomed=[1] if fate == "dies" else [])


def test_the_guides_program_runs_without_torch(processes, tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.S)
    (tmp_path / "torch.py").write_text("raise ImportError")
    (tmp_path / "average.py").write_text(program)
    result = processes.run(["allsum", "run", "-n", "3", "--", sys.executable, tmp_path / "average.py"])
    assert result.out() == "[1. 2. 3. 4.]\n"
