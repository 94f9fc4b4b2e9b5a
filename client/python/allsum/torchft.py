"""A process group for torchft, which `import allsum` leaves alone. docs/pytorch.md is the guide."""

from copy import copy
from datetime import timedelta
from typing import Any

try:
    from torchft.process_group import ProcessGroupWrapper
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "torchft":
        raise
    raise ModuleNotFoundError("allsum.torchft needs torchft: pip install torchft", name="torchft") from None

from torch import Tensor
from torch.distributed import DistBackendError

from allsum._backend import older_torch, own_reducer
from allsum._backend.backend import Collectives
from allsum._backend.errors import backend_error
from allsum._backend.join import Membership
from allsum._backend.quiet_work import QuietWork
from allsum._native import host_library

__all__ = ["ProcessGroupAllsum"]


class ProcessGroupAllsum(ProcessGroupWrapper):
    """Goes where torchft's ProcessGroupNCCL or ProcessGroupGloo would. Each quorum is a new allsum group.

    `timeout` is how long configuring or a call may go without progress. `allsum.counters` of this group
    gives the current quorum's traffic. For a call that falls back to NCCL, torch's own watchdog applies.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._collectives: Collectives | None = None
        self._error: Exception | None = None

    def getBackendName(self) -> str:
        return "torchft-allsum"

    def allreduce(self, tensors: list[Tensor], opts: object) -> QuietWork:
        """As with NCCL, only `errored` tells of a failure: torchft's DDP does not survive an exception."""
        work = None
        try:
            if not self._error:
                work = super().allreduce(tensors, opts)
        except DistBackendError as error:
            self._report(copy(error))
        return QuietWork(work, tensors, self._report)

    def abort(self, errored: bool = True) -> None:
        """Any thread may call it. Freeing may wait for the GPU, and is left to `configure` and `shutdown`."""
        if errored:
            self._report(backend_error("the process group was aborted"))
        super().abort(errored)

    def errored(self) -> Exception | None:
        """The manager asks before it commits a step, so a failure on the GPU need not end the process."""
        return (self._collectives and self._collectives.failure()) or self._error

    def shutdown(self) -> None:
        super().shutdown()
        collectives, self._collectives = self._collectives, None
        if collectives:
            collectives.shutdown()

    def _report(self, error: Exception) -> None:
        self._error = self._error or error

    def _create_pg(self, store: Any, rank: int, world_size: int) -> Any:
        self.shutdown()
        self._error = None
        host_library().allsum_report_generation()
        own_reducer.forget_others()
        # Torchft's global ranks come from digits in the replicas' names, and need not differ.
        ranks = range(world_size)
        membership = Membership(store, rank, ranks, self._timeout, "torchft", None, checks_results=True)
        self._collectives = older_torch.make_collectives(membership)
        return self._collectives._as_process_group(store, None)
