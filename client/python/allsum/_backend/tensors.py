"""Maps torch's types, operators and tensor layouts to what the library takes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from allsum._backend.errors import BadArgument, BadType
from allsum._elements import Element, copied_element, reduced_element

Copy = tuple[Tensor, Tensor]  # (to, from)

_OP_NAMES = {int(op): name for name, op in ReduceOp.RedOpType.__members__.items()}
_OPS = {"SUM": "sum", "PREMUL_SUM": "sum", "PRODUCT": "prod", "MAX": "max", "MIN": "min", "AVG": "avg"}
_BOOL_OPS = {"BOR": "max", "BAND": "min"}


class Unsupported(Exception):
    """The reducers cannot do this call. All ranks must decide alike, so it never depends on strides."""


def element_of(dtype: torch.dtype, reduce_op: Any) -> tuple[Element, Any]:
    """Also gives PREMUL_SUM's number or tensor. `reduce_op` is None for a call that only copies."""
    name = None if reduce_op is None else _OP_NAMES[int(reduce_op.op)]
    return _element_of(dtype, name), reduce_op.__getstate__()[1] if name == "PREMUL_SUM" else None


@functools.cache
def _element_of(dtype: torch.dtype, name: str | None) -> Element:
    type_name = str(dtype).removeprefix("torch.")
    if name is None:
        return copied_element(type_name)
    if dtype.is_complex and name not in ("SUM", "PREMUL_SUM", "AVG"):
        raise BadArgument(f"{name} is not defined for complex tensors")
    if name == "PREMUL_SUM" and not (dtype.is_floating_point or dtype.is_complex):
        raise BadType(f"PREMUL_SUM needs a floating-point tensor, not {dtype}")
    op = (_OPS | _BOOL_OPS if dtype == torch.bool else _OPS).get(name)
    element = reduced_element(type_name, op) if op else None
    if element is None:
        raise Unsupported(f"the reducers have no {name} of {dtype}")
    return element


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a strided array with its own storage, unlike a DTensor or a sparse tensor."""
    return (
        tensor.layout == torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def size_in_bytes(tensors: Sequence[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        is_sparse = tensor.is_sparse
        total += (
            tensor._indices().nbytes + tensor._values().nbytes
            if is_sparse
            else tensor.numel() * tensor.itemsize
        )
    return total


class Span(NamedTuple):
    """The addresses from a tensor's first element to past its last."""

    storage: int
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


def span_of(tensor: Tensor) -> Span:
    if tensor.numel() == 0:
        return Span(0, 0, 0)
    if tensor.is_contiguous():
        reach = tensor.nbytes
    else:
        dimensions = zip(tensor.shape, tensor.stride(), strict=True)
        reach = (1 + sum((size - 1) * stride for size, stride in dimensions)) * tensor.element_size()
    storage, offset = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
    if offset + reach > storage.nbytes():
        raise BadArgument("the tensor's storage has been freed or shrunk")
    base = storage.data_ptr()
    return Span(base, base + offset, base + offset + reach)


def overlapping_pairs(spans: Sequence[Span]) -> Iterator[tuple[int, int]]:
    """The indices of spans that overlap. It sorts first, since a coalesced call may have thousands."""
    earlier: list[int] = []
    for index in sorted(range(len(spans)), key=lambda at: spans[at].start):
        if spans[index].start < spans[index].end:
            earlier = [other for other in earlier if spans[other].overlaps(spans[index])]
            yield from ((other, index) for other in earlier)
            earlier.append(index)


def check_writable(tensor: Tensor) -> None:
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() > 0 and any(stride == 0 and size > 1 for size, stride in dimensions):
        raise BadArgument("cannot write to an expanded tensor, whose elements share memory; clone it")


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values in order, so that the library can use it as it is."""
    return bool(
        tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.data_ptr() % tensor.element_size() == 0
    )


def plain_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def plain_copy(tensor: Tensor) -> Tensor:
    return plain_like(tensor).copy_(tensor.detach())


def copy_all(copies: Sequence[Copy]) -> None:
    """Autograd must not notice, as it does not when a backend writes to a contiguous tensor."""
    if copies:
        # `data` has a version counter of its own. Only inference mode may write to inference tensors.
        with torch.inference_mode():
            for target, source in copies:
                target.data.copy_(source)
