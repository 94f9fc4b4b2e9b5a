"""How the flight recorder and the profiler learn that a call has ended."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C._distributed_c10d import WorkResult

from allsum._backend.calls import PostedCall
from allsum._handle import POLL_SECONDS

SUCCESS, COMM_ERROR = int(WorkResult.SUCCESS), int(WorkResult.COMM_ERROR)


class Outcome:
    def __init__(self) -> None:
        self.future = torch._C.Future([])
        self._lock = threading.RLock()
        self._is_set = False

    def set(self, result: int) -> None:
        """The first result holds. It returns once the future's callbacks have run, on whichever thread."""
        with self._lock:
            if not self._is_set:
                self._is_set = True
                self.future.set_result(result)

    def watch(self, calls: Sequence[PostedCall], check: Callable[[], None]) -> None:
        """`check` raises once the group has ended."""
        try:
            for call in calls:
                while not call.has_outcome(POLL_SECONDS):
                    check()
        except Exception:
            self.set(COMM_ERROR)
        else:
            self.set(SUCCESS)


def record_in_profiler(name: str, inputs: Sequence[Tensor], outcome: torch._C.Future) -> None:
    """Like Gloo's and NCCL's, this event lasts until the call has ended."""
    record, ended = torch.autograd._record_function_with_args_enter(name, *inputs), torch._C.Future([])
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)

    def end(_: object) -> None:
        # An event that ended on its own thread would count as the parent of all that began meanwhile.
        other = threading.Thread(target=ended.set_result, args=[None], name="allsum-profiler")
        other.start()
        other.join()

    outcome.add_done_callback(end)
