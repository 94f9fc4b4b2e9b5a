"""The comparisons. Each prints its figures, and fails if a result is wrong."""

import functools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import workloads
from lab_ranks import on_hosts
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from workloads import Training

import allsum
from support.lab.cluster import Cluster
from support.processes import HarnessError

DUPLEX_BYTES = 16 << 20


def step_seconds(ranks: list[Training]) -> float:
    return max(rank.seconds for rank in ranks)


def mean_losses(ranks: list[Training]) -> list[float]:
    return [statistics.mean(step) for step in zip(*(rank.losses for rank in ranks), strict=True)]


class Experiments:
    def __init__(self, cluster: Cluster, workers: int, steps: int) -> None:
        self._cluster, self._workers, self._steps = cluster, workers, steps
        self._pool = cluster.start_pool(range(workers, cluster.hosts))
        self._exact_gradient = workloads.exact_first_gradient(workers)
        allsum.register()
        warnings.simplefilter("ignore", FutureWarning)  # for the collectives' names that every torch has

    def ddp(self) -> None:
        size = 4 * self._exact_gradient.numel()
        print(
            f"\nDDP on {size / 2**20:.1f} MiB of gradients; the link forces {self._link_seconds(size):.3f} s"
        )
        gloo = self._train("gloo")
        self._print_table({"gloo": gloo, "allsum": self._undisturbed})
        gap = max(
            abs(a / b - 1) for a, b in zip(mean_losses(self._undisturbed), mean_losses(gloo), strict=True)
        )
        counters = self._undisturbed[0].counters
        skipped = counters.zero_bytes_skipped / counters.bytes_sent
        print(
            f"losses differ by at most {gap:.1e} of their value; {skipped:.2%} of bytes were skipped as zeros"
        )
        if gap > 1e-5:
            raise HarnessError("the losses differ by more than rounding")

    def narrow(self) -> None:
        print("\nDDP on narrow wires")
        rows = {"gloo, fp16 hook": self._train("gloo", hook=fp16_compress_hook)}
        rows |= {
            f"allsum, {wire} wire": self._train("allsum", wire=wire) for wire in ("fp16", "bf16", "int8")
        }
        self._print_table(rows)

    def kill(self) -> None:
        calm = self._undisturbed
        hit = self._train("allsum", victim=self._pool.reducers[0].popen.pid)
        if not all(rank.counters.failovers for rank in hit):
            raise HarnessError("a rank did not notice the kill")
        if {rank.weights_digest for rank in calm + hit} != {calm[0].weights_digest}:
            raise HarnessError("the weights differ after a reducer was killed")
        print("\nWith a reducer killed in mid-step, every rank ends with the same weights as without")
        self._pool.reducers[:1] = self._cluster.start_pool([self._workers], env=self._pool.env).reducers

    def duplex(self) -> None:
        link = self._link_seconds(DUPLEX_BYTES)
        print(f"\nAll-gather and reduce-scatter of S = {DUPLEX_BYTES >> 20} MiB each; S/B is {link:.3f} s")
        for backend in ("gloo", "allsum"):
            times = self._on_ranks(backend, lambda rank: workloads.gather_and_scatter(rank, DUPLEX_BYTES, 3))
            for name in times[0]:
                seconds = max(rank[name] for rank in times)
                print(f"{backend:<8}{name:<16}{seconds:7.3f} s {seconds / link:6.2f} S/B")

    def latency(self) -> None:
        print("\nA 4-byte all-reduce, in microseconds")
        print(f"{'':<20}{'gloo':>8}{'allsum':>8}{'ratio':>8}")
        for name, hosts in (
            ("2 ranks, one host", [0, 0]),
            ("2 hosts", [0, 1]),
            ("all workers", range(self._workers)),
        ):
            gloo, ours = on_hosts(self._cluster, hosts, "gloo", workloads.tiny_all_reduce, self._pool.env)[0]
            print(f"{name:<20}{gloo * 1e6:8.0f}{ours * 1e6:8.0f}{ours / gloo:8.2f}")

    @functools.cached_property
    def _undisturbed(self) -> list[Training]:
        return self._train("allsum")

    def _link_seconds(self, size: int) -> float:
        return size * 8 / (self._cluster.mbit * 1e6)

    def _train(self, backend: str, wire: str = "exact", **options: Any) -> list[Training]:
        return self._on_ranks(backend, lambda rank: workloads.train(rank, self._steps, **options), wire)

    def _on_ranks(self, backend: str, body: Callable[[int], Any], wire: str = "exact") -> list[Any]:
        return on_hosts(
            self._cluster, range(self._workers), backend, body, {**self._pool.env, "ALLSUM_WIRE": wire}
        )

    def _print_table(self, rows: dict[str, list[Training]]) -> None:
        """The error is the first gradient's distance from the fp64 mean, over that mean's norm."""
        print(f"{'':<20}{'s a step':>9}{'speed':>8}{'first loss':>12}{'last loss':>12}{'error':>10}")
        baseline = step_seconds(next(iter(rows.values())))
        for name, ranks in rows.items():
            seconds, losses = step_seconds(ranks), mean_losses(ranks)
            error = (ranks[0].first_gradient - self._exact_gradient).norm() / self._exact_gradient.norm()
            speed = f"{seconds:9.3f}{baseline / seconds:7.2f}x"
            print(f"{name:<20}{speed}{losses[0]:12.6f}{losses[-1]:12.6f}{error:10.1e}")
