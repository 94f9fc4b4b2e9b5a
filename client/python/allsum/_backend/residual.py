"""What the int8 wire has rounded away from a gradient, to be sent with the next."""

import torch
from torch import Tensor

BLOCK = 32
_LARGEST_CODE = 127
_BELOW_BF16 = 0xFFFF  # the bits of an fp32 that a bf16 lacks
_SMALLEST_NORMAL = 0x00800000


def round_blocks(blocks: Tensor) -> Tensor:
    """Rounds finite rows of fp32 in place, to the bit as common/reduce/scalar.cpp does."""
    largest = torch.maximum(blocks.amax(1, keepdim=True), -blocks.amin(1, keepdim=True)).abs_()
    # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
    step = largest / torch.full_like(largest, _LARGEST_CODE)
    bits = (step.view(torch.int32) + _BELOW_BF16) & ~_BELOW_BF16
    scale = bits.clamp_(min=_SMALLEST_NORMAL).view(torch.float32)
    return blocks.mul_(scale.reciprocal()).round_().mul_(scale)


class Residual:
    """That of one run of values, which starts at a block's first."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._errors = torch.zeros((-(-count // BLOCK), BLOCK), dtype=torch.float32, device=device)
        # Whether the last result was finite. It stays on the device, so that the host never waits for a GPU.
        self.was_finite = torch.zeros((), dtype=torch.bool, device=device)

    def feed_into(self, values: Tensor) -> None:
        """Adds itself to `values`, and becomes what the wire will round away from that sum."""
        self.was_finite.zero_()
        blocks = torch.empty_like(self._errors)
        sent, padding = blocks.view(-1).tensor_split([values.numel()])
        sent.copy_(values)
        padding.zero_()
        # A block of zeros stays one: it is kept off the wire, and DDP ignores it if its parameter is unused.
        is_used = (blocks.amax(1, keepdim=True) != 0) | (blocks.amin(1, keepdim=True) != 0)
        torch.mul(self._errors.add_(blocks), is_used, out=blocks)
        values.copy_(sent)
        if values.dtype != sent.dtype:
            sent.copy_(values)  # the wire gets them as their own type has rounded them
        self._errors.sub_(round_blocks(blocks))

    def clear_if(self, condition: Tensor) -> None:
        self._errors.masked_fill_(condition, 0)

    def note_result(self, result: Tensor) -> None:
        self.was_finite.copy_(result.sum(dtype=torch.float32).isfinite())
