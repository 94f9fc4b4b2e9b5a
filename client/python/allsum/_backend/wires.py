"""The wire of a torch call, where the library cannot choose it from a single step."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from allsum._elements import Element
from allsum._native import DTYPES, OPS

# These repeat client/lib/wire_choice.hpp and proto/wire.hpp.
_LEAST_NARROWED_BYTES = 64 << 10
_NARROWED_TYPES = {"fp16": ["float32"], "bf16": ["float32"], "int8": ["float32", "bfloat16", "float16"]}
_OTHER_NAMES = {"float16": "fp16", "bfloat16": "bf16"}

_this_thread = threading.local()


def read_usual_wire() -> str:
    """The library refuses a bad value when the group connects."""
    word = os.environ.get("ALLSUM_WIRE", "").strip().lower()
    return _OTHER_NAMES.get(word, word or "exact")


def wire_of_whole(usual: str, element: Element, input_bytes: int) -> str:
    """For the steps of one reduction, each of which the library would judge by its own size."""
    narrows = any(DTYPES[name].number == element.dtype for name in _NARROWED_TYPES.get(usual, ()))
    is_sum = element.op in (OPS["sum"], OPS["avg"])
    return usual if narrows and is_sum and input_bytes >= _LEAST_NARROWED_BYTES else "exact"


@contextmanager
def on_wire(wire: str | None) -> Iterator[None]:
    """Names the wire of this thread's calls, since torch's options have no room for it."""
    before, _this_thread.wire = named_wire(), wire
    try:
        yield
    finally:
        _this_thread.wire = before


def named_wire() -> str | None:
    return getattr(_this_thread, "wire", None)
