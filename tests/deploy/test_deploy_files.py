"""The files in deploy/, read by their platforms' own types, schemas and linters. All offline."""

import configparser
import json
import re
import runpy
import shlex
import shutil
from unittest import mock

import kubernetes_validate
import pytest
import yaml
from deployment import ALLSUM
from google.cloud import aiplatform_v1

from support.paths import REPOSITORY

DEPLOY = REPOSITORY / "deploy"


def documents(path):
    return list(yaml.safe_load_all((DEPLOY / path).read_text()))


@pytest.fixture
def dry_run(monkeypatch, capsys):
    """Gives the job that submit.py makes of some flags, with no credentials and no network."""
    client = "google.cloud.aiplatform_v1.JobServiceClient"
    for name in ("google.auth.default", "socket.socket.connect", client):
        monkeypatch.setattr(name, mock.Mock(side_effect=AssertionError(f"{name} was called")))

    def run(flags):
        words = f"submit.py --dry-run --project PROJECT --region REGION {flags}".split()
        monkeypatch.setattr("sys.argv", words)
        runpy.run_path(str(DEPLOY / "vertex" / "submit.py"), run_name="__main__")
        return aiplatform_v1.CustomJob.from_json(capsys.readouterr().out).job_spec

    return run


def filled_in(processes, folder):
    """The Vertex AI job, after the command in its own header."""
    shutil.copy(DEPLOY / "vertex/job.yaml", folder)
    (command,) = re.findall(r"^# +(token=.*)", (folder / "job.yaml").read_text(), re.M)
    processes.run(["sh", "-c", f'cd "$0" && {command}', folder])
    return aiplatform_v1.CustomJobSpec.from_json(
        json.dumps(yaml.safe_load((folder / "my-job.yaml").read_text()))
    )


def take_token(job):
    """Removes it from all pools, which must have the same."""
    ((name, token),) = {
        (each.name, each.value) for pool in job.worker_pool_specs for each in pool.container_spec.env
    }
    assert name == "ALLSUM_TOKEN" and re.fullmatch("[0-9a-f]{64}", token)
    for pool in job.worker_pool_specs:
        pool.container_spec.env.pop()
    return token


def test_the_vertex_yaml_does_not_load_until_it_has_a_random_token(processes, tmp_path):
    with pytest.raises(yaml.YAMLError, match="RANDOM_TOKEN"):
        documents("vertex/job.yaml")
    assert take_token(filled_in(processes, tmp_path)) != take_token(filled_in(processes, tmp_path))


def test_the_yaml_and_the_script_describe_the_same_job(dry_run, processes, tmp_path):
    job = filled_in(processes, tmp_path)
    flags = (
        f"--workers 8 --reducers 25 --spot --network {job.network} -- torchrun --nproc-per-node=8 train.py"
    )
    scripted, again = dry_run(flags), dry_run(flags)
    assert len({take_token(each) for each in (job, scripted, again)}) == 3
    assert job == scripted
    primary, _, reducers = (pool.container_spec for pool in job.worker_pool_specs)
    assert list(primary.command) == ["allsum", "run", "--"]
    assert not (reducers.command or reducers.args)


def test_with_one_worker_the_reducers_are_still_pool_2(dry_run):
    pools = dry_run("--workers 1 --reducers 3 -- train").worker_pool_specs
    assert [pool.replica_count for pool in pools] == [1, 0, 3]


def serves_with(processes, tmp_path, flags):
    """The flags start a reducer, once their addresses and token are ours."""
    (tmp_path / "token").write_text("secret\n")
    ours = [re.sub(r"[\d.]+:2960\d", "127.0.0.1:0", flag) for flag in flags]
    ours = [re.sub(r"[^=]*/token$", f"{tmp_path}/token", flag) for flag in ours]
    reducer = processes.start_reducer(ours, listen=None)
    assert reducer.metrics
    status = [ALLSUM, "status", "--interval=1ms", "--servers", reducer.address]
    processes.run(status, {"ALLSUM_TOKEN": "secret"})


def test_the_dockerfiles_pass_hadolint(processes):
    processes.run(
        ["hadolint", *(DEPLOY / "images" / f"{name}.Dockerfile" for name in ("reducer", "trainer"))]
    )


def test_the_images_have_the_projects_version(processes):
    version = processes.run([ALLSUM, "--version"]).out().split()[1]
    text = "".join(path.read_text() for path in [*DEPLOY.glob("*/*.yaml"), *DEPLOY.glob("*/*.py")])
    assert set(re.findall(r'(?:server:|trainer:|VERSION = ")([\d.]+)', text)) == {version}


def test_the_kubernetes_files_fit_the_schemas_and_each_other(processes, tmp_path):
    pool, job = documents("kubernetes/pool.yaml"), documents("kubernetes/job.yaml")
    for document in pool + job:
        kubernetes_validate.validate(document, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**pool[0], "spec": {"clusterIp": "None"}}, "1.33", strict=True)

    service, reducers, budget, policy = (document["spec"] for document in pool)
    labels = reducers["template"]["metadata"]["labels"]
    selectors = [service["selector"], budget["selector"]["matchLabels"], policy["podSelector"]["matchLabels"]]
    assert selectors == [labels] * 3
    worker = job[1]["spec"]["template"]
    assert policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"] == worker["metadata"]["labels"]
    assert service["clusterIP"] == "None" and pool[1]["kind"] == "Deployment"
    assert {"name": "ALLSUM_SERVERS", "value": pool[0]["metadata"]["name"]} in worker["spec"]["containers"][
        0
    ]["env"]
    job_name = {"name": "ALLSUM_JOB", "value": "$(JOB_NAME)-$(JOB_UID)"}
    assert job_name in worker["spec"]["containers"][0]["env"]
    serves_with(processes, tmp_path, reducers["template"]["spec"]["containers"][0]["args"])


def test_the_systemd_unit_starts_a_reducer_and_is_hardened(processes, tmp_path):
    path = DEPLOY / "systemd" / "allsum-server.service"
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(path)
    flags = shlex.split(unit["Service"]["Environment"])[0].removeprefix("ALLSUM_FLAGS=")
    serves_with(processes, tmp_path, unit["Service"]["ExecStart"].replace("$ALLSUM_FLAGS", flags).split()[1:])
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    processes.run(["systemd-analyze", "security", "--offline=true", "--threshold=15", path])
