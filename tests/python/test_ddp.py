"""DistributedDataParallel's options and hooks end with Gloo's weights."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from ranks import run, same_as_gloo
from reference import MLP_BYTES, assert_equal, fit, loss_of, mlp, values, weights_of
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    ddp_zero_hook,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import allsum

SMALL_BUCKETS = {"bucket_cap_mb": 0.001}


@pytest.mark.parametrize(
    "options",
    [
        {},
        SMALL_BUCKETS,
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
        {"find_unused_parameters": True},
    ],
    ids=str,
)
def test_options(options):
    def train(rank):
        model = mlp(seed=rank)
        if "find_unused_parameters" in options:
            model.unused = nn.Parameter(torch.ones(3))
        return fit(DDP(model, **options), rank)

    counters = same_as_gloo(train)
    assert counters.reducers["all_reduce"].bytes >= 3 * MLP_BYTES
    assert counters.reducers["broadcast"].bytes >= MLP_BYTES


def test_buffers_and_channels_last():
    def train(rank):
        torch.manual_seed(rank)
        layers = nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)
        model = DDP(nn.Sequential(*layers).to(memory_format=torch.channels_last))
        return fit(model, rank), list(model.buffers())

    same_as_gloo(train)


def test_no_sync():
    def train(rank):
        model = DDP(mlp())
        for step in range(4):
            with contextlib.nullcontext() if step == 3 else model.no_sync():
                loss_of(model, rank, step).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert same_as_gloo(train).reducers["all_reduce"].bytes == MLP_BYTES


def test_join_with_uneven_inputs():
    def train(rank):
        model = DDP(mlp())
        with model.join():
            fit(model, rank, steps=2 + 2 * rank)
        return weights_of(model)

    same_as_gloo(train)


def test_only_sparse_gradients_fall_back():
    def train(rank):
        torch.manual_seed(0)
        model = DDP(nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 2)))
        model(torch.tensor([rank, 7])).square().sum().backward()
        return [parameter.grad.to_dense() for parameter in model.parameters()]

    counters = same_as_gloo(train, falls_back=True)
    assert counters.reducers["all_reduce"] == (1, 72)
    assert counters.fallback["all_reduce"].calls == 1


def bf16_hook(state, bucket):
    """Under its own name, DDP allows this hook only where NCCL is."""
    return default_hooks.bf16_compress_hook(state, bucket)


def power_sgd_state():
    return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)


HOOKS = {
    "allreduce": (default_hooks.allreduce_hook, lambda: None),
    "fp16": (default_hooks.fp16_compress_hook, lambda: None),
    "bf16": (bf16_hook, lambda: None),
    "powerSGD": (powerSGD_hook.powerSGD_hook, power_sgd_state),
    "fp16 powerSGD": (default_hooks.fp16_compress_wrapper(powerSGD_hook.powerSGD_hook), power_sgd_state),
    "local SGD": (
        post_localSGD_hook.post_localSGD_hook,
        lambda: post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2),
    ),
}


def with_hook(name, rank, **options):
    hook, make_state = HOOKS[name]
    model = DDP(mlp(), **options)
    model.register_comm_hook(make_state(), hook)
    return fit(model, rank, steps=5)


@pytest.mark.parametrize("name", HOOKS)
def test_hooks(name):
    same_as_gloo(lambda rank: with_hook(name, rank))


def test_power_sgd_with_many_buckets():
    """Its callbacks start collectives, which Gloo's threads can put in a different order on each rank."""

    def train(rank):
        return with_hook("powerSGD", rank, **SMALL_BUCKETS), allsum.counters().reducers["all_reduce"].calls

    results = run(train, 3)
    assert_equal(results, [results[0]] * 3)
    assert results[0][1] > 20
    torch.testing.assert_close(
        results[0][0], run(lambda rank: fit(DDP(mlp()), rank, steps=5), 3)[0], atol=0.05, rtol=0
    )


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
def test_power_sgd_with_a_rank_that_joins_before_it_starts(options):
    def train(rank):
        model = DDP(mlp(), **SMALL_BUCKETS, **options)
        model.register_comm_hook(power_sgd_state(), powerSGD_hook.powerSGD_hook)
        with model.join():
            fit(model, rank, steps=(1, 5, 8)[rank])
        return weights_of(model)

    results = run(train, 3)
    assert_equal(results, [results[0]] * 3)
    assert not results[0][0].equal(weights_of(mlp())[0])


@pytest.mark.ranks(2, ALLSUM_STRICT="1")
@pytest.mark.parametrize(
    "hook", [quantization_hooks.quantization_pertensor_hook, quantization_hooks.quantization_perchannel_hook]
)
def test_quantizing_hooks(rank, hook, monkeypatch):
    # Older versions of the hooks send their observers to a GPU.
    monkeypatch.setattr(nn.Module, "cuda", lambda module, _: module)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, _: tensor)
    model, alone = DDP(mlp()), mlp()
    model.register_comm_hook(None, hook)
    loss_of(model, rank, 0).backward()
    ((loss_of(alone, 0, 0) + loss_of(alone, 1, 0)) / 2).backward()
    gradients = [[parameter.grad for parameter in each.parameters()] for each in (model, alone)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)


def test_zero():
    def train(rank):
        model = DDP(mlp())
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        weights = fit(model, rank, optimizer=zero)
        zero.consolidate_state_dict()
        return weights

    assert same_as_gloo(train).reducers["broadcast"].bytes >= 4 * MLP_BYTES


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 allows this only on backends that it knows")
@pytest.mark.ranks(2, ALLSUM_STRICT="1")
@pytest.mark.parametrize(
    "make_hook", [ddp_zero_hook.hook_with_zero_step, ddp_zero_hook.hook_with_zero_step_interleaved]
)
def test_zero_overlapped_with_the_backward_pass(rank, make_hook):
    """Torch refuses this on Gloo. It makes no update in the first two passes."""
    model = DDP(mlp(), **SMALL_BUCKETS)
    zero = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.1, momentum=0.9
    )
    model.register_comm_hook(None, make_hook(default_hooks.allreduce_hook, model, zero))
    for step in (0, 0, 0, 1, 2):
        model.zero_grad()
        loss_of(model, rank, step).backward()
    torch.testing.assert_close(weights_of(model), fit(mlp(), 0, 1))


def test_a_gloo_job_can_send_only_its_gradients_through_allsum():
    def train(rank):
        model, group = DDP(mlp()), dist.new_group(backend="allsum")
        model.register_comm_hook(group, default_hooks.allreduce_hook)
        return fit(model, rank), allsum.counters(group).reducers

    (weights, traffic), _ = run(train, 2, "gloo")
    assert traffic == {"all_reduce": (3, 3 * MLP_BYTES)}
    assert_equal(weights, run(lambda rank: fit(DDP(mlp()), rank), 2, "gloo")[0])


@pytest.mark.ranks(2)
def test_an_overflow_on_one_rank_reaches_every_gradient_scaler(rank):
    model, scaler = DDP(mlp()), torch.amp.GradScaler("cpu", init_scale=4)
    factor = float("inf") if rank == 1 else 1
    scaler.scale(model(values(0, (8, 32))).sum() * factor).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=0.1))
    scaler.update()
    assert scaler.get_scale() == 2
    assert_equal(weights_of(model), weights_of(mlp()))
