"""Placement on its own: manifests in, grants or reasons out."""

import functools
import itertools
from datetime import UTC, datetime

from controller.scheduler.placement import node_state, resolve
from controller.scheduler.placement.demand import Demand, NodeNeeds
from controller.scheduler.placement.explain import explain
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.snapshot import Snapshot
from gpu_core.api.config import read_spec
from gpu_core.api.inventory import GpuNodeSpec, Inventory
from gpu_core.api.policy import Policy
from gpu_core.cel import device_taints
from gpu_core.k8s import pod_resources
from gpu_core.k8s.objects import Claim, DeviceClass
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaintRule
from gpu_core.runtime.steps import finish
from tests.support import hardware, make

_numbers = itertools.count()


def device_class(name, kind, config=()):
    rule = (
        f"device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{kind}'"
    )
    spec = {"selectors": [{"cel": {"expression": rule}}], "config": config}
    return DeviceClass.model_validate({"metadata": {"name": name}, "spec": spec})


class World:
    def __init__(self, *nodes, policy=None, labels=None, spec=None, rules=(), **options):
        self.snapshot = Snapshot(Fragmentation())
        self.classes = {
            f"{kind}.nvidia.com": device_class(f"{kind}.nvidia.com", kind)
            for kind in ("gpu", "mig")
        }
        self.parameters = {}
        self.gpus = {}
        rules = device_taints.TaintRules(map(DeviceTaintRule.model_validate, rules), self.classes)
        self._context = resolve.Context(
            self.classes,
            lambda _, ref: read_spec(ref.kind, self.parameters[ref.name], ref.name),
            lambda _: (),
            policy or Policy(),
            lambda tolerations: rules.tolerated(tolerations, datetime.now(UTC)),
        )
        for number, gpus in enumerate(nodes):
            found = (
                gpus
                if isinstance(gpus, Inventory)
                else hardware.inventory(gpus, f"node-{number}", **options)
            )
            self.gpus |= {gpu.uuid: gpu for gpu in found.gpus}
            taints_on = functools.partial(rules.on_gpu, f"node-{number}", found)
            cards = node_state.gpu_infos_of(
                found, GpuNodeSpec.model_validate(spec or {}), labels or {}, taints_on
            )
            usages = tuple(node_state.occupancy_of(card.model, ()) for card in cards)
            self.snapshot.put_node(
                node_state.NodeState(
                    f"node-{number}", cards, usages, {"cpu": 64000, "pods": 500}, labels or {}
                )
            )

    def demand(self, claims, namespace="team", **pod_fields):
        """`claims` goes from each name in the pod to that claim's `devices`."""
        pod = make.pod("pod", claims=list(claims), **pod_fields)
        pod = Pod.model_validate(pod | {"metadata": {"name": "pod", "namespace": namespace}})
        made = {
            name: Claim.model_validate(
                {
                    "metadata": {"name": name, "namespace": namespace, "uid": f"u{next(_numbers)}"},
                    "spec": {"devices": devices},
                }
            )
            for name, devices in claims.items()
        }
        requests, constraints = finish(
            resolve.resolve(pod, list(made.values()), made, [], self._context)
        )
        return Demand(requests, constraints, NodeNeeds(pod_resources.requests_of(pod)))

    def place_claims(self, claims, **options):
        """The grants, which are then booked; or the NoFit."""
        demand = self.demand(claims, **options)
        self.snapshot.scorer.observe(demand)
        plan = finish(self.snapshot.place(demand))
        if plan is None:
            return finish(explain(demand, self.snapshot.nodes(), ()))
        self.snapshot.add(plan)
        return [grant for index in range(len(claims)) for grant in plan.grants(index)]

    def ask(self, spec=None, request=None, **options):
        return self.place_claims({"gpu": make.devices(spec, **request or {})}, **options)

    def share(self, spec=None, request=None, **options):
        (grant,) = self.ask(spec, request, **options)
        return grant.share

    def indexes(self, grants):
        return [self.gpus[grant.gpu_uuid].index for grant in grants]
