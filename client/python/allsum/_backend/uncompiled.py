"""Keeps torch.compile out of the backend."""

import contextlib
import inspect
from typing import TypeVar

import torch

Class = TypeVar("Class", bound=type)


def uncompiled(owner: Class) -> Class:
    """Inside a compiled function, Dynamo takes over every Python frame, even one that DDP's C++ calls. This
    exempts a class's methods and all that they call. torch.compiler.disable would import Dynamo, for seconds.
    """
    with contextlib.suppress(AttributeError):  # a torch that has moved these still serves eager programs
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for method in filter(inspect.isfunction, vars(owner).values()):
            frames.set_code_exec_strategy(method.__code__, skip)
    return owner
