"""Narrow wires and error feedback on the fake CUDA."""

from types import SimpleNamespace

import fake_cuda
import pytest
import torch
from fake_cuda import use_gpu
from feedback_reference import Feedback, gradient
from ranks import run
from reference import assert_equal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from wire_cases import check_coalesced, check_lists

from allsum.hooks import ErrorFeedback, error_feedback_hook

pytestmark = fake_cuda.required


class KernelsOnTheCpu(TorchDispatchMode):
    """The fake has no kernels, so this runs each on copies, in the order of the current stream."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
        if operator.namespace != "aten" or operator.is_view or not any(each.is_cuda for each in tensors):
            return operator(*args, **kwargs)
        assert all(each.device == tensors[0].device for each in tensors), operator
        copies = {id(each): each.cpu() for each in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda each: copies[id(each)], (args, kwargs))
        result = operator(*args, **kwargs)
        written = [each for each in tensors if copies[id(each)] is result]
        return written[0].copy_(result) if written else result.to(tensors[0].device)


@pytest.mark.ranks(3, ALLSUM_WIRE="int8")
def test_lists_and_coalesced_calls():
    use_gpu()
    check_lists("cuda")
    check_coalesced("cuda")


@pytest.mark.parametrize("placement", ["ab", "aabb"])
def test_a_node_feeds_back_what_the_wire_rounded_from_its_sum(placement):
    def body(rank):
        use_gpu(gpus_per_node=placement.count("a"))
        for dtype in (torch.float32, torch.bfloat16):
            state, reference = ErrorFeedback(), Feedback(placement)
            for step in range(3):
                inputs = [gradient(each, step, 1001, dtype) for each in range(len(placement))]
                tensor = inputs[rank].cuda()
                bucket = SimpleNamespace(buffer=tensor.detach, index=lambda: 0, parameters=list)
                with KernelsOnTheCpu():
                    result = error_feedback_hook(state, bucket).wait()
                assert_equal(result.cpu(), reference.average(inputs))

    run(body, len(placement), env={"FAKE_CUDA_GPUS": "2", "ALLSUM_STRICT": "1"})
