"""What the tests of this folder share, including a stand-in for Vertex AI."""

import json

from support.paths import build
from support.processes import PATIENCE, finish

ALLSUM, SERVER = build.program("allsum"), build.program("allsum-server")
BENCH = [ALLSUM, "bench", "--sizes", "4,1M", "-n", 2, "--json"]

# `lab exec` gives each command mounts of its own.
WITH_NAMES = """set -e; mount --bind "$0/hosts" /etc/hosts; mount --bind "$0/nsswitch" /etc/nsswitch.conf
hostname "$1"; shift; exec "$@" """


def cluster_spec(pools, pool, index):
    """As Vertex AI sets it: an empty pool has no key, `job` is a string, and some keys are undocumented."""
    return json.dumps(
        {
            "cluster": {f"workerpool{number}": hosts for number, hosts in enumerate(pools) if hosts},
            "environment": "cloud",
            "task": {"type": f"workerpool{pool}", "index": index, "trial": "1"},
            "job": '{"python_module":"","package_uris":[],"job_args":[]}',
            "open_ports": [3333],
        }
    )


def reducers_used(workers, ranks):
    """Waits for the workers' BENCH, which must be exact and use every reducer. Gives their addresses."""
    report = json.loads(finish(workers, PATIENCE)[0])
    assert (report["workers"], report["wrong"], report["own_pool"]) == (ranks, 0, False)
    assert all(reducer["bytes_sent"] > 0 for reducer in report["reducers"]), report
    return {reducer["address"] for reducer in report["reducers"]}


def log_of(process):
    """Its standard error, each line of which must be as Cloud Logging reads it."""
    lines = [json.loads(line) for line in process.err().splitlines()]
    assert all(line["severity"] in ("DEBUG", "INFO", "WARNING", "ERROR") for line in lines), lines
    return "\n".join(f"{line['severity']} {line['message']}" for line in lines)


def start_troubled_job(processes, trouble, culprit, name, pool_env, ranks=(0, 1, 2)):
    command, env = [build.program("troubled-job"), trouble, culprit], {**pool_env, "ALLSUM_JOB": name}
    return [
        processes.start(command, {**env, "RANK": str(rank), "WORLD_SIZE": "3", "NCCL_HOSTID": str(rank)})
        for rank in ranks
    ]


class VertexJob:
    """A job in the lab. Replica n runs on host n: first the workers, then the reducers."""

    def __init__(self, lab, workers, reducers):
        self.lab = lab
        self.places = [(0, 0), *((1, i) for i in range(workers - 1)), *((2, i) for i in range(reducers))]
        self.names = [f"cmle-training-workerpool{pool}-7f3c90ab12-{index}" for pool, index in self.places]
        self.pools = [[f"{name}:2222" for name in self.names if f"workerpool{n}" in name] for n in range(3)]
        self.hosts = {}
        (lab.folder / "nsswitch").write_text("hosts: files\n")

    def start(self, replica, command, host=None):
        """Starts a replica and makes its name resolve. With `host`, it has moved to another machine."""
        self.hosts[replica] = replica if host is None else host
        lines = [f"{self.lab.address(on)} {self.names[known]}\n" for known, on in self.hosts.items()]
        # In place, and never shorter, since running replicas have this very file mounted.
        with (self.lab.folder / "hosts").open("r+" if len(lines) > 1 else "w") as file:
            file.write("".join(["127.0.0.1 localhost\n", *lines]).ljust(4096))
        env = {
            "CLUSTER_SPEC": cluster_spec(self.pools, *self.places[replica]),
            "CLOUD_ML_JOB_ID": "4815162342",
            # The worst case, in which these count the reducers too.
            "WORLD_SIZE": str(len(self.places)),
            "RANK": str(replica),
        }
        wrapped = ["sh", "-c", WITH_NAMES, self.lab.folder, self.names[replica], *command]
        return self.lab.start(self.hosts[replica], wrapped, env)
