"""The handshake and a small job as recorded bytes, and what a peer of version 1 is told.

The job is played to the real library by a recorded reducer. tests/proto has the other messages' fields.
"""

import ctypes
import hmac
import os
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.paths import build
from support.processes import PATIENCE

TOKEN = "recorded"

# In hex, without their lengths and checksums. A name in braces stands for what differs from run to run.
RESIZE = "1200 01000000 0000000000000000 00800000 0100"
VIEW = f"3600  0100 1000 {{reducer}} 00000000 00000000  0100 00010000  {RESIZE}  00000000  0000 0000"
OPEN = "00 4153554d 0200 0200 0100000000000000 {nonce}"
CHALLENGE = "01 0200 0300000000000000 {nonce} {reducer}"
REDUCER = b"\7" * 8
PROOF = "02 {mac}"
ATTACH, JOIN, VIEW_ACK = "04 {session}", "05 0300 6a6f62", "06"
CLOSING_HEARTBEAT = "07 0200000000000000 0200000000000000 0200000000000000 01"
LEAVE = "08 00 0200000000000000"
START = f"0a {VIEW} {{job_incarnation}} {{session}} 0000000000000000 0100 0200 00 0000000000000000 0200"
FIRST_REPORT = "0b 0000000000000000 0000000000000000 0000000000000000 0000000000000000 0000 0000 0000 0000"
ALL_DONE_REPORT = "0b 0200000000000000 0200000000000000 0200000000000000 0200000000000000 0000 0000 0000 0000"

# The epoch is the sum of the view's lanes, window, resizes and reducers.
FENCE = f"0301000000000000 {'00' * 24} 000000 05 00000000"
# Rank 0's chunks: an all-reduce of 17 int32, of whose three blocks it has two, then rank 1's two float32.
SUM = "0000000000000000 0100000000000000 1100000000000000 0000 00 02 00 00 0000 440000"
BROADCAST = "0100000000000000 0200000000000000 0200000000000000 0100 03 07 00 00 0000 080000"
SENT = [f"{SUM} 01 05000000 {'01000000' * 8} 07000000", f"{BROADCAST} 00 00000000"]
ANSWERED = [
    f"{SUM} 02 07000000 {'01000000' * 8} {'02000000' * 8} 04000000",
    f"{BROADCAST} 02 01000000 0000c03f 000000c0",
]

XXH3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
XXH3.restype, XXH3.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t]


def checksum(data):
    return struct.pack("<Q", XXH3(data, len(data)))[:4]


def framed(body):
    length = len(body) + 4
    guard = 0 if body[0] in (0, 3) else length ^ 0xFFFF
    return struct.pack("<HH", length, guard) + body + checksum(body)


def framed_as_in_version_1(body):
    return struct.pack("<I", len(body)) + body


def sealed(recorded):
    chunk = bytes.fromhex(recorded)
    header, payload = chunk[:40] + checksum(chunk[40:]), chunk[40:]
    return header + checksum(header) + payload


class Peer:
    def __init__(self, connection):
        self.connection = connection
        connection.settimeout(PATIENCE)

    def read(self, size):
        data = b""
        while len(data) < size:
            data += (piece := self.connection.recv(size - len(data)))
            assert piece, "the connection was closed"
        return data

    def say(self, recorded, **values):
        body = bytes.fromhex(recorded.format(**{name: value.hex() for name, value in values.items()}))
        self.connection.sendall(message := framed(body))
        return message

    def hear(self, recorded, **values):
        """Skips heartbeats and observations. A later release may add fields at a message's end."""
        pattern = recorded.format(
            **{"nonce": ".{64}", "reducer": ".{16}"} | {name: value.hex() for name, value in values.items()}
        )
        for _ in range(100):
            message = (prefix := self.read(4)) + self.read(struct.unpack("<H2x", prefix)[0])
            body = message[4:-4]
            assert message == framed(body)
            if re.match(pattern.replace(" ", ""), body.hex()):
                return message
            assert body[0] in (7, 11, 19), f"expected {pattern}, got {body.hex()}"
        raise AssertionError(f"only heartbeats in place of {pattern}")


def proof(side, transcript):
    return hmac.digest(TOKEN.encode(), side + b" proof" + transcript, "sha256")


def ask_in_tls(connection, key, question):
    """Through OpenSSL itself, since Python has pre-shared keys only from 3.13 on."""
    ssl, pointer, number = ctypes.CDLL("libssl.so.3"), ctypes.c_void_p, ctypes.c_uint
    ssl.TLS_client_method.restype = ssl.SSL_CTX_new.restype = ssl.SSL_new.restype = pointer

    @ctypes.CFUNCTYPE(number, pointer, pointer, pointer, number, pointer, number)
    def give_key(_tls, _hint, identity, _identity_room, secret, _secret_room):
        ctypes.memmove(identity, b"allsum\0", 7)
        ctypes.memmove(secret, key, len(key))
        return len(key)

    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", PATIENCE, 0))
    tls = pointer(ssl.SSL_new(pointer(ssl.SSL_CTX_new(pointer(ssl.TLS_client_method())))))
    ssl.SSL_set_ciphersuites(tls, b"TLS_AES_128_GCM_SHA256")
    ssl.SSL_set_psk_client_callback(tls, give_key)
    ssl.SSL_set_fd(tls, connection.fileno())
    assert ssl.SSL_connect(tls) == 1
    assert ssl.SSL_write(tls, question, len(question)) == len(question)
    answer = ctypes.create_string_buffer(4096)
    size = ssl.SSL_read(tls, answer, len(answer))
    return answer.raw[: max(size, 0)]


