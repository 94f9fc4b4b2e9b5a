"""Gives torch the fake CUDA of tests/cuda/fake_cuda, for the rest of the process. Import it before torch.

Streams, events, futures and the allocators are torch's own. Copies of dense tensors, `zero_` and collectives
work, and anything that needs a kernel raises an error. Only ranks may use it: CUDA does not survive a fork.
"""

import ctypes
import os
import sys
from ctypes import c_void_p

import pytest

from support.paths import build

_FILE = build.folder / "fake_cuda/lib/libcuda.so.1"
_GREATER_OR_EQUAL = 0

if "torch" in sys.modules:
    raise ImportError("torch was imported first: run tests/python/test_cuda*.py in a pytest of their own")
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
os.environ["FAKE_CUDA_GPUS"] = "1"  # a test may give its ranks more
# Loaded globally, it wins over the wheel's runtime and NCCL. Its name keeps a real driver out.
_library = ctypes.CDLL(_FILE, os.RTLD_GLOBAL) if _FILE.exists() else None

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

required = [
    pytest.mark.skipif(
        not hasattr(_library, "cudaStreamGetCaptureInfo"), reason="the build has no fake CUDA 13"
    ),
    pytest.mark.skipif(not str(torch.version.cuda).startswith("13."), reason="this torch is not for CUDA 13"),
]
_words = []  # a stream may read one at any time


def use_gpu(gpus_per_node=1):
    """Deals the ranks to nodes in order. FAKE_CUDA_GPUS must be at least `gpus_per_node`."""
    node, gpu = divmod(dist.get_rank(), gpus_per_node)
    os.environ["NCCL_HOSTID"] = f"node-{node}"
    torch.cuda.set_device(gpu)


def to_gpu(tensor):
    """Unlike `cuda()`, it does not wait for the current stream."""
    return tensor.pin_memory().cuda(non_blocking=True)


def to_host(tensor):
    """The copy is valid once the current stream has been synchronized."""
    return tensor.to("cpu", non_blocking=True)


def hold(stream):
    """Stops a stream of the current GPU after the work that it has. Gives a function that lets it go on."""
    word = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    _words.append(word)
    handle, address = c_void_p(stream.cuda_stream), c_void_p(word.data_ptr())
    assert _library.cuStreamWaitValue32_v2(handle, address, 1, _GREATER_OR_EQUAL) == 0
    return lambda: word.fill_(1)


def synchronize_holding_the_gil():
    ctypes.PyDLL(_FILE).cudaStreamSynchronize(c_void_p(torch.cuda.current_stream().cuda_stream))


def nccl_calls():
    """How many this rank has made on any GPU, the creation of communicators included."""
    return sum(map(_library.fake_cuda_nccl_calls, range(int(os.environ["FAKE_CUDA_GPUS"]))))
