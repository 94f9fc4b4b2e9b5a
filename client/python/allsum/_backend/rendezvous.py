"""How a group's ranks agree, through torch's store, on the members and on a unique job name.

The store may hold records of an earlier attempt or group under the same keys. So each rank draws a nonce. The
leader, which is the group's rank 0, admits a member once that has echoed the leader's nonce, and answers
under a key made of the member's nonce. The leader's nonce then names the job.
"""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from itertools import groupby
from typing import Any, NoReturn, TypeVar

from allsum._backend.errors import backend_error
from allsum._native import host_id, launch_id

Decision = TypeVar("Decision")
_LONGEST_SLEEP_SECONDS = 0.1
# With this, a communicator's name still fits whole into those of its rails.
_MAX_LAUNCH_BYTES = 140


@dataclass
class _Announcement:
    nonce: str
    ranks: str
    world: str  # the default group's job name, if it is allsum's; unique to this attempt
    host: str
    echo: str = ""  # set by a member: the leader's nonce
    missing: list[list[int]] = field(default_factory=list)  # set by the leader: the runs that it waits for
    failure: dict[str, Any] = field(default_factory=dict)  # for ranks that come after this one gave up


def launch_of(name: str) -> str:
    """The part of a group's name that all groups of a launch share."""
    return name.rpartition("/")[0]


def _runs(ranks: Sequence[int]) -> list[list[int]]:
    """The first and last of each run of consecutive ranks, which keeps a large group's records short."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    return [[run[0], run[-1]] for run in runs]


def _format(runs: list[list[int]]) -> str:
    parts = [f"{a}-{b}" if b > a + 1 else f"{a}, {b}" if b > a else str(a) for a, b in runs]
    return f"[{', '.join(parts)}]"


class Rendezvous:
    """All ranks here are global ones."""

    def __init__(
        self, store: Any, rank: int, ranks: Sequence[int], timeout: timedelta, group_name: str, world: str
    ) -> None:
        self._store, self._rank, self._ranks, self._timeout = store, rank, ranks, timeout.total_seconds()
        # The random part makes the name unique. The rest helps whoever reads the reducers' logs.
        launch = launch_of(world) or launch_id()[:_MAX_LAUNCH_BYTES].decode(errors="ignore")
        launch = launch or f"torch-{secrets.token_hex(4)}"
        nonce = f"{launch}/{group_name[:16].replace('/', '-')}-{secrets.token_hex(8)}"
        self._own = _Announcement(nonce, _format(_runs(ranks)), world, host_id())
        self._seen: dict[int, _Announcement] = {}
        self._last_progress = time.monotonic()
        self._name = ""
        self._heads: dict[str, int] = {}  # the group's first rank on each host

    def join(self, decide: Callable[[int, int], Decision]) -> tuple[str, Decision]:
        """Gives the group's name, which no other group, launch or restart has, and what the leader decides
        from the numbers of ranks and hosts.
        """
        self._publish()
        answer = self._lead(decide) if self._rank == self._ranks[0] else self._follow(self._ranks[0])
        self._name, self._heads = answer["name"], answer["heads"]
        return self._name, answer["decision"]

    def gather_from_hosts(self, make: Callable[[int], dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """After join(): what `make` gives on the first rank of each host, from the number of hosts."""
        keys = {host: f"allsum/host/{self._name}/{host}" for host in self._heads}
        if self._rank in self._heads.values():
            self._store.set(keys[self._own.host], json.dumps(make(len(self._heads))))
        for host, key in keys.items():
            self._last_progress = time.monotonic()
            while not self._store.check([key]):
                self._sleep_or_time_out(_runs([self._heads[host]]))
        return {host: json.loads(self._store.get(key)) for host, key in keys.items()}

    def _lead(self, decide: Callable[[int, int], object]) -> dict[str, Any]:
        missing = list(self._ranks[1:])
        while missing := [rank for rank in missing if not self._admit(rank)]:
            if answer := self._read_answer():
                self._give_up(**answer["failure"])
            if (runs := _runs(missing)) != self._own.missing:
                self._own.missing = runs
                self._publish()
            self._sleep_or_time_out(self._own.missing)
        heads: dict[str, int] = {}
        for rank in self._ranks:
            heads.setdefault(self._seen.get(rank, self._own).host, rank)
        answer = {"name": self._own.nonce, "heads": heads, "decision": decide(len(self._ranks), len(heads))}
        for member in self._seen.values():
            self._answer(member, **answer)
        return answer

    def _admit(self, rank: int) -> bool:
        member = self._read(rank)
        if member and self._is_current(member) and member.ranks != self._own.ranks:
            self._give_up(**self._disagreement(rank))
        return member is not None and member.echo == self._own.nonce

    def _follow(self, rank: int) -> dict[str, Any]:
        while not (answer := self._read_answer()):
            leader = self._read(rank)
            if leader and self._is_current(leader) and (leader.failure or leader.ranks != self._own.ranks):
                self._give_up(**leader.failure or self._disagreement(rank))
            if leader and leader.nonce != self._own.echo:
                self._own.echo = leader.nonce
                self._publish()
            self._sleep_or_time_out(leader.missing if leader and leader.missing else _runs([rank]))
        if "failure" in answer:
            self._give_up(**answer["failure"])
        return answer

    def _is_current(self, record: _Announcement) -> bool:
        return record.echo == self._own.nonce or record.world == self._own.world != ""

    def _disagreement(self, rank: int) -> dict[str, Any]:
        """The arguments of backend_error."""
        lists = f"rank {self._rank} has ranks {self._own.ranks}, and rank {rank} has {self._seen[rank].ranks}"
        return {"text": f"the ranks disagree on who is in their group: {lists}", "ranks": [self._rank, rank]}

    def _give_up(self, **failure: Any) -> NoReturn:
        self._own.failure = failure
        self._publish()
        for rank in self._ranks if self._rank == self._ranks[0] else self._ranks[:1]:
            if rank != self._rank and (record := self._read(rank)):
                self._answer(record, failure=failure)
        raise backend_error(**failure)

    def _sleep_or_time_out(self, missing: list[list[int]]) -> None:
        waited = time.monotonic() - self._last_progress
        if waited > self._timeout:
            others = [rank for rank, record in self._seen.items() if record.ranks != self._own.ranks]
            cause = (
                f"unless an earlier attempt left that record, {self._disagreement(others[0])['text']}"
                if others
                else "they are late, or the ranks disagree on who is in their group"
            )
            raise backend_error(
                f"ranks {_format(missing)} did not join the group of ranks {self._own.ranks} "
                f"within {self._timeout:g} s: {cause}",
                (rank for first, last in missing for rank in range(first, last + 1)),
            )
        time.sleep(min(max(waited / 8, 0.001), _LONGEST_SLEEP_SECONDS))

    def _publish(self) -> None:
        self._store.set(f"allsum/rank/{self._rank}", json.dumps(asdict(self._own)))

    def _read(self, rank: int) -> _Announcement | None:
        fields = self._get(f"allsum/rank/{rank}")
        if fields and (record := _Announcement(**fields)) != self._seen.get(rank):
            self._seen[rank], self._last_progress = record, time.monotonic()
        return self._seen.get(rank)

    def _answer(self, asker: _Announcement, **answer: object) -> None:
        self._store.set(f"allsum/answer/{asker.nonce}", json.dumps(answer))

    def _read_answer(self) -> dict[str, Any]:
        return self._get(f"allsum/answer/{self._own.nonce}")

    def _get(self, key: str) -> dict[str, Any]:
        return dict(json.loads(self._store.get(key))) if self._store.check([key]) else {}
