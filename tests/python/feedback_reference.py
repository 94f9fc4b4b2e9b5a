"""What DDP's gradients are to be under allsum's hook."""

import torch
from int8_reference import int8_rounded
from reference import values


def gradient(rank, step, size, dtype=torch.float32):
    """Its scale changes along it, and a stretch of it is zero in every other step."""
    tensor = values(10 * step + rank + size, (size,)) * torch.logspace(-3, 1, size)
    tensor[100 : 100 + step % 2 * 150] = 0
    return tensor.to(dtype)


def _rounded(tensor):
    return torch.from_numpy(int8_rounded(tensor.numpy()))


class Feedback:
    """For one bucket. `placement` has a letter for each rank's host. A host has one residual, not shares."""

    def __init__(self, placement):
        self._placement, self._residuals = placement, dict.fromkeys(placement, 0)

    def average(self, gradients):
        dtype, sent = gradients[0].dtype, []
        for host, residual in self._residuals.items():
            own = [each for each, place in zip(gradients, self._placement, strict=True) if place == host]
            summed = sum((each / len(gradients)).float() for each in own).to(dtype).float()
            if len(self._residuals) == 1:
                return summed.to(dtype)
            is_used = torch.cat([block.any().expand(len(block)) for block in summed.split(32)])
            wanted = summed + residual
            sent.append(_rounded(wanted.where(is_used, 0).to(dtype).float()))
            self._residuals[host] = wanted - sent[-1]
        return _rounded(sum(sent)).to(dtype)
