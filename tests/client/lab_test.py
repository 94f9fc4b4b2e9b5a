"""A rank aborts a call whose pages wait in its host's queue. What it then writes there is never summed."""

import ctypes
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks" / "lab"))
from cluster import Cluster, finish, require_lab

COUNT = 8 << 10  # one zero-copy send
OK, PEER_LOST, INT32, SUM = 0, 5, 2, 0


def run_rank(build, reducer):
    library = ctypes.CDLL(str(build / "lib" / "liballsum.so"))
    comm, ticket = ctypes.c_void_p(), ctypes.c_uint64()
    assert library.allsum_comm_create_from_env(ctypes.byref(comm)) == OK
    rank = library.allsum_comm_rank(comm)
    data = (ctypes.c_int32 * COUNT)(*range(rank + 1, rank + 1 + COUNT))
    assert library.allsum_barrier(comm) == OK
    if rank == 0:
        # Other traffic: the link's burst, and then half a second's worth.
        with socket.socket(type=socket.SOCK_DGRAM) as other:
            for _ in range(24):
                other.sendto(bytes(8192), (reducer, 9))
    size = ctypes.c_size_t(COUNT)
    assert library.allsum_iallreduce(comm, data, data, size, INT32, SUM, ctypes.byref(ticket)) == OK
    if rank == 0:
        time.sleep(0.2)
        library.allsum_comm_abort(comm)
        ctypes.memset(data, 0x11, ctypes.sizeof(data))
    elif (status := library.allsum_wait(comm, ticket)) != PEER_LOST:
        wrong = sum(value != 2 * index + 3 for index, value in enumerate(data))
        assert (status, wrong) == (OK, 0), f"status {status}, and {wrong} of {COUNT} sums are wrong"
    library.allsum_comm_destroy(comm)


def run_job(build):
    with Cluster(hosts=3) as cluster:
        cluster.set_rate(0, 1)
        pool = cluster.start_pool(build / "bin" / "allsum-server", hosts=[2], flags=["--threads", 1])
        command = [sys.executable, __file__, build, cluster.address(2)]
        finish(cluster.start_ranks(command, range(2), pool.env), timeout=120)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        run_rank(Path(sys.argv[1]), sys.argv[2])
    else:
        require_lab()
        run_job(Path(sys.argv[1]))
