"""A job whose workers are killed, cut off and added, in the lab or on loopback."""

import secrets
from collections.abc import Iterable
from signal import SIGUSR1

from support.lab.cluster import Cluster
from support.lab.harness import Report, expect, reports
from support.paths import build
from support.processes import PATIENCE, Command, Environment, Process, finish, wait_until


class ElasticJob:
    """Ranks of bin/elastic-worker, which check every sum. Each has a bit of its own as its id."""

    def __init__(
        self, cluster: Cluster, hosts: Iterable[int], env: Environment, words: int = 1000, under: Command = ()
    ) -> None:
        """Returns once all ranks have summed. A call has `words` of 8 bytes."""
        self.cluster = cluster
        self.env = {"ALLSUM_JOB": f"elastic-{secrets.token_hex(4)}", **env}
        self.hosts: dict[Process, int] = {}
        self.members: list[Process] = []  # in the order of their ranks
        self._words, self._under = words, under
        places = list(hosts)
        for rank, host in enumerate(places):
            self._start(host, [], {"RANK": str(rank), "WORLD_SIZE": str(len(places))})
        self.wait_for_members()

    def add(self, host: int) -> Process:
        return self._start(host, ["join"], {})

    def drop(self, hosts: Iterable[int]) -> list[Process]:
        """Gives the members on these hosts, which the job is now expected to go on without."""
        lost = set(hosts)
        dropped = [worker for worker in self.members if self.hosts[worker] in lost]
        self.members = [worker for worker in self.members if worker not in dropped]
        return dropped

    def wait_for_members(self) -> float:
        """Until a generation of just the members has summed on each. Gives when it had on the last."""
        ids = sum(1 << index for index, worker in enumerate(self.hosts) if worker in self.members)

        def summed_at(worker: Process) -> float:
            def latest() -> float | None:
                if not worker.running():
                    raise worker.failure()
                report = (sums_of(worker) or [{}])[-1]
                return report["summed_at"] if report.get("ids") == ids else None

            return wait_until(f"{worker.name} to sum with the ids {ids:b}", latest) or 0

        return max(summed_at(worker) for worker in self.members)

    def expect_given_up(self, worker: Process) -> None:
        """It must end with PEER_LOST, and have summed in no generation but the first."""
        expect(worker.wait() == 3 and "peer lost: " in worker.err(), "PEER_LOST", worker)
        expect(all(report["generation"] == 0 for report in sums_of(worker)), "no new generation", worker)

    def stop(self) -> None:
        """Raises unless the members have kept their order, and end with one state."""
        self.wait_for_members()
        self.members[0].popen.send_signal(SIGUSR1)
        finish(self.members, PATIENCE)
        first = reports(self.members[0])[-1]
        for rank, worker in enumerate(self.members):
            last = reports(worker)[-1]
            expect(last["rank"] == rank, f"rank {rank}", worker)
            expect(all(last[name] == first[name] for name in ("sums", "digest")), "rank 0's state", worker)

    def _start(self, host: int, arguments: Command, place: Environment) -> Process:
        program: Command = [build.program("elastic-worker"), 1 << len(self.hosts), self._words, *arguments]
        worker = self.cluster.start(host, [*self._under, *program], {**self.env, **place})
        self.hosts[worker] = host
        self.members.append(worker)
        return worker


def sums_of(worker: Process) -> list[Report]:
    """Its first sum in each generation."""
    return [report for report in reports(worker) if "summed_at" in report]
