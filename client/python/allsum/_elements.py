"""How the library is to read and combine elements of each type. Types have NumPy's and torch's names."""

from typing import NamedTuple

from allsum._native import DTYPES, OPS

# A bool must stay 0 or 1, so "or" is a maximum and "and" a minimum.
_BOOL_OPS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class Element(NamedTuple):
    dtype: int
    size: int
    op: int = 0


def copied_element(dtype: str) -> Element:
    # Passing the real type, if the library has it, lets the reducers notice ranks that disagree on it.
    return Element(*DTYPES[dtype if dtype in DTYPES and DTYPES[dtype].size > 1 else "uint8"])


def reduced_element(dtype: str, op: str) -> Element | None:
    """None if the reducers have no such reduction."""
    if dtype == "bool" and op in _BOOL_OPS:
        dtype, op = "uint8", _BOOL_OPS[op]
    elif dtype in _COMPLEX_PARTS and op in ("sum", "avg"):
        dtype = _COMPLEX_PARTS[dtype]
    return Element(*DTYPES[dtype], OPS[op]) if dtype in DTYPES and op in OPS else None
