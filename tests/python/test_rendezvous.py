"""A group's name at the reducers, and ranks that disagree on who is in their group."""

import contextlib
import itertools
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import meet, wait_for
from reference import check_sum

from allsum._backend.backend import collectives_of
from allsum._backend.rendezvous import Rendezvous
from support.forked import fork_ranks
from support.processes import PATIENCE


def init(store, rank, size, seconds=PATIENCE):
    store = dist.FileStore(str(store), -1)
    dist.init_process_group(
        "allsum", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds)
    )


@contextlib.contextmanager
def after(others, own, step):
    """Starts the block once each of the others is waiting in its own rendezvous, or has finished it."""
    for other in others:
        wait_for(step.with_suffix(f".{other}"))
    arrived, sleep = step.with_suffix(f".{own}").touch, Rendezvous._sleep_or_time_out
    with mock.patch.object(
        Rendezvous, "_sleep_or_time_out", lambda *arguments: (arrived(), sleep(*arguments))
    ):
        yield
    arrived()


def one_late(late, rank, size, step):
    return after(set(range(size)) - {late} if rank == late else [], rank, step)


def test_two_jobs_with_the_same_variables_keep_their_own_sums(tmp_path):
    def body(index):
        """They start in turns: rank 0 of each, and then rank 1 of each."""
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29500", ALLSUM_JOB="same")
        rank, job = divmod(index, 2)
        with after(range(index), index, tmp_path / "init"):
            init(tmp_path / f"store-{job}", rank, 2)
        check_sum(index, [job, job + 2])
        dist.barrier()
        dist.destroy_process_group()

    fork_ranks(body, 4)


def test_a_restart_takes_nothing_from_what_earlier_attempts_left_in_the_store(tmp_path):
    def attempt(size, late, members):
        def body(rank):
            os.environ.update(RANK=str(rank), ALLSUM_JOB="same")
            with one_late(late, rank, size, tmp_path / f"init-{size}-{late}"):
                init(tmp_path / "store", rank, size)
            with one_late(late, rank, size, tmp_path / f"group-{size}-{late}"):
                group = dist.new_group(members)
            check_sum(rank, range(size))
            if rank in members:
                check_sum(rank, members, group)
            meet(tmp_path / f"done-{size}-{late}", size)
            return collectives_of(dist.group.WORLD)._joined.job

        return set(fork_ranks(body, size))

    names = [attempt(3, 0, [0, 1]), attempt(3, 1, [0, 1, 2]), attempt(2, 0, [0, 1]), attempt(3, 2, [1, 2])]
    assert len(set.union(*names)) == sum(map(len, names)) == 4


def test_ranks_that_keep_arriving_may_take_longer_in_all_than_the_timeout(tmp_path):
    def body(rank):
        os.environ["RANK"] = str(rank)
        meet(tmp_path / "started", 5)
        time.sleep(1.2 * rank)  # each gap is within the timeout, and their sum is not
        init(tmp_path / "store", rank, 5, seconds=4)
        check_sum(rank, range(5))
        meet(tmp_path / "done", 5)

    fork_ranks(body, 5)


@pytest.mark.ranks(4)
def test_ranks_that_disagree_on_their_group_are_told(rank, tmp_path):
    message = r"disagree on who is in their group: rank \d has"
    disagreements = [
        [[0, 1, 2], [0, 1, 3], [0, 1, 2], [0, 1, 3]],
        [[0, 1], [0, 1, 2], [0, 1, 2], [0]],
        [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3], [1, 2, 3]],
        [[0, 1], [1, 2], [0, 2], [0]],
        [[0, 1], [0, 2], [0, 2], [0]],
    ]
    for step, (lists, late) in enumerate(itertools.product(disagreements, (0, 2))):
        told = pytest.raises(dist.DistBackendError, match=message)
        with (
            one_late(late, rank, 4, tmp_path / str(step)),
            told if rank in lists[rank] else contextlib.nullcontext(),
        ):
            dist.new_group(lists[rank])
        check_sum(rank, range(4))


@pytest.mark.parametrize("backend", ["allsum", "gloo"])
@pytest.mark.ranks(3)
def test_a_rank_that_the_others_left_out_of_their_group_is_told(rank, backend, tmp_path):
    if rank < 2:
        check_sum(rank, [0, 1], dist.new_group([0, 1], backend="allsum"))
        (tmp_path / "summed").touch()
        return
    wait_for(tmp_path / "summed")
    with pytest.raises(dist.DistBackendError, match=r"rank 2 has ranks \[0-2\], and rank 0 has \[0, 1\]"):
        dist.new_group([0, 1, 2], timedelta(seconds=1), backend="allsum")


def test_ranks_that_disagree_on_the_world_size_are_told(tmp_path):
    def body(rank):
        with pytest.raises(dist.DistBackendError, match="disagree on who is in their group") as caught:
            init(tmp_path / "store", rank, 2 + rank)
        assert caught.value.ranks == (0, 1)

    fork_ranks(body, 2)
