import importlib
import os

import pytest
from support import Pool, run

# Torch loads these on first use, which every forked rank would pay for.
for module in (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "allsum._backend.group",
):
    importlib.import_module(module)


@pytest.fixture(scope="session", autouse=True)
def shared_pool():
    with Pool(2) as pool:
        os.environ["ALLSUM_SERVERS"] = pool.servers
        yield pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    run(lambda _: pyfuncitem.obj(**arguments), *marker.args, env=marker.kwargs)
    return True
