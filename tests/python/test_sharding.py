"""FSDP2, groups and meshes, checkpoints and functional collectives."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import meet, run
from reference import MLP_BYTES, assert_equal, check_sum, fit, mlp, sharded, total, values, weights_of
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import allsum
from allsum._backend.backend import collectives_of


@pytest.mark.ranks(3, ALLSUM_STRICT="1")
def test_fsdp2(rank):
    torch.testing.assert_close(fit(sharded(mlp()), rank), fit(mlp(), 0, 1, 2))
    counters = allsum.counters()
    assert counters.reducers["reduce_scatter"].calls == 9
    assert counters.reducers["all_gather"].bytes >= 6 * MLP_BYTES
    assert counters.bytes_sent >= 3 * MLP_BYTES and counters.bytes_received >= 4 * MLP_BYTES


@pytest.mark.ranks(2, ALLSUM_STRICT="1")
def test_fsdp2_in_bf16_with_clipping(rank):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    weights = fit(sharded(mlp(), mp_policy=policy), rank, clip=0.1)
    torch.testing.assert_close(weights, fit(mlp(), 0, 1, clip=0.1), atol=1e-4, rtol=0)
    assert allsum.counters().reducers["reduce_scatter"].bytes == 3 * MLP_BYTES // 2


@pytest.mark.ranks(4, ALLSUM_STRICT="1")
def test_hybrid_sharding(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    torch.testing.assert_close(fit(sharded(mlp(), mesh), rank), fit(mlp(), 0, 1, 2, 3))
    assert allsum.counters(mesh.get_group("shard")).reducers["reduce_scatter"].bytes == 3 * MLP_BYTES
    assert allsum.counters(mesh.get_group("replicate")).reducers == {"all_reduce": (9, 3 * MLP_BYTES // 2)}


@pytest.mark.ranks(2, ALLSUM_STRICT="1")
def test_tensor_parallelism():
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp(), init_device_mesh("cpu", (2,)), styles, src_data_rank=None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    torch.testing.assert_close(fit(model, 0, optimizer=optimizer), fit(mlp(), 0))
    assert allsum.counters().reducers["all_reduce"].calls >= 3


@pytest.mark.ranks(2)
def test_a_reduce_scatter_and_an_all_gather_are_on_their_way_at_once(rank, tmp_path):
    """Rank 1 holds back its all-gather's bytes by never making the call, so only a second path can finish."""
    part = torch.empty(1000)
    communicators = collectives_of(dist.group.WORLD)._router._communicators
    dist.reduce_scatter_tensor(part, torch.ones(2000))
    if rank == 0:
        stuck = dist.all_gather_into_tensor(torch.empty(2000), torch.ones(1000), async_op=True)
    else:
        # It posts no marker, or the reducers would see that the ranks disagree.
        communicators._main.post = lambda _: mock.Mock()
    dist.reduce_scatter_tensor(part, values(rank, (2000,)))
    assert_equal(part, total((2000,)).chunk(2)[rank])
    assert rank == 1 or not stuck.is_completed()
    meet(tmp_path)
    dist.group.WORLD.abort()


@pytest.mark.ranks(4, ALLSUM_STRICT="1")
def test_subgroups(rank):
    traffic = {"all_reduce": (1, 400), "broadcast": (1, 20)}
    for members in ([0, 1], [1, 3], [0, 2, 3], [2], [1, 3]):
        group = dist.new_group(members)
        if rank in members:
            assert dist.get_backend(group) == "allsum"
            check_sum(rank, members, group)
            shared = values(rank, (5,))
            dist.broadcast(shared, members[-1], group)
            assert_equal(shared, values(members[-1], (5,)))
            assert allsum.counters(group).reducers == (traffic if len(members) > 1 else {})
            dist.destroy_process_group(group)
    assert not allsum.counters(dist.group.WORLD).reducers


@pytest.mark.skipif(torch.__version__ < "2.16", reason="earlier versions split only groups of GPUs")
@pytest.mark.ranks(3, ALLSUM_STRICT="1")
def test_split_group(rank):
    group = dist.split_group(split_ranks=[[0, 2]])
    if rank != 1:
        check_sum(rank, [0, 2], group)
        assert allsum.counters(group).bytes_sent == 400
    dist.monitored_barrier()


@pytest.mark.ranks(2)
def test_a_process_can_start_over(rank, tmp_path):
    for attempt in range(3):
        ended = dist.group.WORLD
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="destroyed"):
            ended.allreduce(torch.ones(1))
        dist.init_process_group("allsum", f"file://{tmp_path}/{attempt}", rank=rank, world_size=2)
        check_sum(rank, [0, 1])
    assert allsum.counters().bytes_sent == 1200


@pytest.mark.parametrize(("backend", "sent"), [("cpu:allsum,cuda:gloo", 400), ("cpu:gloo,cuda:allsum", 0)])
@pytest.mark.ranks(2, ALLSUM_STRICT="1")
def test_a_backend_for_each_device(rank, backend, sent):
    check_sum(rank, [0, 1])
    assert allsum.counters(dist.group.WORLD).bytes_sent == sent


@pytest.mark.parametrize("in_background", [False, True])
def test_a_checkpoint_loads_on_another_number_of_ranks(tmp_path, in_background):
    def save(rank):
        model = sharded(mlp())
        weights = fit(model, rank)
        if in_background:
            checkpoint.async_save(get_model_state_dict(model), checkpoint_id=tmp_path).result()
        else:
            checkpoint.save(get_model_state_dict(model), checkpoint_id=tmp_path)
        return weights

    def load(_):
        model = sharded(mlp(seed=1))
        state = get_model_state_dict(model)
        checkpoint.load(state, checkpoint_id=tmp_path)
        set_model_state_dict(model, state)
        weights = weights_of(model)
        assert allsum.counters().reducers["all_gather"].bytes >= MLP_BYTES
        return weights

    saved = run(save, 2)[0]
    assert_equal(run(load, 3), [saved] * 3)


@pytest.mark.ranks(2, ALLSUM_STRICT="1")
@pytest.mark.parametrize("compiled", [False, True])
def test_functional_collectives(rank, compiled):
    @torch.compile(backend="aot_eager", fullgraph=True, disable=not compiled)
    def chain(tensor):
        group = dist.group.WORLD
        summed = functional.all_reduce(tensor, "sum", group)
        part = functional.reduce_scatter_tensor(tensor, "avg", 0, group)
        gathered = functional.all_gather_tensor(part, 0, group)
        return summed + 1, gathered + 1, functional.broadcast(tensor, 1, group) + 1

    shape = (4, 50_000)
    results = chain(values(rank, shape))
    assert_equal(results, (total(shape) + 1, total(shape) / 2 + 1, values(1, shape) + 1))
    traffic = dict.fromkeys(["all_reduce", "reduce_scatter", "all_gather", "broadcast"], (1, 800_000))
    assert allsum.counters().reducers == traffic


@pytest.mark.ranks(2, ALLSUM_STRICT="1")
def test_compiled_ddp(rank):
    model = torch.compile(DDP(mlp()), backend="aot_eager")
    torch.testing.assert_close(fit(model, rank), fit(mlp(), 0, 1))
    assert allsum.counters().reducers["all_reduce"].bytes == 3 * MLP_BYTES
