"""Plays an autoscaler on the stage, for the timers and failures that a real one cannot be given."""

import itertools
from collections import Counter

from controller.scheduler.state import Tuning
from gpu_core import names
from gpu_core.api import autoscaler
from gpu_core.k8s import node_selection
from gpu_core.k8s.pod import Pod
from tests.support import make
from tests.support.life import is_finished

TYPE = "node.kubernetes.io/instance-type"
ZONE = "topology.kubernetes.io/zone"
_MODELS = {"t4": ("Tesla T4", "14912Mi"), "h100": ("NVIDIA H100 80GB HBM3", "81079Mi")}


def shape(name, **fields):
    """A name such as t4x4 says which GPUs its nodes have."""
    model, _, count = name.partition("x")
    product, memory = _MODELS[model]
    gpus = {"count": int(count), "productName": product, "memory": memory}
    gpus |= fields.pop("gpus", {})
    resources = {"cpu": 64, "memory": "512Gi"}
    return {name: {"labels": {TYPE: name}, "gpus": gpus, "resources": resources, **fields}}


class StagedCloud:
    """It adds a node for each placeholder that fits on none, and removes nodes that stay empty."""

    def __init__(self, life, *shapes, kind="karpenter", **settings):
        self.life, self.stage, self.api = life, life.stage, life.api
        declared = {name: spec for each in shapes for name, spec in each.items()}
        values = {"kind": kind, "nodeShapes": declared, **settings}
        self.stage.tuning = Tuning(autoscaler=autoscaler.read(values))
        self.api.put("priorityclasses", make.priority_class("gpu-dra-driver-placeholder", 0))
        self.bought = []
        """The instance type of each node that was ever added."""
        self.most = {}
        """By instance type."""
        self.zones = ["a", "b"]
        self.boot_seconds = lambda number: 20
        self.removal_seconds = 30
        self.cpu = "64"
        self._serves_at, self._needed_at, self._said = {}, {}, {}
        self._numbers = itertools.count()
        life.on_tick = self._tick

    def placeholders(self):
        pods = self.api.objects["pods"].values()
        return [p for p in pods if names.PLACEHOLDER_LABEL in p["metadata"].get("labels", {})]

    def nodes(self):
        """How many there are of each instance type."""
        return dict(
            Counter(n["metadata"]["labels"].get(TYPE) for n in self.api.objects["nodes"].values())
        )

    def add_serving(self, name, instance_type, **labels):
        self.stage.node(
            name, instance_type.replace("x", ":"), {TYPE: instance_type, ZONE: "a", **labels}
        )
        self.api.patch("nodes", name, {"metadata": {"creationTimestamp": "2025-01-01T00:00:00Z"}})

    def _tick(self):
        now, taken = self.stage.loop.time(), set()
        for found in self.placeholders():
            if found.get("status", {}).get("conditions"):
                self._consider(found, taken)
        for name in [name for name, at in self._serves_at.items() if at <= now]:
            del self._serves_at[name]
            meta = self.api.objects["nodes"][name]["metadata"]
            self.stage.serve(name, meta["labels"][TYPE].replace("x", ":"))
        pods = self.api.objects["pods"].values()
        taken |= {pod["spec"].get("nodeName") for pod in pods if not is_finished(pod)}
        for name in list(self.api.objects["nodes"]):
            if name in taken or name not in self._needed_at:
                self._needed_at[name] = now
            elif now >= self._needed_at[name] + self.removal_seconds:
                self._serves_at.pop(name, None)
                for plural in ("nodes", "gpunodes", "resourceslices"):
                    if name in self.api.objects[plural]:
                        self.api.delete(plural, name)

    def _consider(self, found, taken):
        selectors = node_selection.selectors_of(Pod.model_validate(found))

        def fits(labels):
            return all(node_selection.selects(selector, "", labels) for selector in selectors)

        for name, node in self.api.objects["nodes"].items():
            if name not in taken and fits(node["metadata"]["labels"]):
                taken.add(name)
                return
        name, instance_type = f"new-{len(self.bought)}", found["spec"]["nodeSelector"][TYPE]
        offered = ({TYPE: instance_type, ZONE: zone, names.HOSTNAME: name} for zone in self.zones)
        if (labels := next(filter(fits, offered), None)) is None:
            self._say(found, "FailedScheduling", "no node group has such labels")
        elif self.nodes().get(instance_type, 0) >= self.most.get(instance_type, 1000):
            self._say(found, "FailedScheduling", "the group is at its limit")
        else:
            self._serves_at[name] = self.stage.loop.time() + self.boot_seconds(len(self.bought))
            self.bought.append(instance_type)
            self.stage.bare_node(name, labels, self.cpu, creationTimestamp=self.life.time())
            taken.add(name)
            self._say(found, "Nominated", f"it should go to {name}")

    def _say(self, pod, reason, message):
        meta = pod["metadata"]
        if self._said.get(meta["uid"]) != reason:
            self._said[meta["uid"]] = reason
            event = {"reason": reason, "message": message}
            event["involvedObject"] = {"name": meta["name"], "uid": meta["uid"]}
            metadata = {"name": f"said-{next(self._numbers)}", "namespace": meta["namespace"]}
            self.api.put("events", event | {"metadata": metadata})
