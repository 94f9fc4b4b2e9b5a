"""A real Slurm in the lab: slurmctld on a host of its own, and slurmd on each node."""

import os
import re

from deployment import ALLSUM

from support.lab.cluster import Cluster
from support.processes import Command, Environment, wait_until

NODES = [f"{partition}{number}" for partition in ("gpu", "cpu") for number in range(4)]
HEAD = len(NODES)

# Nothing outside the lab can reach the daemons, so they check no credentials. The nodes claim CPUs and GPUs
# that they lack. Heterogeneous jobs are started only by the backfill scheduler, hence its short interval.
CONFIGURATION = """
ClusterName=lab
SlurmctldHost={head}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
GresTypes=gpu
NodeName=gpu[0-3] CPUs=96 Gres=gpu:8
NodeName=cpu[0-3] CPUs=64
PartitionName=gpu Nodes=gpu[0-3] Default=YES
PartitionName=cpu Nodes=cpu[0-3]
"""


class Slurm:
    """Node n of NODES is host n of `lab`, which ends the daemons."""

    def __init__(self, lab: Cluster) -> None:
        self.lab, folder, head = lab, lab.folder, f"{lab.name}{HEAD}"
        names = [
            f"{lab.address(host)} {name} {lab.name}{host}\n" for host, name in enumerate([*NODES, "head"])
        ]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        (folder / "slurm.conf").write_text(CONFIGURATION.format(head=head, folder=folder))
        (folder / "gres.conf").write_text(f"NodeName=gpu[0-3] Name=gpu File={folder}/card[0-7]\n")
        # The lab's hosts have no cgroups, which only this plugin does not look for at once.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for card in range(8):
            (folder / f"card{card}").symlink_to("/dev/null")
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{ALLSUM.parent}:{os.environ['PATH']}"}
        lab.start(HEAD, ["/usr/sbin/slurmctld", "-D", "-i"], self.env).wait_for_output("Running as primary")
        for host, node in enumerate(NODES):
            (folder / f"spool-{node}").mkdir()
            lab.start(host, ["/usr/sbin/slurmd", "-D", "-N", node], self.env)
        idle = ["sinfo", "--noheader", "--Node", "--states=idle", "--responding", "--format=%N"]
        wait_until("Slurm's nodes", lambda: len(self.ask(idle).split()) == len(NODES), pause=0.2)

    def ask(self, command: Command) -> str:
        return self.lab.run(HEAD, command, self.env)

    def submit(self, script: str, program: Command, env: Environment | None = None) -> "Job":
        path = self.lab.folder / "job.sbatch"
        path.write_text(script)
        command = ["sbatch", "--parsable", f"--chdir={self.lab.folder}", path, *program]
        return Job(self, self.lab.run(HEAD, command, {**self.env, **(env or {})}).strip())


class Job:
    def __init__(self, slurm: Slurm, number: str) -> None:
        self.slurm, self.number = slurm, number

    def log(self) -> str:
        path = self.slurm.lab.folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else ""

    def status(self) -> str | None:
        """The script's, as STATUS:SIGNAL, once every component has ended."""
        record = self.slurm.ask(["scontrol", "show", "job", self.number])
        states = set(re.findall(r"JobState=(\w+)", record))
        return (
            None
            if states & {"PENDING", "RUNNING", "COMPLETING"}
            else re.findall(r" ExitCode=(\S+)", record)[0]
        )

    def wait(self) -> str:
        return wait_until(f"job {self.number} to end", self.status, pause=0.3)

    def wait_for_output(self, text: str) -> None:
        wait_until(
            f"job {self.number} to print {text!r}", lambda: text in self.log() or self.status(), pause=0.3
        )
        assert text in self.log(), self.log()
