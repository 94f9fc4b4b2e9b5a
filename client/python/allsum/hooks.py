"""A DDP hook for the int8 wire, which `import allsum` leaves alone. docs/pytorch.md is the guide."""

from contextlib import nullcontext
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allsum._backend.backend import Collectives, collectives_of
from allsum._backend.host_share import HostShare
from allsum._backend.residual import Residual
from allsum._backend.wires import on_wire

__all__ = ["ErrorFeedback", "error_feedback_hook"]

_ROUNDED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_Layout = tuple[int, ...]  # the ids of a bucket's parameters


class ErrorFeedback:
    """The state of `error_feedback_hook` for one DDP model. `process_group` must be allsum's, and None
    stands for the default group.

    The hook takes the int8 wire whatever ALLSUM_WIRE says, and at any size. fp64 and sparse gradients are
    averaged exactly, and so is a job on one host. Only what a host sends is fed back, not the reducer's
    rounding of the sum, nor a host's rounding of its own to bf16 or fp16. To know what it sends, a host's
    ranks first all-reduce each bucket among themselves.

    Checkpoints do not hold the residuals. Those of the first step are dropped, and so are those of a step
    with Inf or NaN. The hook cannot be captured in a CUDA graph, and has not run on a GPU.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        self._reset(process_group)
        if self.process_group is None:
            raise ValueError("allsum: ErrorFeedback needs a process group; call init_process_group first")
        self._collectives()

    # DDP holds its hook's state, and programs copy and pickle DDP. A process group allows neither.
    def __getstate__(self) -> dict[str, None]:
        return {"process_group": None}

    def __setstate__(self, state: dict[str, None]) -> None:
        self._reset(**state)

    def _reset(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = dist.group.WORLD if process_group is None else process_group
        self._share: HostShare | None = None
        self._stream: Any = None
        # DDP lays out its buckets afresh after the first step. A residual that a step leaves out is dropped.
        self._of_last_step: dict[_Layout, Residual] = {}
        self._of_this_step: dict[_Layout, Residual] = {}
        self._last_index = -1

    def _collectives(self, device_type: str | None = None) -> Collectives:
        if found := collectives_of(self.process_group, device_type):
            return found
        raise TypeError(
            f"allsum: ErrorFeedback needs a group whose backend for {device_type or 'the'} gradients is "
            'allsum; give it dist.new_group(backend="allsum"), on the ranks of that group'
        )

    def _average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        values = bucket.buffer()
        if values.is_sparse or values.dtype not in _ROUNDED_TYPES:
            return self._sum(values.div_(self.process_group.size()), None, None)
        if self._share is None:
            self._share = HostShare(self._collectives(values.device.type), values.device)
        with self._beside_backward(values.device):
            share = self._share.take(values.div_(self.process_group.size()))
            residual = self._residual_for(bucket, share) if self._share.crosses_wire else None
            if residual:
                residual.feed_into(share)
            return self._sum(values, "int8", residual)

    def _beside_backward(self, device: torch.device) -> Any:
        """On a GPU, the backward pass need not wait for the host's other ranks or for the rounding."""
        if device.type != "cuda":
            return nullcontext()
        if self._stream is None:
            self._stream = torch.cuda.Stream(device, priority=-1)  # as CudaCommunicator's, for its reason
        self._stream.wait_stream(torch.cuda.current_stream(device))
        return torch.cuda.stream(self._stream)

    def _residual_for(self, bucket: dist.GradBucket, share: Tensor) -> Residual:
        if bucket.index() <= self._last_index:
            self._start_step()
        self._last_index, layout = bucket.index(), tuple(map(id, bucket.parameters()))
        residual = self._of_last_step.pop(layout, None) or Residual(share.numel(), share.device)
        self._of_this_step[layout] = residual
        return residual

    def _start_step(self) -> None:
        self._of_last_step, self._of_this_step = self._of_this_step, {}
        residuals = self._of_last_step.values()
        # A program skips a step with Inf or NaN. Its finite values may be huge too, so none is carried on.
        overflowed = ~torch.stack([residual.was_finite for residual in residuals]).all()
        for residual in residuals:
            residual.clear_if(overflowed)

    def _sum(self, values: Tensor, wire: str | None, residual: Residual | None) -> Future[Tensor]:
        def finish(summed: Future[list[Tensor]]) -> Tensor:
            result = summed.value()[0]
            if residual:
                residual.note_result(result)
            return result

        try:
            with on_wire(wire):
                work = dist.all_reduce(values, group=self.process_group, async_op=True)
        except dist.DistBackendError as error:
            # Raising would end this rank's backward pass, while its host's others wait at the next bucket.
            return _failed(copy(error))
        return work.get_future().then(finish)


def error_feedback_hook(state: ErrorFeedback, bucket: dist.GradBucket) -> Future[Tensor]:
    """Averages gradients on the int8 wire, and adds what that rounds away to the next step's."""
    return state._average(bucket)


def _failed(error: Exception) -> Future[Tensor]:
    """In an older torch, only an exception in a callback fails a future in a way that DDP sees."""
    future = Future()
    future.set_exception(error)
    return future.then(lambda done: done.wait())
