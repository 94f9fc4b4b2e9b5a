"""A load generator tells its own link from the pool's. The links are slow, so a busy machine fills them."""

import json

from command import ALLSUM

from support.lab.cluster import Cluster


def generator(generator_mbit, reducer_mbit, *more):
    with Cluster(hosts=4, mbit=reducer_mbit) as cluster:
        cluster.set_rate(0, generator_mbit)
        flags = ["--json", "--workers", 2, "--sizes", "1M", "--in-place", "-n", 2, "-c", 0, *more]
        # At a higher priority it never waits long for a core, which would rightly make the verdict "cpu".
        command = ["nice", "-n", "-20", ALLSUM, "bench", *flags]
        return json.loads(cluster.run(0, command, cluster.start_pool([1, 2, 3]).env))["generator"]


def test_the_generators_link():
    assert generator(generator_mbit=50, reducer_mbit=500)["limit"] == "link"


def test_the_reducers_are_not_loaded_alone_if_that_is_declined():
    assert generator(200, 200, "--no-probe")["reducers_alone"] == []


def test_the_pool():
    found = generator(generator_mbit=1000, reducer_mbit=20)
    assert (found["limit"], found["is_bottleneck"]) == ("pool", False)
    assert [reducer.keys() for reducer in found["reducers_alone"]] == [{"address", "gbps"}] * 3
    assert all(reducer["gbps"] < 0.03 for reducer in found["reducers_alone"])
