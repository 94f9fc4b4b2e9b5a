"""Lost ranks and reducers, ranks that disagree, timeouts and Ctrl-C."""

import os
import signal
import sys
import threading
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import meet, run, wait_for
from reference import assert_equal, fit, loss_of, mlp, sharded, total, values
from torch.nn.parallel import DistributedDataParallel as DDP

import allsum
from allsum._backend.backend import Collectives, collectives_of
from allsum._backend.host_communicator import HostCommunicator
from allsum._handle import Handle
from support.processes import wait_until


def is_inside(function):
    """Whether any thread is."""
    stacks = [traceback.walk_stack(top) for top in sys._current_frames().values()]
    return any(frame.f_code is function.__code__ for stack in stacks for frame, _ in stack)


def once(what, condition, action):
    """Acts on another thread, so that this one is free to block."""
    threading.Thread(target=lambda: wait_until(what, condition) and action(), daemon=True).start()


def with_timeout(model):
    return DDP(model, process_group=dist.new_group(timeout=timedelta(seconds=5)))


@pytest.mark.parametrize(
    ("wrap", "fault", "message"),
    [
        (DDP, signal.SIGKILL, "lost rank 1"),
        (sharded, signal.SIGKILL, "lost rank 1"),
        (with_timeout, signal.SIGSTOP, "rank 1"),
    ],
)
def test_a_rank_that_is_lost_or_stays_stopped_is_named(wrap, fault, message, tmp_path):
    def train(rank):
        model = wrap(mlp())
        fit(model, rank)
        meet(tmp_path)
        if rank == 1:
            os.kill(os.getpid(), fault)
        with pytest.raises(RuntimeError, match=message):
            loss_of(model, rank, 0).backward()
        if fault == signal.SIGKILL:
            with pytest.raises(dist.DistBackendError, match=message):
                dist.barrier()

    run(train, 3, doomed=[1])


def test_a_subgroup_names_the_global_rank(tmp_path):
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 2:
            wait_for(tmp_path / "joined")
            os._exit(0)
        if rank == 1:
            (tmp_path / "joined").touch()
            with pytest.raises(
                dist.DistBackendError, match="rank 1 of this group is global rank 2"
            ) as caught:
                dist.reduce_scatter_tensor(torch.empty(1), torch.ones(2), group=group)
            assert vars(caught.value) == {"ranks": (2,), "reducer": None, "call": None}

    run(body, 3, doomed=[2])


@pytest.mark.ranks(3)
def test_a_refusal_carries_its_reducer(rank):
    os.environ["ALLSUM_TOKEN"] = "a token that this pool lacks"
    if rank == 0:
        dist.new_group([1, 2])
    else:
        with pytest.raises(dist.DistBackendError, match="token") as caught:
            dist.new_group([1, 2])
        assert caught.value.reducer in os.environ["ALLSUM_SERVERS"].split(",")
        assert caught.value.ranks == () and "global rank" not in str(caught.value)
    dist.barrier()


@pytest.mark.parametrize("wrap", [DDP, sharded])
def test_a_lost_reducer_changes_no_bit(wrap, processes):
    def train(rank, victim=None):
        model, steps = wrap(mlp()), iter(range(8))

        def kill_in_the_fourth_step(_):
            if next(steps) == 3 and rank == 0 and victim:
                os.kill(victim, signal.SIGKILL)

        model.register_forward_hook(
            lambda _, __, output: output.register_hook(kill_in_the_fourth_step) and None
        )
        return fit(model, rank, steps=8), allsum.counters().failovers

    pool = processes.start_pool(3)
    hit = run(lambda rank: train(rank, pool.reducers[0].popen.pid), 3, env=pool.env)
    assert_equal([weights for weights, _ in hit], [weights for weights, _ in run(train, 3)])
    assert all(failovers > 0 for _, failovers in hit)


CALLS = {
    "sum of 4": lambda: dist.all_reduce(torch.ones(4)),
    "sum of 5": lambda: dist.all_reduce(torch.ones(5)),
    "sum of integers": lambda: dist.all_reduce(torch.ones(4, dtype=torch.int32)),
    "scatter of 4": lambda: dist.reduce_scatter_tensor(torch.empty(2), torch.ones(4)),
    "scatter of 6": lambda: dist.reduce_scatter_tensor(torch.empty(3), torch.ones(6)),
    "barrier": dist.barrier,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("calls", "is_held_up"),
    [
        (("sum of 4", "sum of 5"), False),
        (("sum of 4", "sum of integers"), False),
        (("sum of 4", "barrier"), False),
        (("sum of 4", "scatter of 4"), False),
        (("sum of 4", "scatter of 4"), True),
        (("scatter of 4", "scatter of 6"), False),
    ],
    ids=str,
)
def test_ranks_that_disagree_are_told(rank, calls, is_held_up, tmp_path):
    CALLS["scatter of 4"]()  # so that both communicators exist
    dist.barrier()
    if is_held_up and rank == 1:
        # A scatter is two posts. The second waits until rank 0 has failed and ended both communicators.
        post = HostCommunicator.post
        HostCommunicator.post = lambda *arguments: (post(*arguments), wait_for(tmp_path / "told"))[0]
    with pytest.raises(dist.DistBackendError, match=r"the ranks disagree.*(rank 0.*rank 1|rank 1.*rank 0)"):
        CALLS[calls[rank]]()
    (tmp_path / "told").touch()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_variable", [False, True])
