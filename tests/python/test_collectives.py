"""Each collective, type and layout, against values worked out by torch on one rank."""

import gc
import random
import weakref
from functools import reduce

import pytest
import torch
import torch.distributed as dist
from ranks import HAS_DISPATCHER, run, wait_for
from reference import assert_equal, of_all_ranks, total, values
from torch.distributed import ReduceOp

import allsum
from support.processes import FIXED_CHUNKS, wait_until

strictly = pytest.mark.ranks(3, ALLSUM_STRICT="1")

FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
}
NARROW = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)


def folded(inputs, op):
    dtype = inputs[0].dtype
    result = reduce(FOLDS[op], [tensor.float() if dtype in NARROW else tensor for tensor in inputs])
    if op == ReduceOp.AVG:
        result = torch.div(result, len(inputs), rounding_mode="trunc" if dtype in INTEGERS else None)
    return result.to(dtype)


@pytest.mark.ranks(3, ALLSUM_STRICT="1", **FIXED_CHUNKS)
def test_every_type_and_operator_is_the_fold_in_rank_order(rank):
    sent = 0
    for dtype in (torch.float32, torch.float64, *NARROW, *INTEGERS):
        inputs = of_all_ranks((3, 1001), dtype)
        for op in FOLDS:
            expected = folded(inputs, op).double()
            tensor, part = inputs[rank].clone(), torch.empty((1, 1001), dtype=dtype)
            dist.reduce_scatter_tensor(part, tensor, op)
            dist.all_reduce(tensor, op)
            assert_equal(tensor.double(), expected)
            assert_equal(part[0].double(), expected[rank])
            sent += tensor.nbytes
    counters = allsum.counters()
    assert counters.reducers == {"all_reduce": (50, sent), "reduce_scatter": (50, sent)}
    assert counters.bytes_sent + counters.zero_bytes_skipped == 2 * sent


@strictly
def test_bool_and_complex(rank):
    for op, fold in ((ReduceOp.SUM, torch.logical_or), (ReduceOp.MIN, torch.logical_and)):
        tensor = values(rank, (100,), torch.bool)
        dist.all_reduce(tensor, op)
        assert_equal(tensor.view(torch.uint8), reduce(fold, of_all_ranks((100,), torch.bool)).byte())
    tensor = values(rank, (100,), torch.complex64)
    dist.all_reduce(tensor)
    assert_equal(tensor, total((100,), torch.complex64))


@strictly
def test_a_premultiplied_sum_leaves_its_input_alone(rank):
    shape = (3, 100)
    expected = sum(tensor * 0.3 for tensor in of_all_ranks(shape))
    for factor in (0.3, torch.tensor([0.3])):
        tensor, part = values(rank, shape), torch.empty(1, 100)
        dist.reduce_scatter_tensor(part, tensor, dist._make_nccl_premul_sum(factor))
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        assert_equal([tensor, part[0]], [expected, expected[rank]])


@strictly
@pytest.mark.parametrize("count", [0, 1, 77, 100_003])
def test_every_collective(rank, count):
    inputs = of_all_ranks((count,))
    for root in range(3):
        tensor = inputs[rank].clone()
        dist.broadcast(tensor, root)
        assert_equal(tensor, inputs[root])
        tensor = inputs[rank].clone()
        dist.reduce(tensor, root)
        assert_equal(tensor, total((count,)) if rank == root else inputs[rank])

    whole, parts = torch.empty(3 * count), [torch.empty(count) for _ in range(3)]
    dist.all_gather_into_tensor(whole, inputs[rank])
    dist.all_gather(parts, inputs[rank])
    assert_equal([whole, parts], [torch.cat(inputs), inputs])

    dist.reduce_scatter_tensor(parts[0], values(rank, (3, count)).flatten())
    dist.reduce_scatter(parts[1], list(values(rank, (3, count))))
    assert_equal(parts[:2], [total((3, count))[rank]] * 2)

    dist.barrier()
    assert allsum.counters().reducers == {
        "broadcast": (3, 12 * count),
        "reduce": (3, 12 * count),
        "all_gather": (2, 24 * count),
        "reduce_scatter": (2, 24 * count),
        "barrier": (1, 0),
    }


@strictly
def test_any_type_can_be_copied(rank):
    for dtype in (torch.int16, torch.bool, torch.complex128, torch.bfloat16):
        inputs = of_all_ranks((9,), dtype)
        tensor, whole = inputs[rank].clone(), torch.empty(27, dtype=dtype)
        dist.all_gather_into_tensor(whole, tensor)
        dist.broadcast(tensor, 2)
        assert_equal([whole, tensor], [torch.cat(inputs), inputs[2]])


@strictly
def test_lists_of_unequal_tensors(rank):
    sizes = (5, 0, 9000)
    parts = [torch.empty(size) for size in sizes]
    dist.all_gather(parts, values(rank, (sizes[rank],)))
    assert_equal(parts, [values(owner, (size,)) for owner, size in enumerate(sizes)])
    dist.reduce_scatter(parts[rank], [values(rank, (size,)) for size in sizes])
    assert_equal(parts[rank], total((sizes[rank],)))


