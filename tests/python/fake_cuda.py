"""The parts of torch.cuda that the backend uses, on the fake driver of tests/cuda/fake_cuda.

Host code that touches one of these tensors crashes, so they serve only calls that need no copy.
"""

import contextlib
import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import torch
import torch.distributed as dist

import allsum

DRIVER = allsum.prefix() / "fake_cuda/lib/libcuda.so.1"
DEVICE = torch.device("cuda", 0)
NON_BLOCKING, GREATER_OR_EQUAL = 1, 0


def has_real_driver():
    try:
        return bool(ctypes.CDLL(DRIVER.name))
    except OSError:
        return False


def call(name, *arguments):
    assert getattr(ctypes.CDLL(DRIVER), name)(*arguments) == 0, name


def make(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def at(address, like):
    memory = (ctypes.c_byte * like.nbytes).from_address(address.value)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def pinned(like):
    return at(make("cuMemHostAlloc", c_size_t(like.nbytes), 0), like)


class Event:
    def __init__(self, stream):
        self.handle = make("cuEventCreate", 0)
        call("cuEventRecord", self.handle, stream.handle)
        self._follower = Stream()
        self._follower.wait_event(self)

    def query(self):
        return ctypes.CDLL(DRIVER).cuStreamQuery(self._follower.handle) == 0


class Stream:
    device = DEVICE
    current = None

    def __init__(self, device=None, priority=0):
        self.handle = make("cuStreamCreateWithPriority", NON_BLOCKING, priority)
        self.cuda_stream = self.handle.value

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        call("cuStreamSynchronize", self.handle)

    def synchronize_holding_the_gil(self):
        ctypes.PyDLL(DRIVER).cuStreamSynchronize(self.handle)

    def hold(self):
        """Gives a function that lets the stream go on."""
        word = pinned(torch.empty(1, dtype=torch.int32)).zero_()
        call("cuStreamWaitValue32_v2", self.handle, c_void_p(word.data_ptr()), 1, GREATER_OR_EQUAL)
        return lambda: word.fill_(1)


@contextlib.contextmanager
def on_stream(stream):
    before, Stream.current = Stream.current, stream or Stream.current
    try:
        yield
    finally:
        Stream.current = before


def copy(target, source):
    addresses = (c_void_p(tensor.data_ptr()) for tensor in (target, source))
    call("cuMemcpyAsync", *addresses, c_size_t(source.nbytes), Stream.current.handle)
    return target


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, recorded = DEVICE, True, None

    def record_stream(self, stream):
        self.recorded = stream

    def __repr__(self):
        return "GpuTensor"


def to_gpu(tensor):
    on_gpu = at(make("cuMemAlloc_v2", c_size_t(tensor.nbytes)), tensor).as_subclass(GpuTensor)
    return copy(on_gpu, pinned(tensor).copy_(tensor))


def to_host(tensor):
    """The copy is valid once the current stream has been synchronized."""
    return copy(pinned(tensor), tensor)


class Future(torch.futures.Future):
    def __init__(self, devices):
        super().__init__()

    def set_result(self, result):
        self._event = Stream.current.record_event()
        super().set_result(result)

    def wait(self):
        Stream.current.wait_event(self._event)
        return super().wait()


def install():
    """Gives this rank a GPU on a node of its own, for the rest of the process."""
    os.environ["NCCL_HOSTID"] = f"node-{dist.get_rank()}"
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 0))
    Stream.current = Stream()
    torch.cuda.Stream, torch.cuda.stream, torch.futures.Future = Stream, on_stream, Future
    torch.cuda.current_stream = lambda device=None: Stream.current
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
