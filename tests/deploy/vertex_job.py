"""Stands in for Vertex AI in the lab."""

from support import cluster_spec

# `lab exec` gives each command mounts of its own.
WITH_NAMES = """set -e; mount --bind "$0/hosts" /etc/hosts; mount --bind "$0/nsswitch" /etc/nsswitch.conf
hostname "$1"; shift; exec "$@" """


class VertexJob:
    """Replica n runs on host n: first the workers, then the reducers."""

    def __init__(self, lab, workers, reducers):
        self.lab = lab
        self.places = [(0, 0), *((1, i) for i in range(workers - 1)), *((2, i) for i in range(reducers))]
        self.names = [f"cmle-training-workerpool{pool}-7f3c90ab12-{index}" for pool, index in self.places]
        self.pools = [[f"{name}:2222" for name in self.names if f"workerpool{n}" in name] for n in range(3)]
        self.hosts = {}
        (lab.folder / "nsswitch").write_text("hosts: files\n")

    def start(self, replica, command, host=None):
        """Only now does its name resolve. With `host` it has moved to another machine."""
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
