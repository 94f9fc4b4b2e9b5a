"""Reducers and ranks for the tests."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from forked import fork_ranks

import allsum

PATIENCE = 120
# A Gloo group ends the process if one of its own threads drops the last reference to it, as a hook's may.
_groups = []


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return value


def meet(folder, ranks=None):
    """A barrier that needs no process group."""
    folder.mkdir(exist_ok=True)
    (folder / os.environ["RANK"]).touch()
    wait_until(lambda: len(list(folder.iterdir())) >= (ranks or int(os.environ["WORLD_SIZE"])))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Pool(contextlib.ExitStack):
    def __init__(self, count):
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.pids = []
        self.servers = ",".join(self._start(index) for index in range(count))

    def _start(self, index):
        log = self._folder / str(index)
        command = [allsum.prefix() / "bin/allsum-server", "--listen", "127.0.0.1:0", "--threads", "1"]
        with log.open("w") as file:
            process = self.enter_context(subprocess.Popen(command, stderr=file))
        self.callback(process.kill)
        self.pids.append(process.pid)
        return wait_until(lambda: re.search(r"listening on (\S+)\s", log.read_text()))[1]


def run(body, count, backend="allsum", env=None, doomed=(), timeout=PATIENCE):
    """Gives what `body(rank)` returns on each rank of a new process group."""
    with tempfile.TemporaryDirectory() as folder:

        def in_group(rank):
            os.environ.update(env or {}, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
            store = dist.FileStore(f"{folder}/store", count)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=count, timeout=timedelta(seconds=timeout)
            )
            _groups.append(dist.group.WORLD)
            result = body(rank)
            _groups.append(dist.group.WORLD)  # the body may have made another
            # Gloo lies under every group, and takes with it what another rank has yet to read.
            meet(Path(folder, "done"), count - len(doomed))
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return fork_ranks(in_group, count, 2 * PATIENCE, doomed)


def same_as_gloo(train, count=2, **tolerance):
    """Runs `train` on both backends and compares what it returns. Gives rank 0's counters.

    Between two ranks a sum has only one order, so the results must be equal bit for bit.
    """
    ours = run(lambda rank: (train(rank), allsum.counters()), count)
    theirs = run(train, count, "gloo")
    torch.testing.assert_close([result for result, _ in ours], theirs, **{"rtol": 0, "atol": 0, **tolerance})
    counters = ours[0][1]
    assert counters.bytes_sent > 0 and counters.bytes_received > 0
    return counters
