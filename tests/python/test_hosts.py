"""Ranks that share hosts, and jobs with no pool. NCCL_HOSTID puts this machine's ranks on hosts."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import meet

import allsum
from support.forked import fork_ranks
from support.processes import wait_until

COUNT = 300_000


def on_hosts(body, placement, folder, doomed=(), **settings):
    """`placement` has a letter for each rank's host."""

    def in_group(rank):
        size = len(placement)
        os.environ.update(settings, NCCL_HOSTID=placement[rank], RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(ALLSUM_SHARED_MEMORY="1", ALLSUM_CHUNK="32K")
        dist.init_process_group(
            "allsum", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size
        )
        result = body(rank)
        meet(folder / "done", size - len(doomed))
        return result

    return fork_ranks(in_group, len(placement), 120, doomed)


def check_sum(rank, members, group=None):
    values = torch.arange(1, COUNT + 1) * (rank + 1)
    dist.all_reduce(values, group=group)
    assert values.equal(torch.arange(1, COUNT + 1) * sum(member + 1 for member in members))


def own_reducers():
    """This process's."""
    children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    return [int(pid) for pid in children if b"--own" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_with_no_pool_each_host_runs_one_reducer_for_all_groups(tmp_path):
    def body(rank):
        check_sum(rank, range(4))
        sent = allsum.counters().bytes_sent
        routes = []
        for members in ([0, 1], [2, 3], [0, 2], [1, 3]):
            group = dist.new_group(members)
            if rank in members:
                check_sum(rank, members, group)
                routes.append("local" if allsum.counters(group).local else "reducers")
        return sent, routes, own_reducers()

    sent, routes, started = zip(*on_hosts(body, "aabb", tmp_path, ALLSUM_SERVERS=""), strict=True)
    assert sent[0] + sent[1] == sent[2] + sent[3] == 8 * COUNT
    assert routes == (["local", "reducers"],) * 4
    assert [len(pids) for pids in started] == [1, 0, 1, 0]
    wait_until("the reducers to end", lambda: not any(is_alive(pid) for pids in started for pid in pids))


@pytest.mark.parametrize("has_pool", [True, False])
def test_one_host_sends_nothing(tmp_path, has_pool):
    def body(rank):
        check_sum(rank, range(3))
        parts = torch.zeros(2)
        dist.reduce_scatter_tensor(parts, torch.arange(6.0) + rank)
        assert parts.tolist() == [6 * rank + 3, 6 * rank + 6]
        return allsum.counters().bytes_sent, allsum.counters().reducers, len(own_reducers())

    results = on_hosts(body, "aaa", tmp_path, **({} if has_pool else {"ALLSUM_SERVERS": ""}))
    assert results == [(0, {}, 0 if has_pool else 1), (0, {}, 0), (0, {}, 0)]


def test_a_job_outlives_its_pool(tmp_path, processes):
    pool = processes.start_pool(2)

    def body(rank):
        check_sum(rank, range(3))
        for reducer in pool.reducers if rank == 0 else []:
            os.kill(reducer.popen.pid, signal.SIGKILL)
        check_sum(rank, range(3))
        wait_until("both failovers", lambda: allsum.counters().failovers == 2)
        check_sum(rank, range(3))

    on_hosts(body, "aab", tmp_path, **pool.env)


def test_a_job_on_several_hosts_ignores_the_private_pool(tmp_path, processes):
    pool = processes.start_pool(1, {"ALLSUM_TOKEN": "private-" + "1" * 32})
    private = {**pool.env, "ALLSUM_PRIVATE_POOL": pool.env["ALLSUM_SERVERS"]}
    on_hosts(lambda rank: check_sum(rank, range(3)), "abb", tmp_path, **private)
    assert "joined" not in pool.reducers[0].err()


def test_the_reducer_ends_after_sigkill_though_a_forked_child_lives_on(tmp_path):
    def body(rank):
        meet(tmp_path / "started")
        if rank == 0:
            (tmp_path / "reducer").write_text(str(own_reducers()[0]))
            if os.fork() == 0:
                os.closerange(0, 3)
                wait_until("the test to end", (tmp_path / "over").exists)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.barrier()
        dist.destroy_process_group()  # until then it stays at the reducer, in case it is to shrink
        reducer = int((tmp_path / "reducer").read_text())
        wait_until("the reducer to end", lambda: not is_alive(reducer))
        (tmp_path / "over").touch()

    on_hosts(body, "ab", tmp_path, doomed=[0], ALLSUM_SERVERS="")


def test_one_setting_turns_own_reducers_off(tmp_path):
    assert on_hosts(lambda rank: own_reducers(), "ab", tmp_path, ALLSUM_OWN_REDUCER="0") == [[], []]
