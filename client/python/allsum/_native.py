"""Finds the native parts, and declares to ctypes what allsum.h and cuda.h declare to C."""

import ctypes
import enum
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from allsum._counters import WIRE_COUNTERS


class Status(enum.IntEnum):
    OK = 0
    IN_PROGRESS = 1
    INVALID_ARGUMENT = 2
    PEER_LOST = 5


class Dtype(NamedTuple):
    number: int
    size: int


DTYPES = {
    "int8": Dtype(0, 1),
    "uint8": Dtype(1, 1),
    "int32": Dtype(2, 4),
    "uint32": Dtype(3, 4),
    "int64": Dtype(4, 8),
    "uint64": Dtype(5, 8),
    "float16": Dtype(6, 2),
    "float32": Dtype(7, 4),
    "float64": Dtype(8, 8),
    "bfloat16": Dtype(9, 2),
    "float8_e4m3fn": Dtype(10, 1),
    "float8_e5m2": Dtype(11, 1),
}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
WIRES = {"exact": 1, "fp16": 2, "bf16": 3, "int8": 4}


class Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("rank", c_int),
        ("world_size", c_int),
        ("servers", c_char_p),
        ("job", c_char_p),
        ("token", c_char_p),
        ("wire", c_char_p),
        ("timeout_seconds", c_double),
        ("join_timeout_seconds", c_double),
        ("rank_labels", POINTER(c_int)),
        ("host_id", c_char_p),
        ("own_reducers", c_char_p),
        ("host_silence_seconds", c_double),
        ("party", c_char_p),
        ("launch", c_char_p),
        ("global_rank", POINTER(c_int)),
    )


class CudaOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_int),
        ("nccl", c_void_p),
        ("host_id", c_char_p),
        ("pinned_bytes", c_size_t),
        ("slice_bytes", c_size_t),
    )


class Failure(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("status", c_int),
        ("rank_count", c_int),
        ("reducer", c_char_p),
        ("call", c_uint64),
        ("message", c_char_p),
    )


class ChangeFields(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("generation", c_int),
        ("gone_count", c_int),
        ("joined", c_int),
        ("last_call", c_uint64),
    )


class WireCounters(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *(
            (name, c_uint64)
            for name in ("calls", *WIRE_COUNTERS, "rejoins", "chunks_replayed", "partial_chunks_dropped")
        ),
        *((name, c_int) for name in ("reducers", "reducers_in_use")),
        *((name, c_uint64) for name in ("zero_copy_sends", "sends", "receives")),
        ("hosts", c_int),
    )


# What each collective takes after its two buffers and count.
COLLECTIVES = {
    "allreduce": ("dtype", "op"),
    "reduce_scatter": ("dtype", "op"),
    "allgather": ("dtype",),
    "broadcast": ("dtype", "root"),
    "reduce": ("dtype", "op", "root"),
}


def prefix() -> Path:
    """The folder that holds allsum's bin/, lib/ and include/."""
    return Path(os.environ.get("ALLSUM_PREFIX") or Path(__file__).with_name("native"))


def read_switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip()
    if text.lower() not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"allsum: {name} is {text!r}; expected 1 or 0")
    return text.lower() in ("1", "true", "yes", "on") if text else default


def _load(path: Path, symbol_prefix: str, own: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """`own` gives each function's result type and then its parameters'."""
    shared: dict[str, tuple[Any, ...]] = {
        "comm_destroy": (None, c_void_p),
        "comm_abort": (None, c_void_p),
        "wait_for": (c_int, c_void_p, c_uint64, c_double),
        "comm_failure": (c_int, c_void_p, POINTER(Failure), POINTER(c_int), c_int),
    }
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *parameters) in (shared | own).items():
            function = getattr(library, symbol_prefix + name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"allsum: cannot load its library ({error}); reinstall allsum") from None
    return library


def _collective_parameters(name: str) -> tuple[Any, ...]:
    return (c_void_p, c_void_p, c_size_t, *[c_int] * len(COLLECTIVES[name]))


@functools.cache
def host_library() -> ctypes.CDLL:
    ticket = POINTER(c_uint64)
    functions: dict[str, tuple[Any, ...]] = {
        f"i{name}": (c_int, c_void_p, *_collective_parameters(name), ticket) for name in COLLECTIVES
    }
    functions["ibarrier"] = (c_int, c_void_p, ticket)
    functions["comm_create"] = functions["comm_join"] = (c_int, POINTER(Options), POINTER(c_void_p))
    functions["comm_shrink"] = functions["comm_regroup"] = (c_int, c_void_p, POINTER(c_void_p))
    functions["comm_leave"] = (c_int, c_void_p)
    functions["comm_exclude"] = (c_int, c_void_p, POINTER(c_int), c_int)
    functions["comm_change"] = (c_int, c_void_p, POINTER(ChangeFields), POINTER(c_int), c_int)
    functions["comm_counters"] = (c_int, c_void_p, POINTER(WireCounters))
    functions["comm_rank"] = functions["comm_world_size"] = (c_int, c_void_p)
    functions["status_name"] = (c_char_p, c_int)
    functions["op_on_wire"] = (c_int, c_int, c_int)
    functions["report_generation"] = (None,)
    functions["host_id"] = functions["launch_id"] = (c_char_p,)
    return _load(prefix() / "lib" / "liballsum.so.0", "allsum_", functions)


def host_id() -> str:
    return str(host_library().allsum_host_id().decode())


def launch_id() -> bytes:
    return bytes(host_library().allsum_launch_id())


def op_on_wire(op: int, wire: str | None) -> int:
    """What a call passes as its operator. None leaves the wire to the communicator."""
    if wire is None:
        return op
    if not isinstance(wire, str) or wire not in WIRES:
        raise ValueError(f"allsum: wire is {wire!r}; expected one of {', '.join(WIRES)}")
    return int(host_library().allsum_op_on_wire(op, WIRES[wire]))


def _cuda_path() -> Path:
    return prefix() / "lib" / "liballsum-cuda.so.0"


@functools.cache
def has_cuda_library() -> bool:
    return _cuda_path().exists()


@functools.cache
def cuda_library() -> ctypes.CDLL:
    functions = {name: (c_int, *_collective_parameters(name), c_void_p, c_void_p) for name in COLLECTIVES}
    functions["comm_create"] = (c_int, POINTER(Options), POINTER(CudaOptions), POINTER(c_void_p))
    functions["comm_set_exit_on_failure"] = (None, c_void_p, c_int)
    functions["comm_network"] = (c_void_p, c_void_p)
    functions["last_ticket"] = (c_uint64, c_void_p)
    return _load(_cuda_path(), "allsum_cuda_", functions)
