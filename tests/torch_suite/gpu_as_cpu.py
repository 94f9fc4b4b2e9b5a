"""Makes the CPU stand for every GPU, since many cases name a GPU or NCCL but test nothing of either."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

FACTORIES = ["arange", "empty", "full", "ones", "rand", "randint", "randn", "tensor", "zeros"]


def _is_gpu(device):
    return isinstance(device, int) or (isinstance(device, str | torch.device) and "cuda" in str(device))


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **options):
        if _is_gpu(options.get("device")):
            options["device"] = "cpu"
        return factory(*args, **options)

    return make


def _moving_with(move, to):
    return (
        lambda self, *args, **options: move(self) if args and _is_gpu(args[0]) else to(self, *args, **options)
    )


def install(stand_in):
    """`stand_in` is the backend to use for NCCL. This cannot be undone, so call it in a rank."""
    for name in FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    # A copy, as a move to a GPU is, or a case could compare a tensor with itself.
    Tensor.cuda = lambda self, *_, **__: self.clone()
    Tensor.to = _moving_with(Tensor.cuda, Tensor.to)
    nn.Module.cuda = lambda self, *_, **__: self
    nn.Module.to = _moving_with(nn.Module.cuda, nn.Module.to)
    torch.cuda.set_device = lambda device: None
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.current_device = lambda: 0

    construct, new_group = DistributedDataParallel.__init__, dist.new_group

    def without_devices(self, module, device_ids=None, output_device=None, *args, **options):
        construct(self, module, None, None, *args, **options)

    def without_nccl(*args, backend=None, **options):
        return new_group(*args, backend=stand_in if backend == "nccl" else backend, **options)

    DistributedDataParallel.__init__, dist.new_group = without_devices, without_nccl
