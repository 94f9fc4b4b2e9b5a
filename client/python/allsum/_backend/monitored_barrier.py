"""The monitored barrier. Gloo's own would wait out the group's timeout to connect to a rank that is late."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from allsum._backend.calls import PostedCall
from allsum._backend.errors import backend_error
from allsum._backend.gloo import GlooRoute
from allsum._backend.torch_call import TorchCall

_TAG = 2**31 - 1


def monitored_barrier(
    gloo: GlooRoute, rank: int, global_ranks: Sequence[int], seconds: float, wait_all_ranks: bool
) -> None:
    """Rank 0 hears from each rank, and tells it how many are late. Programs read Gloo's messages, so these
    have the same words.
    """

    def transfer(method: str, peer: int, note: Tensor) -> PostedCall | None:
        with suppress(RuntimeError):  # its connection has closed
            return gloo.transfer(TorchCall(method, method, [[note], peer, _TAG], [note], [note]), after=[])
        return None

    if rank != 0:
        late_count = _note(0)
        has_heard = _ends(transfer("send", 0, _note(0))) and _ends(transfer("recv", 0, late_count))
        if not has_heard or late_count:
            raise backend_error(
                f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting for "
                "send/recv from rank 0. The error on rank 0 names the rank at fault"
            )
        return
    limit, deadline = f"{seconds * 1000:.0f} ms", time.monotonic() + seconds
    if seconds <= 0:
        raise backend_error(f"Rank 0 timed out in monitoredBarrier after {limit}")
    arrivals = {peer: transfer("recv", peer, _note(0)) for peer in range(1, len(global_ranks))}
    late = [peer for peer, call in arrivals.items() if not _ends(call, deadline)]
    for peer in sorted(arrivals.keys() - late):
        _ends(transfer("send", peer, _note(len(late))))
    if late:
        who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
        raise backend_error(
            f"{who} failed to pass monitoredBarrier in {limit}", [global_ranks[peer] for peer in late]
        )


def _note(number: int) -> Tensor:
    return torch.tensor([number], device="cpu")


def _ends(call: PostedCall | None, deadline: float = math.inf) -> bool:
    with suppress(RuntimeError):
        return call is not None and call.wait(deadline)
    return False
