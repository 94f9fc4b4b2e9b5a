"""Registers the backend's name with torch.

This runs in every `import torch`, where an exception would break torch for the whole environment. So it is
separate from the package, and imports nothing of allsum until a group is made.
"""

import contextlib
import sys
from typing import Any


def _create_group(options: Any, backend_options: object) -> object:
    from allsum._backend.group import AllsumGroup

    # Torch gives a Python backend the whole group, without saying what a string such as
    # "cpu:allsum,cuda:nccl" chose for the other devices. That is read from the caller's frame.
    config = sys._getframe(1).f_locals.get("backend_config")
    chosen = getattr(config, "device_backend_map", {})
    return AllsumGroup(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        name=options.group_id,
        global_ranks=list(options.global_ranks_in_group),
        left_out={device for device, backend in chosen.items() if backend != "allsum"},
        nccl_options=backend_options,
    )


def register() -> None:
    """Makes the backend known to torch, where torch has not loaded it by itself."""
    import torch.distributed as dist

    if "allsum" not in dist.Backend.backend_list:
        dist.Backend.register_backend("allsum", _create_group, extended_api=True, devices=["cpu", "cuda"])


def register_quietly() -> None:
    with contextlib.suppress(Exception):
        register()
