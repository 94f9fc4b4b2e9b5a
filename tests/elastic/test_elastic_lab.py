"""A network that splits in two, with a reducer on each side, never gives two jobs."""

import pytest

from support.lab.cluster import Cluster
from support.lab.elastic import ElasticJob

LIMITS = {"ALLSUM_SILENCE": "1", "ALLSUM_HOST_SILENCE": "2"}


@pytest.mark.parametrize(
    ("ranks", "losers"),
    [pytest.param(5, [0, 3], id="the larger side"), pytest.param(4, [1, 2], id="rank 0's side in a tie")],
)
def test_only_one_side_goes_on(ranks, losers):
    with Cluster(ranks + 2) as lab:
        job = ElasticJob(lab, range(ranks), lab.start_pool([ranks, ranks + 1], env=LIMITS).env)
        lab.split([*losers, ranks])
        cut_off = job.drop(losers)
        job.wait_for_members()
        lab.mend(losers[0])
        for worker in cut_off:
            job.expect_given_up(worker)
        job.add(losers[0])
        job.stop()


def test_the_smaller_side_gives_up_by_itself():
    with Cluster(5) as lab:
        job = ElasticJob(lab, range(3), lab.start_pool([3, 4], env=LIMITS).env)
        lab.split([0, 3])
        job.expect_given_up(*job.drop([0]))
        job.stop()
