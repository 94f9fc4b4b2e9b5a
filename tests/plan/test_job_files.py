"""The job files of allsum plan --emit."""

import re

import pytest
import yaml
from command import MARKUP, HtmlReport, refused, run, saved
from test_plan import A100, HIDDEN_BY_SIX, TEN_GBIT

from support.paths import REPOSITORY
from support.planned_job import PlannedJob, built_in_types, slurm_job

V100 = "--workers 5 --worker-type n1-standard-16+2xv100 --reducer-type n1-highcpu-8 --bytes 1G"


def vertex(flags, *rest):
    return yaml.safe_load(run("plan --emit vertex " + flags, *rest).stdout)["workerPoolSpecs"]


def kubernetes(flags, *rest):
    documents = yaml.load_all(run("plan --emit kubernetes " + flags, *rest).stdout, yaml.CSafeLoader)
    specs = {document["kind"]: document["spec"] for document in documents}
    return specs.get("Deployment"), specs["Job"]


def test_vertex():
    pools = vertex(V100)
    assert [pool["replicaCount"] for pool in pools] == [1, 4, 10]
    gpus = {"machineType": "n1-standard-16", "acceleratorType": "NVIDIA_TESLA_V100", "acceleratorCount": 2}
    assert [pool["machineSpec"] for pool in pools] == [gpus, gpus, {"machineType": "n1-highcpu-8"}]
    assert "--nproc-per-node=2" in pools[1]["containerSpec"]["args"]
    assert "allsum-server" in pools[2]["containerSpec"]["imageUri"]


