"""What soft rules add to a decision on 1,000 nodes, for the pod that has them and for others."""

import gc
import statistics
import time
from collections.abc import Iterator

from benchmarks.rig import Json, node_name, pod
from controller.engine import Admit, Engine, Fragmentation, Lookups, Tuning
from controller.scheduler.placement import node_state, pod_rules
from controller.scheduler.placement.demand import Demand, DeviceNeeds, Option, Request
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.workload import Rank, SchedulingKey, Workload
from gpu_core.api.inventory import GpuNodeSpec
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.k8s.objects import Metadata, Node
from gpu_core.k8s.pod import Pod
from gpu_sandbox.inventories import inventory

_NODES, _RESIDENTS, _REPLICAS = 1000, 10_000, 1000
_HOST, _ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_SHARE = Settings(strategy=Strategy.MPS, compute_percent=25)
_DEMAND = Demand((Request(0, (Option("gpu", DeviceNeeds("default", on_gpu=_SHARE)),)),))
_WEB = {"labelSelector": {"matchLabels": {"app": "web"}}}


def _apart(*terms: Json) -> Json:
    preferred = [{"weight": 1, "podAffinityTerm": {"topologyKey": _HOST} | term} for term in terms]
    return {"affinity": {"podAntiAffinity": {_PREFERRED: preferred}}}


def _pile() -> Json:
    """As many terms as count, each of which picks every pod."""
    rules = ([{"key": f"k{n}", "operator": "DoesNotExist"}] for n in range(64))
    return _apart(
        *({"namespaceSelector": {}, "labelSelector": {"matchExpressions": r}} for r in rules)
    )


def _pod(name: str, spec: Json, namespace: str = "default") -> Pod:
    body = pod(name, None, **spec)
    return Pod.model_validate(body | {"metadata": body["metadata"] | {"namespace": namespace}})


def _engine(of_another_tenant: Json | None) -> Engine:
    engine = Engine.offline(Fragmentation(), (), Tuning(), Lookups(), time.process_time)
    snapshot, found = engine.state.snapshot, inventory("a100-40gb:8", "node")
    gpus = node_state.gpu_infos_of(found, GpuNodeSpec(), {})
    idle = tuple(node_state.occupancy_of(info.model, ()) for info in gpus)
    for number in range(_NODES):
        name = node_name(number)
        labels = {_HOST: name, _ZONE: "abc"[number % 3]}
        snapshot.neighbours.add_node(Node(metadata=Metadata(name=name, labels=labels)))
        snapshot.put_node(node_state.NodeState(name, gpus, idle, {}, labels))
    residents = [_pod(f"old-{number}", {}) for number in range(_RESIDENTS)]
    if of_another_tenant:
        residents += [_pod(f"rude-{n}", of_another_tenant, "rude") for n in range(_NODES)]
    for number, resident in enumerate(residents):
        snapshot.put_pod(resident.key, PlacedPod.of(resident, node_name(number % _NODES)))
    return engine


def _measure(name: str, spec: Json, count: int = _REPLICAS, others: Json | None = None) -> str:
    engine, seconds, longest, nodes = _engine(others), [], 0.0, set()
    gc.collect()
    gc.freeze()  # as a leader does once it has read the cluster
    for number in range(count):
        new = _pod(f"web-{number}", spec)
        asks = SchedulingKey("default", _DEMAND, pod_rules.rules_of(new, lambda _: {}))
        engine.submit(Workload(new.key, Rank(), asks, new))
        seconds.append(0.0)
        while engine.is_busy():
            started = time.process_time()
            decisions = [decision for decision, _ in engine.decide(now=0)]
            seconds[-1] += (spent := time.process_time() - started)
            longest = max(longest, spent)
            nodes |= {d.assignments[0].node for d in decisions if isinstance(d, Admit)}
    gc.unfreeze()
    return (
        f"{name}: {count} replicas on {len(nodes)} nodes, median {1000 * statistics.median(seconds):.2f} "
        f"ms of CPU, longest stall {1000 * longest:.0f} ms"
    )


def soft_rules() -> Iterator[str]:
    spread = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", **_WEB}
    in_zone = {"matchExpressions": [{"key": _ZONE, "operator": "In", "values": ["b"]}]}
    wish = {"nodeAffinity": {_PREFERRED: [{"weight": 1, "preference": in_zone}]}}
    spreads = [spread | {"topologyKey": key} for key in (_HOST, _ZONE)]
    yield _measure("no soft rules", {})
    yield _measure("preferred node affinity", {"affinity": wish})
    yield _measure("preferred anti-affinity", _apart(_WEB))
    yield _measure("spread over nodes and zones", {"topologySpreadConstraints": spreads})
    yield _measure("64 terms that pick every pod", _pile(), count=50)
    yield _measure("none, beside another tenant's such terms on every node", {}, others=_pile())
