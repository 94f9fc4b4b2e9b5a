"""A rank for test_library_lab.py, which prints what it saw as JSON.

usage: lab_rank.py LIBRARY sum VALUE | abort REDUCER_HOST
"""

import ctypes
import json
import socket
import struct
import sys
import time
from pathlib import Path

OK, INT32, SUM = 0, 2, 0
COUNT = 8 << 10  # enough for one zero-copy send
FILLER_PACKETS, FILLER_BYTES = 32, 8192  # the link's burst, and then a second's worth


def sum_one(value):
    data = (ctypes.c_int32 * 1)(int(value))
    assert library.allsum_allreduce(comm, data, data, ctypes.c_size_t(1), INT32, SUM) == OK
    return data[0]


def zero_copy_sends():
    layout = struct.Struct("Q72xQ")  # the size and zero_copy_sends of allsum_counters
    counters = ctypes.create_string_buffer(layout.pack(layout.size, 0))
    assert library.allsum_comm_counters(comm, counters) == OK
    return layout.unpack_from(counters)[1]


def bytes_that_left():
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def abort(reducer_host):
    """Rank 0 queues its input behind other traffic, aborts, and overwrites the input."""
    rank, ticket, size = library.allsum_comm_rank(comm), ctypes.c_uint64(), ctypes.c_size_t(COUNT)
    data = (ctypes.c_int32 * COUNT)(*range(rank + 1, rank + 1 + COUNT))
    assert library.allsum_barrier(comm) == OK
    end_of_filler = bytes_that_left() + FILLER_PACKETS * FILLER_BYTES
    with socket.socket(type=socket.SOCK_DGRAM) as filler:
        filler.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        for _ in range(FILLER_PACKETS if rank == 0 else 0):
            filler.sendto(bytes(FILLER_BYTES), (reducer_host, 9))
    assert library.allsum_iallreduce(comm, data, data, size, INT32, SUM, ctypes.byref(ticket)) == OK
    if rank != 0:
        return {"status": library.allsum_wait(comm, ticket), "values": list(data)}
    while not zero_copy_sends():
        time.sleep(0.001)
    was_queued = bytes_that_left() < end_of_filler
    library.allsum_comm_abort(comm)
    is_queued = bytes_that_left() < end_of_filler
    ctypes.memset(data, 0x11, ctypes.sizeof(data))
    return {"queued_before": was_queued, "queued_after": is_queued}


library, comm = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
assert library.allsum_comm_create_from_env(ctypes.byref(comm)) == OK
print(json.dumps({"sum": sum_one, "abort": abort}[sys.argv[2]](sys.argv[3])))
library.allsum_comm_destroy(comm)
