"""A work that reports its failure instead of raising it."""

from collections.abc import Callable, Sequence
from copy import copy
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allsum._backend.uncompiled import uncompiled


@uncompiled
class QuietWork(dist.Work):
    def __init__(self, work: Any, outputs: Sequence[Tensor], report: Callable[[Exception], None]) -> None:
        """`work` is None for a call that could not be posted."""
        super().__init__()
        self._work, self._outputs, self._report = work, list(outputs), report

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            if self._work is not None:
                self._work.wait(timeout or timedelta(0))
        except RuntimeError as error:
            if timeout:
                raise  # the call may still be in flight
            self._report(copy(error))
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._work is None or bool(self._work.is_completed())

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        def finish(done: Any) -> list[Tensor]:
            try:
                done.wait()
            except RuntimeError as error:
                self._report(copy(error))
            return self._outputs

        if self._work is not None:
            return self._work.get_future().then(finish)
        future = torch.futures.Future(devices=[each.device for each in self._outputs[:1] if each.is_cuda])
        future.set_result(self._outputs)
        return future
