"""Registers the backend's name with torch.

This runs in every `import torch`, where an exception would break torch for the whole environment. So it is
separate from the package, and imports nothing of allsum until a group is made.
"""

import contextlib
from typing import Any


def _create(options: Any, backend_options: object) -> object:
    from allsum._backend import older_torch
    from allsum._backend.backend import AllsumBackend
    from allsum._backend.join import Membership

    ranks = list(options.global_ranks_in_group or range(options.group_size))
    membership = Membership(
        options.store, options.group_rank, ranks, options.timeout, options.group_id, backend_options
    )
    return older_torch.make_group(membership, options) if older_torch.IS_NEEDED else AllsumBackend(membership)


def register() -> None:
    """Makes the backend known to torch, where torch has not loaded it by itself."""
    import torch.distributed as dist

    if "allsum" not in dist.Backend.backend_list:
        dist.Backend.register_backend("allsum", _create, extended_api=True, devices=["cpu", "cuda"])


def register_quietly() -> None:
    with contextlib.suppress(Exception):
        register()
