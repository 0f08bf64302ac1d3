"""The leader's gauges. They are read off the present state, so series end with their pods."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric

from controller.placement.state import NodeState
from controller.report import teams
from controller.report.teams import Figures
from controller.scheduling.queue import PendingQueue
from controller.scheduling.view import View
from controller.state.cluster import Cluster
from controller.state.ledger import Ledger
from dra_driver.api import booking
from dra_driver.api.booking import Target
from dra_driver.api.quantity import MIB
from dra_driver.api.share import Role
from dra_driver.steps import Steps, batches

_OF_A_POD = ("node", "gpu", "namespace", "pod", "strategy")


@dataclass
class _Gauge:
    name: str
    text: str
    labels: Sequence[str] = ()
    series: defaultdict[tuple[str, ...], float] = field(default_factory=lambda: defaultdict(float))

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(f"gpu_dra_{self.name}", self.text, labels=self.labels)
        for values, amount in self.series.items():
            family.add_metric(values, amount)
        yield family

    def _rendered(self, series: Mapping[tuple[str, ...], float]) -> bytes:
        part = _Gauge(self.name, self.text, self.labels, defaultdict(float, series))
        return prometheus_client.generate_latest(part)

    def render(self) -> Steps[bytes]:
        """In batches, as the library takes seconds over a large cluster's series."""
        parts = [header := self._rendered({})]
        for batch in batches(self.series):
            parts.append(self._rendered({key: self.series[key] for key in batch})[len(header) :])
            yield
        return b"".join(parts)


def _add_pods(
    node: NodeState, cluster: Cluster, ledger: Ledger, memory: _Gauge, part: _Gauge
) -> Steps[None]:
    gpus = {card.gpu.name: card.gpu for card in node.cards}
    for holding in ledger.on_node(node.name):
        users = cluster.snapshot.neighbours.using_claim(holding.claim_key)
        names = [user.pod.metadata.name for user in users] or [""]
        for gpu_name, grant in holding.on_gpus():
            share, gpu = cluster.booked_share(holding.claim_key, grant), gpus.get(gpu_name)
            if gpu is None or share.role is not Role.USE:
                continue
            limit_mib = (share.memory_mib or 0) * share.clients
            mib = Target(gpu, share.mig).memory_mib if share.whole else limit_mib
            load = booking.load(gpu, [share])
            # Pods that share a claim share its booking, so that sums stay true.
            for name in names:
                key = (node.name, gpu_name, share.namespace, name, booking.mode_of(share))
                memory.series[key] += mib * MIB // len(names)
                part.series[key] += load / len(names)
            yield


def _of_teams(pending: PendingQueue, view: View) -> Steps[list[_Gauge]]:
    found = yield from teams.report(pending, view)
    values: dict[tuple[str, str], Callable[[Figures], float | None]] = {
        ("used_bytes", "What the team's claims cost."): lambda f: f.used.memory,
        ("guaranteed_bytes", "Its guarantee."): lambda f: f.team.guaranteed,
        ("limit_bytes", "Its limit on memory."): lambda f: f.team.limit,
        ("borrowed_bytes", "Its use beyond its guarantee."): lambda f: f.team.borrowed(
            f.used.memory
        ),
        ("waiting_pods", "Its pods that wait."): lambda f: f.waiting_pods,
        ("guarantee_met", "0 while it cannot have its guarantee."): lambda f: f.is_guarantee_met,
        ("budget_valid", "0 for a budget that is wrong, or overlaps."): lambda f: f.is_valid,
    }
    gauges = []
    for (name, text), value_of in values.items():
        gauges.append(gauge := _Gauge(f"team_{name}", text, ("team",)))
        for team, figures in found.figures.items():
            if team and (value := value_of(figures)) is not None:
                gauge.series[(team,)] = value
    holds = _Gauge("holds", "Workloads for which room is held.", ("purpose",))
    for hold in view.holds.by_owner.values():
        holds.series[(hold.purpose.value,)] += 1
    gangs = _Gauge("waiting_gangs", "Gangs that wait.", ("reason",))
    for waiter in found.waiters:
        if waiter.line.is_gang:
            gangs.series[(waiter.reason.value,)] += 1
    return [*gauges, holds, gangs]


def exposition(cluster: Cluster, ledger: Ledger, pending: PendingQueue) -> Steps[bytes]:
    capacity = _Gauge("capacity_memory_bytes", "Bookable memory.", ("node", "gpu", "model"))
    load = _Gauge("booked_ratio", "The booked part of the GPU, 0 to 1.", ("node", "gpu"))
    fragmentation = _Gauge(
        "fragmentation_ratio", "The part of the free room that is on GPUs in use."
    )
    waiting = _Gauge("waiting_pods", "Pods that wait for a GPU.", ("reason",))
    pod_memory = _Gauge("pod_booked_memory_bytes", "Memory booked for the pod.", _OF_A_POD)
    pod_part = _Gauge("pod_booked_ratio", "The part of the GPU booked for the pod.", _OF_A_POD)
    yield from cluster.refresh()
    free = scattered = 0.0
    for node in filter(None, (cluster.snapshot.booked(n.name) for n in cluster.snapshot.nodes())):
        for card, usage in zip(node.cards, node.usages, strict=True):
            gpu = card.gpu
            capacity.series[node.name, gpu.name, gpu.product_name] = gpu.bookable_mib * MIB
            load.series[node.name, gpu.name] = usage.load
            tainted = any(taint.covers(None) for taint in card.site.taints)
            if not (gpu.problem or card.site.cordoned or tainted):
                free += 1 - usage.load
                scattered += 1 - usage.load if usage.held else 0
        yield from _add_pods(node, cluster, ledger, pod_memory, pod_part)
        yield
    fragmentation.series[()] = scattered / free if free else 0
    waiting.series.update({(reason.value,): count for reason, count in pending.reasons().items()})
    parts = []
    of_teams = yield from _of_teams(pending, cluster.view)
    for gauge in (capacity, load, fragmentation, waiting, pod_memory, pod_part, *of_teams):
        parts.append((yield from gauge.render()))
    return b"".join(parts)
