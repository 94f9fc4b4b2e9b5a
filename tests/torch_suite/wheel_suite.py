"""The `distributed_test` module of torch's wheel, imported so that any of its cases can be run.

Its gates are evaluated on import. They are given Gloo's name, and only mark a case, which stays callable.
"""

import importlib
import os
import unittest
from unittest import mock

from torch.testing._internal import common_distributed, common_utils


def _mark(case):
    case.__unittest_skip__ = True
    return case


with (
    mock.patch.dict(os.environ, BACKEND="gloo", WORLD_SIZE="4", INIT_METHOD="file://"),
    mock.patch.multiple(common_distributed, skip_if_no_gpu=_mark, skip_if_small_worldsize=_mark),
    mock.patch.object(common_utils, "IS_SANDCASTLE", False),  # where a skipped case passes
    mock.patch.object(unittest, "skip", lambda _reason: _mark),
    mock.patch.object(unittest.case, "skip", lambda _reason: _mark),
):
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")

_cases = {
    name: case for name, case in vars(suite.DistributedTest._DistTestBase).items() if name.startswith("test_")
}
NAMES = set(_cases)
# Torch skips these on Gloo, with four ranks and no GPU.
GATED = {name for name, case in _cases.items() if getattr(case, "__unittest_skip__", False)}
