"""Options and fixtures of all Python tests. Run them from the repository's root:

    scripts/python-env tools pytest [--build DIR] tests/plan
    scripts/python-env torch pytest [--build DIR] tests/python
    scripts/python-env torch pytest [--build DIR] [--backend gloo] tests/torch_suite

A file named test_*_lab.py needs the lab, and is skipped where that cannot run. No two files may share a name.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.lab.cluster import why_no_lab
from support.paths import REPOSITORY, build
from support.processes import SKIPPED, Processes

TORCH_SUITES = [Path(__file__).with_name(name) for name in ("python", "torch_suite")]
INHERITED_SETTINGS = "ALLSUM_|NCCL_|SLURM_|MASTER_|PET_|CLUSTER_SPEC|TF_CONFIG|(LOCAL_)?RANK|WORLD_SIZE"

collect_ignore = [] if importlib.util.find_spec("torch") else list(TORCH_SUITES)
if not importlib.util.find_spec("accelerate"):  # an older torch's environment has no frameworks
    collect_ignore.append("python/test_frameworks.py")
collect_ignore_glob = ["python/test_cuda*.py"]  # they give torch a fake GPU, so they run only when named


def pytest_addoption(parser):
    parser.addoption("--build", type=Path, default=build.folder, metavar="DIR", help="the build to test")
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")
    parser.addoption("--backend", default="allsum", help="the backend that tests/torch_suite tests")


def pytest_configure(config):
    build.folder = config.option.build.resolve()
    for name in list(os.environ):
        if re.match(INHERITED_SETTINGS, name):
            del os.environ[name]


def pytest_collectstart(collector):
    if collector.path in TORCH_SUITES and "torch" not in sys.modules:
        site = tempfile.TemporaryDirectory()
        collector.config.add_cleanup(site.cleanup)
        install_package(Path(site.name))


def install_package(site):
    """Installs allsum as pip does, but with the build's binaries. Torch must not have been imported yet."""
    command = ["uv", "pip", "install", "--quiet", "--no-cache", "--offline", "--no-build-isolation"]
    command += ["--config-setting=wheel.cmake=false", "--python", sys.executable, "--target", site]
    subprocess.run([*command, REPOSITORY], check=True)
    (site / "allsum/native").symlink_to(build.folder)
    sys.path.insert(0, str(site))
    os.environ.update(PATH=f"{site}/bin:{os.environ['PATH']}", PYTHONPATH=str(site))
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1")  # or importing the compiler may start processes


def pytest_runtest_setup(item):
    if item.path.stem.endswith("_lab") and (reason := why_no_lab()):
        pytest.skip(reason)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    ranks = importlib.import_module("ranks")  # it imports torch

    def body(rank):
        pyfuncitem.obj(**{name: rank if name == "rank" else value for name, value in arguments.items()})

    backend = [arguments["backend"]] if "backend" in arguments else []
    ranks.run(body, *marker.args, *backend, env=marker.kwargs)
    return True


def pytest_sessionfinish(session, exitstatus):
    outcomes = session.config.pluginmanager.get_plugin("terminalreporter").stats
    if "skipped" in outcomes and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        if session.config.option.no_skips:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif "passed" not in outcomes:
            session.exitstatus = SKIPPED


@pytest.fixture
def processes():
    """Starts commands and reducers, and kills those that outlive the test."""
    with Processes() as started:
        yield started


@pytest.fixture
def rank():
    """In a test marked `ranks`, each rank gets its own number in place of this."""


@pytest.fixture(scope="session")
def shared_pool():
    with Processes() as started:
        yield started.start_pool(2)


@pytest.fixture(autouse=True)
def _pool_of_the_torch_suites(request, monkeypatch):
    if request.path.parent in TORCH_SUITES:
        monkeypatch.setenv("ALLSUM_SERVERS", request.getfixturevalue("shared_pool").env["ALLSUM_SERVERS"])
        monkeypatch.setenv("ALLSUM_SHARED_MEMORY", "0")  # or no rank of this machine would use the pool
