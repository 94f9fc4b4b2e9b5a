"""Gloo connects only when a call needs it, and only the ranks that the call involves."""

import os
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import meet, run, wait_for
from reference import assert_equal, check_sum, values

from support.forked import fork_ranks
from support.processes import PATIENCE, reserve_port, wait_until


def peers_connected(folder):
    """The other ranks with which this one shares a TCP connection."""
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError), socket.socket(fileno=os.dup(int(descriptor.name))) as connection:
            if connection.family == socket.AF_INET:
                links.append((connection.getsockname()[1], connection.getpeername()[1]))
    folder.mkdir(exist_ok=True)
    (folder / f"{dist.get_rank()}.txt").write_text("".join(f"[{own} {peer}]" for own, peer in links))
    meet(folder / "listed")
    texts = {int(file.stem): file.read_text() for file in folder.glob("*.txt")}
    return sorted(
        rank for rank, text in texts.items() if any(f"[{peer} {own}]" in text for own, peer in links)
    )


@pytest.mark.ranks(3)
def test_a_rank_connects_to_no_other_until_a_call_involves_both(rank, tmp_path):
    check_sum(rank, range(3))
    assert peers_connected(tmp_path / "at first") == []
    if rank:
        tensor = values(rank, (5,))
        dist.send(tensor, 2) if rank == 1 else dist.recv(tensor, 1)
        assert_equal(tensor, values(1, (5,)))
    assert peers_connected(tmp_path / "after a send") == ([3 - rank] if rank else [])
    dist.all_to_all_single(torch.empty(3), torch.ones(3))
    assert len(peers_connected(tmp_path / "at last")) == 2


@pytest.mark.ranks(4)
def test_a_ring_of_first_sends_does_not_block(rank):
    received = torch.empty(5)
    works = [dist.isend(values(rank, (5,)), (rank + 1) % 4), dist.irecv(received, (rank - 1) % 4)]
    assert all(work.wait() for work in works)
    assert_equal(received, values((rank - 1) % 4, (5,)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("receiver", range(3))
def test_a_receive_from_any_rank_needs_only_the_sender(rank, receiver):
    sender, tensor = (receiver + 1) % 3, values(rank, (5,))
    if rank == receiver:
        assert dist.recv(tensor) == sender
        assert_equal(tensor, values(sender, (5,)))
    elif rank == sender:
        dist.send(tensor, receiver)
    dist.barrier()


def test_a_first_send_works_after_the_stores_host_has_left(tmp_path):
    port = reserve_port()

    def body(rank):
        os.environ["RANK"] = str(rank)
        dist.init_process_group("allsum", f"tcp://127.0.0.1:{port}", timedelta(seconds=PATIENCE), 3, rank)
        meet(tmp_path / "started", 3)
        if rank == 0:
            dist.destroy_process_group()
            os._exit(0)
        wait_until("the store to be gone", lambda: socket.socket().connect_ex(("127.0.0.1", port)) != 0)
        tensor = values(rank, (5,))
        dist.send(tensor, 2) if rank == 1 else dist.recv(tensor, 1)
        assert_equal(tensor, values(1, (5,)))
        meet(tmp_path / "done", 2)

    fork_ranks(body, 3, doomed=[0])


@pytest.mark.parametrize("dead", [0, 1])
@pytest.mark.parametrize("call", ["send", "recv", "gather"])
def test_a_rank_that_died_before_gloo_connected_is_not_waited_for(dead, call):
    def body(rank):
        if rank == dead:
            os._exit(0)
        with pytest.raises(RuntimeError, match=f"rank {dead}|Connection (refused|reset|closed)"):
            if call == "gather":
                dist.gather(torch.ones(1), None, dead)
            else:
                getattr(dist, call)(torch.ones(1), dead)

    run(body, 2, doomed=[dead])


@pytest.mark.ranks(3)
def test_a_first_transfer_outlives_a_third_rank(rank, tmp_path):
    """Gloo draws which side listens, so there are several groups."""
    groups = [dist.new_group() for _ in range(6)]
    meet(tmp_path / "made")
    if rank == 2:
        dist.destroy_process_group()
        return (tmp_path / "left").touch()
    wait_for(tmp_path / "left")
    tensor = values(rank, (5,))
    for index, group in enumerate(groups):
        if rank == 0:
            receive = dist.irecv(tensor, 1, group)
            for _ in range(5):  # each asks the reducers about the peer
                assert not receive.is_completed()
                time.sleep(0.02)
            (tmp_path / str(index)).touch()
            receive.wait()
            dist.send(tensor, 1, group)
        else:
            wait_for(tmp_path / str(index))
            dist.send(tensor, 0, group)
            dist.recv(tensor, 0, group)
    return assert_equal(tensor, values(1, (5,)))


@pytest.mark.ranks(2)
def test_a_first_receive_ends_at_the_groups_timeout(rank):
    groups = [dist.new_group(timeout=timedelta(seconds=5)) for _ in range(2)]
    with pytest.raises(RuntimeError, match=r"Timed out waiting (5 s|5000ms)"):
        dist.recv(torch.ones(1), 1 - rank, groups[rank])


RESTARTING = """
import os, sys, time, torch, torch.distributed as dist

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for late in (None, 0, 1):
    time.sleep(0.5 * (rank == late))
    dist.init_process_group("allsum")
    received = torch.empty(2)
    dist.all_to_all_single(received, torch.arange(2.0) + 10 * rank)
    assert received.tolist() == [rank, 10 + rank]
    dist.barrier()
    if attempt == 0:
        os._exit(rank)
    dist.destroy_process_group()
os.write(1, b"three groups worked\\n")
"""


def test_gloo_takes_no_address_from_an_earlier_attempt_or_group(processes, tmp_path):
    (tmp_path / "train.py").write_text(RESTARTING)
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={reserve_port()}"]
    result = processes.run([sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "train.py"])
    assert result.out().count("three groups worked") == 2
