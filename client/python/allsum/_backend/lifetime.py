"""Keeps a Work's Python object alive while C++ holds the Work, as DDP does under `join`.

Without its Python object a Work has only the methods of torch's base class, whose wait never ends.
"""

import ctypes

import torch.distributed as dist

from allsum._backend.uncompiled import uncompiled

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_dropped: set["KeptWork"] = set()


@uncompiled
class KeptWork(dist.Work):
    def __init__(self) -> None:
        super().__init__()
        release_unused()

    def __del__(self) -> None:
        if self._is_held_by_cpp():
            _dropped.add(self)

    def _is_held_by_cpp(self) -> bool:
        # Torch has no API for this. A pybind11 object begins with the address of its C++ object, in which
        # c10::intrusive_ptr's count follows the vtable pointer. One reference is the Python object's own.
        address = ctypes.c_void_p.from_address(id(self) + object.__basicsize__).value
        return address is not None and ctypes.c_uint32.from_address(address + _POINTER_BYTES).value > 1


def release_unused() -> None:
    for work in list(_dropped):
        if not work._is_held_by_cpp():
            _dropped.discard(work)
