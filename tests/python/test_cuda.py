"""The backend's CUDA path and liballsum-cuda, with the real torch.cuda on the fake CUDA."""

import os
import signal
import threading
from datetime import timedelta

import fake_cuda
import pytest
import torch
import torch.distributed as dist
from fake_cuda import hold, to_gpu, to_host, use_gpu
from ranks import meet, run
from reference import assert_equal, total, values
from torch.cuda import Stream, current_stream

import allsum
from allsum._backend.router import _close_all
from support.forked import RankFailed
from support.processes import wait_until

pytestmark = fake_cuda.required
SHAPE = (2, 5000)


def fetched(*tensors):
    copies = [to_host(tensor) for tensor in tensors]
    current_stream().synchronize()
    return copies


def connected(*groups):
    """Takes a GPU, and makes each group's first call on the GPU, which waits for the other ranks."""
    use_gpu()
    for group in groups or [None]:
        dist.all_reduce(to_gpu(torch.ones(1)), group=group)
        dist.barrier(group)


@pytest.mark.ranks(1, "gloo")
def test_the_fake_refuses_kernels():
    tensor = torch.zeros(SHAPE, device="cuda")
    for kernel in (tensor.neg, tensor.sum, tensor.t().contiguous):
        with pytest.raises(RuntimeError, match="runs no compiled kernel"):
            kernel()


@pytest.mark.ranks(2, ALLSUM_STRICT="1")
def test_every_collective():
    use_gpu()
    rank = dist.get_rank()
    summed, shared, greatest, whole = (to_gpu(values(rank, SHAPE)) for _ in range(4))
    part = to_gpu(torch.zeros(1, SHAPE[1]))
    dist.reduce_scatter_tensor(part, summed, async_op=True)
    dist.all_gather_into_tensor(whole, part)
    dist.all_reduce(summed, dist.ReduceOp.AVG)
    dist.broadcast(shared, 1)
    dist.reduce(greatest, 1, dist.ReduceOp.MAX)
    maximum = values(0, SHAPE).maximum(values(rank, SHAPE))
    assert_equal(
        fetched(whole, summed, shared, greatest), [total(SHAPE), total(SHAPE) / 2, values(1, SHAPE), maximum]
    )
    counters = allsum.counters()
    assert len(counters.reducers) == 5 and counters.bytes_sent > 2 * summed.nbytes


@pytest.mark.ranks(4, FAKE_CUDA_GPUS="2")
def test_a_nodes_gpus_combine_by_nccl(rank):
    use_gpu(gpus_per_node=2)
    tensor, before = to_gpu(values(rank, SHAPE, torch.int32)), fake_cuda.nccl_calls()
    dist.all_reduce(tensor)
    assert tensor.device.index == rank % 2
    assert_equal(tensor.cpu(), total(SHAPE, torch.int32))
    assert fake_cuda.nccl_calls() > before and 0 < allsum.counters().bytes_sent < tensor.nbytes


@pytest.mark.ranks(2)
def test_a_call_that_falls_back_to_nccl_follows_one_to_the_reducers(rank):
    connected()
    summed, exchanged, passed = (to_gpu(values(rank, SHAPE)) for _ in range(3))
    before = fake_cuda.nccl_calls()
    dist.all_reduce(summed, async_op=True)
    dist.all_to_all_single(exchanged, summed)
    dist.send(summed, 1) if rank == 0 else dist.recv(passed, 0)
    assert_equal(exchanged.cpu(), total(SHAPE)[rank].expand(SHAPE))
    assert_equal(passed.cpu(), values(0, SHAPE) if rank == 0 else total(SHAPE))
    assert set(allsum.counters().fallback) == {"all_to_all", "recv" if rank else "send"}
    assert fake_cuda.nccl_calls() > before


@pytest.mark.ranks(2)
def test_a_batch_of_sends_and_receives_needs_no_order(rank):
    connected()
    sent, received = to_gpu(values(rank, SHAPE)), to_gpu(torch.zeros(SHAPE))
    batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_equal(received.cpu(), values(1 - rank, SHAPE))


@pytest.mark.ranks(2)
def test_the_allocator_does_not_reuse_an_input_that_a_call_has_yet_to_read(rank):
    connected()
    part = to_gpu(torch.zeros(1, SHAPE[1]))
    release = hold(current_stream())
    whole = to_gpu(values(rank, SHAPE))
    address = whole.data_ptr()
    dist.reduce_scatter_tensor(part, whole, async_op=True)
    del whole
    reused = torch.empty(SHAPE, device="cuda").data_ptr() == address
    release()
    torch.cuda.synchronize()
    assert not reused
    assert_equal(part.cpu()[0], total(SHAPE)[rank])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("by_future", [False, True])
def test_a_call_follows_its_stream_and_a_wait_holds_up_only_the_waiters(ranks, by_future):
    def body(rank):
        connected()
        tensor, producer, consumer = to_gpu(torch.zeros(SHAPE)), Stream(), Stream()
        current_stream().synchronize()
        release = hold(producer)
        with torch.cuda.stream(producer):
            work = dist.all_reduce(tensor.copy_(to_gpu(values(rank, SHAPE))), async_op=True)
        with torch.cuda.stream(consumer):
            (work.get_future() if by_future else work).wait()
            result = to_host(tensor)
        assert not work.is_completed()
        release()
        consumer.synchronize()
        assert_equal(result, total(SHAPE))

    run(body, ranks)


