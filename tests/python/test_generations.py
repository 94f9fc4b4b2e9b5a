"""allsum.Communicator when ranks go and come."""

import os
import secrets
import signal
import threading

import numpy as np
import pytest
from ranks import meet, wait_for
from test_communicator import assert_equal, on_ranks, values

import allsum
from support.forked import fork_ranks
from support.processes import PATIENCE, wait_until

SHAPE = (5000,)


def check_sum(comm, me, members):
    """`me` and `members` are numbers that processes keep through all generations."""
    assert (comm.rank, comm.world_size) == (members.index(me), len(members))
    data = values(me, SHAPE)
    call = comm.all_reduce(data)
    assert_equal(data, sum(values(member, SHAPE) for member in members))
    return call


@pytest.mark.parametrize(("lost", "shared_memory"), [(0, "0"), (1, "1")])
def test_survivors_shrink_and_old_calls_keep_their_outcomes(lost, shared_memory, tmp_path):
    def body(comm):
        me, left = comm.rank, [rank for rank in range(3) if rank != lost]
        assert comm.change == allsum.Change(0, (), 0, 0)
        good = check_sum(comm, me, [0, 1, 2])
        failed = None if me == lost else comm.all_reduce(values(me, SHAPE), async_op=True)
        meet(tmp_path, 3)
        if me == lost:
            os._exit(0)
        with pytest.raises(allsum.PeerLost):
            comm.barrier()
        sent = comm.counters().bytes_sent
        assert comm.shrink() == comm.change == allsum.Change(1, (lost,), 0, good.number)
        assert check_sum(comm, me, left).number == 1
        assert good.done() and (good.number, failed.number) == (1, 2)
        with pytest.raises(allsum.PeerLost) as caught:
            failed.wait()
        assert caught.value.ranks == (lost,)
        counters = comm.counters()
        assert (counters.local or counters.reducers)["all_reduce"].calls == 3
        assert counters.bytes_sent > sent > 0 or shared_memory == "1"

    on_ranks(body, doomed=[lost], ALLSUM_SHARED_MEMORY=shared_memory)


def test_an_excluded_rank_cannot_go_on(tmp_path):
    def body(comm):
        me = comm.rank
        meet(tmp_path, 3)
        if me == 0:
            comm.exclude([1])
        with pytest.raises(allsum.PeerLost):
            comm.barrier()
        if me == 1:
            with pytest.raises(allsum.PeerLost):
                comm.shrink()
            return
        assert comm.shrink().gone == (1,)
        check_sum(comm, me, [0, 2])

    on_ranks(body)


def test_another_thread_excludes_a_rank_that_regrouping_waits_for(tmp_path):
    def body(comm):
        if (me := comm.rank) == 2:
            return meet(tmp_path, 3)
        if me == 0:
            threading.Timer(0.2, comm.exclude, [[2]]).start()
        assert comm.regroup().gone == (2,)
        check_sum(comm, me, [0, 1])
        return meet(tmp_path, 3)

    on_ranks(body)


def test_a_party_joins_and_a_rank_leaves(tmp_path):
    job = secrets.token_hex(8)

    def body(me):
        if me < 2:
            comm = allsum.Communicator(rank=me, world_size=2, job=job, host_silence=PATIENCE)
            assert comm.regroup() is None
            comm.barrier()
            (tmp_path / "started").touch()
            wait_until("the joiners", comm.regroup)
            assert comm.change == allsum.Change(1, (), 2, 1)
        else:
            wait_for(tmp_path / "started")
            comm = allsum.Communicator.join(job=job, party="node", rank=me - 2, world_size=2)
            assert comm.change == allsum.Change(1, (), 2, 0)
        with comm:
            check_sum(comm, me, [0, 1, 2, 3])
            if me == 0:
                comm.leave()
                with pytest.raises(allsum.Error, match="closed"):
                    comm.regroup()
                return
            assert comm.regroup() == allsum.Change(2, (0,), 0, 1)
            check_sum(comm, me, [1, 2, 3])

    fork_ranks(body, 4)


def test_a_joiner_that_no_job_takes_in_times_out():
    def body(_):
        with pytest.raises(allsum.Error, match="no job named") as caught:
            allsum.Communicator.join(job=secrets.token_hex(8), join_timeout=0.3)
        assert caught.value.status == "timed out"

    fork_ranks(body, 1)


def test_ctrl_c_ends_a_change_and_the_others_go_on(tmp_path):
    def interrupt_the_wait():
        wait_until("the wait", lambda: any(each.name == "allsum-join" for each in threading.enumerate()))
        os.kill(os.getpid(), signal.SIGINT)

    def body(comm):
        me = comm.rank
        meet(tmp_path / "started", 3)
        if me == 1:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            wait_until("no other wait", lambda: threading.active_count() == 1)
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=interrupt_the_wait).start()
                comm.regroup()
            with pytest.raises(allsum.Error) as caught:
                comm.all_reduce(np.ones(1))
            assert caught.value.status == "aborted"
            comm.close()
            (tmp_path / "interrupted").touch()
            return
        wait_for(tmp_path / "interrupted")
        assert comm.regroup().gone == (1,)
        check_sum(comm, me, [0, 2])

    on_ranks(body)
