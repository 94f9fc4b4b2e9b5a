"""A process group's communicators: creating them, posting calls, and ending them."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch.distributed import DistBackendError, default_pg_timeout

from allsum._backend.calls import HostCall, InFlight, PostedCall, cause_of
from allsum._backend.cuda import CudaCommunicator, StreamCall, copy_on_current_stream, read_exit_on_failure
from allsum._backend.errors import BadArgument, backend_error
from allsum._backend.host_communicator import HostCommunicator
from allsum._backend.rendezvous import launch_of
from allsum._backend.sequencer import Sequencer
from allsum._backend.steps import Step, Steps
from allsum._backend.survivors import Survivors
from allsum._communicator import make_options
from allsum._counters import CounterSet, Route
from allsum._errors import Error
from allsum._native import DTYPES, OPS

Result = TypeVar("Result")
_MAX_RANKS_IN_MESSAGE = 8
# How long a planned shrink lets slower ranks finish the last call, which excluding any rank could fail.
_SHRINK_GRACE_SECONDS = 1.0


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
        may_exit: bool,
        main: HostCommunicator | None = None,  # given for a group that has shrunk
    ) -> None:
        self._job, self._global_ranks, self._counter_set = job, list(global_ranks), counter_set
        leaves_timeout = timeout == default_pg_timeout and os.environ.get("ALLSUM_TIMEOUT")
        self._options: dict[str, Any] = {
            "rank": rank,
            "world_size": len(global_ranks),
            "timeout": None if leaves_timeout else timeout.total_seconds() or None,
            "own_reducers": own_reducers,
            "launch": launch_of(job),
        }
        # Otherwise the library's own numbers are right, and stay so when the default group shrinks.
        if self._global_ranks != list(range(len(global_ranks))):
            self._options["global_rank"] = global_ranks[rank]
        self._is_alone = len(global_ranks) == 1
        self._exit_on_failure = may_exit and read_exit_on_failure()
        self._posting = threading.Lock()
        self._failure: Exception | None = None  # why it takes no more calls
        self._has_failed = self._has_ended = False
        self._on_host: dict[str, HostCommunicator] = {}
        self._on_gpu: dict[str, CudaCommunicator] = {}
        self._gpu: torch.device | None = None
        self.in_flight, self.sequencer = InFlight(), Sequencer()
        self.host_route: Route = "local"
        self.hosts = 1  # that send CPU tensors. Ranks that cannot share memory count as a host each
        self._survivors: Survivors | None = None
        if main:
            main.explain, self._on_host["main"] = self._explain, main
        if not self._is_alone:
            self._main = main or self._connect_host("main")
            self.host_route, self.hosts = self._main._handle.route, self._main._handle.hosts
            self._survivors = Survivors(self._main, self._global_ranks)

    def run_on_host(self, steps: Steps, after: Sequence[PostedCall], is_scatter: bool) -> PostedCall:
        def start() -> PostedCall:
            self.raise_if_ended()
            steps.read_inputs()
            if self._is_alone:
                return _run_alone(steps, torch.device("cpu"))
            return self._post_whole(self._post_on_uplink if is_scatter else self._post_on_main, steps)

        self.raise_if_ended()
        connects = is_scatter and not self._is_alone and "uplink" not in self._on_host
        return self.sequencer.run(start, after, may_block=connects)

    def run_on_gpu(
        self, make_steps: Callable[[], Steps], device: torch.device, is_scatter: bool, is_async: bool
    ) -> tuple[PostedCall, Route]:
        self.raise_if_ended()
        if self._is_alone:
            steps = make_steps()
            steps.read_inputs()
            return _run_alone(steps, device), "local"
        if self._gpu not in (None, device):
            raise BadArgument(f"a rank has one GPU in a group, here {self._gpu}, but got {device}")
        self._gpu = device
        if "cuda" not in self._on_gpu:
            make_steps()  # a bad argument is to raise before any rank waits for this one
            # Joining would wait out the timeout for a rank that has died. A barrier names it at once.
            self._post_whole(lambda: self.sequencer.run(self.post_barrier).wait())
            self._post_whole(self._connect_gpu, "cuda", device)
        communicator = self._on_gpu["cuda"]
        if is_scatter and communicator.route == "reducers":
            if "cuda-uplink" not in self._on_gpu:
                make_steps()
                if self._post_whole(self._all_may_block, not is_async):
                    self._post_whole(self._connect_gpu, "cuda-uplink", device)
            communicator = self._on_gpu.get("cuda-uplink", communicator)
        steps = communicator.prepare(make_steps)
        return self._post_whole(self._post_on_gpu, communicator, steps), communicator.route

    def barrier(self, nccl_gpu: torch.device | None) -> PostedCall:
        """This rank arrives once the GPU has done what its current stream holds."""
        self.raise_if_ended()
        gpu = self._gpu or nccl_gpu
        after = [] if gpu is None else [StreamCall(torch.cuda.current_stream(gpu))]
        return self.sequencer.run(self.post_barrier, after)

    def post_barrier(self) -> PostedCall:
        """For a call that the sequencer is starting."""
        self.raise_if_ended()
        if self._is_alone:
            return PostedCall()
        with self._posting:
            return HostCall(self._main._post("barrier"))

    def raise_if_ended(self) -> None:
        if self._failure:
            raise copy(self._failure)

    def raise_if_lost(self, rank: int | None) -> None:
        """Raises if the reducers have seen `rank` die, or the group has ended here."""
        self.raise_if_ended()
        if (error := self._main._handle.failure()) and rank in error.ranks:
            raise self._explain(error)

    def failure(self) -> Exception | None:
        """Why the group has ended, if it has. It first waits for the GPU's current stream, so that with None
        every result that the stream has used is good.
        """
        if self._gpu is not None:
            torch.cuda.current_stream(self._gpu).synchronize()
        for call in self.in_flight.calls():
            call.has_ended()  # a call that has failed tells the group
        return copy(self._failure)

    def fail(self, reason: str) -> None:
        """Ends the group. With exit-on-failure, CUDA calls are left to finish or fail by themselves, since an
        abort would let their stream go on with a bad result.
        """
        self._failure = self._failure or backend_error(reason)
        for on_host in list(self._on_host.values()):
            on_host.abort()
        for on_gpu in [] if self._exit_on_failure else list(self._on_gpu.values()):
            on_gpu.abort()

    def abort(self, reason: str) -> None:
        """Ends the group at the program's request, which never ends the process."""
        # Before any abort, since one communicator's abort can come back through a peer as another's failure.
        self._keep_the_process()
        self.fail(reason)

    def exclude(self, ranks: Collection[int], finish_calls: bool) -> Survivors:
        """Ends the group on every rank, for a shrink. Nothing is aborted, since a rank that has yet to learn
        who is lost would blame this one.
        """
        assert self._survivors
        with suppress(RuntimeError, ValueError):  # whoever waits for that call gets the error
            if finish_calls and not self._failure and self._finish_calls(math.inf):
                deadline = time.monotonic() + _SHRINK_GRACE_SECONDS
                while not self._main._handle.failure() and time.monotonic() < deadline:
                    time.sleep(0.005)
        self._keep_the_process()
        self._failure = self._failure or backend_error("the process group has been replaced by a smaller one")
        for on_host in list(self._on_host.values()):
            if not on_host._is_aborted:
                on_host.exclude(ranks)
        return self._survivors

    def end(self, finish_calls: bool) -> None:
        """Lets calls in flight finish, unless the group has failed or a wait for one was given up."""
        if self._has_ended:
            return
        self._has_ended = True
        deadline = math.inf if finish_calls and not self._failure else 0
        finished = False
        try:
            finished = self._finish_calls(deadline)
        except (RuntimeError, ValueError):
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
        if self._survivors:
            self._survivors.close()
        for on_host in list(self._on_host.values()):
            on_host.close()
        for on_gpu in list(self._on_gpu.values()):
            on_gpu.close()

    def _finish_calls(self, deadline: float) -> bool:
        return all(not call.abandoned and call.wait(deadline) for call in self.in_flight.calls())

    def _keep_the_process(self) -> None:
        self._exit_on_failure = False
        for communicator in list(self._on_gpu.values()):
            communicator.set_exit_on_failure(False)

    def _post_whole(self, post: Callable[..., Result], *arguments: object) -> Result:
        """A call that is only partly posted, as after Ctrl-C, puts this rank out of step."""
        try:
            return post(*arguments)
        except DistBackendError:
            raise
        except BaseException as error:
            self.fail(f"a call was cut short by {error!r}")
            raise

    def _post_on_main(self, steps: Steps) -> PostedCall:
        with self._posting:
            return HostCall(self._main.post(steps), steps)

    def _post_on_uplink(self, steps: Steps) -> PostedCall:
        # An empty copy of the call, the marker, goes on the main communicator, where the reducers compare it
        # with the other ranks' calls. Otherwise ranks that disagree would wait out the timeout.
        with self._posting:
            marker = HostCall(self._main.post([replace(steps[0], source=None, target=None, count=0)]))
        if "uplink" not in self._on_host:
            self.post_barrier().wait()  # joining would wait out the timeout for a rank that has died
            self._connect_host("uplink")
        try:
            with self._posting:
                return HostCall(self._on_host["uplink"].post(steps), steps, marker)
        except DistBackendError as error:
            raise cause_of(error, marker) from None

    def _post_on_gpu(self, communicator: CudaCommunicator, steps: Steps) -> PostedCall:
        with self._posting:
            return communicator.run(steps)

    def _all_may_block(self, may_block: bool) -> bool:
        """Making a communicator on the GPU holds up the caller, since NCCL may deadlock if other calls go
        on meanwhile. So it waits for a reduce-scatter that no rank has made with async_op.
        """
        vote = torch.tensor([may_block], dtype=torch.uint8, device="cpu")
        step = Step("allreduce", vote, vote, 1, DTYPES["uint8"].number, OPS["min"], 0)

        def start() -> PostedCall:
            with self._posting:
                return HostCall(self._main.post([step]))

        call = self.sequencer.run(start)
        self.in_flight.add(call)
        return may_block and call.wait() and bool(vote)

    def _connect_host(self, name: str) -> HostCommunicator:
        job = f"{self._job}/{name}"
        communicator = HostCommunicator(self._explain, self._counter_set, job=job, **self._options)
        self._on_host[name] = communicator
        if self._failure:  # the group ended during the join
            communicator.abort()
            communicator.close()
        return communicator

    def _connect_gpu(self, name: str, device: torch.device) -> None:
        options = make_options(job=f"{self._job}/{name}", **self._options)
        self._on_gpu[name] = communicator = CudaCommunicator(options, device, self._explain)
        communicator.set_exit_on_failure(self._exit_on_failure)
        self._counter_set.add_wire(communicator.counters)

    def _explain(self, error: Error) -> Exception:
        """The group keeps its first failure, unless a mismatch follows, and reports that from then on."""
        self._has_failed = True
        text, is_mismatch = str(error), error.status == "mismatch"
        if error.status == "timed out":
            text = f"the group's timeout ran out: {text}"
        if not self._failure or is_mismatch:
            blamed = {rank: self._global_ranks[rank] for rank in error.ranks}
            if blamed and self._global_ranks != list(range(len(self._global_ranks))):
                notes = [f"rank {rank} of this group is global rank {blamed[rank]}" for rank in error.ranks]
                text += f" ({', '.join(notes[:_MAX_RANKS_IN_MESSAGE])})"
            self._failure = backend_error(text, blamed.values(), error.reducer, error.call)
        if is_mismatch:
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
