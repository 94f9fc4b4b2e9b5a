"""Which folder may include which, as docs/architecture.md describes."""

import re

import pytest

from support.paths import REPOSITORY

NO_IO = ("common/base/", "proto/", "common/reduce/")
SHARED = ("common/", "proto/")
# What each folder may include, beside itself.
LAYERS = {
    "common/base/": (),
    "proto/": ("common/base/",),
    "common/": ("proto/",),
    "server/core/": NO_IO,
    "server/": SHARED,
    "client/lib/core/": (*NO_IO, "common/config/settings.hpp"),
    "client/lib/": SHARED,
    "client/cuda/": (*SHARED, "client/lib/boundary.hpp", "client/lib/wire_choice.hpp"),
    "client/nccl/": (*SHARED, "client/lib/wire_choice.hpp"),
    "client/cli/": (*SHARED, "client/cuda/gpu.hpp"),
    "tests/": (*SHARED, "client/", "server/"),
}


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_includes_only_the_layers_below_it(folder):
    text = "".join(file.read_text() for file in (REPOSITORY / folder).rglob("*.[ch]pp"))
    included = set(re.findall(r'^#include "(.*/.*\.hpp)"', text, re.M))
    assert included
    assert [name for name in included if not name.startswith((folder, *LAYERS[folder]))] == []
