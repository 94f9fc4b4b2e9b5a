"""Ranks in a process group, forked from the test's process.

This also imports the modules that torch loads on first use, which every forked rank would otherwise pay for.
"""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch._inductor.compile_fx
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor

import allsum._backend.older_torch
from support.forked import fork_ranks
from support.processes import PATIENCE, wait_until

# A Gloo group ends the process if one of its own threads drops the last reference to it, as a hook's may.
_groups = []


# An older torch gives allsum the whole group, so that allsum runs Gloo for "cpu:gloo,cuda:allsum" too.
HAS_OWN_GROUP = allsum._backend.older_torch.IS_NEEDED
BACKENDS_WITH_FALLBACKS = ["allsum", *["cpu:gloo,cuda:allsum"] * HAS_OWN_GROUP]
# The dispatcher gives a backend a copy of a tensor that is negated lazily.
HAS_DISPATCHER = torch.__version__ >= "2.14"


def wait_for(file):
    """Waits for another rank to touch it."""
    wait_until(f"the file {file.name!r}", file.exists)


def meet(folder, ranks=None):
    """A barrier that needs no process group."""
    folder.mkdir(exist_ok=True)
    (folder / os.environ["RANK"]).touch()
    wait_until("all ranks", lambda: len(list(folder.iterdir())) >= (ranks or int(os.environ["WORLD_SIZE"])))


def run(body, count, backend="allsum", env=None, doomed=()):
    """Gives what `body(rank)` returns on each rank of a new process group."""
    with tempfile.TemporaryDirectory() as folder:

        def in_group(rank):
            os.environ.update(env or {}, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
            store = dist.FileStore(f"{folder}/store", count)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=count, timeout=timedelta(seconds=PATIENCE)
            )
            _groups.append(dist.group.WORLD)
            # A rank that aborts or dies would fail the creation of one that is slower.
            meet(Path(folder, "started"))
            result = body(rank)
            _groups.append(dist.group.WORLD)  # the body may have made another
            # Gloo lies under every group, and takes with it what another rank has yet to read.
            meet(Path(folder, "done"), count - len(doomed))
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return fork_ranks(in_group, count, 2 * PATIENCE, doomed)


def same_as_gloo(train, falls_back=False):
    """Runs `train` on both backends and compares what it returns. Gives rank 0's counters.

    Between two ranks a sum has only one order, so the results must be equal bit for bit.
    """
    ours = run(lambda rank: (train(rank), allsum.counters()), 2)
    theirs = run(train, 2, "gloo")
    torch.testing.assert_close([result for result, _ in ours], theirs, rtol=0, atol=0)
    counters = ours[0][1]
    assert counters.bytes_sent > 0 and counters.bytes_received > 0
    assert bool(counters.fallback) == falls_back, counters.fallback
    return counters
