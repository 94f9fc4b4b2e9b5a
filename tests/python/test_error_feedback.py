"""allsum.hooks under DDP."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from feedback_reference import Feedback, gradient
from int8_reference import int8_rounded
from ranks import wait_for
from reference import assert_equal, values
from test_hosts import on_hosts
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import allsum
from allsum._backend.backend import collectives_of
from allsum._backend.residual import round_blocks
from allsum.hooks import ErrorFeedback, error_feedback_hook
from support.processes import wait_until

SIZES = (1000, 333, 40)  # the last leaves a host's third rank no share


class Given(nn.Module):
    """Its gradients are its inputs. A parameter whose input is None is unused."""

    def __init__(self, sizes, dtype):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)

    def forward(self, inputs):
        return sum((w * x).sum() for w, x in zip(self.weights, inputs, strict=True) if x is not None)


def hooked(sizes=SIZES, dtype=torch.float32, group=None, **options):
    """Each parameter has a bucket of its own, but in the first step unless DDP looks for unused ones."""
    model = DDP(Given(sizes, dtype), process_group=group, bucket_cap_mb=1e-5, **options)
    model.register_comm_hook(ErrorFeedback(group), error_feedback_hook)
    return model


def averaged(model, inputs):
    model.zero_grad()
    model(inputs).backward()
    return [weight.grad for weight in model.parameters()]


def inputs_of(rank, step, dtype=torch.float32):
    return [gradient(rank, step, size, dtype) for size in SIZES]


def expected(references, inputs_by_rank):
    by_bucket = zip(*inputs_by_rank, strict=True)
    return [reference.average(each) for reference, each in zip(references, by_bucket, strict=True)]


def check_steps(rank, placement, dtype=torch.float32, group=None):
    model, ranks = hooked(SIZES, dtype, group), range(len(placement))
    first = Feedback(placement).average([torch.cat(inputs_of(each, 0, dtype)) for each in ranks])
    assert_equal(torch.cat(averaged(model, inputs_of(rank, 0, dtype))), first)
    references = [Feedback(placement) for _ in SIZES]
    for step in range(1, 5):
        result = averaged(model, inputs_of(rank, step, dtype))
        assert_equal(result, expected(references, [inputs_of(each, step, dtype) for each in ranks]))


def test_the_rounding_is_predicted_at_every_scale():
    blocks = values(0, (280 * 20, 32), torch.float64) * 2.0 ** torch.arange(-155, 125).repeat(20)[:, None]
    blocks[0] = torch.arange(32) - 15.5
    blocks[0, 0] = 127  # the scale is 1, and all others are ties
    assert_equal(round_blocks(blocks.float()), torch.from_numpy(int8_rounded(blocks.float().numpy())))


@pytest.mark.parametrize("placement", ["abc", "abab", "abaa", "aa"])
def test_a_host_feeds_back_what_the_wire_rounded_from_its_sum(placement, tmp_path):
    def body(rank):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            check_steps(rank, placement, dtype)

    on_hosts(body, placement, tmp_path, ALLSUM_WIRE="bf16", ALLSUM_STRICT="1")


@pytest.mark.ranks(2)
def test_ranks_that_do_not_share_memory_count_as_hosts(rank):
    check_steps(rank, "ab")


def test_subgroups_with_no_pool(tmp_path):
    def body(rank):
        members = [1, 2, 3]
        group = dist.new_group(members)
        if rank in members:
            check_steps(members.index(rank), "abb", group=group)
            dist.destroy_process_group(group)
        else:
            with pytest.raises(TypeError, match="on the ranks of that group"):
                ErrorFeedback(group)

    on_hosts(body, "aabb", tmp_path, ALLSUM_SERVERS="")


@pytest.mark.parametrize("placement", ["ab", "aabb"])
def test_values_that_the_wire_loses_arrive_over_many_steps(placement, tmp_path):
    """Each block has a large value, which the hosts cancel, so that the way down rounds little."""
    size, steps = 16 << 10, 20

    def steady(rank):
        tensor = values(rank, (size,)) / 100
        tensor[::32] = 3 if placement[rank] == "a" else -3
        return tensor

    def body(rank):
        exact = sum(map(steady, range(len(placement)))) / len(placement)

        def error_of_mean(model):
            mean = sum(averaged(model, [steady(rank)])[0] for _ in range(steps)) / steps
            return (mean - exact).norm() / exact.norm()

        assert error_of_mean(DDP(Given([size], torch.float32))) > 0.5
        assert error_of_mean(hooked([size])) < 0.1

    on_hosts(body, placement, tmp_path, ALLSUM_WIRE="int8")


def test_an_overflow_comes_through_and_leaves_nothing_behind(tmp_path):
    def body(rank):
        model = hooked(find_unused_parameters=True)
        for step, bad in enumerate([torch.inf, -torch.inf, torch.nan]):
            inputs = [each * 1e30 for each in inputs_of(rank, step)]
            inputs[step][35] = bad if rank == step else 0
            assert_equal(averaged(model, inputs)[step][35].item(), bad)
            references = [Feedback("aab") for _ in SIZES]
            for later in (4, 6):
                result = averaged(model, inputs_of(rank, later))
                assert_equal(result, expected(references, [inputs_of(each, later) for each in range(3)]))

    on_hosts(body, "aab", tmp_path)


def test_no_sync_unused_parameters_and_join(tmp_path):
    def used(rank, step):
        """In step 1 no rank uses the first parameter, and only rank 0 the second."""
        inputs = inputs_of(rank, step)
        return [None, None if rank else inputs[1], inputs[2]] if step == 1 else inputs

    def summed(rank, step):
        zeros = [torch.zeros(size) for size in SIZES]
        if step == 3 and rank == 1:
            return zeros
        return [zero if x is None else 2 * x for zero, x in zip(zeros, used(rank, step), strict=True)]

    def body(rank):
        model = hooked(find_unused_parameters=True, gradient_as_bucket_view=True)
        references = [Feedback("aab") for _ in SIZES]
        with model.join():
            for step in range(3 if rank == 1 else 4):
                model.zero_grad()
                with model.no_sync():
                    model(used(rank, step)).backward()
                model(used(rank, step)).backward()
                wanted = expected(references, [summed(each, step) for each in range(3)])
                wanted[0] = None if step == 1 else wanted[0]
                assert_equal([weight.grad for weight in model.parameters()], wanted)

    on_hosts(body, "aab", tmp_path)


def before_third_backward(rank):
    """By then DDP has laid out its buckets for good."""
    model = hooked()
    for step in range(2):
        averaged(model, inputs_of(rank, step))
    return model, model(inputs_of(rank, 2))


def test_the_backward_pass_does_not_wait_for_other_hosts(tmp_path):
    def body(rank):
        model, loss = before_third_backward(rank)
        if rank == 2:
            wait_for(tmp_path / "last bucket")
        else:
            model.module.weights[0].register_hook(lambda _: (tmp_path / "last bucket").touch())
        loss.backward()

    on_hosts(body, "aab", tmp_path)


def test_a_lost_host_is_named_on_all_ranks_and_they_go_on(tmp_path):
    """Rank 1 learns of the loss at its first bucket, while its neighbour waits for it at the second."""

    def after_the_loss(all_reduce):
        def late(*arguments, **named):
            dist.all_reduce = all_reduce
            main = collectives_of(dist.group.WORLD)._router._communicators._main
            wait_until("the loss", main._handle.failure)
            return all_reduce(*arguments, **named)

        return late

    def body(rank):
        model, loss = before_third_backward(rank)
        if rank == 0:
            model.module.weights[1].register_hook(lambda _: (tmp_path / "second bucket").touch())
        if rank == 1:
            dist.all_reduce = after_the_loss(dist.all_reduce)
        if rank == 2:
            wait_for(tmp_path / "second bucket")
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 2"):
            loss.backward()
        if hasattr(dist, "shrink_group"):
            dist.shrink_group([2])
            check_steps(dist.get_rank(), "aab")

    on_hosts(body, "aabc", tmp_path, doomed=[2])


@pytest.mark.ranks(2, "gloo")
def test_a_job_on_another_backend(rank):
    with pytest.raises(TypeError, match=r'new_group\(backend="allsum"\)'):
        ErrorFeedback()
    with pytest.raises((TypeError, ValueError), match="cpu"):
        averaged(hooked(group=dist.new_group(backend="cpu:gloo,cuda:allsum")), inputs_of(rank, 0))

    group = dist.new_group(backend="allsum")
    model = DDP(Given([64], torch.float32))
    model.register_comm_hook(ErrorFeedback(group), error_feedback_hook)
    wanted = Feedback("ab").average([gradient(each, 0, 64) for each in range(2)])
    assert_equal(averaged(model, [gradient(rank, 0, 64)]), [wanted])
    assert allsum.counters(group).bytes_sent == 2 * 34


@pytest.mark.ranks(2)
def test_what_the_wire_cannot_carry_is_averaged_exactly(rank):
    inputs = [values(each, (50,), torch.float64) for each in range(2)]
    assert_equal(averaged(hooked([50], torch.float64), [inputs[rank]]), [sum(inputs) / 2])

    model = DDP(nn.Embedding(3, 2, sparse=True))
    model.register_comm_hook(ErrorFeedback(), error_feedback_hook)
    (model(torch.tensor([rank])) * (rank + 1)).sum().backward()
    assert model.module.weight.grad.to_dense().tolist() == [[0.5, 0.5], [1, 1], [0, 0]]


@pytest.mark.ranks(1)
def test_a_hooked_model_can_be_copied():
    model = hooked()
    assert_equal(averaged(model, inputs_of(0, 0)), inputs_of(0, 0))
    assert_equal(averaged(copy.deepcopy(model), inputs_of(0, 1)), inputs_of(0, 1))
