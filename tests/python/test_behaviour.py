"""What programs expect of any backend: async calls that return, cheap futures, and torch's tools."""

import gc
import json
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import HAS_DISPATCHER, HAS_OWN_GROUP, run, wait_for
from reference import assert_equal, check_sum, of_all_ranks, total, values
from torch._C._distributed_c10d import _dump_fr_trace_json
from torch.distributed import ReduceOp
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel as DDP

import allsum
from support.processes import wait_until

with_tools = pytest.mark.skipif(not HAS_DISPATCHER, reason="torch's tools see a Python backend from 2.14 on")


@pytest.mark.ranks(2)
def test_no_async_call_blocks(rank, tmp_path):
    """Each is the first of its kind, and reads what the one before it writes. Rank 1 starts afterwards."""
    inputs, later = of_all_ranks((8,), torch.int64), {"async_op": True}
    tensor, part, whole, received = (
        inputs[rank].clone(),
        *(torch.zeros(n, dtype=torch.int64) for n in (4, 8, 8)),
    )
    if rank == 1:
        wait_for(tmp_path / "posted")
    works = [
        dist.all_reduce(tensor, **later),
        dist.reduce_scatter_tensor(part, tensor, **later),
        dist.all_gather_into_tensor(whole, part, **later),
        dist.all_to_all_single(tensor, whole, **later),
        dist.all_reduce(tensor[::2], **later),
        dist.isend(tensor, 1 - rank),
        dist.irecv(received, 1 - rank),
        dist.barrier(**later),
    ]
    futures = [work.get_future() for work in works]
    assert rank == 1 or not any(work.is_completed() for work in works)
    (tmp_path / "posted").touch()
    torch.futures.wait_all(futures)
    exchanged = [half.repeat(2) for half in (2 * sum(inputs)).chunk(2)]
    expected = exchanged[1 - rank].clone()
    expected[::2] = sum(exchanged)[::2]
    assert_equal(received, expected)
    assert all(work.is_completed() for work in works)


@pytest.mark.ranks(2)
def test_a_thousand_pending_futures_take_a_few_threads(rank, tmp_path):
    tensors, before = [torch.tensor([rank + 2 * index]) for index in range(1000)], threading.active_count()
    if rank == 1:
        wait_for(tmp_path / "posted")
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors]
    (tmp_path / "posted").touch()
    sums = [result.item() for (result,) in torch.futures.wait_all(futures)]
    assert sums == [4 * index + 1 for index in range(1000)]
    assert threading.active_count() <= before + 8


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_future", [False, True])
def test_a_callback_may_wait_for_a_later_call(rank, by_future, tmp_path):
    tensor = values(rank, (3,)) + 1
    if rank == 1:
        wait_for(tmp_path / "posted")
    first = dist.all_reduce(values(rank, (3,)), async_op=True).get_future()
    work = dist.all_reduce(tensor, async_op=True)
    second = work.get_future() if by_future else work
    product = first.then(lambda done: second.wait() and done.value()[0] * tensor)
    (tmp_path / "posted").touch()
    assert_equal(product.wait(), total((3,)) * sum(each + 1 for each in of_all_ranks((3,))))


@pytest.mark.ranks(2)
def test_the_futures_of_transfers_reuse_their_threads(rank):
    before = threading.active_count()
    for index in range(200):
        tensor = torch.tensor([0 if rank else index])
        (dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)).get_future().wait()
        assert tensor == index
    assert threading.active_count() <= before + 20


@pytest.mark.ranks(2)
def test_a_callback_may_leave_a_future_pending(rank, tmp_path):
    first, second = values(rank, (3,)), values(rank, (4,))
    if rank == 1:
        wait_for(tmp_path / "chained")
        dist.all_reduce(first)
        wait_for(tmp_path / "returned")
        return dist.all_reduce(second)
    pending = []
    future = dist.all_reduce(first, async_op=True).get_future()
    chained = future.then(lambda _: pending.append(dist.all_reduce(second, async_op=True).get_future()))
    (tmp_path / "chained").touch()
    chained.wait()
    (tmp_path / "returned").touch()
    return assert_equal(pending[0].wait(), [total((4,))])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("finds_unused", [False, True])
