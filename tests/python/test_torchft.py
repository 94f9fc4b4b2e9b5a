"""allsum.torchft with the real torchft, all on loopback."""

import gc
import json
import os
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchft
from ranks import meet, wait_for
from reference import MLP_BYTES, assert_equal, loss_of, mlp, values, weights_of
from test_hosts import own_reducers
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

import allsum
from allsum._backend import tasks
from allsum.torchft import ProcessGroupAllsum
from support.forked import fork_ranks
from support.processes import PATIENCE, reserve_port, wait_until

LIMIT = timedelta(seconds=PATIENCE)


def on_replicas(body, count, folder, doomed=()):
    """`body` gets its number, a group, and a function that configures that for a quorum of replicas."""
    port = reserve_port()

    def replica(me):
        os.environ.update(RANK=str(me), WORLD_SIZE=str(count - len(doomed)))
        store = dist.TCPStore("127.0.0.1", port, is_master=me == 0, timeout=LIMIT, wait_for_workers=False)
        group = ProcessGroupAllsum(LIMIT)

        def configure(quorum, members):
            group.configure(
                f"127.0.0.1:{store.port}/{quorum}", str(me), members.index(me), len(members), quorum
            )

        body(me, group, configure)
        meet(folder / "done")

    fork_ranks(replica, count, 2 * PATIENCE, doomed)


def check_sum(group, me, members):
    tensor = values(me, (100,))
    group.allreduce([tensor], dist.ReduceOp.SUM).get_future().wait()
    assert_equal(tensor, sum(values(member, (100,)) for member in members))
    assert (group.size(), group.errored()) == (len(members), None)


def test_replicas_train_through_a_death_and_heal_the_one_that_comes_back(tmp_path):
    """Process 0 is the first rank of the quorum, and dies in its third step. Process 3 takes its place."""
    lighthouse_port = reserve_port()

    def serve():
        lighthouse = LighthouseServer(
            f"127.0.0.1:{lighthouse_port}",
            2,
            join_timeout_ms=60_000,
            quorum_tick_ms=10,
            heartbeat_timeout_ms=2000,
        )
        (tmp_path / "serving").touch()
        meet(tmp_path / "done", 4)
        lighthouse.shutdown()

    def train(me):
        model, group = mlp(seed=0 if me < 3 else 1), ProcessGroupAllsum(LIMIT)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        wait_for(tmp_path / ("serving" if me < 3 else "two have trained"))
        manager = torchft.Manager(
            group,
            model.load_state_dict,
            model.state_dict,
            min_replica_size=2,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            lighthouse_addr=f"http://127.0.0.1:{lighthouse_port}",
            replica_id=f"replica{me % 3}",
            hostname="127.0.0.1",
            init_sync=False,
            checkpoint_transport=PGTransport(group, LIMIT, torch.device("cpu")),
        )
        ddp = torchft.DistributedDataParallel(manager, model)
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.1))
        if me < 3:
            meet(tmp_path / "started", 3)
        taken, failures = {}, 0  # the steps that this process's batch went into, and how many did
        while not (tmp_path / f"end before {manager.current_step()}").exists():
            assert manager.current_step() < 5000 and failures < 20
            optimizer.zero_grad()
            manager.wait_quorum()
            step = manager.current_step()
            if me == 0 and len(taken) == 2:
                (tmp_path / "taken").write_text(json.dumps(list(taken)))
                os.kill(os.getpid(), signal.SIGKILL)
            loss_of(ddp, me, step).backward()
            optimizer.step()
            if manager.current_step() == step:
                assert isinstance(group.errored(), dist.DistBackendError)
                failures += 1
            elif manager.is_participating():
                taken[step] = manager.num_participants()
                if failures and me < 3:
                    (tmp_path / "two have trained").touch()
                if me == 3 and len(taken) == 1:
                    (tmp_path / f"end before {step + 2}").touch()
        assert allsum.counters(group).reducers["all_reduce"].bytes >= MLP_BYTES
        assert set(allsum.counters().fallback) <= {"send", "recv"}
        meet(tmp_path / "done", 4)
        manager.shutdown()
        group.shutdown()
        return taken, failures, weights_of(model)

    def process(me):
        os.environ["RANK"] = str(me)
        return serve() if me == 4 else train(me)

    results = fork_ranks(process, 5, 2 * PATIENCE, doomed=[0])
    taken = {me: results[me][0] for me in (1, 2, 3)}
    taken[0] = json.loads((tmp_path / "taken").read_text())
    assert results[1][1] > 0 and 2 in taken[1].values() and list(taken[3].values()) == [3, 3]

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(max(taken[3]) + 1):
        members = [me for me in taken if step in taken[me]]
        optimizer.zero_grad()
        (sum(loss_of(model, me, step) for me in members) / len(members)).backward()
        optimizer.step()
    torch.testing.assert_close(results[1][2], weights_of(model))
    assert_equal([results[2][2], results[3][2]], [results[1][2]] * 2)


def test_a_failure_or_an_abort_is_told_until_the_next_quorum(tmp_path):
    def body(me, group, configure):
        assert group.errored() is None
        configure(1, [0, 1, 2])
        check_sum(group, me, [0, 1, 2])
        meet(tmp_path / "checked", 3)
        if me == 2:
            os._exit(0)
        wait_until("the loss", lambda: group._collectives._router._communicators._main._handle.failure())
        assert group.errored() is None  # every call has its result, so the step is good
        for _ in range(2):
            work = group.allreduce([tensor := torch.ones(1)], dist.ReduceOp.SUM)
            assert work.wait() and work.get_future().wait()[0] is tensor
        assert group.errored().ranks == (2,)
        with pytest.raises(dist.DistBackendError, match="rank 2"):
            group.recv([tensor], 1 - me, 0).wait()  # as of a checkpoint, which must not be loaded

        configure(2, [0, 1])
        check_sum(group, me, [0, 1])
        meet(tmp_path / "checked again")
        if me == 0:
            stuck = group.allreduce([torch.ones(1)], dist.ReduceOp.SUM)
            with pytest.raises(dist.DistBackendError, match="in flight"):
                stuck.wait(timedelta(seconds=0.01))
            threading.Thread(target=group.abort).start()
            stuck.get_future().wait()
            assert "aborted" in str(group.errored())
        meet(tmp_path / "aborted")
        configure(3 + me, [me])
        check_sum(group, me, [me])

    on_replicas(body, 3, tmp_path, doomed=[2])


def test_new_quorums_leave_no_thread_socket_or_reducer_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_LINGER_SECONDS", 0.05)
    monkeypatch.setenv("ALLSUM_SERVERS", "")

    def held():
        gc.collect()
        return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")]

    def body(me, group, configure):
        def use(quorums):
            for quorum in quorums:
                members = [0, 1] if quorum % 2 else [1, 0]
                configure(quorum, members)
                check_sum(group, me, members)
                passed = values(me, (5,))
                (group.recv if me else group.send)([passed], members.index(1 - me), 0).wait()
                assert_equal(passed, values(0, (5,)))
                meet(tmp_path / str(quorum))
            group.shutdown()

        use(range(2))
        before = held()
        use(range(2, 14))
        wait_until(f"no more than {before}", lambda: all(map(int.__le__, held(), before)))
        assert len(own_reducers()) == 1

    on_replicas(body, 2, tmp_path)


def test_only_its_own_module_needs_torchft(processes):
    program = "import sys; sys.modules['torchft'] = None; import allsum; print('ok'); import allsum.torchft"
    result = processes.run([sys.executable, "-c", program], status=1)
    assert result.out() == "ok\n" and "pip install torchft" in result.err()
