"""The speed targets on clean links. Each row runs allsum with its defaults, in a lab of its own."""

from collections.abc import Iterator, Sequence

from contenders import CONTENDERS, Race, slowest
from figures import KIB, MIB, Figure, Session
from rough_rows import expect_named

from support.lab.cluster import Cluster
from support.paths import build
from support.processes import Process, finish


def race(
    names: Sequence[str],
    steps: str,
    *,
    workers: int,
    reducers: int,
    mbit: int = 0,
    delay_us: int = 0,
    star: tuple[int, int] | tuple[None, None] = (None, None),
) -> dict[str, dict[int, float]]:
    with Cluster(workers + reducers, mbit, delay_us) as cluster:
        setting = Race(cluster, range(workers), range(workers, cluster.hosts), steps, *star)
        return {name: setting.time(name) for name in names}


def percent_of_link(size: int, seconds: float, mbit: int) -> float:
    return 100 * size * 8 / (mbit * 1e6) / seconds


def link(session: Session) -> Iterator[Figure]:
    size = 16 * MIB
    for workers, mbit, target in [(4, 200, 95), (8, 100, 95), (16, 50, 92)]:
        names = ["allsum", "gloo-ring"]
        times = race(names, f"{size}x3", workers=workers, reducers=workers, mbit=mbit)
        shares = {name: percent_of_link(size, times[name][size], mbit) for name in names}
        for name, share in shares.items():
            session.link.setdefault(name, {})[workers] = share
        yield Figure(f"16 MiB, {workers} workers, {mbit} Mbit/s", shares["allsum"], "% of the link", target)
        yield Figure("  its speed over Gloo's ring", shares["allsum"] / shares["gloo-ring"], "x")


def sizes(session: Session) -> Iterator[Figure]:
    """Algorithms that send the whole buffer several times over are left out of the sizes where they trail.

    The links are slow because at 400 Mbit/s the process that delays the packets needs over two cores.
    """
    small, large = [4 << 2 * step for step in range(10)], [4 * MIB, 16 * MIB, 64 * MIB]
    rivals = [name for name in CONTENDERS if name.startswith(("gloo", "mpi"))]
    wasteful = ("gloo-ring-whole", "mpi-linear", "mpi-nonoverlapping", "mpi-recursive-doubling")
    lean = [name for name in rivals if name not in wasteful]
    for chosen, names in [(small, rivals), (large, lean)]:
        steps = ",".join(f"{size}x{9 if size < MIB else 3 if size < 64 * MIB else 1}" for size in chosen)
        times = race(["allsum", *names], steps, workers=8, reducers=8, mbit=100, delay_us=1000)
        for size in chosen:
            for family in ("allsum", "gloo", "mpi"):
                best_of_family = min(row[size] for name, row in times.items() if name.startswith(family))
                session.sizes.setdefault(family, {})[size] = best_of_family
            seconds, best = min((times[name][size], name) for name in names)
            yield Figure(f"{size} bytes: speed over {best}", seconds / times["allsum"][size], "x", 1)


def latency(session: Session) -> Iterator[Figure]:
    steps = f"{KIB}x150"
    two = race(["allsum", "star"], steps, workers=2, reducers=2, delay_us=2000)
    many = race(["allsum"], steps, workers=16, reducers=16, delay_us=2000)
    ours = two["allsum"][KIB]
    yield Figure("1 KiB, 2 ms, 2 workers: time over the star's", ours / two["star"][KIB], "x", at_most=1.15)
    yield Figure("  time at 16 workers over that at 2", many["allsum"][KIB] / ours, "x", at_most=1.3)


def delay(session: Session) -> Iterator[Figure]:
    size = 32 * MIB
    times = race(["allsum"], f"{size}x3", workers=4, reducers=4, mbit=200, delay_us=5000)
    share = percent_of_link(size, times["allsum"][size], 200)
    yield Figure("32 MiB, 4 workers, 200 Mbit/s, 5 ms", share, "% of the link", 90)