def test_calls_that_a_hook_makes_from_callbacks_have_one_order(rank, finds_unused):
    """All have one size, so a wrong order gives wrong sums. Rank 0's futures end before `then`."""
    other = dist.new_group()

    def summed(tensor, group=None):
        return dist.all_reduce(tensor, group=group, async_op=True).get_future()

    def hook(_, bucket):
        def again(done):
            time.sleep(0.05 * (rank == 2))
            return summed(summed(done.value()[0], other).wait()[0]).wait()[0] + second.wait()[0]

        doubled = 2 * bucket.buffer()
        first, second = summed(bucket.buffer()), summed(doubled)
        if rank == 0:
            first.wait()
        return first.then(again)

    def gradients(model, seed):
        model.zero_grad()
        model(values(seed, (4, 600))).sum().backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    torch.manual_seed(0)
    plain = torch.nn.Sequential(*(torch.nn.Linear(600, 600, bias=False) for _ in range(5)))
    expected = [11 * sum(each) for each in zip(*(gradients(plain, seed) for seed in range(3)), strict=True)]
    model = DDP(plain, bucket_cap_mb=1, find_unused_parameters=finds_unused)
    model.register_comm_hook(None, hook)
    for _ in range(3):
        torch.testing.assert_close(gradients(model, rank), expected)
    assert allsum.counters(other).reducers["all_reduce"].calls > 10


@pytest.mark.ranks(2)
def test_a_work_answers_as_torchs_do(rank):
    tensor = values(rank, (4,))
    work = dist.all_reduce(tensor, async_op=True)
    wait_until("the call to end", work.is_completed)
    assert_equal([tensor, work.result()[0]], [total((4,))] * 2)
    if rank == 0:
        assert dist.recv(tensor) == 1
    else:
        dist.send(tensor, 0)


@pytest.mark.ranks(2)
def test_autograd_does_not_notice_a_call_whatever_the_layout(rank):
    for lay in (torch.clone, lambda tensor: tensor.t().contiguous().t()):
        for call in (
            dist.all_reduce,
            lambda tensor: dist.broadcast(tensor, 1),
            lambda tensor: dist.all_gather(list(tensor.detach()), values(rank, (3,))),
            lambda tensor: dist.reduce_scatter_tensor(tensor, values(rank, (4, 3))),
            lambda tensor: dist.all_to_all_single(tensor, values(rank, (2, 3))),
        ):
            weight = torch.nn.Parameter(lay(values(rank, (2, 3))))
            loss = weight.square().sum()
            call(weight)
            loss.backward()
            assert weight.is_leaf
            assert_equal(weight.grad, 2 * weight.detach())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_call_that_starts_later_has_its_callers_mode(rank, mode):
    with mode():
        parts = [torch.zeros(3, requires_grad=mode is torch.no_grad) for _ in range(2)]
        dist.gather(values(rank, (3,)), None if rank else parts, 0)
    assert rank or torch.stack(parts).equal(torch.stack(of_all_ranks((3,))))


@pytest.mark.ranks(2)
def test_a_call_of_several_steps_lets_go_of_its_inputs(rank):
    inputs = [values(rank, (9000,)) for _ in range(2)]
    watches = list(map(weakref.ref, inputs))
    dist.reduce_scatter(torch.empty(9000), inputs)
    del inputs
    dist.barrier()
    wait_until(
        "the inputs to be freed", lambda: gc.collect() >= 0 and not any(w() is not None for w in watches)
    )


