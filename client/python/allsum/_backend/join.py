"""Makes a group: its ranks meet, its hosts learn of each other, and it connects to the reducers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from allsum._backend import addresses, own_reducer
from allsum._backend.communicators import Communicators
from allsum._backend.gloo import GlooRoute, LazyGloo
from allsum._backend.nccl import NcclRoute
from allsum._backend.rendezvous import Rendezvous
from allsum._backend.router import Router
from allsum._backend.work import Work
from allsum._counters import CounterSet, process_counters
from allsum._native import host_id, read_switch


@dataclass(frozen=True)
class Membership:
    """What torch says of a group that is to be made."""

    store: Any
    rank: int
    global_ranks: Sequence[int]
    timeout: timedelta
    name: str
    nccl_options: object

    def split(
        self, store: Any, ranks: Sequence[int], timeout: timedelta, name: str, options: object
    ) -> "Membership":
        """`ranks` are of this group."""
        global_ranks = [self.global_ranks[rank] for rank in ranks]
        return Membership(store, list(ranks).index(self.rank), global_ranks, timeout, name, options)


@dataclass(frozen=True)
class Classes:
    """Those that an older torch needs changed."""

    gloo: type[LazyGloo] = LazyGloo
    nccl: type[NcclRoute] = NcclRoute
    work: type[Work] = Work


def join(group: Membership, world_job: str, classes: Classes) -> tuple[str, Router]:
    """`world_job` is the default group's name at the reducers, if that is allsum's. Gives this one's."""
    strict = read_switch("ALLSUM_STRICT", default=False)
    has_own_reducer = read_switch("ALLSUM_OWN_REDUCER", default=True)
    rank, ranks, timeout = group.rank, group.global_ranks, group.timeout
    rendezvous = Rendezvous(group.store, ranks[rank], ranks, timeout, group.name, world_job)
    job, scope = rendezvous.join(partial(own_reducer.choose_scope, has_own_reducer))
    if scope != "none":
        own_reducer.raise_limit_on_files()

    store_host = addresses.host_of(group.store)
    hosts = rendezvous.gather_from_hosts(
        lambda host_count: {
            "name": addresses.name_for_others(store_host) if host_count > 1 else "",
            "reducer": own_reducer.offer(scope) if has_own_reducer and scope != "none" else {},
        }
    )
    names = {host: record["name"] or store_host for host, record in hosts.items()}
    own_reducers = own_reducer.list_offers(scope, {host: hosts[host]["reducer"] for host in hosts}, names)

    # The job's name is unique to this attempt, so Gloo and NCCL cannot read an earlier attempt's addresses.
    gloo_store, nccl_store = (dist.PrefixStore(f"{job}/{name}", group.store) for name in ("gloo", "nccl"))
    address = addresses.address_for_gloo(name for host, name in names.items() if host != host_id())
    gloo = classes.gloo(rank, len(ranks), timeout, address)
    gloo.share(gloo_store)
    # Before the join below, so that no rank can leave with the store while another is reading it.
    gloo.learn(gloo_store)
    nccl = classes.nccl(nccl_store, rank, ranks, timeout, group.name, group.nccl_options)

    counter_set = CounterSet(process_counters)
    communicators = Communicators(job, own_reducers, rank, ranks, timeout, counter_set)
    return job, Router(
        communicators,
        GlooRoute(gloo.backend, communicators, timeout),
        nccl,
        counter_set,
        strict,
        classes.work,
    )
