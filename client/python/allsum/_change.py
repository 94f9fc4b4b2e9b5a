"""How one generation of a job differs from the one before."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    """On a rank that has just joined, `gone` is empty and `last_call` is 0."""

    generation: int = 0  # 0 for the ranks that the job started with
    gone: tuple[int, ...] = ()  # ranks of the generation before that were lost or have left
    joined: int = 0  # this many ranks, the last ones, are new
    last_call: int = 0  # the number of the last call of the generation before that all who stay had finished
