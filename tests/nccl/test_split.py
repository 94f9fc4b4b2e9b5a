"""Under `allsum run`, the children of ncclCommSplit use the reducers. split/ has the fake NCCL."""

import sys

import pytest

from support.paths import build
from support.processes import finish

LOAD = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).run_split(*map(str.encode, sys.argv[2:])))"
WAYS = [
    "",
    "non-blocking",
    "grouped inheriting",
    "non-blocking grouped",
    "non-blocking inheriting",
    "simulated",
]


@pytest.fixture
def split(processes, tmp_path):
    """Gives each rank's line."""
    pool = processes.start_pool(1)

    def run(colours, ways="", gpus=1, last_rank_too="", last_rank_env=None, **env):
        ranks = []
        for rank in range(len(colours)):
            its_ways = f"{ways} {last_rank_too}" if rank == len(colours) - 1 else ways
            program = [sys.executable, "-c", LOAD, build.library("libnccl-split-program.so"), its_ways]
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": str(len(colours)),
                "DRIVER_GPUS": str(gpus),
                "DRIVER_FOLDER": str(tmp_path),
                "NCCL_SOCKET_IFNAME": "=lo",
                "ALLSUM_OWN_REDUCER": "0",
            }
            if rank == len(colours) - 1:
                variables |= last_rank_env or {}
            command = [build.program("allsum"), "run", "--", *program, " ".join(map(str, colours))]
            ranks.append(processes.start(command, {**pool.env, **variables, **env}))
        return [line.strip() for line in finish(ranks, timeout=120)]

    return run


@pytest.mark.parametrize("ways", WAYS)
def test_the_groups_of_hybrid_sharding_use_the_reducers(split, ways):
    assert split([0, 1] * 3, ways, gpus=2) == ["reducers 4 2 0, 3 made", "reducers 5 3 1, 3 made"] * 3


@pytest.mark.parametrize("ways", WAYS[:2])
def test_a_rank_may_have_no_colour(split, ways):
    lines = split([7, 7, -1, 7, 7, -1], ways, gpus=2)
    assert lines[2] == lines[5] == "none, 1 made"
    assert {lines[rank] for rank in (0, 1, 3, 4)} == {"reducers 4 3 1 0, 3 made"}


@pytest.mark.parametrize("ways", WAYS[:2])
def test_a_child_that_has_nothing_to_gain_is_made_once(split, ways):
    within_nodes = split([0, 0, 1, 1, 2, 2], ways, gpus=2)
    assert within_nodes == [f"ring {rank | 1} {rank & ~1}, 2 made" for rank in range(6)]


def test_a_child_that_nccl_gives_collnet_is_kept(split):
    assert split([0] * 6 + [-1] * 2, gpus=2)[:6] == ["reducers 5 4 3 2 1 0, 2 made"] * 6


def test_no_rank_remakes_a_child_whose_node_has_declined(split):
    # Only each node's first rank takes part in the vote.
    lines = split([0] * 6, gpus=2, ALLSUM_SERVERS="127.0.0.1:1", ALLSUM_NCCL_POOL_WAIT="0.2")
    assert lines == ["ring 5 4 3 2 1 0, 2 made"] * 6


def test_all_ranks_keep_the_child_if_only_some_would_remake_it(split):
    lines = split([0] * 6, gpus=2, last_rank_env={"NCCL_COLLNET_ENABLE": "0"})
    assert lines == ["ring 5 4 3 2 1 0, 3 made"] * 5 + ["ring 5 4 3 2 1 0, 2 made"]


def test_an_abort_ends_a_split_that_a_rank_never_joins(split):
    assert split([0] * 3, "non-blocking aborted", last_rank_too="late") == ["none"] * 3


def test_the_switch_leaves_nccl_alone(split):
    assert split([0] * 3, ALLSUM_NCCL_SPLIT="0") == ["ring 2 1 0, 2 made"] * 3


def test_the_library_brings_only_the_c_runtime_into_a_process(processes):
    library = build.library("libnccl-split-allsum.so")
    assert "libstdc++" not in processes.run(["readelf", "--dynamic", library]).out()
    exported = processes.run(["nm", "--dynamic", "--defined-only", "--just-symbols", library]).out().split()
    assert exported == [
        "allsum_nccl_split_notices",
        "ncclCommAbort",
        "ncclCommGetAsyncError",
        "ncclCommSplit",
        "ncclGroupEnd",
        "ncclGroupSimulateEnd",
        "ncclGroupStart",
    ]
