"""Ranks forked from this process, which spares each the seconds that importing torch takes."""

import gc
import multiprocessing
import pickle
import time
import traceback
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from typing import Any

from support.processes import HarnessError


class RankFailed(HarnessError):
    pass


def _run(body: Callable[[int], Any], rank: int, parent: Connection) -> None:
    try:
        outcome = body(rank)
    except BaseException:
        outcome = RankFailed(f"rank {rank}: {traceback.format_exc()}")
    # Not with send(), which would pass a tensor as shared memory that ends with this process.
    parent.send_bytes(pickle.dumps(outcome))


def fork_ranks(
    body: Callable[[int], Any], count: int, timeout: float = 300, doomed: Collection[int] = ()
) -> list[Any]:
    """Gives what `body(rank)` returned on each, or None for the `doomed`, which are not waited for."""
    context = multiprocessing.get_context("fork")
    gc.freeze()  # or each child's collector would touch, and so copy, every page of objects
    processes, waiting = [], {}
    results: list[Any] = [None] * count
    deadline = time.monotonic() + timeout
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_run, args=(body, rank, theirs))
            process.start()
            processes.append(process)
            theirs.close()
            if rank not in doomed:
                waiting[ours] = rank
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise RankFailed(f"ranks {sorted(waiting.values())} did not end within {timeout:g} s")
            pipe = next(pipe for pipe in waiting if pipe in ready)
            rank = waiting.pop(pipe)
            try:
                results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join()
                raise RankFailed(f"rank {rank} ended with status {processes[rank].exitcode}") from None
            if isinstance(results[rank], RankFailed):
                raise results[rank]
        return results
    finally:
        gc.unfreeze()
        for process in processes:
            process.kill()
            process.join()
