"""A lost peer does not end a process that goes on without it, with CUDA tensors on the fake CUDA."""

import os
import signal
from datetime import timedelta

import fake_cuda
import pytest
import reference
import torch
import torch.distributed as dist
from fake_cuda import to_gpu, use_gpu
from ranks import meet, run
from reference import assert_equal, values
from test_torchft import on_replicas
from torch.cuda import current_stream

import allsum
from support.forked import RankFailed, fork_ranks

pytestmark = fake_cuda.required
SHAPE = (5000,)


def check_sum(me, members, all_reduce=dist.all_reduce):
    tensor = to_gpu(values(me, SHAPE))
    all_reduce(tensor)
    assert_equal(tensor.cpu(), sum(values(member, SHAPE) for member in members))


def test_a_program_that_handles_errors_itself_shrinks_after_a_failed_call(tmp_path):
    def body(me):
        use_gpu()
        check_sum(me, [0, 1, 2])
        if me != 0:
            dist.all_reduce(to_gpu(values(me, SHAPE)))
        meet(tmp_path / "posted")
        if me == 0:
            os._exit(0)
        with pytest.raises(dist.DistBackendError) as caught:
            dist.barrier()
        dist.shrink_group(list(caught.value.ranks), shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        check_sum(me, [1, 2])
        exchanged = to_gpu(torch.zeros(2, 5))
        dist.all_to_all_single(exchanged, to_gpu(values(me, (2, 5))))
        assert_equal(exchanged.cpu(), torch.stack([values(member, (2, 5))[me - 1] for member in (1, 2)]))
        assert allsum.counters().reducers["all_reduce"].calls == 3

    run(body, 3, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}, doomed=[0])


def test_a_group_with_a_device_id_keeps_it_and_both_devices(tmp_path):
    def body(me):
        os.environ.update(NCCL_HOSTID=f"node-{me}", RANK=str(me))
        device, store = torch.device("cuda", 0), f"file://{tmp_path}/store"
        dist.init_process_group("allsum", store, rank=me, world_size=3, device_id=device)
        check_sum(me, [0, 1, 2])
        if me == 1:
            return dist.destroy_process_group()
        assert dist.shrink_group([1]).bound_device_id == device
        check_sum(me, [0, 2])
        reference.check_sum(me, [0, 2])
        return meet(tmp_path / "done", 2)

    fork_ranks(body, 3)


def test_a_shrink_spares_the_process_and_the_smaller_group_guards_it_again(tmp_path):
    def body(me):
        use_gpu()
        check_sum(me, [0, 1, 2])
        meet(tmp_path / "checked")
        if me == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        stuck = dist.all_reduce(to_gpu(values(me, SHAPE)), async_op=True)
        with pytest.raises(dist.DistBackendError, match="in flight"):
            stuck.wait(timedelta(seconds=0.05))
        dist.shrink_group([2])
        check_sum(me, [0, 1])
        if me == 0:
            dist.all_reduce(to_gpu(values(me, SHAPE)))
        meet(tmp_path / "posted", 2)
        if me == 1:
            os._exit(0)
        current_stream().synchronize()
        os.mkdir(tmp_path / "checkpoint")

    with pytest.raises(RankFailed, match="rank 0 ended with status 1"):
        run(body, 3, doomed=[1, 2])
    assert (tmp_path / "posted/0").exists() and not (tmp_path / "checkpoint").exists()


def test_under_torchft_a_failure_is_told_before_the_step_is_committed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it

    def body(me, group, configure):
        def all_reduce(tensor):
            group.allreduce([tensor], dist.ReduceOp.SUM).wait()

        os.environ["NCCL_HOSTID"] = f"node-{me}"
        configure(1, [0, 1, 2])
        check_sum(me, [0, 1, 2], all_reduce)
        assert group.errored() is None
        if me != 2:
            all_reduce(to_gpu(values(me, SHAPE)))
        meet(tmp_path / "posted", 3)
        if me == 2:
            os._exit(0)
        assert group.errored().ranks == (2,)
        meet(tmp_path / "told")
        configure(2, [0, 1])
        check_sum(me, [0, 1], all_reduce)
        assert group.errored() is None

    on_replicas(body, 3, tmp_path, doomed=[2])
