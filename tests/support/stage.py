"""The whole controller on the in-memory API, in virtual time: a minute passes in a moment."""

import asyncio
import itertools
import random
import selectors
from datetime import timedelta

from controller.leader import Leader, Timing
from controller.reconcilers import metrics
from controller.scheduler.state import Tuning
from gpu_core.api.policy import Policy
from gpu_core.client.client import Client
from gpu_core.runtime.clock import Clock
from tests.support import hardware, make
from tests.support.memory_api import START, MemoryApi

GATE = {"name": f"{make.GROUP}/allocation"}
CONDITION = f"{make.GROUP}/Allocated"
# Each reading of the CPU clock takes this long, so that work is counted in steps and not timed.
STEP_SECONDS = 0.0001


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        # Some time always passes, or a timer that is a rounding error away would never be due.
        self.now += max(timeout, 1e-9)
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_SkippingSelector())

    def time(self):
        return self._selector.now


class Stage:
    def __init__(self):
        random.seed(0)  # retries are jittered
        self.api = MemoryApi()
        self.loop = _VirtualLoop()
        self.leader = self._task = None
        self.policy = Policy()
        self.tuning = Tuning()
        self.timing = Timing()
        self.home = None
        self.step_seconds = STEP_SECONDS
        self.cpu_seconds = 0.0
        self.clock_step_seconds = 0
        """How far the whole cluster's wall clock has been set forward."""
        self._numbers = itertools.count()
        for kind in ("gpu", "mig"):
            rule = f"device.attributes['gpu.nvidia.com'].type == '{kind}'"
            self.api.put("deviceclasses", make.device_class(f"{kind}.nvidia.com", rule))

    def _cpu(self):
        self.cpu_seconds += self.step_seconds
        return self.cpu_seconds

    def wall(self):
        return START + timedelta(seconds=self.loop.time() + self.clock_step_seconds)

    def client(self):
        """It paces itself by steps too, or the order of tasks would follow the machine's speed.

        These steps are its own, as `work_for` leaves out the reading of watches.
        """
        steps = itertools.count(step=STEP_SECONDS)
        return Client(self.api, clock=Clock(cpu=lambda: next(steps)))

    def lead(self, seconds=1):
        """Starts a new term, with fresh caches."""
        self._resign()
        clock = Clock(self.loop.time, self.wall, self._cpu)
        self.leader = Leader(self.client(), self.policy, self.timing, self.tuning, clock, self.home)
        self._task = self.loop.create_task(self.leader.run())
        self.run(seconds)

    def run(self, seconds=1):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        assert not self._task.done(), self._task.exception()

    def _resign(self):
        if self._task:
            self._task.cancel()
            self.loop.run_until_complete(asyncio.wait([self._task]))

    def close(self):
        self._resign()
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()
        random.seed()  # or all of pytest's workers would go on with the same numbers

    def node(self, name, gpus="t4:1", labels=None, cpu="64"):
        self.bare_node(name, labels, cpu)
        return self.serve(name, gpus)

    def bare_node(self, name, labels, cpu, **metadata):
        status = {
            "allocatable": {"cpu": cpu, "memory": "512Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata |= {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
        self.api.put("nodes", {"metadata": metadata, "status": status})

    def serve(self, name, gpus):
        """Does what the node's plugin would."""
        found = hardware.inventory(gpus, name)
        self.api.put("gpunodes", {"metadata": {"name": name}, "status": found.to_json()})
        spec = {"driver": make.DRIVER, "nodeName": name}
        self.api.put("resourceslices", {"metadata": {"name": name}, "spec": spec})
        return found

    def add(self, plural, item, namespace="team"):
        return self.api.put(
            plural, item | {"metadata": item["metadata"] | {"namespace": namespace}}
        )

    def claim(self, name, devices=None, namespace="team"):
        return self.add("resourceclaims", make.claim(name, devices or make.devices()), namespace)

    def pod(self, name, claims=(), namespace="team", gated=True, **fields):
        """It is gated as the webhook would gate it."""
        if claims and gated and "nodeName" not in fields:
            fields["schedulingGates"] = [GATE]
        return self.add("pods", make.pod(name, claims=claims, **fields), namespace)

    def start(self, name, spec=None, namespace="team", request=None, devices=None, **fields):
        """A pod with a claim of its own, which has the same name."""
        self.claim(name, devices or make.devices(spec, **request or {}), namespace)
        return self.pod(name, [name], namespace, **fields)

    def bind(self, name, namespace="team"):
        """Does what kube-scheduler would, for a pod that has its GPUs."""
        pod = self.get("pods", name, namespace)
        consumer = {"resource": "pods", "name": name, "uid": pod["metadata"]["uid"]}
        for entry in pod["spec"]["resourceClaims"]:
            node = self.node_of(entry["resourceClaimName"], namespace)
            assert node, self.condition(name, namespace)
            key = f"{namespace}/{entry['resourceClaimName']}"
            known = self.api.objects["resourceclaims"][key]["status"].get("reservedFor") or []
            reserved = known if consumer in known else [*known, consumer]
            self.api.patch("resourceclaims", key, {"status": {"reservedFor": reserved}})
        self.api.patch("pods", f"{namespace}/{name}", {"spec": {"nodeName": node}})

    def running(self, name, spec=None, namespace="team", **fields):
        self.start(name, spec, namespace, **fields)
        self.run()
        self.bind(name, namespace)
        self.run()

    def end(self, name, namespace="team"):
        for plural in ("pods", "resourceclaims"):
            if f"{namespace}/{name}" in self.api.objects[plural]:
                self.api.delete(plural, f"{namespace}/{name}")

    def get(self, plural, name, namespace="team"):
        return self.api.objects[plural][f"{namespace}/{name}"]

    def node_of(self, claim, namespace="team"):
        allocation = (
            self.get("resourceclaims", claim, namespace).get("status", {}).get("allocation")
        )
        return allocation["devices"]["results"][0]["pool"] if allocation else None

    def is_gated(self, name, namespace="team"):
        return GATE in self.get("pods", name, namespace)["spec"].get("schedulingGates", ())

    def condition(self, name, namespace="team"):
        conditions = self.get("pods", name, namespace).get("status", {}).get("conditions", ())
        return next((c for c in conditions if c["type"] == CONDITION), {})

    def reason(self, name, namespace="team"):
        return self.condition(name, namespace).get("reason")

    def events(self, name):
        found = self.api.objects["events"].values()
        return {e["reason"]: e["message"] for e in found if e["involvedObject"]["name"] == name}

    def decisions(self):
        return metrics.REGISTRY.get_sample_value("gpu_dra_decision_seconds_count")

    def work_for(self, action, seconds=5):
        """The steps that the controller takes because of `action`."""
        before = self.cpu_seconds
        action()
        self.run(seconds)
        return round((self.cpu_seconds - before) / self.step_seconds)