def test_the_groups_timeout_names_the_late_rank(rank, by_variable):
    dist.barrier()
    os.environ["ALLSUM_TIMEOUT"] = "5" if by_variable else "1h"
    group = dist.new_group(timeout=None if by_variable else timedelta(seconds=5))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="waiting for rank 1") as caught:
            dist.all_reduce(torch.ones(1), group=group)
        assert (caught.value.ranks, caught.value.call) == ((1,), 1)
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_wait_that_times_out_can_be_repeated(rank, tmp_path):
    tensor = values(rank, (10,))
    if rank == 1:
        wait_for(tmp_path / "timed out")
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=50))
        assert not work.is_completed()
        (tmp_path / "timed out").touch()
    work.wait()
    assert_equal(tensor, total((10,)))


@pytest.mark.ranks(2)
def test_destroying_a_group_lets_a_call_with_a_future_finish(rank, tmp_path):
    tensor, expected = values(rank, (10,)), total((10,))
    if rank == 1:
        wait_for(tmp_path / "destroying")
    future = dist.all_reduce(tensor, async_op=True).get_future()
    if rank == 0:
        wait_until("a thread to wait for the call", lambda: is_inside(Handle.wait))
        once("the shutdown", lambda: is_inside(Collectives.shutdown), (tmp_path / "destroying").touch)
    dist.destroy_process_group()
    assert_equal(future.wait(), [expected])


@pytest.mark.ranks(2)
def test_destroying_a_group_lets_calls_finish_that_have_yet_to_start(rank, tmp_path):
    tensor, part, exchanged = values(rank, (2,), torch.int64), *torch.zeros(2, 2, dtype=torch.int64)
    expected = 4 * total((2,), torch.int64)
    if rank == 1:
        wait_for(tmp_path / "destroying")
    dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor, async_op=True)
    dist.reduce_scatter_tensor(part[:1], tensor, async_op=True)
    dist.all_to_all_single(exchanged, tensor, async_op=True).get_future()
    if rank == 0:
        wait_until("a thread to wait for a call", lambda: is_inside(Handle.wait))
        once("the shutdown", lambda: is_inside(Collectives.shutdown), (tmp_path / "destroying").touch)
    dist.destroy_process_group()
    assert_equal([part[0], 2 * exchanged], [expected[rank], expected[rank].expand(2)])


@pytest.mark.ranks(2)
def test_an_abort_ends_calls_and_does_not_wait_for_gloo(rank, tmp_path):
    dist.all_to_all_single(torch.empty(2), torch.ones(2))  # so that Gloo has connected
    if rank == 1:
        meet(tmp_path)
    on_gloo = dist.all_to_all_single(torch.empty(2), torch.ones(2), async_op=True)
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        dist.group.WORLD.abort()
        for refused in (work.wait, dist.barrier, lambda: dist.send(torch.ones(1), 1)):
            with pytest.raises(dist.DistBackendError, match="aborted"):
                refused()
        meet(tmp_path)
    on_gloo.wait()


@pytest.mark.ranks(2)
def test_an_aborted_group_is_freed_when_the_next_is_made(tmp_path):
    group = dist.new_group()
    meet(tmp_path)
    group.abort()
    dist.new_group()
    assert collectives_of(group)._router._communicators._main._handle._closed


@pytest.mark.parametrize("where", ["all_reduce", "barrier", "backward"])
@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_wait(rank, where, tmp_path):
    model = DDP(mlp())
    fit(model, rank)
    if rank == 1:
        return wait_for(tmp_path / "interrupted")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loss = loss_of(model, rank, 0)
    waits = {"all_reduce": CALLS["sum of 4"], "barrier": dist.barrier, "backward": loss.backward}

    def is_blocked():
        """In a backward pass a future's thread waits for the call, and the main thread waits in C++."""
        innermost = sys._current_frames()[threading.main_thread().ident].f_code.co_name
        return is_inside(Handle.wait) and (where != "backward" or innermost == "_engine_run_backward")

    with pytest.raises(KeyboardInterrupt):
        once("the wait", is_blocked, lambda: os.kill(os.getpid(), signal.SIGINT))
        try:
            waits[where]()
        except RuntimeError as error:
            str(error)  # Python raises the interrupt when it next runs
    dist.destroy_process_group()
    return (tmp_path / "interrupted").touch()


@pytest.mark.ranks(2)
def test_data_loader_workers_can_be_forked_between_calls(rank):
    for batch in torch.utils.data.DataLoader(values(rank, (3, 10)), batch_size=3, num_workers=2):
        dist.all_reduce(batch)
    dist.barrier()
    assert_equal(batch, total((3, 10)))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"ALLSUM_SERVERS": "", "ALLSUM_OWN_REDUCER": "0"}, r"ALLSUM_SERVERS is not set.*allsum run"),
        ({"ALLSUM_OWN_REDUCER": "maybe"}, "ALLSUM_OWN_REDUCER is 'maybe'"),
        ({"ALLSUM_STRICT": "maybe"}, "ALLSUM_STRICT is 'maybe'"),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "yes"}, "TORCH_NCCL_ASYNC_ERROR_HANDLING is 'yes'"),
        ({"ALLSUM_WIRE": "fp4"}, "ALLSUM_WIRE"),
        ({"ALLSUM_PREFIX": "/nowhere"}, "cannot load its library.*/nowhere"),
    ],
)
def test_a_bad_setting_is_named(env, message):
    def body(_):
        with pytest.raises((ValueError, RuntimeError), match=message) as caught:
            dist.new_group(backend="allsum")
        dist.barrier()
        del caught  # it holds the half-made group's Gloo, to which the other rank may still be connecting

    run(body, 2, "gloo", env)
