"""One of the two ranks of check-torch.sh. usage: torch_check.py DEVICE [overlap]"""

import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import allsum

sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))
import reference

DEVICE = torch.device(sys.argv[1])
RANK = int(os.environ["RANK"])
SHAPE = (2, 1_000_003)


def mine(dtype=torch.float32):
    return reference.values(RANK, SHAPE, dtype).to(DEVICE)


def expect(actual, expected):
    reference.assert_equal(actual.cpu(), expected)


def collectives():
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        tensor, strided, shared = mine(dtype), mine(dtype).t(), mine(dtype)
        part, whole = torch.empty_like(tensor[:1]), torch.empty_like(tensor)
        dist.reduce_scatter_tensor(part, tensor)
        dist.all_gather_into_tensor(whole, part)
        dist.all_reduce(tensor)
        dist.all_reduce(strided)
        dist.broadcast(shared, 1)
        for result in (tensor, strided.t(), whole):
            expect(result, reference.total(SHAPE, dtype))
        expect(shared, reference.values(1, SHAPE, dtype))
    counters = allsum.counters()
    assert counters.reducers["all_reduce"].calls == 6 and counters.bytes_sent > 3 * 14 * 2_000_006, counters


def stream_order():
    """The input is written late on one stream, and the result is read at once on another."""
    source, tensor = mine(), torch.zeros(SHAPE, device=DEVICE)
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(2_000_000_000)
        work = dist.all_reduce(tensor.copy_(source), async_op=True)
    with torch.cuda.stream(consumer):
        work.wait()
        assert not producer.query(), "the call or its wait held up the host"
        expect(tensor.clone(), reference.total(SHAPE))


def freed_input():
    """The allocator must not reuse an input that the call has yet to read."""
    if RANK == 1:
        torch.cuda._sleep(1_000_000_000)
    part = torch.empty(1, SHAPE[1], device=DEVICE)
    work = dist.reduce_scatter_tensor(part, mine(), async_op=True)
    for _ in range(4):
        torch.full(SHAPE, float("nan"), device=DEVICE)
    work.wait()
    expect(part[0], reference.total(SHAPE)[RANK])


def on_device():
    model = reference.mlp().to(DEVICE)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(DEVICE))
    return model


def check_training(model, collective):
    before = allsum.counters().reducers[collective].bytes
    weights = [weight.cpu() for weight in reference.fit(model, RANK)]
    torch.testing.assert_close(weights, reference.fit(reference.mlp(), 0, 1), atol=1e-4, rtol=0)
    assert allsum.counters().reducers[collective].bytes - before == 3 * reference.MLP_BYTES


def ddp():
    check_training(DistributedDataParallel(on_device(), bucket_cap_mb=0.001), "all_reduce")


def fsdp2():
    check_training(reference.sharded(on_device(), init_device_mesh(DEVICE.type, (2,))), "reduce_scatter")


def fallback():
    assert not allsum.counters().fallback
    tensor, exchanged = mine(), torch.empty(SHAPE, device=DEVICE)
    dist.all_reduce(tensor, async_op=True)
    dist.all_to_all_single(exchanged, tensor)
    expect(exchanged, reference.total(SHAPE)[RANK].expand(SHAPE))
    assert list(allsum.counters().fallback) == ["all_to_all"]


def lost_rank():
    # Not dist.barrier: rank 1 could leave it and exit while rank 0 is still inside.
    store.set(f"ready {RANK}", "")
    store.wait(["ready 0", "ready 1"])
    if RANK == 1:
        os._exit(0)
    try:
        dist.all_reduce(mine())
        dist.barrier()
    except dist.DistBackendError as error:
        assert "rank 1" in str(error), error
        dist.group.WORLD.abort()
    else:
        raise AssertionError("nothing was raised")


def best_seconds(*steps):
    """Of three runs. A step may give a work, which is waited for after the last step."""
    times = []
    for _ in range(3):
        dist.barrier()
        start = time.perf_counter()
        for work in filter(None, [step() for step in steps]):
            work.wait()
        torch.get_device_module(DEVICE).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def overlap():
    """Times a call beside compute that takes as long. Only rank 0 computes, as the two share a GPU."""
    elements, side = (1 << 26, 2048) if DEVICE.type == "cuda" else (1 << 20, 128)
    tensor, matrix = torch.zeros(elements, device=DEVICE), torch.zeros(side, side, device=DEVICE)
    products = 10 if RANK == 0 else 0

    def call():
        return dist.all_reduce(tensor, async_op=True)

    def compute():
        for _ in range(products):
            matrix @ matrix

    call_alone = best_seconds(call)
    products = math.ceil(products * call_alone / best_seconds(compute))
    compute_alone, both = best_seconds(compute), best_seconds(call, compute)
    print(
        f"overlap with CUDA_DEVICE_MAX_CONNECTIONS={os.environ['CUDA_DEVICE_MAX_CONNECTIONS']}:",
        f"{both / max(call_alone, compute_alone):.2f} of the longer,",
        f"{both / (call_alone + compute_alone):.2f} of the sum",
        f"(call {call_alone * 1e3:.1f} ms, compute {compute_alone * 1e3:.1f} ms, both {both * 1e3:.1f} ms)",
    )
    dist.barrier()
    dist.destroy_process_group()


os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # or lost_rank would end this process
allsum.register()
store = dist.FileStore(os.environ["RENDEZVOUS"], 2)
dist.init_process_group("allsum", store=store, rank=RANK, world_size=2)
if sys.argv[2:] == ["overlap"]:
    overlap()
    sys.exit()
streams = [stream_order, freed_input] if DEVICE.type == "cuda" else []
for check in (collectives, *streams, ddp, fsdp2, fallback, lost_rank):
    check()
    print(f"ok: {check.__name__}", flush=True)
