"""The leader's gauges. They are read off the present state, so series end with their pods."""

from collections import Counter

from controller.cache import Cache
from controller.engine import LiveEngine
from controller.reconcilers.status import team_gauges, team_report
from controller.reconcilers.status.held_time import HeldTime
from controller.reconcilers.status.series import Family
from controller.scheduler.placement.node_state import NodeState
from gpu_core import booking
from gpu_core.api import suspension
from gpu_core.api.share import Role
from gpu_core.booking import Target
from gpu_core.k8s.quantity import MIB
from gpu_core.runtime.steps import Steps

_OF_A_GPU = ("node", "gpu", "index")
_OF_A_POD = (*_OF_A_GPU, "namespace", "pod", "strategy")


def _add_pods(node: NodeState, cache: Cache, memory: Family, part: Family) -> Steps[None]:
    gpus = {info.gpu.name: info.gpu for info in node.gpus}
    for allocated in cache.ledger.on_node(node.name):
        users = cache.state.snapshot.neighbours.using_claim(allocated.claim_key)
        if any(suspension.is_suspended(user.pod) for user in users):
            continue
        names = [user.pod.metadata.name for user in users] or [""]
        for gpu_name, grant in allocated.on_gpus():
            share, gpu = cache.keeper.booked_share(allocated.claim_key, grant), gpus.get(gpu_name)
            if gpu is None or share.role is not Role.USE:
                continue
            limit_mib = (share.memory_mib or 0) * share.clients
            mib = Target(gpu, share.mig).memory_mib if share.whole else limit_mib
            load, where = booking.load(gpu, [share]), (node.name, gpu_name, str(gpu.index))
            # Pods that share a claim share its booking, so that sums stay true.
            for name in names:
                key = (*where, share.namespace, name, booking.mode_of(share))
                memory.add(key, mib * MIB // len(names))
                part.add(key, load / len(names))
            yield


def _of_teams(engine: LiveEngine) -> Steps[list[Family]]:
    found = yield from team_report.report(engine)
    gauges = team_gauges.families(found, engine.state.quota)
    reservations = Family("holds", "Workloads for which room is held.", ("purpose",))
    planned = (found.reservation for found in engine.state.timetable)
    for reservation in (*engine.state.reservations.all(), *planned):
        reservations.add((reservation.purpose.value,), 1)
    gangs = Family("waiting_gangs", "Gangs that wait.", ("reason",))
    for waiter in (place.waiter for place in found.places):
        if waiter.eq_class.is_gang:
            gangs.add((waiter.no_fit.reason.value,), 1)
    return [*gauges, reservations, gangs]


def exposition(engine: LiveEngine, held: HeldTime) -> Steps[bytes]:
    cache, snapshot = engine.cache, engine.state.snapshot
    capacity = Family("capacity_memory_bytes", "Bookable memory.", (*_OF_A_GPU, "model"))
    load = Family("booked_ratio", "The booked part of the GPU, 0 to 1.", _OF_A_GPU)
    fragmentation = Family(
        "fragmentation_ratio", "The part of the free room that is on GPUs in use."
    )
    waiting = Family("waiting_pods", "Pods that wait for a GPU.", ("reason",))
    pod_memory = Family("pod_booked_memory_bytes", "Memory booked for the pod.", _OF_A_POD)
    pod_part = Family("pod_booked_ratio", "The part of the GPU booked for the pod.", _OF_A_POD)
    suspended = Family("suspended_pods", "Pods that are suspended.", ("team", "namespace", "model"))
    yield from cache.keeper.refresh()
    free = scattered = 0.0
    for node in filter(None, (snapshot.booked(n.name) for n in snapshot.nodes())):
        for info, occupancy in zip(node.gpus, node.occupancies, strict=True):
            gpu = info.gpu
            where = (node.name, gpu.name, str(gpu.index))
            capacity.add((*where, gpu.product_name), gpu.bookable_mib * MIB)
            load.add(where, occupancy.load)
            for namespace in (s.namespace for s in occupancy.shares if s.role is Role.SUSPENDED):
                suspended.add(
                    (engine.state.teams.of(namespace).name, namespace, gpu.product_name), 1
                )
            tainted = any(taint.covers(None) for taint in info.settings.taints)
            if info.is_usable and not tainted:
                free += 1 - occupancy.load
                in_use = any(share.role is not Role.SUSPENDED for share in occupancy.shares)
                scattered += 1 - occupancy.load if in_use else 0
        yield from _add_pods(node, cache, pod_memory, pod_part)
        yield
    fragmentation.add((), scattered / free if free else 0)
    for reason, count in (engine.queue.reasons() + Counter(cache.pods.set_aside.values())).items():
        waiting.add((reason.value,), count)
    paused = Family("healing_paused", "1 while too many GPUs are dead to believe it.")
    paused.add((), cache.dead_gpus.is_paused)
    parts = []
    of_teams = yield from _of_teams(engine)
    gauges = (capacity, load, fragmentation, waiting, paused, pod_memory, pod_part, suspended)
    yield from held.count()
    for family in (*gauges, *of_teams, *held.families()):
        parts.append((yield from family.render()))
    return b"".join(parts)
