"""What programs expect of NCCL's backend: when it connects, on which GPU, and how long it holds memory."""

from datetime import timedelta

import fake_cuda
import pytest
import torch
import torch.distributed as dist
from fake_cuda import hold, nccl_calls, to_gpu, use_gpu
from ranks import meet, wait_for
from reference import assert_equal, of_all_ranks, total, values
from torch.cuda import Stream, current_stream

from allsum._backend.backend import collectives_of
from support.forked import fork_ranks

pytestmark = fake_cuda.required


def exchange_with(peer):
    received = to_gpu(torch.zeros(5))
    sent = to_gpu(values(dist.get_rank(), (5,)))
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
    ):
        work.wait()
    assert_equal(received.cpu(), values(peer, (5,)))


def check_all_to_all(group=None):
    rank, exchanged = dist.get_rank(), to_gpu(torch.zeros(2, 5))
    dist.all_to_all_single(exchanged, to_gpu(values(rank, (2, 5))), group=group)
    assert_equal(exchanged.cpu(), torch.stack(of_all_ranks((2, 5)))[:, rank])


@pytest.mark.ranks(2, FAKE_CUDA_GPUS="2")
def test_nccl_connects_only_for_a_call_that_needs_it_and_on_that_calls_gpu(rank):
    use_gpu()
    dist.all_reduce(torch.ones(1), group=dist.new_group())
    torch.cuda.set_device(1 - rank)  # not the one that NCCL's backend would guess
    dist.all_reduce(to_gpu(torch.ones(1)))
    assert nccl_calls() == 0
    check_all_to_all()
    assert nccl_calls() > 0


@pytest.mark.ranks(3)
def test_two_ranks_transfer_without_the_third(rank):
    use_gpu()
    if rank == 0:
        return
    exchange_with(3 - rank)
    # One side's batch matches the other's single call.
    tensor = to_gpu(values(rank, (5,)))
    if rank == 1:
        dist.send(tensor, 2)
    else:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, 1)])[0].wait()
    assert_equal(tensor.cpu(), values(1, (5,)))


def test_device_id_connects_nccl_at_once_and_reaches_subgroups(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_GPUS", "2")

    def body(rank):
        device = torch.device("cuda", 1 - rank)
        monkeypatch.setenv("NCCL_HOSTID", f"node-{rank}")
        torch.cuda.set_device(device)
        dist.init_process_group(
            "allsum", f"file://{tmp_path}/store", rank=rank, world_size=2, device_id=device
        )
        assert nccl_calls() > 0
        dist.new_group([0])
        for group in (dist.group.WORLD, dist.new_group([0, 1]), dist.split_group(split_ranks=[[0, 1]])):
            assert group.bound_device_id == device
            check_all_to_all(group)
            dist.barrier(group)
        exchange_with(1 - rank)
        dist.destroy_process_group()

    fork_ranks(body, 2)


@pytest.mark.ranks(2)
def test_no_async_reduce_scatter_blocks_and_a_plain_one_lets_them_overlap(rank, tmp_path):
    def scatter(async_op):
        part = to_gpu(torch.zeros(1, 5))
        return part, dist.reduce_scatter_tensor(part, to_gpu(values(rank, (2, 5))), async_op=async_op)

    def check(part, work):
        if work:
            work.wait()
        assert_equal(part.cpu()[0], total((2, 5))[rank])

    use_gpu()
    dist.all_reduce(to_gpu(torch.ones(1)))
    communicators = collectives_of(dist.group.WORLD)._router._communicators
    if rank == 1:
        wait_for(tmp_path / "posted")
    posted = scatter(async_op=True)
    (tmp_path / "posted").touch()
    check(*posted)
    check(*scatter(async_op=rank == 0))
    assert len(communicators._on_gpu) == 1
    check(*scatter(async_op=False))
    assert len(communicators._on_gpu) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("waiter", ["own stream", "another stream"])
def test_an_input_is_free_for_its_own_stream_once_that_has_waited(rank, waiter):
    """FSDP2 relies on this to bound its memory while the host runs ahead."""
    use_gpu()
    part = to_gpu(torch.zeros(1, 5000))
    dist.reduce_scatter_tensor(part, to_gpu(torch.ones(2, 5000)))
    release = hold(current_stream())
    whole = to_gpu(values(rank, (2, 5000)))
    address = whole.data_ptr()
    work = dist.reduce_scatter_tensor(part, whole, async_op=True)
    del whole
    with torch.cuda.stream(Stream() if waiter == "another stream" else None):
        work.wait()
    following = to_gpu(torch.zeros(2, 5000))
    release()
    torch.cuda.synchronize()
    assert (following.data_ptr() == address) == (waiter == "own stream")
    assert_equal(part.cpu()[0], total((2, 5000))[rank])


@pytest.mark.ranks(2, ALLSUM_STRICT="1")
def test_temporaries_are_filled_and_emptied_in_the_streams_order(rank, tmp_path):
    use_gpu()
    dist.reduce_scatter_tensor(to_gpu(torch.zeros(1)), to_gpu(torch.ones(2)))
    release = hold(current_stream())
    own, parts = to_gpu(torch.zeros(5)), [to_gpu(torch.zeros(5)) for _ in range(2)]
    dist.reduce_scatter(own, [to_gpu(row) for row in values(rank, (2, 5))], async_op=True)
    future = dist.all_gather(parts, own, async_op=True).get_future() if rank else dist.all_gather(parts, own)
    barrier = dist.barrier(async_op=True)
    meet(tmp_path)
    assert not barrier.is_completed()
    release()
    assert_equal([part.cpu() for part in (future.wait() if future else parts)], list(total((2, 5))))
    barrier.wait()


@pytest.mark.ranks(2)
def test_synchronize_and_a_barrier_wait_for_nccl(rank, tmp_path):
    use_gpu()
    check_all_to_all()
    exchange_with(1 - rank)
    tensor, exchanged = to_gpu(values(rank, (5,))), to_gpu(torch.zeros(2))
    current_stream().synchronize()
    if rank == 1:
        wait_for(tmp_path / "asked")
        dist.send(tensor, 0)
    else:
        dist.irecv(tensor, 1).synchronize()
        assert not current_stream().query()
        (tmp_path / "asked").touch()
    assert_equal(tensor.cpu(), values(1, (5,)))

    with torch.cuda.stream(side := Stream()):
        release = hold(side)
        work = dist.all_to_all_single(exchanged, tensor[:2], async_op=True)
    barrier = dist.barrier(async_op=True)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        barrier.wait(timedelta(seconds=0.3))
    release()
    assert barrier.wait() and work.wait()


@pytest.mark.ranks(2)
def test_a_batch_keeps_its_order_across_routes(rank):
    use_gpu()
    tensor, exchanged = to_gpu(values(rank, (2, 5))), to_gpu(torch.zeros(2, 5))
    with dist._coalescing_manager(device=tensor.device):
        dist.all_to_all_single(exchanged, tensor)
        dist.broadcast(tensor, 0)
    assert_equal(
        [exchanged.cpu(), tensor.cpu()], [torch.stack(of_all_ranks((2, 5)))[:, rank], values(0, (2, 5))]
    )
