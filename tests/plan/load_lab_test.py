"""A load generator tells its own link from the pool's. The links are slow, so a busy machine fills them."""

import json
import sys
import unittest

from command import ALLSUM, PROGRAMS, REPOSITORY, CommandTest

sys.path.insert(0, str(REPOSITORY / "benchmarks" / "lab"))
from cluster import Cluster, require_lab


class Bottleneck(CommandTest):
    def generator(self, generator_mbit, reducer_mbit, *more):
        with Cluster(hosts=4, mbit=reducer_mbit) as cluster:
            cluster.set_rate(0, generator_mbit)
            pool = cluster.start_pool(PROGRAMS / "allsum-server", hosts=[1, 2, 3])
            flags = ["--json", "--workers", 2, "--sizes", "1M", "--in-place", "-n", 2, "-c", 0, *more]
            return json.loads(cluster.run(0, [ALLSUM, "bench", *flags], pool.env, timeout=120))["generator"]

    def test_the_generators_link(self):
        generator = self.generator(generator_mbit=50, reducer_mbit=500)
        self.assertTrue(generator["is_bottleneck"], generator)

    def test_the_reducers_are_not_loaded_alone_if_that_is_declined(self):
        self.assertEqual(self.generator(200, 200, "--no-probe")["reducers_alone"], [])

    def test_the_pool(self):
        generator = self.generator(generator_mbit=1000, reducer_mbit=20)
        self.assertEqual(len(generator["reducers_alone"]), 3)
        for reducer in generator["reducers_alone"]:
            self.assertEqual(reducer.keys(), {"address", "gbps"})
            self.assertLess(reducer["gbps"], 0.03)
        # On a machine that is short of CPU, that is rightly named in the pool's place.
        self.assertIn(generator["limit"], ("pool", "cpu"), generator)


if __name__ == "__main__":
    require_lab()
    unittest.main()