@strictly
def test_objects(rank):
    gathered = [None] * 3
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    assert gathered == [{"rank": ""}, {"rank": "x"}, {"rank": "xx"}]
    shared = [rank, str(rank)]
    dist.broadcast_object_list(shared, 1)
    assert shared == [1, "1"]


def misaligned(tensor):
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return memory.view(tensor.shape).copy_(tensor)


LAYOUTS = [
    torch.clone,
    lambda tensor: tensor.transpose(0, 3).contiguous().transpose(0, 3),
    lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    lambda tensor: torch.stack([tensor, tensor], dim=-1)[..., 0],
    lambda tensor: torch.cat([tensor, tensor])[len(tensor) :],
    lambda tensor: torch.nn.Parameter(tensor.clone()),
    lambda tensor: torch.inference_mode()(torch.clone)(tensor),
    *[lambda tensor: (-tensor)._neg_view()] * (not HAS_DISPATCHER),
    misaligned,
]


@strictly
def test_ranks_may_differ_in_layout(rank):
    shape = (3, 4, 5, 6)
    for index in range(len(LAYOUTS)):
        lay = LAYOUTS[(index + rank) % len(LAYOUTS)]
        summed, shared, whole = (lay(values(rank, shape)) for _ in range(3))
        part = lay(torch.zeros(1, *shape[1:]))
        dist.reduce_scatter_tensor(part, summed)
        dist.all_gather_into_tensor(whole, part)
        dist.all_reduce(summed)
        dist.broadcast(shared, 1)
        assert_equal([summed, whole, shared], [total(shape), total(shape), values(1, shape)])


@strictly
def test_the_gaps_of_a_strided_tensor_are_left_alone(rank):
    tensor = values(rank, (50, 2))
    dist.all_reduce(tensor[:, 0])
    assert_equal(tensor, torch.stack([total((50, 2))[:, 0], values(rank, (50, 2))[:, 1]], 1))


@strictly
def test_input_and_output_may_overlap(rank):
    for place in (rank, (rank + 1) % 3):
        whole = values(rank, (3, 50_000))
        dist.reduce_scatter_tensor(whole[place], whole.view(-1))
        dist.all_gather_into_tensor(whole.view(-1), whole[place])
        assert_equal(whole, total((3, 50_000)))


@pytest.mark.ranks(2)
def test_a_plain_tensor_is_not_copied(rank):
    tensor, whole = values(rank, (100_000,)), torch.empty(200_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0)
        dist.all_gather_into_tensor(whole, tensor)
        dist.reduce_scatter_tensor(tensor, whole)
        dist.all_reduce(whole[::2])
    assert [event.name for event in profile.events()].count("aten::copy_") == 2  # the last call's, in and out


@pytest.mark.ranks(3)
def test_calls_in_flight_that_share_memory_run_in_the_order_made(rank):
    """A seeded program of unawaited calls on overlapping slices, over both communicators and Gloo."""
    choose = random.Random(6)
    model = of_all_ranks((60_000,), torch.int64)
    memory, works = model[rank].clone(), []
    for _ in range(150):
        count = choose.choice([1, 100, 9000])
        whole, part = (slice(at := choose.randrange(30_000), at + size) for size in (3 * count, count))
        kind = choose.choice(["all_reduce", "all_gather", "reduce_scatter", "xor"])
        if kind == "all_gather":
            works.append(dist.all_gather_into_tensor(memory[whole], memory[part], async_op=True))
            target, results = whole, [torch.cat([copy[part] for copy in model])] * 3
        elif kind == "reduce_scatter":
            works.append(dist.reduce_scatter_tensor(memory[part], memory[whole], async_op=True))
            target, results = part, sum(copy[whole] for copy in model).chunk(3)
        else:
            op, fold = (ReduceOp.BXOR, torch.bitwise_xor) if kind == "xor" else (ReduceOp.SUM, torch.add)
            works.append(dist.all_reduce(memory[part], op, async_op=True))
            target, results = part, [reduce(fold, [copy[part] for copy in model])] * 3
        for copy, result in zip(model, results, strict=True):
            copy[target] = result
    for work in works:
        work.wait()
    assert_equal(memory, model[rank])


@pytest.mark.ranks(2)
def test_a_call_holds_its_tensor_only_while_it_runs(rank):
    tensor = values(rank, (1_000_000,))
    watch = weakref.ref(tensor)
    work = dist.all_reduce(tensor, async_op=True)
    del tensor
    assert_equal(work.get_future().wait(), [total((1_000_000,))])
    assert work.is_completed()
    del work
    dist.barrier()
    gc.collect()
    # The future's thread may not have let go yet.
    wait_until("the tensor to be freed", lambda: watch() is None)


