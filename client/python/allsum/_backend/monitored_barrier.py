"""The monitored barrier. Gloo's own would wait out the group's timeout to connect to a rank that is late."""

import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from allsum._backend.calls import PostedCall
from allsum._backend.errors import backend_error
from allsum._backend.gloo import GlooRoute
from allsum._backend.torch_call import TorchCall

_TAG = 2**31 - 1


def monitored_barrier(
    gloo: GlooRoute, rank: int, global_ranks: Sequence[int], seconds: float, wait_all_ranks: bool
) -> None:
    """The messages are Gloo's, for programs that read them."""

    def exchange(method: str) -> dict[int, PostedCall]:
        calls = {}
        for peer in [0] if rank else range(1, len(global_ranks)):
            note = [torch.zeros(1, device="cpu")]
            calls[peer] = gloo.transfer(TorchCall(method, method, [note, peer, _TAG], note, note), after=[])
        return calls

    def arrives(call: PostedCall) -> bool:
        with suppress(RuntimeError):
            return call.wait(deadline)
        return False

    if rank != 0:
        exchange("send")[0].wait()
        exchange("recv")[0].wait()
        return
    limit, deadline = f"{seconds * 1000:.0f} ms", time.monotonic() + seconds
    if seconds <= 0:
        raise backend_error(f"Rank 0 timed out in monitoredBarrier after {limit}")
    late = [peer for peer, call in exchange("recv").items() if not arrives(call)]
    if late:
        who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
        blamed = [global_ranks[peer] for peer in late]
        raise backend_error(f"{who} failed to pass monitoredBarrier in {limit}", blamed)
    for call in exchange("send").values():
        call.wait()