@pytest.mark.parametrize(
    ("backend", "fate", "env"),
    [
        ("allsum", "dies", {}),
        ("allsum", "dies", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_ASYNC_ERROR_HANDLING": "0"}),
        ("gloo", "dies", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}),
        ("allsum", "is late", {}),
        ("allsum", "disagrees", {}),
        ("allsum", "disagrees on the host", {}),
        ("allsum", "aborts", {}),
    ],
    ids=str,
)
def test_a_failure_ends_the_process_before_the_stream_goes_on(backend, fate, env, tmp_path, capfd):
    def body(rank):
        group = dist.new_group(backend="allsum", timeout=timedelta(seconds=3) if fate == "is late" else None)
        connected(group)
        tensor = to_gpu(values(rank, (5 if fate == "disagrees" and rank == 1 else 4,)))
        if rank == 0:
            dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
            meet(tmp_path / "posted")
            if fate == "disagrees on the host":
                with pytest.raises(dist.DistBackendError, match="disagree"):
                    dist.all_reduce(torch.ones(1), group=group)
                meet(tmp_path / "told")
            fake_cuda.synchronize_holding_the_gil()
            os.mkdir(tmp_path / "checkpoint")
            return
        meet(tmp_path / "posted")
        if fate == "disagrees":
            dist.all_reduce(tensor, group=group)
        elif fate == "disagrees on the host":
            dist.all_reduce(torch.ones(2), group=group, async_op=True)
            meet(tmp_path / "told")
        elif fate == "aborts":
            group.abort()
        if fate in ("dies", "disagrees on the host"):
            os._exit(0)
        signal.pause()

    with pytest.raises(RankFailed, match="rank 0 ended with status 1"):
        run(body, 2, backend, env, doomed=[1])
    assert not (tmp_path / "checkpoint").exists()
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "the process of rank 0" in line]
    assert "rank 1" in line


def test_a_rank_with_no_call_unfinished_outlives_its_peer(tmp_path):
    def body(rank):
        connected()
        meet(tmp_path)
        if rank == 1:
            os._exit(0)
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.barrier()

    run(body, 2, doomed=[1])


def test_a_stopped_rank_is_waited_for_even_at_exit(tmp_path):
    def body(rank):
        groups = [dist.new_group(), dist.new_group()]
        connected(*groups)
        on_gpu, on_host, expected = to_gpu(values(rank, SHAPE)), values(rank, SHAPE), total(SHAPE)
        if rank == 1:
            (tmp_path / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            stopped = int(wait_until("the stopped rank's id", lambda: list(tmp_path.iterdir()))[0].name)
            threading.Timer(11, os.kill, [stopped, signal.SIGCONT]).start()
        dist.all_reduce(on_gpu, group=groups[0])
        dist.all_reduce(on_host, group=groups[1], async_op=True)
        result = to_host(on_gpu)
        _close_all()
        current_stream().synchronize()
        assert_equal([result, on_host], [expected, expected])

    run(body, 2, env={"ALLSUM_SILENCE": "40"})


@pytest.mark.parametrize(
    ("backend", "ending", "env"),
    [
        ("allsum", "barrier", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}),
        ("allsum", "send", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}),
        ("allsum", "destroy", {"NCCL_ASYNC_ERROR_HANDLING": "0"}),
        ("cpu:gloo,cuda:allsum", "barrier", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}),
        ("cpu:gloo,cuda:allsum", "send", {"NCCL_ASYNC_ERROR_HANDLING": "2"}),
        ("cpu:gloo,cuda:allsum", "destroy", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}),
    ],
    ids=str,
)
def test_a_failure_that_is_not_to_end_the_process_is_told(backend, ending, env, tmp_path, capfd):
    def body(rank):
        connected()
        if rank == 1:
            meet(tmp_path / "posted")
            os._exit(0)
        dist.all_reduce(to_gpu(torch.ones(4)))
        meet(tmp_path / "posted")
        current_stream().synchronize()
        if ending != "destroy":
            with pytest.raises(dist.DistBackendError, match="rank 1"):
                dist.barrier(device_ids=[0]) if ending == "barrier" else dist.send(to_gpu(torch.ones(1)), 1)

    run(body, 2, backend, env, doomed=[1])
    assert "the last results on cuda:0 may be wrong" in capfd.readouterr().err


@pytest.mark.ranks(3, TORCH_NCCL_ASYNC_ERROR_HANDLING="2")
def test_a_failure_on_the_gpu_carries_global_ranks(tmp_path):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return
    connected(group)
    meet(tmp_path, 2)
    if dist.get_rank() == 2:
        return group.abort()
    with pytest.raises(dist.DistBackendError, match="global rank 2") as caught:
        dist.all_reduce(to_gpu(torch.ones(4)), group=group, async_op=True).wait(timedelta(minutes=2))
    assert caught.value.ranks == (2,)


@pytest.mark.ranks(2)
def test_an_abort_does_not_wait_for_a_gpu_that_is_stuck_in_another_group(tmp_path):
    groups = [dist.new_group(), dist.new_group()]
    connected(*groups)
    meet(tmp_path / "connected")
    if dist.get_rank() == 0:
        stuck = dist.all_reduce(to_gpu(torch.ones(4)), group=groups[0], async_op=True)
        stuck.wait()
        dist.all_reduce(to_gpu(torch.ones(4)), group=groups[1])
        groups[1].abort()
        assert not stuck.is_completed()
        groups[0].abort()
        current_stream().synchronize()
