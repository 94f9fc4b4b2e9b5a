"""Makes the process group that `dist.shrink_group` returns.

Torch's own would serve one kind of device, call itself Gloo or NCCL, and connect anew to a store that may
have died with rank 0. It also takes the excluded ranks for global ones, so that it lists the wrong members
for a subgroup and after a second shrink.
"""

import functools
from typing import Any

import torch.distributed as dist


@functools.cache
def watch_for_shrinks() -> None:
    """Wraps the function by which torch makes that group, where it has one."""
    create = getattr(dist.distributed_c10d, "_create_shrunk_process_group", None)
    if create is None:
        return

    def create_for_allsum(backend: Any, members: list[int], metadata: Any, is_default_group: bool) -> Any:
        if not hasattr(backend, "_as_process_group"):
            return create(backend, members, metadata, is_default_group)
        members[:] = backend._membership.global_ranks  # torch goes on to register this very list
        name = metadata["new_group_name"]
        store = dist.PrefixStore(f"{name}/", metadata["store"])
        group = backend._as_process_group(store, metadata["bound_device_id"])
        group._set_group_name(name)
        group._set_group_desc(f"{'default' if is_default_group else metadata['original_group_name']}:shrunk")
        return group

    dist.distributed_c10d._create_shrunk_process_group = create_for_allsum