def run_rank_zero():
    library = ctypes.CDLL(str(build.library("liballsum.so")))
    comm, size = ctypes.c_void_p(), ctypes.c_size_t
    integers, floats = (ctypes.c_int32 * 17)(*[1] * 8, *[0] * 8, 7), (ctypes.c_float * 2)()
    job = ctypes.create_string_buffer(b"job")
    options = struct.pack("<Qii8xQ32x", 64, 0, 2, ctypes.addressof(job))
    if library.allsum_comm_create(options, ctypes.byref(comm)) != 0:
        library.allsum_last_error.restype = ctypes.c_char_p
        return library.allsum_last_error().decode()
    assert library.allsum_allreduce(comm, integers, integers, size(17), 2, 0) == 0
    assert library.allsum_broadcast(comm, floats, floats, size(2), 7, 1) == 0
    library.allsum_comm_destroy(comm)
    return list(integers), list(floats)


def accept(listener, challenge=CHALLENGE):
    peer = Peer(listener.accept()[0])
    transcript = peer.hear(OPEN)
    transcript += peer.say(challenge, nonce=os.urandom(32), reducer=REDUCER)
    peer.hear(PROOF, mac=proof(b"worker", transcript))
    peer.say(PROOF, mac=proof(b"reducer", transcript))
    return peer


@pytest.fixture
def port(processes):
    """A real reducer's."""
    return int(processes.start_reducer(env={"ALLSUM_TOKEN": TOKEN}).address.split(":")[1])


@pytest.fixture
def library(monkeypatch):
    """Runs rank 0 on a thread. Gives the listener that it dials, its address, and the rank's outcome."""
    with ThreadPoolExecutor() as thread, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        settings = {"SERVERS": address, "TOKEN": TOKEN, "LANES": "1", "SILENCE": "60", "TIMEOUT": "120"}
        for name, value in settings.items():
            monkeypatch.setenv(f"ALLSUM_{name}", value)
        yield listener, address, thread.submit(run_rank_zero)


def test_the_reducer_proves_itself_and_speaks_tls_under_the_derived_key(port):
    peer = Peer(socket.create_connection(("127.0.0.1", port), PATIENCE))
    # With encryption, and with a later version and a further field, as a newer worker's may be.
    opening = OPEN.replace("0200 0100000000000000", "0300 0300000000000000") + " abcdef"
    transcript = peer.say(opening, nonce=os.urandom(32)) + peer.hear(CHALLENGE)
    peer.say(PROOF, mac=proof(b"worker", transcript))
    peer.hear(PROOF, mac=proof(b"reducer", transcript))
    key = hmac.digest(TOKEN.encode(), b"tls key" + transcript, "sha256")
    assert ask_in_tls(peer.connection, key, framed(b"\x0d"))[4:5].hex() == "0e"


def test_a_worker_of_version_1_is_told_to_upgrade(port):
    peer = Peer(socket.create_connection(("127.0.0.1", port)))
    opening = OPEN.replace("0200 0200", "0100 0100").format(nonce="00" * 32)
    peer.connection.sendall(framed_as_in_version_1(bytes.fromhex(opening)))
    body = peer.read(struct.unpack("<I", peer.read(4))[0])
    number, status, size = struct.unpack_from("<BBH", body)
    assert (number, status) == (3, 3)
    assert (
        body[4 : 4 + size].decode()
        == "the worker speaks protocol version 1, and the reducer version 2; upgrade allsum on the workers"
    )


def test_the_library_shows_why_a_reducer_of_version_1_refuses_it(library):
    listener, address, outcome = library
    peer = Peer(listener.accept()[0])
    opening = peer.read(struct.unpack("<I", peer.read(4))[0])
    assert struct.unpack_from("<B4sHH", opening) == (0, b"ASUM", 2, 2)
    reason = b"the worker speaks protocol versions 2 to 2, and the reducer version 1"
    peer.connection.sendall(framed_as_in_version_1(struct.pack("<BBH", 3, 3, len(reason)) + reason))
    assert outcome.result(PATIENCE) == f"reducer {address} refused the job: {reason.decode()}"


def test_the_library_works_with_a_recorded_reducer(library):
    listener, _, outcome = library
    session = b"\1" * 8
    control = accept(listener, CHALLENGE + " abcdef")  # as a newer reducer's may be
    control.hear(JOIN)
    control.hear(VIEW_ACK)
    control.say(FIRST_REPORT)
    control.hear(f"{VIEW_ACK} {VIEW}", reducer=REDUCER)
    control.say(START, reducer=REDUCER, job_incarnation=b"\3" * 8, session=session)
    lane = accept(listener)
    lane.hear(ATTACH, session=session)
    for sent, answer in zip([FENCE, *SENT], [FENCE, *ANSWERED], strict=True):
        assert lane.read(len(sealed(sent))) == sealed(sent)
        lane.connection.sendall(sealed(answer))
    control.hear(CLOSING_HEARTBEAT)
    control.say(ALL_DONE_REPORT)
    control.hear(LEAVE)
    assert outcome.result(PATIENCE) == ([1] * 8 + [2] * 8 + [4], [1.5, -2.0])
