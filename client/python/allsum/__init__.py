"""allsum: collectives through a pool of CPU reducers. docs/pytorch.md is the guide.

`torch.distributed.init_process_group("allsum")` needs no import of this package. Only the names in `__all__`
are public.
"""

from _allsum_autoload import register
from allsum._counters import Counters, Traffic
from allsum._counters import process_counters as _process_counters
from allsum._native import prefix

__all__ = ["Counters", "Traffic", "counters", "prefix", "register"]


def counters(group: object = None) -> Counters:
    """This rank's traffic by route, in one process group or else in all that the process has had."""
    counter_set = _process_counters if group is None else getattr(group, "_counter_set", None)
    if counter_set is None:
        raise TypeError(f"{group!r} is not a process group of the allsum backend")
    return counter_set.read()
