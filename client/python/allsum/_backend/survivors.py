"""How the ranks that stay in a group meet through the reducers, with no store."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from allsum._backend.errors import backend_error
from allsum._backend.host_communicator import HostCommunicator
from allsum._backend.steps import Step
from allsum._errors import Error, PeerLost
from allsum._native import DTYPES


class Survivors:
    """The later generations of a group's main communicator. All ranks here are those of the group."""

    def __init__(self, main: HostCommunicator, global_ranks: Sequence[int]) -> None:
        self._main = self._latest = main
        self._global_ranks = global_ranks
        self._members = list(range(main.world_size))  # of the latest

    def meet(self, excluded: Collection[int], record: object) -> tuple[HostCommunicator, list[Any]] | None:
        """Gives a communicator of all but `excluded`, which is now the caller's, and each rank's `record`.
        It gives None if the job cannot go on at the reducers, as after a timeout.

        If further ranks are lost it raises, and may be called again with those too.
        """
        if self._main._is_aborted:
            return None
        try:
            if ranks := [rank for rank, member in enumerate(self._members) if member in excluded]:
                self._latest.exclude(ranks)
                self._shrink()
            while len(self._members) + len(excluded) == len(self._global_ranks):
                with suppress(PeerLost):
                    records = _gather(self._latest, record)
                    met, self._latest = self._latest, self._main
                    return met, records
                self._shrink()
        except PeerLost as error:
            raise backend_error(f"this rank cannot go on in a smaller group: {error}") from None
        except Error:
            return None
        gone = [rank for rank in range(len(self._global_ranks)) if rank not in self._members]
        raise backend_error(
            f"more ranks are lost than shrink_group was given; call it again with {gone}",
            (self._global_ranks[rank] for rank in gone),
        )

    def close(self) -> None:
        if self._latest is not self._main:
            self._latest.abort()
            self._latest.close()

    def _shrink(self) -> None:
        last, self._latest = self._latest, self._latest.shrunk()
        if last is not self._main:
            last.close()
        gone = self._latest.change.gone
        self._members = [member for rank, member in enumerate(self._members) if rank not in gone]


def _gather(communicator: HostCommunicator, record: object) -> list[Any]:
    def gather(data: bytes) -> list[bytes]:
        own = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        whole = own.new_empty(communicator.world_size, len(data))
        communicator.post([Step("allgather", own, whole, len(data), DTYPES["uint8"].number, 0, 0)]).wait()
        return [bytes(row) for row in whole.tolist()]

    text = json.dumps(record).encode()
    longest = max(int.from_bytes(size, "big") for size in gather(len(text).to_bytes(4, "big")))
    return [json.loads(each) for each in gather(text.ljust(longest))]
