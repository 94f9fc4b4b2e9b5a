"""Makes a group: its ranks meet, its hosts learn of each other, and it connects to the reducers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from allsum._backend import addresses, own_reducer
from allsum._backend.communicators import Communicators
from allsum._backend.gloo import GlooRoute, LazyGloo
from allsum._backend.host_communicator import HostCommunicator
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
    checks_results: bool = False  # the program asks for failures before it uses a result on the GPU

    def split(
        self, store: Any, ranks: Sequence[int], timeout: timedelta, name: str, options: object
    ) -> "Membership":
        """`ranks` are of this group."""
        global_ranks = [self.global_ranks[rank] for rank in ranks]
        return Membership(store, list(ranks).index(self.rank), global_ranks, timeout, name, options)

    def without(self, excluded: Collection[int], is_default: bool, options: object) -> "Membership":
        """`excluded` are ranks of this group. The default group's ranks are the global ones from now on."""
        ranks = [rank for rank in range(len(self.global_ranks)) if rank not in excluded]
        rest = self.split(self.store, ranks, self.timeout, self.name, options or self.nccl_options)
        return replace(rest, global_ranks=range(len(ranks))) if is_default else rest


@dataclass(frozen=True)
class Classes:
    """Those that an older torch needs changed."""

    gloo: type[LazyGloo] = LazyGloo
    nccl: type[NcclRoute] = NcclRoute
    work: type[Work] = Work


@dataclass(frozen=True)
class Hosts:
    """A group's, by host id."""

    scope: own_reducer.Scope
    offers: Mapping[str, dict[str, Any]]
    names: Mapping[str, str]  # by which this host reaches each

    def only(self, hosts: Collection[str]) -> "Hosts":
        return replace(
            self,
            offers={host: offer for host, offer in self.offers.items() if host in hosts},
            names={host: name for host, name in self.names.items() if host in hosts},
        )

    def address_for_gloo(self) -> str:
        return addresses.address_for_gloo(name for host, name in self.names.items() if host != host_id())


@dataclass(frozen=True)
class Joined:
    origin: str  # the name that its ranks agreed on, through the store, before any shrink
    job: str  # no other group, launch, restart or generation has this name
    hosts: Hosts
    router: Router


def join(group: Membership, world_job: str, classes: Classes) -> Joined:
    """`world_job` is the default group's name at the reducers, if that is allsum's."""
    strict = read_switch("ALLSUM_STRICT", default=False)
    has_own_reducer = read_switch("ALLSUM_OWN_REDUCER", default=True)
    rank, ranks, timeout = group.rank, group.global_ranks, group.timeout
    rendezvous = Rendezvous(group.store, ranks[rank], ranks, timeout, group.name, world_job)
    job, scope = rendezvous.join(partial(own_reducer.choose_scope, has_own_reducer))
    if scope != "none":
        own_reducer.raise_limit_on_files()

    store_host = addresses.host_of(group.store)
    records = rendezvous.gather_from_hosts(
        lambda host_count: {
            "name": addresses.name_for_others(store_host) if host_count > 1 else "",
            "reducer": own_reducer.offer(scope) if has_own_reducer and scope != "none" else {},
        }
    )
    hosts = Hosts(
        scope,
        {host: record["reducer"] for host, record in records.items()},
        {host: record["name"] or store_host for host, record in records.items()},
    )

    # The job's name is unique to this attempt, so Gloo cannot read an earlier attempt's addresses.
    gloo_store = dist.PrefixStore(f"{job}/gloo", group.store)
    gloo = classes.gloo(rank, len(ranks), timeout, hosts.address_for_gloo())
    gloo_store.set(str(rank), gloo.record())
    # Before the join below, so that no rank can leave with the store while another is reading it.
    gloo.learn(gloo_store.multi_get([str(rank) for rank in range(len(ranks))]))
    router = _make_router(group, job, hosts, gloo, CounterSet(process_counters), strict, classes)
    return Joined(job, job, hosts, router)


def join_survivors(
    group: Membership, last: Joined, excluded: Collection[int], finish_calls: bool, classes: Classes
) -> Joined:
    """Makes `group`, which is what is left of `last` without its `excluded` ranks."""
    strict = read_switch("ALLSUM_STRICT", default=False)
    own_reducer.forget_others()
    gloo = classes.gloo(group.rank, len(group.global_ranks), group.timeout, last.hosts.address_for_gloo())
    survivors = last.router.exclude(excluded, finish_calls)
    # A group on one host does not hold on to its reducer, which with no pool ends with the first rank.
    has_reducer = last.hosts.scope != "loopback" or 0 not in excluded
    met = survivors.meet(excluded, {"host": host_id(), "gloo": gloo.record()}) if has_reducer else None
    if met is None:
        # Ranks that exclude different ones must not meet. A hash of numbers is the same in every process.
        store = dist.PrefixStore(f"{last.job}/without-{hash(tuple(sorted(excluded)))}", group.store)
        return join(replace(group, store=store), "", classes)
    main, records = met
    gloo.learn([record["gloo"] for record in records])
    hosts = last.hosts.only({record["host"] for record in records})
    job = f"{last.origin}+{main.change.generation}"
    router = _make_router(group, job, hosts, gloo, last.router.counter_set, strict, classes, main)
    return Joined(last.origin, job, hosts, router)


def _make_router(
    group: Membership,
    job: str,
    hosts: Hosts,
    gloo: LazyGloo,
    counter_set: CounterSet,
    strict: bool,
    classes: Classes,
    main: HostCommunicator | None = None,
) -> Router:
    rank, ranks, timeout = group.rank, group.global_ranks, group.timeout
    nccl_store = dist.PrefixStore(f"{job}/nccl", group.store)
    nccl = classes.nccl(nccl_store, rank, ranks, timeout, group.name, group.nccl_options)
    own_reducers = own_reducer.list_offers(hosts.scope, hosts.offers, hosts.names)
    may_exit = not group.checks_results
    communicators = Communicators(job, own_reducers, rank, ranks, timeout, counter_set, may_exit, main)
    gloo_route = GlooRoute(gloo.backend, communicators, timeout)
    return Router(communicators, gloo_route, nccl, counter_set, strict, classes.work)