@strictly
def test_coalesced_calls(rank):
    shapes = [(3,), (6000,)]
    tensors = [values(rank, shape) for shape in shapes]
    wholes = [torch.empty(3 * size) for (size,) in shapes]
    with dist._coalescing_manager():
        for whole, tensor in zip(wholes, tensors, strict=True):
            dist.all_gather_into_tensor(whole, tensor)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert_equal(wholes, [torch.cat(of_all_ranks(shape)) for shape in shapes])
    assert_equal(tensors, [total(shape) for shape in shapes])


@pytest.mark.ranks(2)
def test_the_rest_goes_to_gloo_and_is_counted(rank):
    exchanged, received = torch.empty(2, 5), torch.empty(7)
    dist.all_to_all_single(exchanged, values(rank, (2, 5)))
    assert_equal(exchanged, torch.stack(of_all_ranks((2, 5)))[:, rank])
    pair = [dist.P2POp(dist.isend, values(rank, (7,)), 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    assert_equal(received, values(1 - rank, (7,)))
    parts = [torch.empty(7), torch.empty(7)] if rank == 0 else None
    dist.gather(values(rank, (7,)), parts)
    dist.scatter(received, parts and parts[::-1])
    assert_equal(received, values(1 - rank, (7,)))
    sparse = values(rank, (4, 4)).relu().to_sparse()
    dist.all_reduce(sparse)
    assert_equal(sparse.to_dense(), sum(tensor.relu() for tensor in of_all_ranks((4, 4))))

    counters = allsum.counters()
    assert set(counters.fallback) == {"all_to_all", "send", "recv", "gather", "scatter", "all_reduce"}
    assert counters.fallback["all_to_all"] == (1, 40)
    assert not counters.reducers and counters.bytes_sent == 0


@pytest.mark.ranks(2)
def test_a_reduce_scatter_on_gloo_does_not_block_and_writes_its_output_once(rank, tmp_path):
    part, (first, second) = torch.empty(5, dtype=torch.int32), of_all_ranks((10,), torch.int32)
    if rank == 1:
        wait_for(tmp_path / "posted")
    work = dist.reduce_scatter_tensor(part, second if rank else first, ReduceOp.BXOR, async_op=True)
    (tmp_path / "posted").touch()
    dist.barrier()
    assert_equal(part, (first ^ second).chunk(2)[rank])
    part.zero_()
    assert work.wait() and not part.any()


@strictly
def test_strict_mode_refuses_to_fall_back():
    with pytest.raises(RuntimeError, match=r"ALLSUM_STRICT.*all_to_all"):
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
    with pytest.raises(RuntimeError, match=r"ALLSUM_STRICT.*BXOR"):
        dist.all_reduce(torch.ones(3, dtype=torch.int32), ReduceOp.BXOR)
    dist.barrier()
    assert not allsum.counters().fallback


@pytest.mark.ranks(2)
def test_a_bad_tensor_gives_an_error_and_leaves_the_group_usable(rank):
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    for message, call in {
        "expanded": lambda: dist.all_reduce(torch.ones(1).expand(4)),
        "freed": lambda: dist.all_reduce(freed),
        "7 elements": lambda: dist.all_gather_into_tensor(torch.empty(7), torch.ones(4)),
        "float64": lambda: dist.reduce_scatter_tensor(torch.empty(2), torch.ones(4).double()),
        "1 tensors for 2 ranks": lambda: dist.all_gather([torch.empty(2)], torch.ones(2)),
        "root 5": lambda: dist.group.WORLD.broadcast(torch.ones(2), 5),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    scalar = torch.tensor(rank + 1.5)
    dist.all_reduce(scalar)
    assert scalar == 4


@pytest.mark.ranks(1, ALLSUM_SERVERS="")
def test_one_rank_needs_no_pool():
    tensor, whole = values(0, (4, 5)), torch.empty(5, 4).t()
    dist.all_reduce(tensor, ReduceOp.AVG)
    dist.all_gather_into_tensor(whole, tensor)
    dist.barrier()
    assert_equal(whole, values(0, (4, 5)))
    assert set(allsum.counters().local) == {"all_reduce", "all_gather", "barrier"}


@pytest.mark.parametrize(("wire", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_half_width_wire_rounds_sums_once_and_leaves_copies_exact(wire, dtype):
    def body(rank):
        shape = (3, 10_000)
        tensor, part = values(rank, shape), torch.empty(1, 10_000)
        dist.reduce_scatter_tensor(part, tensor)
        dist.all_reduce(tensor)
        expected = folded([tensor.to(dtype) for tensor in of_all_ranks(shape)], ReduceOp.SUM).float()
        assert_equal([tensor, part[0]], [expected, expected[rank]])
        assert allsum.counters().bytes_sent == tensor.nbytes  # two calls at half width

        tensor, whole = values(rank, shape), torch.empty(9, 10_000)
        dist.all_gather_into_tensor(whole, tensor)
        dist.broadcast(tensor, 1)
        assert_equal([whole, tensor], [torch.cat(of_all_ranks(shape)), values(1, shape)])

    run(body, 3, env={"ALLSUM_WIRE": wire, **FIXED_CHUNKS})
