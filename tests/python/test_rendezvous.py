"""A group's name at the reducers, and ranks that disagree on who is in their group."""

import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from ranks import meet, run
from reference import assert_equal, values

from support.forked import fork_ranks
from support.processes import PATIENCE, wait_until


def init(store, rank, size, seconds=PATIENCE):
    store = dist.FileStore(str(store), -1)
    dist.init_process_group(
        "allsum", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds)
    )


def check_sum(own, seeds, group=None):
    tensor = values(own, (100,))
    dist.all_reduce(tensor, group=group)
    assert_equal(tensor, sum(values(seed, (100,)) for seed in seeds))


def test_two_jobs_with_the_same_variables_keep_their_own_sums(tmp_path):
    def body(index):
        """They start in turns: rank 0 of each, and then rank 1 of each."""
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29500", ALLSUM_JOB="same")
        rank, job = divmod(index, 2)
        time.sleep(0.1 * index)
        init(tmp_path / f"store-{job}", rank, 2)
        check_sum(index, [job, job + 2])
        dist.barrier()
        dist.destroy_process_group()

    fork_ranks(body, 4)


def test_a_restart_takes_nothing_from_what_earlier_attempts_left_in_the_store(tmp_path):
    def attempt(size, late, members):
        def body(rank):
            os.environ.update(RANK=str(rank), ALLSUM_JOB="same")
            time.sleep(0.3 * (rank == late))
            init(tmp_path / "store", rank, size)
            time.sleep(0.3 * (rank == late))
            group = dist.new_group(members)
            check_sum(rank, range(size))
            if rank in members:
                check_sum(rank, members, group)
            meet(tmp_path / f"done-{size}-{late}", size)
            return dist.group.WORLD._job

        return set(fork_ranks(body, size))

    names = [attempt(3, 0, [0, 1]), attempt(3, 1, [0, 1, 2]), attempt(2, 0, [0, 1]), attempt(3, 2, [1, 2])]
    assert len(set.union(*names)) == sum(map(len, names)) == 4


def test_ranks_that_keep_arriving_may_take_longer_in_all_than_the_timeout(tmp_path):
    def body(rank):
        os.environ["RANK"] = str(rank)
        meet(tmp_path / "started", 5)
        time.sleep(1.2 * rank)
        init(tmp_path / "store", rank, 5, seconds=4)
        check_sum(rank, range(5))
        meet(tmp_path / "done", 5)

    fork_ranks(body, 5)


@pytest.mark.ranks(4)
def test_ranks_that_disagree_on_their_group_are_told():
    rank = dist.get_rank()
    for lists in (
        [[0, 1, 2], [0, 1, 3], [0, 1, 2], [0, 1, 3]],
        [[0, 1], [0, 1, 2], [0, 1, 2], [0]],
        [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3], [1, 2, 3]],
        [[0, 1], [1, 2], [0, 2], [0]],
        [[0, 1], [0, 2], [0, 2], [0]],
    ):
        for late in (0, 2):
            time.sleep(0.1 * (rank == late))
            if rank in lists[rank]:
                with pytest.raises(
                    dist.DistBackendError, match=r"disagree on who is in their group: rank \d has"
                ):
                    dist.new_group(lists[rank])
            else:
                dist.new_group(lists[rank])
            check_sum(rank, range(4))


@pytest.mark.parametrize("backend", ["allsum", "gloo"])
def test_a_rank_that_the_others_left_out_of_their_group_is_told(backend, tmp_path):
    def body(rank):
        if rank < 2:
            check_sum(rank, [0, 1], dist.new_group([0, 1], backend="allsum"))
            (tmp_path / "summed").touch()
            return
        wait_until("the file 'summed'", (tmp_path / "summed").exists)
        with pytest.raises(dist.DistBackendError, match=r"rank 2 has ranks \[0-2\], and rank 0 has \[0, 1\]"):
            dist.new_group([0, 1, 2], timedelta(seconds=1), backend="allsum")

    run(body, 3, backend)


def test_ranks_that_disagree_on_the_world_size_are_told(tmp_path):
    def body(rank):
        with pytest.raises(dist.DistBackendError, match="disagree on who is in their group") as caught:
            init(tmp_path / "store", rank, 2 + rank)
        assert caught.value.ranks == (0, 1)

    fork_ranks(body, 2)
