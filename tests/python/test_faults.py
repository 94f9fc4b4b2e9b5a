"""Lost ranks and reducers, ranks that disagree, timeouts and Ctrl-C."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import meet, run
from reference import assert_equal, fit, loss_of, mlp, sharded, total, values
from torch.nn.parallel import DistributedDataParallel as DDP

import allsum
from allsum._backend.communicator import HostCommunicator
from support.processes import wait_until


@pytest.mark.parametrize("wrap", [DDP, sharded])
def test_a_lost_rank_is_named(wrap, tmp_path):
    def train(rank):
        model = wrap(mlp())
        fit(model, rank)
        meet(tmp_path)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="lost rank 1"):
            loss_of(model, rank, 0).backward()
        with pytest.raises(dist.DistBackendError, match="lost rank 1"):
            dist.barrier()

    run(train, 3, doomed=[1])


def test_a_rank_that_stays_stopped_is_named(tmp_path):
    def train(rank):
        model = DDP(mlp(), process_group=dist.new_group(timeout=timedelta(seconds=5)))
        fit(model, rank)
        meet(tmp_path)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(RuntimeError, match="rank 1"):
            loss_of(model, rank, 0).backward()

    run(train, 3, doomed=[1])


def test_a_subgroup_names_the_global_rank(tmp_path):
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 2:
            wait_until("the file 'joined'", (tmp_path / "joined").exists)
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
def test_a_refusal_carries_its_reducer():
    os.environ["ALLSUM_TOKEN"] = "a token that this pool lacks"
    if dist.get_rank() == 0:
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


@pytest.mark.parametrize(
    "calls",
    [
        ("sum of 4", "sum of 5"),
        ("sum of 4", "sum of integers"),
        ("sum of 4", "barrier"),
        ("sum of 4", "scatter of 4"),
        ("scatter of 4", "scatter of 6"),
    ],
    ids=str,
)
def test_ranks_that_disagree_are_told(calls):
    def body(rank):
        CALLS["scatter of 4"]()  # so that both communicators exist
        dist.barrier()
        with pytest.raises(dist.DistBackendError, match=r"rank 0.*rank 1|rank 1.*rank 0"):
            CALLS[calls[rank]]()

    run(body, 2)


def test_a_disagreement_is_named_on_a_rank_that_is_held_up_in_mid_call():
    def body(rank):
        CALLS["scatter of 4"]()
        dist.barrier()
        if rank == 1:
            post = HostCommunicator.post
            # By its second post, the other rank has seen the first and ended both communicators.
            HostCommunicator.post = lambda *arguments: (post(*arguments), time.sleep(0.5))[0]
        with pytest.raises(dist.DistBackendError, match="the ranks disagree"):
            CALLS["scatter of 4" if rank == 1 else "sum of 4"]()

    run(body, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_variable", [False, True])
def test_the_groups_timeout_names_the_late_rank(by_variable):
    dist.barrier()
    os.environ["ALLSUM_TIMEOUT"] = "5" if by_variable else "1h"
    group = dist.new_group(timeout=None if by_variable else timedelta(seconds=5))
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="waiting for rank 1") as caught:
            dist.all_reduce(torch.ones(1), group=group)
        assert (caught.value.ranks, caught.value.call) == ((1,), 1)
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_wait_that_times_out_can_be_repeated(tmp_path):
    tensor = values(dist.get_rank(), (10,))
    if dist.get_rank() == 1:
        wait_until("the file 'timed out'", (tmp_path / "timed out").exists)
    work = dist.all_reduce(tensor, async_op=True)
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=50))
        assert not work.is_completed()
        (tmp_path / "timed out").touch()
    work.wait()
    assert_equal(tensor, total((10,)))


@pytest.mark.ranks(2)
def test_destroying_a_group_lets_a_call_with_a_future_finish(tmp_path):
    tensor, expected = values(dist.get_rank(), (10,)), total((10,))
    if dist.get_rank() == 1:
        meet(tmp_path)
        time.sleep(0.5)  # rank 0 is destroying its group by now
    future = dist.all_reduce(tensor, async_op=True).get_future()
    if dist.get_rank() == 0:
        meet(tmp_path)
        time.sleep(0.1)  # a thread is waiting for the call by now
    dist.destroy_process_group()
    assert_equal(future.wait(), [expected])


@pytest.mark.ranks(2)
def test_an_abort_ends_calls_and_does_not_wait_for_gloo(tmp_path):
    if dist.get_rank() == 1:
        meet(tmp_path)
    on_gloo = dist.all_to_all_single(torch.empty(2), torch.ones(2), async_op=True)
    if dist.get_rank() == 0:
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
    assert group._router._communicators._main._closed


@pytest.mark.parametrize("where", ["all_reduce", "barrier", "backward"])
def test_ctrl_c_ends_a_wait(where, tmp_path):
    def body(rank):
        model = DDP(mlp())
        fit(model, rank)
        if rank == 1:
            return wait_until("the file 'interrupted'", (tmp_path / "interrupted").exists)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loss = loss_of(model, rank, 0)
        waits = {"all_reduce": CALLS["sum of 4"], "barrier": dist.barrier, "backward": loss.backward}
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                waits[where]()
            except RuntimeError as error:
                str(error)  # Python raises the interrupt when it next runs
        dist.destroy_process_group()
        return (tmp_path / "interrupted").touch()

    run(body, 2)


@pytest.mark.ranks(2)
def test_data_loader_workers_can_be_forked_between_calls():
    for batch in torch.utils.data.DataLoader(values(dist.get_rank(), (3, 10)), batch_size=3, num_workers=2):
        dist.all_reduce(batch)
    dist.barrier()
    assert_equal(batch, total((3, 10)))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"ALLSUM_SERVERS": ""}, r"ALLSUM_SERVERS is not set.*allsum run"),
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
