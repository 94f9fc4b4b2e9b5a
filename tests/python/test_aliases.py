"""Tensors that share memory within one call. It reads all inputs, and then writes the outputs in order."""

from functools import reduce

import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS_WITH_FALLBACKS
from reference import assert_equal, of_all_ranks
from torch.distributed import ReduceOp

RANKS = 3


def views(count):
    """Pairs of slices with `count` elements each: the same, overlapping, strided, and apart."""
    first = slice(0, count)
    others = (first, slice(count // 2, count // 2 + count), slice(0, 2 * count, 2), slice(count, 2 * count))
    return [pair for other in others for pair in ((first, other), (other, first))]


def cases():
    """Each rank's memory and pair. The ranks differ in their aliases."""
    for count in (1, 3000, 70_000):
        pairs, memories = views(count), of_all_ranks((2 * RANKS * count,), torch.int64)
        for index in range(len(pairs)):
            yield count, memories, [pairs[(index + 3 * rank) % len(pairs)] for rank in range(RANKS)]


def check(call, memories, writes):
    memory, expected = (memories[dist.get_rank()].clone() for _ in range(2))
    for place, result in writes:
        expected[place] = result
    call(memory)
    assert_equal(memory, expected)


def parts_of(memories, pairs, side):
    return [memory[pair[side]] for memory, pair in zip(memories, pairs, strict=True)]


def check_reductions(count, memories, pairs, op, fold):
    rank = dist.get_rank()
    mine = pairs[rank]
    results = [reduce(fold, parts_of(memories, pairs, side)) for side in (0, 1)]
    check(
        lambda memory: dist.all_reduce_coalesced([memory[place] for place in mine], op),
        memories,
        zip(mine, results, strict=True),
    )

    # Both outputs lie in the first input, which the second part reads too.
    def scatter_coalesced(memory):
        with dist._coalescing_manager():
            for place in mine:
                dist.reduce_scatter_tensor(memory[place], memory[: RANKS * count], op)

    scattered = reduce(fold, memories)[rank * count :][:count]
    check(scatter_coalesced, memories, [(place, scattered) for place in mine])
    check(
        lambda memory: dist.reduce_scatter(memory[mine[0]], [memory[mine[1]]] * RANKS, op),
        memories,
        [(mine[0], results[1])],
    )


def check_copies(count, memories, pairs):
    rank = dist.get_rank()
    mine = pairs[rank]
    firsts, seconds = (parts_of(memories, pairs, side) for side in (0, 1))
    places = [mine[0], mine[1], mine[0]]
    check(
        lambda memory: dist.all_gather([memory[place] for place in places], memory[mine[1]]),
        memories,
        zip(places, seconds, strict=True),
    )

    wholes = [slice(0, RANKS * count), slice(count, (RANKS + 1) * count)]

    def gather_coalesced(memory):
        with dist._coalescing_manager():
            for whole, place in zip(wholes, mine, strict=True):
                dist.all_gather_into_tensor(memory[whole], memory[place])

    check(gather_coalesced, memories, zip(wholes, map(torch.cat, (firsts, seconds)), strict=True))
    check(
        lambda memory: dist.all_to_all_single(memory[wholes[1]], memory[wholes[0]]),
        memories,
        [(wholes[1], torch.cat([memory[rank * count :][:count] for memory in memories]))],
    )
    check(
        lambda memory: dist.gather(memory[mine[1]], [memory[at] for at in places] if rank == 1 else None, 1),
        memories,
        zip(places, seconds, strict=True) if rank == 1 else [],
    )


@pytest.mark.parametrize("backend", BACKENDS_WITH_FALLBACKS)
@pytest.mark.ranks(RANKS)
def test_aliases_in_lists_and_coalesced_calls(backend):
    for case in cases():
        check_reductions(*case, ReduceOp.SUM, torch.add)
        check_reductions(*case, ReduceOp.BXOR, torch.bitwise_xor)
        check_copies(*case)


@pytest.mark.ranks(1)
def test_aliases_in_a_group_of_one():
    memory = torch.arange(6)
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(memory[2:4], memory[0:2])
        dist.all_gather_into_tensor(memory[3:5], memory[2:4])
    assert memory.tolist() == [0, 1, 0, 2, 3, 5]
