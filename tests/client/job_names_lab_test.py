"""Two jobs on two hosts have the same launcher's variables and start in turns. Each gets its own sum."""

import ctypes
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks" / "lab"))
from cluster import Cluster, finish, require_lab, wait_until

OK, INT32, SUM = 0, 2, 0
LAUNCHES = [
    {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"},
    {"MASTER_ADDR": "clone", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "1", "GROUP_WORLD_SIZE": "1"},
]


def run_rank(build, value):
    library = ctypes.CDLL(str(build / "lib" / "liballsum.so"))
    comm, data = ctypes.c_void_p(), (ctypes.c_int32 * 1)(value)
    assert library.allsum_comm_create_from_env(ctypes.byref(comm)) == OK
    assert library.allsum_allreduce(comm, data, data, ctypes.c_size_t(1), INT32, SUM) == OK
    library.allsum_comm_destroy(comm)
    print(data[0])


def run_jobs(build, cluster, launch):
    pool = cluster.start_pool(build / "bin" / "allsum-server", hosts=[2], flags=["--threads", 1])
    ranks = []
    # The first two would make a whole job, if they had one name.
    for host, rank, value in [(0, 0, 1), (1, 1, 100), (0, 1, 1), (1, 0, 100)]:
        env = {**pool.env, **launch, "ALLSUM_JOB": "", "RANK": str(rank), "WORLD_SIZE": "2"}
        ranks.append(cluster.start(host, [sys.executable, __file__, build, value], env))
        wait_until("the rank to join", lambda: pool.reducers[0].err().count(" joined") >= len(ranks))
    sums = [int(out) for out in finish(ranks, timeout=120)]
    assert sums == [2, 200, 2, 200], f"{launch}: {sums}"
    pool.kill()


if __name__ == "__main__":
    if len(sys.argv) > 2:
        run_rank(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        require_lab()
        with Cluster(hosts=3) as lab:
            for variables in LAUNCHES:
                run_jobs(Path(sys.argv[1]), lab, variables)