BAD_CALLS = [
    lambda: dist.all_gather_into_tensor(torch.empty(4, dtype=torch.int32), torch.ones(2)),
    lambda: dist.all_gather([torch.empty(2)], torch.ones(2)),
    lambda: dist.all_gather([torch.empty(3), torch.empty(3)], torch.ones(2)),
    lambda: dist.group.WORLD.broadcast(torch.ones(2), 5),
    lambda: dist.group.WORLD.reduce(torch.ones(2), -1),
    lambda: dist.isend(torch.ones(1), 1 - dist.get_rank(), tag=-1),
    lambda: dist.all_reduce(torch.ones(2), ReduceOp.BOR),
    lambda: dist.all_reduce(torch.ones(2, dtype=torch.complex64), ReduceOp.MAX),
    lambda: dist.all_to_all_single(torch.empty(3), torch.ones(3)),
    lambda: dist.all_gather_coalesced([[torch.empty(2)] * 2] * 2, [torch.ones(2)]),
    lambda: dist.reduce_scatter(torch.empty(2), [torch.ones(2)]),
]


def test_a_bad_argument_raises_what_it_does_on_gloo():
    def raised(call):
        try:
            call()
        except Exception as error:
            return type(error)
        return None

    ours, theirs = (run(lambda _: list(map(raised, BAD_CALLS)), 2, name)[0] for name in ("allsum", "gloo"))
    assert None not in ours, ours.index(None)
    # An old Gloo lets one of them pass.
    assert all(issubclass(own, other or Exception) for own, other in zip(ours, theirs, strict=True))


@with_tools
@pytest.mark.ranks(2)
def test_torchs_tools_see_each_call_once(rank):
    def calls():
        dist.all_reduce(torch.ones(3))
        dist.all_to_all_single(torch.empty(2), torch.ones(2), async_op=True).wait()

    calls()
    with torch.profiler.profile(record_shapes=True) as profile:
        calls()
    ours = [
        (each.name, each.input_shapes, each.is_async) for each in profile.events() if "allsum" in each.name
    ]
    assert ours == [("allsum:all_reduce", [[3]], True), ("allsum:all_to_all", [[2]], True)]
    with CommDebugMode() as mode:
        calls()
    assert sorted(mode.get_comm_counts().values()) == [1, 1]


def recorded():
    dump = _dump_fr_trace_json(**({} if torch.__version__ < "2.15" else {"backend": "allsum"}))
    return [entry for entry in json.loads(dump)["entries"] if entry["input_sizes"] in ([[3]], [[5]])]


@with_tools
@pytest.mark.ranks(2)
def test_the_flight_recorder_tells_a_call_that_hangs_from_one_that_has_ended(rank, tmp_path):
    dist.all_reduce(torch.ones(3))
    if rank == 1:
        wait_for(tmp_path / "seen")
    work = dist.all_reduce(torch.ones(5), async_op=True)
    assert [entry["profiling_name"].partition(":")[2].replace("_", "") for entry in recorded()] == [
        "allreduce"
    ] * 2
    if not HAS_OWN_GROUP and rank == 0:  # an older recorder does not follow a call to its end
        assert [entry["state"] for entry in recorded()] == ["completed", "scheduled"]
        (tmp_path / "seen").touch()
        wait_until("the second to be completed", lambda: recorded()[1]["state"] == "completed")
    (tmp_path / "seen").touch()
    work.wait()


def test_torchs_debug_wrapper_works_around_the_backend():
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        gc.collect()
        check_sum(rank, [0, 1], group)
        assert allsum.counters(group).bytes_sent == 400

    run(body, 2)


@pytest.mark.ranks(2)
def test_nothing_reads_a_stack_frame(rank):
    readers = []

    def audit(event, _):
        if event == "sys._getframe" and not readers.count(None):
            readers.append(None)
            readers.append(sys._getframe(1).f_code.co_filename)
            readers.remove(None)

    sys.addaudithook(audit)
    dist.all_reduce(torch.ones(1), group=dist.new_group(), async_op=True).get_future().wait()
    sys._getframe()
    assert __file__ in readers
    assert not [
        name for name in readers if name and Path(name).is_relative_to(Path(allsum.__file__).parents[1])
    ]
