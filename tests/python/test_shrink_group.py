"""dist.shrink_group. A process keeps its first rank as the seed of its values."""

import os
import re
import signal
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import meet, run, wait_for
from reference import assert_equal, check_sum, loss_of, mlp, values, weights_of
from test_hosts import on_hosts
from torch.nn.parallel import DistributedDataParallel

import allsum
from allsum._backend.backend import collectives_of
from support.forked import fork_ranks
from support.paths import REPOSITORY
from support.processes import PATIENCE, reserve_port

pytestmark = pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch has no shrink_group")
DEFAULT, ABORT = 0, 1


def check_routes(me, members, group=None):
    """Makes a call on the main communicator, one on the second, and one that falls back."""
    rank, size = members.index(me), len(members)
    assert (dist.get_rank(group), dist.get_world_size(group)) == (rank, size)
    check_sum(me, members, group)
    part, exchanged = torch.zeros(1, 5), torch.zeros(size, 5)
    dist.reduce_scatter_tensor(part, values(me, (size, 5)), group=group)
    assert_equal(part[0], sum(values(member, (size, 5)) for member in members)[rank])
    dist.all_to_all_single(exchanged, values(me, (size, 5)), group=group)
    assert_equal(exchanged, torch.stack([values(member, (size, 5))[rank] for member in members]))


def generation(group=None):
    """It is 0 for ranks that have met anew through the store."""
    return collectives_of(group or dist.group.WORLD)._router._communicators._main.change.generation


def lost_ranks(group=None):
    with pytest.raises(dist.DistBackendError) as caught:
        dist.barrier(group)
    return list(caught.value.ranks)


@pytest.mark.parametrize(
    ("fate", "flags"),
    [("dies", DEFAULT), ("dies unnoticed", ABORT), ("leaves", DEFAULT), ("idles", DEFAULT), ("stops", ABORT)],
)
def test_the_others_go_on(fate, flags, tmp_path):
    def body(me):
        check_routes(me, [0, 1, 2])
        if me == 1 and fate == "leaves":
            return dist.destroy_process_group()
        if me == 1 and fate == "idles":
            wait_for(tmp_path / "shrunk")
            assert lost_ranks()
            return None
        if fate not in ("leaves", "idles"):
            meet(tmp_path / "checked")
        if me == 1:
            os.kill(os.getpid(), signal.SIGSTOP if fate == "stops" else signal.SIGKILL)
        if fate == "dies":
            assert lost_ranks() == [1]
        if fate == "stops":
            stuck = dist.all_reduce(torch.ones(1), async_op=True)
            meet(tmp_path / "posted", 2)
        group = dist.shrink_group([1], shrink_flags=flags)
        (tmp_path / "shrunk").touch()
        if fate == "stops":
            with pytest.raises(dist.DistBackendError):
                stuck.wait()
        assert group is dist.group.WORLD and generation() == 1
        assert (dist.get_backend(), dist.get_process_group_ranks(group)) == ("allsum", [0, 1])
        check_routes(me, [0, 2])
        check_sum(me, [0, 2], dist.new_group())
        assert allsum.counters(group).reducers["reduce_scatter"].calls == 2
        return None

    run(body, 3, doomed=[] if fate in ("leaves", "idles") else [1])


def test_a_rank_that_waits_for_a_silent_one_is_told_whom_to_exclude(tmp_path):
    def body(me):
        dist.reduce_scatter_tensor(torch.zeros(1), torch.ones(3))
        meet(tmp_path / "connected")
        if me == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        work = dist.reduce_scatter_tensor(torch.zeros(1), torch.ones(3), async_op=True)
        meet(tmp_path / "posted", 2)
        with pytest.raises(dist.DistBackendError) as caught:
            work.wait(timedelta(seconds=0.05 if me == 1 else 0))
        assert caught.value.ranks == (() if me == 1 else (0,))
        dist.shrink_group([0])
        check_routes(me, [1, 2])

    run(body, 3, doomed=[0])


@pytest.mark.parametrize("ending", ["timeout", "abort"])
def test_a_group_that_has_ended_otherwise_meets_through_the_store(ending, tmp_path):
    def body(me):
        group = dist.new_group(timeout=timedelta(seconds=3) if ending == "timeout" else None)
        meet(tmp_path / "made")
        if me == 0:
            return
        if ending == "timeout":
            assert lost_ranks(group) == [0]
        else:
            group.abort()
        meet(tmp_path / "ended", 2)
        group = dist.shrink_group([0], group)
        assert generation(group) == 0
        check_routes(me, [1, 2], group)

    run(body, 3)


@pytest.mark.ranks(4)
def test_a_subgroup_shrinks_down_to_one_rank_and_keeps_its_global_ranks(rank):
    members = [1, 2, 3]
    group = dist.new_group(members)
    for excluded in (1, 0):
        if rank not in members:
            break
        dist.barrier(group)
        if rank == members.pop(excluded):
            dist.destroy_process_group(group)
            break
        group = dist.shrink_group([excluded], group)
        assert dist.get_process_group_ranks(group) == members
        check_routes(rank, members, group)
        shared = values(rank, (5,))
        dist.broadcast(shared, src=3, group=group)
        assert_equal(shared, values(3, (5,)))
    check_sum(rank, range(4))


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_a_further_loss_is_named_and_can_be_excluded_too(shared_memory, tmp_path):
    def body(me):
        meet(tmp_path)
        if me in (1, 3):
            os._exit(0)
        with pytest.raises(dist.DistBackendError, match=r"again with \[1, 3\]") as caught:
            dist.shrink_group([1])
        dist.shrink_group(list(caught.value.ranks))
        check_routes(me, [0, 2])

    run(body, 4, env={"ALLSUM_SHARED_MEMORY": shared_memory}, doomed=[1, 3])


def test_ddp_trains_on_after_rank_0_has_died_with_the_store(tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/pytorch.md").read_text(), re.S)
    (guides_step,), port = [snippet for snippet in snippets if "shrink_group" in snippet], reserve_port()

    def body(me):
        os.environ.update(RANK=str(me), WORLD_SIZE="3")
        store = dist.TCPStore("127.0.0.1", port, 3, is_master=me == 0, timeout=timedelta(seconds=PATIENCE))
        dist.init_process_group("allsum", store=store, rank=me, world_size=3)
        model = mlp()
        first_wrapper = DistributedDataParallel(model)
        names = {"dist": dist, "DistributedDataParallel": DistributedDataParallel, "ddp": first_wrapper}
        names["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(4):
            if (me, step) == (0, 1):
                os._exit(0)
            exec(guides_step, names := names | {"loss_of": partial(loss_of, rank=me, step=step)})
        check_routes(me, [1, 2])
        meet(tmp_path / "done", 2)
        return weights_of(model)

    _, first, second = fork_ranks(body, 3, 2 * PATIENCE, doomed=[0])
    assert_equal(first, second)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, ranks in ((0, [0, 1, 2]), (2, [1, 2]), (3, [1, 2])):
        optimizer.zero_grad()
        (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    torch.testing.assert_close(first, weights_of(model))


@pytest.mark.parametrize("placement", ["aaa", "abb", "aab"])
def test_with_no_pool_the_job_outlives_the_rank_that_started_a_reducer(placement, tmp_path):
    def body(me):
        dist.barrier()
        meet(tmp_path / "started")
        if me == 0:
            os._exit(0)
        dist.shrink_group(lost_ranks())
        check_routes(me, [1, 2])
        check_sum(me, [1, 2], dist.new_group())

    on_hosts(body, placement, tmp_path, doomed=[0], ALLSUM_SERVERS="")
