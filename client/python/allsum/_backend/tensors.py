"""Maps torch's types, operators and tensor layouts to what the library takes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

SUM, PROD, MAX, MIN, AVG = range(5)
UINT8 = 1

Copy = tuple[Tensor, Tensor]  # (to, from)

_DTYPES = {
    torch.int8: 0,
    torch.uint8: UINT8,
    torch.int32: 2,
    torch.uint32: 3,
    torch.int64: 4,
    torch.uint64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
    torch.float8_e4m3fn: 10,
    torch.float8_e5m2: 11,
}
_OPS = {"SUM": SUM, "PREMUL_SUM": SUM, "PRODUCT": PROD, "MAX": MAX, "MIN": MIN, "AVG": AVG}
# A bool must stay 0 or 1, so "or" is a maximum and "and" a minimum.
_BOOL_OPS = {"SUM": MAX, "MAX": MAX, "BOR": MAX, "PRODUCT": MIN, "MIN": MIN, "BAND": MIN}


class Unsupported(Exception):
    """The reducers cannot do this call. All ranks must decide alike, so it never depends on strides."""


class Element(NamedTuple):
    """How the library is to read and combine a tensor's memory."""

    dtype: int
    size: int
    op: int = SUM
    factor: Any = None  # PREMUL_SUM's number or tensor


def copied_element(dtype: torch.dtype) -> Element:
    # Passing the real type, if the library has it, lets the reducers notice ranks that disagree on it.
    if dtype in _DTYPES and dtype.itemsize > 1:
        return Element(_DTYPES[dtype], dtype.itemsize)
    return Element(UINT8, 1)


def reduced_element(dtype: torch.dtype, reduce_op: Any) -> Element:
    name = getattr(reduce_op, "op", reduce_op).name
    if dtype == torch.bool and name in _BOOL_OPS:
        return Element(UINT8, 1, _BOOL_OPS[name])
    if dtype.is_complex:
        if name not in ("SUM", "PREMUL_SUM", "AVG"):
            raise ValueError(f"allsum: {name} is not defined for complex tensors")
        dtype = dtype.to_real()
    if dtype not in _DTYPES or name not in _OPS:
        raise Unsupported(f"the reducers have no {name} of {dtype}")
    if name == "PREMUL_SUM" and not dtype.is_floating_point:
        raise TypeError(f"allsum: PREMUL_SUM needs a floating-point tensor, not {dtype}")
    factor = reduce_op.__getstate__()[1] if name == "PREMUL_SUM" else None
    return Element(_DTYPES[dtype], dtype.itemsize, _OPS[name], factor)


def unwrapped(tensor: Tensor) -> Tensor:
    """A functional collective's result may still be in its wrapper on some ranks and not on others."""
    trigger_wait = getattr(tensor, "trigger_wait", None)
    return trigger_wait() if trigger_wait else tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a strided array with its own storage, unlike a DTensor or a sparse tensor."""
    return (
        tensor.layout == torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def size_in_bytes(tensors: Sequence[Tensor]) -> int:
    def size(tensor: Tensor) -> int:
        if tensor.is_sparse:
            return size(tensor._indices()) + size(tensor._values())
        return int(tensor.numel() * tensor.element_size())

    return sum(map(size, tensors))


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
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = tensor.untyped_storage()
    if (tensor.storage_offset() + reach) * tensor.element_size() > storage.nbytes():
        raise ValueError("allsum: the tensor's storage has been freed or shrunk")
    start = tensor.data_ptr()
    return Span(storage.data_ptr(), start, start + reach * tensor.element_size())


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
        raise ValueError("allsum: cannot write to an expanded tensor, whose elements share memory; clone it")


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


def copy_back(copies: Sequence[Copy]) -> None:
    if copies:
        # Grad mode is per thread, and the targets may be parameters or inference tensors.
        with torch.inference_mode():
            for target, source in copies:
                target.copy_(source)
