"""A process group's communicators: creating them, posting calls, and ending them."""

import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from copy import copy
from ctypes import sizeof
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch.distributed import DistBackendError, default_pg_timeout

from allsum._backend.calls import HostCall, InFlight, PostedCall, cause_of
from allsum._backend.communicator import Communicator, HostCommunicator
from allsum._backend.cuda import CudaCommunicator, copy_on_current_stream, read_exit_on_failure
from allsum._backend.errors import backend_error
from allsum._backend.steps import Steps
from allsum._backend.tensors import Span
from allsum._counters import CounterSet, Route
from allsum._native import Failure, Options, Status

Made = TypeVar("Made", bound=Communicator)
_MAX_RANKS_IN_MESSAGE = 8


class Communicators:
    """Calls on one communicator run one after another. A reduce-scatter loads only the uplink and an
    all-gather only the downlink, so reduce-scatters get a second communicator, and the two run at once.
    All but the first communicator are made on first use.
    """

    def __init__(
        self,
        job: str,
        own_reducers: str,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        counter_set: CounterSet,
    ) -> None:
        self._job, self._rank, self._global_ranks = job, rank, list(global_ranks)
        self._own_reducers, self._counter_set = own_reducers, counter_set
        # A timeout of 0 makes the library read ALLSUM_TIMEOUT.
        leave_timeout = timeout == default_pg_timeout and os.environ.get("ALLSUM_TIMEOUT")
        self._timeout = 0 if leave_timeout else timeout.total_seconds()
        self._exit_on_failure = read_exit_on_failure()
        self._posting = threading.Lock()
        self._failure: Exception | None = None  # why it takes no more calls
        self._has_failed = self._has_ended = False
        self._by_name: dict[str, Communicator] = {}
        self._gpu: torch.device | None = None
        self.in_flight = InFlight()
        if len(global_ranks) > 1:
            self._main = self._keep("main", HostCommunicator(self._options("main"), self._explain))
            self._host_route: Route = "reducers" if self._main.uses_reducers() else "local"

    def run(
        self, steps: Steps, device: torch.device, uplink: bool, reads: Sequence[Span], writes: Sequence[Span]
    ) -> tuple[PostedCall, Route]:
        self.raise_if_ended()
        if device.type == "cuda" and len(self._global_ranks) > 1:
            if self._gpu not in (None, device):
                raise ValueError(f"allsum: a rank has one GPU in a group, here {self._gpu}, but got {device}")
            self._gpu = device
        with self._posting:
            try:
                call, route = self._post(steps, device, uplink)
                self.in_flight.add(call, reads, writes)
                return call, route
            except DistBackendError:
                raise
            except BaseException as error:
                # Some steps may be in flight, and nothing would keep their tensors alive.
                self.fail(f"a call was cut short by {error!r}")
                raise

    def barrier(self) -> tuple[PostedCall, Route]:
        self.raise_if_ended()
        if len(self._global_ranks) == 1:
            return PostedCall(), "local"
        with self._posting:
            call = HostCall(self._main, self._main.post_barrier())
            self.in_flight.add(call)
        return call, self._host_route

    def raise_if_ended(self) -> None:
        if self._failure:
            raise copy(self._failure)

    def synchronize_gpu(self) -> None:
        if self._gpu is not None:
            torch.cuda.current_stream(self._gpu).synchronize()

    def fail(self, reason: str) -> None:
        """Ends the group. With exit-on-failure, CUDA calls are left to finish or fail by themselves, since an
        abort would let their stream go on with a bad result.
        """
        self._failure = self._failure or backend_error(reason)
        for communicator in list(self._by_name.values()):
            if not (self._exit_on_failure and isinstance(communicator, CudaCommunicator)):
                communicator.abort()

    def abort(self, reason: str) -> None:
        """Ends the group at the program's request, which never ends the process."""
        # Before any abort, since one communicator's abort can come back through a peer as another's failure.
        self._exit_on_failure = False
        for communicator in list(self._by_name.values()):
            if isinstance(communicator, CudaCommunicator):
                communicator.set_exit_on_failure(False)
        self.fail(reason)

    def end(self, finish_calls: bool) -> None:
        """Lets calls in flight finish, unless the group has failed or a wait for one was given up."""
        if self._has_ended:
            return
        self._has_ended = True
        deadline = math.inf if finish_calls and not self._failure else 0
        finished = False
        try:
            finished = all(not call.abandoned and call.wait(deadline) for call in self.in_flight.calls())
        except RuntimeError:
            pass  # whoever waits for that call gets the error
        finally:
            if not finished:
                self.abort("the process group was destroyed with calls in flight")
            self.in_flight.calls()  # each call stores its outcome before its communicator is freed
            self._failure = self._failure or backend_error("the process group has been destroyed")
            if self._gpu is not None and self._has_failed:
                # A wait on the GPU does not block the host, and no later call is left to raise the failure.
                sys.stderr.write(f"{self._failure}; the last results on {self._gpu} may be wrong\n")

    def free(self) -> None:
        """This may wait for the whole GPU, and so for other groups' calls."""
        for communicator in list(self._by_name.values()):
            communicator.close()

    def _post(self, steps: Steps, device: torch.device, uplink: bool) -> tuple[PostedCall, Route]:
        if len(self._global_ranks) == 1:
            return _run_alone(steps, device), "local"
        if device.type == "cuda":
            return self._run_on_gpu(steps, device, uplink)
        return self._run_on_host(steps, uplink), self._host_route

    def _run_on_host(self, steps: Steps, uplink: bool) -> PostedCall:
        communicator, marker = self._main, None
        if uplink:
            # An empty copy of the call, the marker, goes on the main communicator, where the reducers compare
            # it with the other ranks' calls. Otherwise ranks that disagree would wait out the timeout.
            empty = replace(steps[0], source=None, target=None, count=0)
            marker = HostCall(self._main, self._main.post(empty))
            self.in_flight.add(marker)
            communicator = self._get("uplink", lambda options: HostCommunicator(options, self._explain))
        try:
            tickets = [communicator.post(step) for step in steps]
        except DistBackendError as error:
            raise cause_of(error, marker) from None
        return HostCall(communicator, tickets[-1], steps, marker)

    def _run_on_gpu(self, steps: Steps, device: torch.device, uplink: bool) -> tuple[PostedCall, Route]:
        def make(options: Options) -> CudaCommunicator:
            communicator = CudaCommunicator(options, device, self._explain)
            communicator.set_exit_on_failure(self._exit_on_failure)
            return communicator

        communicator = self._get("cuda-uplink" if uplink else "cuda", make)
        return communicator.run(steps), "reducers" if communicator.uses_reducers() else "local"

    def _get(self, name: str, make: Callable[[Options], Made]) -> Made:
        if name not in self._by_name:
            # Joining would wait out the timeout for a rank that has died. A barrier names it at once.
            HostCall(self._main, self._main.post_barrier()).wait()
            self._keep(name, make(self._options(name)))
        return cast(Made, self._by_name[name])

    def _keep(self, name: str, communicator: Made) -> Made:
        self._by_name[name] = communicator
        self._counter_set.add_wire(communicator.counters)
        return communicator

    def _options(self, name: str) -> Options:
        job = f"{self._job}/{name}".encode()
        size = len(self._global_ranks)
        return Options(
            sizeof(Options),
            self._rank,
            size,
            job=job,
            timeout_seconds=self._timeout,
            own_reducers=self._own_reducers.encode(),
        )

    def _explain(self, failure: Failure, ranks: list[int]) -> Exception:
        """The group keeps its first failure, unless a mismatch follows, and reports that from then on."""
        text = failure.message.decode(errors="replace")
        if failure.status == Status.INVALID_ARGUMENT:
            return ValueError(f"allsum: {text}")
        self._has_failed = True
        if not self._failure or failure.status == Status.MISMATCH:
            blamed = {rank: self._global_ranks[rank] for rank in ranks}
            if blamed and self._global_ranks != list(range(len(self._global_ranks))):
                notes = [f"rank {rank} of this group is global rank {blamed[rank]}" for rank in ranks]
                text += f" ({', '.join(notes[:_MAX_RANKS_IN_MESSAGE])})"
            reducer = failure.reducer and failure.reducer.decode(errors="replace")
            self._failure = backend_error(text, blamed.values(), reducer, failure.call)
        if failure.status == Status.MISMATCH:
            self.fail(text)  # the other communicators cannot see the mismatch
        return copy(self._failure)


def _run_alone(steps: Steps, device: torch.device) -> PostedCall:
    """In a group of one rank, every collective is a copy."""
    copies = [
        (step.target, step.source.view(step.target.shape))
        for step in steps
        if step.source is not None and step.target is not None and step.source is not step.target
    ]
    return copy_on_current_stream([*copies, *steps.copies], device)
