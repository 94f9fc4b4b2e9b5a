"""Maps Python's buffers, such as NumPy's arrays, to what the library takes."""

import ctypes
import sys
from ctypes import POINTER, c_int, c_ssize_t, c_void_p, py_object
from typing import TYPE_CHECKING, Literal, NamedTuple

from allsum._native import DTYPES

if TYPE_CHECKING:
    from typing_extensions import Buffer

DtypeName = Literal[
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
]

_KINDS = {"int": "bhilqn", "uint": "BHILQNc", "float": "efd"}  # by the codes of the struct module
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")


class _PyBuffer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("buf", "obj")),
        *((name, c_ssize_t) for name in ("len", "itemsize")),
        *((name, c_int) for name in ("readonly", "ndim")),
        *((name, c_void_p) for name in ("format", "shape", "strides", "suboffsets", "internal")),
    )


# ctypes' own from_buffer refuses read-only memory.
_get_buffer = ctypes.PYFUNCTYPE(c_int, py_object, POINTER(_PyBuffer), c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, POINTER(_PyBuffer))(("PyBuffer_Release", ctypes.pythonapi))


class Memory(NamedTuple):
    view: memoryview  # while it lives, the memory can neither move nor be freed
    address: int | None
    dtype: str  # a key of DTYPES, or else the buffer's format


def memory_of(buffer: "Buffer", role: str, *, is_written: bool, dtype: str | None = None) -> Memory:
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError) as error:
        raise TypeError(f"allsum: {role} must be a buffer such as a NumPy array: {error}") from None
    if not view.c_contiguous:
        raise ValueError(f"allsum: {role} must be contiguous, in C's order")
    if is_written and view.readonly:
        raise ValueError(f"allsum: {role} is read-only")
    # Each field of a structure has its name between colons.
    if "O" in "".join(view.format.split(":")[::2]):
        raise TypeError(f"allsum: {role} holds Python objects, whose addresses mean nothing to another rank")
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"allsum: dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
    if dtype is not None and view.nbytes % DTYPES[dtype].size:
        raise ValueError(f"allsum: {role} has {view.nbytes} bytes, which is no whole number of {dtype}")
    raw = _PyBuffer()
    _get_buffer(view, raw, 0)
    address = raw.buf
    _release_buffer(raw)
    return Memory(view, address, dtype or _dtype_of(view))


def _dtype_of(view: memoryview) -> str:
    code = view.format.lstrip(_NATIVE_ORDER)
    for kind, codes in _KINDS.items():
        if len(code) == 1 and code in codes:
            return f"{kind}{8 * view.itemsize}"
    return {"?": "bool", "Zf": "complex64", "Zd": "complex128"}.get(code, f"the format {view.format!r}")