def long_link(session: Session) -> Iterator[Figure]:
    size, names, star = 128 * MIB, ["allsum", "star"], (128 * KIB, 16)
    times = race(names, f"{size}x3", workers=2, reducers=4, mbit=500, delay_us=25_000, star=star)
    ratio = times["allsum"][size] / times["star"][size]
    yield Figure("128 MiB, 500 Mbit/s, 25 ms: time over the star's", ratio, "x", at_most=1.15)


def unlimited(session: Session) -> Iterator[Figure]:
    size = 64 * MIB
    times = race(["allsum", "star"], f"{size}x30", workers=2, reducers=2, star=(256 * KIB, 8))
    ratio = times["allsum"][size] / times["star"][size]
    yield Figure("64 MiB, unlimited links: time over the star's", ratio, "x", at_most=1.25)


def run_workload(name: str) -> float:
    with Cluster(8, 200) as cluster:
        pool = cluster.start_pool(range(4, 8))
        ranks = cluster.start_ranks([build.program("speed_workload"), name], range(4), pool.env)
        ((size, seconds),) = slowest(finish(ranks), len(ranks)).items()
    return percent_of_link(size, seconds, 200)


def bert(session: Session) -> Iterator[Figure]:
    yield Figure("BERT-large's gradients at 1/64", run_workload("bert"), "% of the link", 93)


def sparse(session: Session) -> Iterator[Figure]:
    yield Figure("2% of the rows: speed over the dense limit", run_workload("sparse") / 100, "x", 5)


def zero_search(session: Session) -> Iterator[Figure]:
    """On unlimited links, where the processor is the limit and the search costs the most."""
    with Cluster(4) as cluster:
        pool = cluster.start_pool(range(2, 4))
        ranks = cluster.start_ranks([build.program("speed_workload"), "search"], range(2), pool.env)
        ratio = max(map(float, finish(ranks)))
    yield Figure("Dense data: time with the search for zeros", 100 * ratio, "% of that without", at_most=102)


def run_settled(cluster: Cluster, workers: int, reducers: range) -> tuple[float, Process]:
    """The share of the link in calls eight to ten, of 8 MiB, and rank 0."""
    size = 8 * MIB
    pool = cluster.start_pool(reducers)
    steps = f"{size + 4}x5,{size}x3"  # each step has an untimed call of its own
    ranks = cluster.start_ranks([build.program("contender_allsum"), steps], range(workers), pool.env)
    seconds = slowest(finish(ranks), workers)[size]
    pool.kill()
    return percent_of_link(size, seconds, cluster.mbit), ranks[0]


def slow_reducer(session: Session) -> Iterator[Figure]:
    with Cluster(9, 200) as cluster:
        cluster.set_rate(6, 20)
        share, rank_0 = run_settled(cluster, 4, range(4, 9))
        expect_named(rank_0, cluster.address(6))
    yield Figure("One reducer of five on a tenth of the link", share, "% of the link", 88)


def mixed(session: Session) -> Iterator[Figure]:
    workers, spares = 8, 6
    with Cluster(workers + spares, 100) as cluster:
        share, _ = run_settled(cluster, workers, range(cluster.hosts))
    best_time = 2 * workers * (workers - 1) / (workers**2 + spares * workers - 2 * spares)
    yield Figure("Reducers on 8 workers' hosts and 6 spare", share * best_time, "% of the best", 88)


def colocated(session: Session) -> Iterator[Figure]:
    size = 16 * MIB
    with Cluster(8, 100) as cluster:
        setting = Race(cluster, range(8), range(8), f"{size}x3")
        ours, ring = (setting.time(name)[size] for name in ("allsum", "gloo-ring"))
    yield Figure("Reducers on the workers' hosts only: time over Gloo's", ours / ring, "x", at_most=1.03)


ROWS = (
    link,
    sizes,
    latency,
    delay,
    long_link,
    unlimited,
    bert,
    slow_reducer,
    mixed,
    colocated,
    sparse,
    zero_search,
)
