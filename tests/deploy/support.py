"""What the tests of this folder share. PROGRAMS names the build's bin folder."""

import itertools
import json
import os
import re
import socket
import sys
import tempfile
import unittest
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(REPOSITORY / "benchmarks" / "lab"))
from cluster import Process  # noqa: E402

PROGRAMS = Path(os.environ.get("PROGRAMS", REPOSITORY / "build" / "bin")).resolve()
ALLSUM, SERVER = PROGRAMS / "allsum", PROGRAMS / "allsum-server"
BENCH = [ALLSUM, "bench", "--sizes", "4,1M", "-n", 2, "--json"]

for name in list(os.environ):
    if re.match("ALLSUM_|NCCL_|SLURM_|MASTER_|PET_|CLUSTER_SPEC|TF_CONFIG|(LOCAL_)?RANK|WORLD_SIZE", name):
        del os.environ[name]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def cluster_spec(pools, pool, index):
    """As it arrives: an empty pool has no key, `job` is a string, and some keys are undocumented."""
    return json.dumps(
        {
            "cluster": {f"workerpool{number}": hosts for number, hosts in enumerate(pools) if hosts},
            "environment": "cloud",
            "task": {"type": f"workerpool{pool}", "index": index, "trial": "1"},
            "job": '{"python_module":"","package_uris":[],"job_args":[]}',
            "open_ports": [3333],
        }
    )


def log_of(process):
    """Its standard error, each line of which must be as Cloud Logging reads it."""
    lines = [json.loads(line) for line in process.err().splitlines()]
    assert all(line["severity"] in ("DEBUG", "INFO", "WARNING", "ERROR") for line in lines), lines
    return "\n".join(f"{line['severity']} {line['message']}" for line in lines)


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.numbers = itertools.count()

    def start(self, command, **env):
        words = [str(word) for word in command]
        process = Process(words[0], words, {**os.environ, **env}, self.folder / str(next(self.numbers)))
        self.addCleanup(process.kill)
        return process

    def ends(self, status, command, **env):
        process = self.start(command, **env)
        self.assertEqual(process.wait(120), status, process.out() + process.err())
        return process

    def start_reducer(self, *flags, **env):
        """Gives the process, with its `address`."""
        reducer = self.start([SERVER, "--listen", "127.0.0.1:0", "--threads", 1, *flags], **env)
        reducer.wait_for_output("listening on ")
        reducer.address = re.search(r"listening on (\S+)", reducer.err())[1]
        return reducer

    def start_troubled_job(self, trouble, culprit, name, pool, ranks=(0, 1, 2)):
        command = [PROGRAMS / "troubled-job", trouble, culprit]
        return [
            self.start(command, RANK=str(rank), WORLD_SIZE="3", ALLSUM_JOB=name, **pool) for rank in ranks
        ]
