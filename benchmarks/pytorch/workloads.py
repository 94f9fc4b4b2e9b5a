"""What each rank runs."""

import hashlib
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo  # loaded on first use otherwise, by every rank
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import BertConfig, BertForMaskedLM

import allsum

VOCABULARY, BATCH = 4096, (2, 32)
WARM_UP_STEPS = 2  # DDP lays out its buckets afresh in the second


def make_bert() -> Any:
    """The output head is tied to the embedding, so the gradient is dense and skipping zeros gains nothing."""
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=BATCH[1],
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return BertForMaskedLM(config)


def loss_of(model: Any, rank: int, step: int) -> Tensor:
    generator = torch.Generator().manual_seed(10_000 * step + rank)
    zipf = 1 / torch.arange(1, VOCABULARY + 1)
    tokens = torch.multinomial(zipf, BATCH[0] * BATCH[1], replacement=True, generator=generator).view(BATCH)
    masked = tokens.masked_fill(torch.rand(BATCH, generator=generator) < 0.15, VOCABULARY - 1)
    return model(input_ids=masked, labels=tokens).loss


def flat_gradient(model: Any) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def exact_first_gradient(workers: int) -> Tensor:
    """The mean, in fp64, of the fp32 gradients that the ranks have in their first step."""
    model, gradients = make_bert(), []
    for rank in range(workers):
        model.zero_grad()
        loss_of(model, rank, 0).backward()
        gradients.append(flat_gradient(model).double())
    return torch.stack(gradients).mean(0)


@dataclass
class Training:
    seconds: float  # for a step
    losses: list[float]
    first_gradient: Tensor | None  # on rank 0
    weights_digest: str
    counters: allsum.Counters


def train(rank: int, steps: int, hook: Any = None, victim: int | None = None) -> Training:
    """Rank 0 kills the process `victim` half way through a step in the middle of the run."""
    model = DistributedDataParallel(make_bert())
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses, ends, first_gradient = [], [time.monotonic()], None
    for step in range(WARM_UP_STEPS + steps):
        if victim and rank == 0 and step == WARM_UP_STEPS + steps // 2:
            threading.Timer((ends[-1] - ends[-2]) / 2, os.kill, [victim, signal.SIGKILL]).start()
        optimizer.zero_grad()
        loss = loss_of(model, rank, step)
        loss.backward()
        if step == 0 and rank == 0:
            first_gradient = flat_gradient(model)
        optimizer.step()
        losses.append(loss.item())
        ends.append(time.monotonic())
    dist.barrier()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    return Training(
        (ends[-1] - ends[WARM_UP_STEPS]) / steps, losses, first_gradient, digest, allsum.counters()
    )


def gather_and_scatter(rank: int, size: int, repeats: int) -> dict[str, float]:
    """Median seconds for an all-gather and a reduce-scatter of `size` bytes, each alone and both at once."""
    workers = dist.get_world_size()
    whole = torch.arange(1, 1 + size // 4 // workers * workers) % 1000 + 1.0
    weights, gradients = whole.chunk(workers)[rank].clone(), whole * (rank + 1)
    gathered, reduced = torch.empty_like(whole), torch.empty_like(weights)

    def gather() -> Any:
        return dist.all_gather_into_tensor(gathered, weights, async_op=True)

    def scatter() -> Any:
        return dist.reduce_scatter_tensor(reduced, gradients, async_op=True)

    def seconds(*calls: Callable[[], Any]) -> float:
        gathered.zero_()
        reduced.zero_()
        dist.barrier()
        start = time.monotonic()
        for work in [call() for call in calls]:
            work.wait()
        dist.barrier()  # the time is that of the slowest rank
        return time.monotonic() - start

    seconds(gather, scatter)
    cases = {"all-gather": [gather], "reduce-scatter": [scatter], "both at once": [gather, scatter]}
    times = {
        name: statistics.median(seconds(*calls) for _ in range(repeats)) for name, calls in cases.items()
    }
    if not (gathered.equal(whole) and reduced.equal(weights * sum(range(workers + 1)))):
        raise RuntimeError("the results are wrong")
    return times


def tiny_all_reduce(rank: int) -> list[float]:
    """Median seconds for an all-reduce of 4 bytes on Gloo and on allsum, which take turns."""
    groups, size = [dist.new_group(backend=name) for name in ("gloo", "allsum")], dist.get_world_size()
    times: list[list[float]] = [[], []]
    for _ in range(20):
        for group, seconds in zip(groups, times, strict=True):
            tensors = [torch.tensor([rank + index], dtype=torch.float32) for index in range(200)]
            dist.barrier(group)
            for tensor in tensors:
                start = time.perf_counter()
                dist.all_reduce(tensor, group=group)
                seconds.append(time.perf_counter() - start)
            if torch.cat(tensors).tolist() != [sum(range(size)) + size * index for index in range(200)]:
                raise RuntimeError("the results are wrong")
    return [statistics.median(seconds) for seconds in times]
