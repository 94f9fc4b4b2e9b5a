"""One call as torch makes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from allsum._backend.steps import Part
from allsum._backend.tensors import Span, is_dense, size_in_bytes, span_of


@dataclass
class TorchCall:
    collective: str  # as the counters name it
    method: str  # of torch's ProcessGroup
    arguments: Sequence[Any]  # for that method. The first holds the outputs, if there are any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    parts: Sequence[Part] = ()  # empty if the reducers have no such collective

    def is_collective(self) -> bool:
        return self.collective not in ("send", "recv")

    def is_async(self) -> bool:
        return bool(getattr(self.arguments[-1], "asyncOp", True))

    def size(self) -> int:
        size = size_in_bytes(self.outputs)
        return size if self.inputs is self.outputs else max(size, size_in_bytes(self.inputs))

    def spans(self) -> tuple[list[Span], list[Span]]:
        """The memory that it only reads, and that it writes."""
        return [] if self.inputs is self.outputs else _spans(self.inputs), _spans(self.outputs)


def _spans(tensors: Sequence[Tensor]) -> list[Span]:
    return [span_of(tensor) for tensor in tensors if is_dense(tensor)]
