"""Runs one case of the suite on forked ranks, in place of torch's harness, which starts each afresh."""

import functools
import multiprocessing
import os
import re
from datetime import timedelta

import gpu_as_cpu
import torch
import torch.distributed as dist
from torch.testing._internal import common_utils
from wheel_suite import GATED, suite

import allsum
import allsum._backend.older_torch  # or every rank would import it
from support.forked import fork_ranks
from support.processes import PATIENCE

WAITS_OUT_A_TIMEOUT = re.compile("barrier_timeout|monitored_barrier|model_diff_shape")


class Case(suite.DistributedTest._DistTestBase, common_utils.TestCase):
    def _run_uneven_inputs_test(self, test_case, *args, **options):
        if test_case.name != "large_conv_model":  # which takes minutes on a CPU
            super()._run_uneven_inputs_test(test_case, *args, **options)


def _world_size(name):
    if re.search("new_subgroups|hierarchical|test_gather_object", name):
        return 4
    return 2 if name.startswith("test_ddp") else 3  # the subgroup of the collectives' cases is [1, 2]


def _timeout(name, *args, **units):
    """Replaces limits of 1 to 10 s, which a busy machine may miss and which are long to wait out."""
    limit = timedelta(*args, **units)
    if 1 <= limit.total_seconds() <= 10:
        return timedelta(seconds=3 if WAITS_OUT_A_TIMEOUT.search(name) else PATIENCE)
    return limit


def _adapt_suite(name, backend, folder):
    # These cases choose between a CPU's model and a GPU's by the name, and make no group.
    suite.BACKEND = "gloo" if name.startswith("test_accumulate_gradients") else backend
    suite.INIT_METHOD = f"file://{folder}/second_store"
    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.timedelta = functools.partial(_timeout, name)
    if name in GATED:
        gpu_as_cpu.install(backend)
        suite.init_multigpu_helper = lambda count, _: {rank: [rank] for rank in range(count)}
    if name == "test_ddp_logging_data_cpu" and backend != "gloo":
        dist.get_backend = lambda _: "custom"  # what DDP logs for every backend that is not built into torch
    if "compile" in name:
        torch.compile = functools.partial(torch.compile, backend="aot_eager")  # Inductor would compile C++


def run_case(name, backend, folder):
    """Gives each rank's counters. A rank that skips the case or exits fails it."""
    count = _world_size(name)
    barrier = multiprocessing.get_context("fork").Barrier(count, timeout=PATIENCE)
    (folder / "test_dir").mkdir()

    def run(rank):
        os.environ.update(BACKEND=backend, WORLD_SIZE=str(count), TEMP_DIR=str(folder))
        _adapt_suite(name, backend, folder)
        case = Case(name)
        case.rank, case.world_size, case.file_name = rank, count, f"{folder}/store"
        case._barrier = lambda **_: barrier.wait()  # the suite's own polls, and gives up after 10 s
        dist.init_process_group(backend, f"file://{case.file_name}", timedelta(seconds=PATIENCE), count, rank)
        common_utils.set_rng_seed(1234)
        barrier.wait()
        getattr(case, name)()
        barrier.wait()
        dist.destroy_process_group()
        return allsum.counters()

    return fork_ranks(run, count, 2 * PATIENCE)