def test_kubernetes():
    pool, job = kubernetes(V100)
    assert (pool["replicas"], job["completions"], job["parallelism"]) == (10, 5, 5)
    pods = [spec["template"]["spec"] for spec in (pool, job)]
    assert [[*pod["nodeSelector"].values()] for pod in pods] == [["n1-highcpu-8"], ["n1-standard-16"]]
    reducer, trainer = (pod["containers"][0] for pod in pods)
    assert reducer["resources"]["requests"] == {"cpu": "7", "memory": "4Gi"}
    assert trainer["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert {"--nnodes=5", "--nproc-per-node=2"} <= set(trainer["args"])
    assert variables(trainer)["ALLSUM_SERVERS"] == "allsum"


def variables(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def test_each_vertex_job_has_a_token_of_its_own_in_all_pools():
    (first,), (second,) = (
        {variables(pool["containerSpec"])["ALLSUM_TOKEN"] for pool in vertex(V100)} for _ in range(2)
    )
    assert first != second and re.fullmatch("[0-9a-f]{64}", first)


def test_slurm():
    script = run(f"plan --emit slurm {V100}").stdout
    assert re.findall("^#SBATCH (.*)", script, re.M) == [
        "--job-name=train --partition=gpu --nodes=5 --ntasks-per-node=2 --gpus-per-node=2 --cpus-per-task=8",
        "hetjob",
        "--partition=cpu --nodes=10 --ntasks-per-node=1 --cpus-per-task=8 --no-kill",
    ]
    start = "set -euo pipefail"
    head, _, body = script.partition(start)
    assert head.startswith("#!/") and all(line.startswith("#") for line in head.splitlines())
    assert body == (REPOSITORY / "deploy/slurm/job.sbatch").read_text().partition(start)[2]
    plain = run("plan --emit slurm --workers 4 --worker-gbps 100 --worker-gpus 4 --bytes 1G").stdout
    assert re.findall(r"cpus-per-task=(\d+)", plain.partition(start)[0]) == [
        "4",
        "11",
    ]  # 11 and 10 are needed


def as_planned_job(workers, container, reducers):
    (ranks,) = re.findall(r"--nproc-per-node=(\d+)", " ".join(container["args"]))
    usual = ("ALLSUM_TOKEN", "ALLSUM_SERVERS", "ALLSUM_JOB", "JOB_NAME", "JOB_UID", "NODE_RANK")
    settings = tuple(item for item in variables(container).items() if item[0] not in usual)
    assert container["command"][:2] == ["allsum", "run"]
    return PlannedJob(workers, int(ranks), reducers, settings)


@pytest.mark.parametrize("more", ["", "--wire int8 --no-own-reducers"])
def test_all_platforms_get_the_same_job_for_every_built_in_type(more):
    """So the tests of routes need only one of them."""
    for machine in built_in_types():
        flags = f"--workers 4 --worker-type {machine['name']} --model 1b {more}"
        expected = slurm_job(flags)
        pool, job = kubernetes(flags)
        trainer = job["template"]["spec"]["containers"][0]
        assert as_planned_job(job["completions"], trainer, pool["replicas"] if pool else 0) == expected
        assert ("ALLSUM_SERVERS" in variables(trainer)) == bool(pool)
        assert trainer["command"][2:] == (["--"] if pool else ["--reducers", "0", "--"])
        if machine["cloud"] == "aws":
            refused("Vertex AI has no", f"plan --emit vertex {flags}")
            continue
        pools = vertex(flags)
        counts = [pool["replicaCount"] for pool in pools]
        assert as_planned_job(sum(counts[:2]), pools[1]["containerSpec"], sum(counts[2:])) == expected


def test_spot():
    assert "strategy: SPOT" in run(f"plan --emit vertex {V100} --spot").stdout
    assert "strategy: STANDARD" in run(f"plan --emit vertex {V100}").stdout
    refused("all pools on spot or none", f"plan --emit vertex {V100} --spot-reducers")
    pool, job = (spec["template"]["spec"]["nodeSelector"] for spec in kubernetes(f"{V100} --spot-reducers"))
    assert pool["cloud.google.com/gke-spot"] == "true" and len(job) == 1


@pytest.mark.parametrize(
    ("flags", "wire", "words"),
    [
        ("--wire int8", "int8", "a few MiB, and then an all-reduce takes 404 ms"),
        ("--wire int8 --dtype bf16", "int8", "takes 808 ms"),
        (
            "--wire int8 --reducers 1",
            "int8",
            "would stay on the ring, since the plugin votes on the exact wire",
        ),
        ("--wire int8 --backend nccl", "bf16", "sends float32 as bf16"),
        ("--parallelism fsdp --workers 8", None, "needs the PyTorch backend"),
    ],
)
def test_a_job_file_sets_the_wire_and_says_what_nccl_makes_of_it(flags, wire, words):
    flags = f"--workers 4 {TEN_GBIT} {flags}"
    assert dict(slurm_job(flags).settings).get("ALLSUM_WIRE") == wire
    result = run(f"plan --emit kubernetes {flags}")
    assert words in result.stdout and words in result.stderr


def test_plain_figures_leave_the_types_open():
    assert vertex(f"--workers 3 {TEN_GBIT}")[2]["machineSpec"]["machineType"] == "REDUCER_MACHINE_TYPE"
    assert "nodeSelector" not in kubernetes(f"--workers 3 {TEN_GBIT}")[0]["template"]["spec"]


@pytest.mark.parametrize(
    ("flags", "reducers"),
    [
        (f"--workers 2 {TEN_GBIT}", 0),
        (f"--workers 2 {TEN_GBIT} --reducers 3", 3),
        (f"{HIDDEN_BY_SIX} --no-own-reducers", 6),
    ],
)
def test_a_file_follows_the_advice_unless_it_is_given_a_pool(flags, reducers):
    result = run(f"plan --emit vertex {flags}")
    assert "Do not use" in result.stderr and "Do not use" in result.stdout.splitlines()[0]
    assert slurm_job(flags).reducers == reducers


@pytest.mark.parametrize(
    ("platform", "flags", "names"),
    [("vertex", "--workers 8", ["job"]), ("kubernetes", "--workers 4 --reducers 4", ["pool", "job"])],
)
def test_an_examples_own_plan_gives_it_back(platform, flags, names):
    emitted = run(f"plan --emit {platform} {flags} {A100} --bytes 1G").stdout
    assert "# plan:" not in emitted
    emitted = re.sub("nodeSelector: .*", "nodeSelector: {}", emitted).replace("STANDARD", "SPOT")
    emitted = re.sub('"[0-9a-f]{64}"', "token", emitted)
    example = "---\n".join((REPOSITORY / f"deploy/{platform}/{name}.yaml").read_text() for name in names)
    assert list(yaml.safe_load_all(emitted)) == list(
        yaml.safe_load_all(example.replace("*RANDOM_TOKEN", "token"))
    )


@pytest.mark.parametrize("name", [MARKUP, "no", "12", "{gpus}", "a: [b # \\ replicaCount: 3"])
def test_a_name_stays_text(tmp_path, name):
    types = saved(tmp_path, 'name,gbps,price\n"{}",10,1'.format(name.replace('"', '""')))
    flags = (
        "--workers 4 --reducers 4 --bytes 1G --machines",
        types,
        "--worker-type",
        name,
        "--html",
        tmp_path / "a.html",
    )
    assert [pool["machineSpec"]["machineType"] for pool in vertex(*flags)] == [name] * 3
    for spec in kubernetes(*flags):
        assert [*spec["template"]["spec"]["nodeSelector"].values()] == [name]
    assert name in HtmlReport(tmp_path / "a.html", charts=4).text
