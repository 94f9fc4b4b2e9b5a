"""allsum: collectives through a pool of CPU reducers. docs/python.md and docs/pytorch.md are the guides.

`torch.distributed.init_process_group("allsum")` needs no import of this package. Only the names in `__all__`
are public.
"""

from _allsum_autoload import register
from allsum._call import Call
from allsum._change import Change
from allsum._communicator import Communicator
from allsum._counters import Counters, Traffic
from allsum._counters import process_counters as _process_counters
from allsum._errors import Error, PeerLost
from allsum._native import prefix

__all__ = [
    "Call",
    "Change",
    "Communicator",
    "Counters",
    "Error",
    "PeerLost",
    "Traffic",
    "counters",
    "prefix",
    "register",
]


def counters(group: object = None) -> Counters:
    """This rank's traffic by route, in one of torch's process groups or else in all that it has done."""
    if group is None:
        return _process_counters.read()
    from allsum._backend.backend import counters_of  # it imports torch

    return counters_of(group)
