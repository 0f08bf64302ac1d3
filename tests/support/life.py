"""Plays the rest of Kubernetes on the stage: the scheduler, the kubelets and the pods' owners."""

import contextlib
import itertools
import math
from collections import defaultdict
from datetime import datetime, timedelta

from controller.admission.hooks import Change, Hooks
from controller.admission.mirror import Mirror
from gpu_core.api import time_limits
from gpu_core.client.errors import DisruptionBudgetError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod
from tests.support import make
from tests.support.stage import GATE

TICK_SECONDS = 0.5
_RETRY_SECONDS = 60


def is_finished(pod):
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


class Life:
    """An evicted pod takes its grace period to end. One with an owner is replaced at once."""

    def __init__(self, stage):
        self.stage, self.api = stage, stage.api
        self.api.end_pod, self.api.check_eviction = self._evict, self._check_eviction
        self.evicted = []
        """The app of each evicted pod."""
        self.timed_out = []
        """The app of each pod that has ended at its time limit."""
        self.unschedulable = set()
        self.dead_nodes = set()
        self.on_tick = lambda: None
        self.plugins = None
        """Set by `StagedPlugins`."""
        self.jobs = {}
        """By app, the Jobs that make their own pods."""
        self.has_webhook = False
        self._unadmitted, self._admitted_at = [], 0
        self._recipes = {}
        self.ends_at = {}
        self._numbers = itertools.count()

    def time(self, seconds=0):
        return (self.stage.wall() + timedelta(seconds=seconds)).isoformat()

    def budget(self, name, **spec):
        self.api.put("namespaces", {"metadata": {"name": name}})
        self.api.put("gpubudgets", make.budget(name, **{"namespaces": [name], **spec}))

    def add(self, app, namespace="team", replicas=1, **recipe):
        """`spec` and `request` are the claim's, `notes` the annotations, and the rest the pod's.

        `kind` is that of its owner. `stops_in` is the time that it takes to end on SIGTERM.
        """
        if namespace not in self.api.objects["namespaces"]:
            self.api.put("namespaces", {"metadata": {"name": namespace}})
        for _ in range(replicas):
            self._make(app, namespace, **recipe)

    def _make(self, app, namespace, **recipe):
        name, fields = f"{app}-{next(self._numbers)}", dict(recipe)
        devices = make.devices(fields.pop("spec", None), **fields.pop("request", {}))
        devices, claim = fields.pop("devices", devices), fields.pop("claim", name)
        notes = {f"{make.GROUP}/{key}": text for key, text in fields.pop("notes", {}).items()}
        owner = {"kind": "ReplicaSet", "name": app, "uid": f"{namespace}-{app}", "controller": True}
        owner["kind"] = fields.pop("kind", owner["kind"])
        owners = [owner] if fields.pop("owned", True) else []
        finalizers, is_gated = fields.pop("finalizers", []), fields.pop("gated", True)
        fields.pop("stops_in", None)
        uid = f"uid-of-{name}"
        labels = {"app": app, **fields.pop("labels", {})}
        if claim and f"{namespace}/{claim}" not in self.api.objects["resourceclaims"]:
            item = make.claim(claim, devices)
            if claim == name:  # as if it had been made for this pod
                of_pod = {"kind": "Pod", "name": name, "uid": uid, "controller": True}
                item["metadata"]["ownerReferences"] = [of_pod]
            self.stage.add("resourceclaims", item, namespace)
        fields |= {"schedulingGates": [GATE]} if claim and is_gated else {}
        pod = make.pod(name, claims=[claim] if claim else [], labels=labels, **fields)
        pod["metadata"] |= {"uid": uid, "annotations": notes, "ownerReferences": owners}
        pod["metadata"] |= {"creationTimestamp": self.time(), "finalizers": finalizers}
        self._recipes[f"{namespace}/{name}"] = (app, namespace, recipe)
        pod["metadata"]["namespace"] = namespace
        if is_gated or not self.has_webhook:
            self.stage.add("pods", pod, namespace)
        else:
            self._unadmitted.append(pod)

    def _admit(self):
        """Puts pods with a nodeName to the webhook. Their owners try again now and then."""
        self._admitted_at = self.stage.loop.time()
        hooks = Hooks(self.stage.policy, Mirror(self.stage.client()))
        for pod in list(self._unadmitted):
            with contextlib.suppress(InputError):
                self.stage.loop.run_until_complete(hooks.check_join(Change(pod)))
                self._unadmitted.remove(pod)
                pod["metadata"]["creationTimestamp"] = self.time()
                self.api.put("pods", pod)

    def protect(self, app, namespace):
        """Gives the app a PodDisruptionBudget that allows nothing."""
        status = {"disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1}
        budget = make.disruption_budget(f"keep-{app}", app) | {"status": status}
        self.stage.add("poddisruptionbudgets", budget, namespace)

    def _check_eviction(self, key):
        if key in self._recipes and key not in self.ends_at:
            app, namespace, _ = self._recipes[key]
            if f"{namespace}/keep-{app}" in self.api.objects["poddisruptionbudgets"]:
                raise DisruptionBudgetError(429, "it would violate the pod's disruption budget")

    def _evict(self, key, grace_seconds):
        if key not in self._recipes:
            self.api.delete("pods", key)
        elif key in self.ends_at:
            self._shorten(key, grace_seconds)
        else:
            self.evicted.append(self._recipes[key][0])
            disrupted = {"type": "DisruptionTarget", "status": "True", "reason": "Evicted"}
            self.api.patch("pods", key, {"status": {"conditions": [disrupted]}})
            self.delete(key, grace_seconds)

    def delete(self, key, grace_seconds=None):
        """Deletes a pod gracefully, and has its owner replace it."""
        pod, (app, namespace, recipe) = self.api.objects["pods"][key], self._recipes[key]
        own_seconds = pod["spec"]["terminationGracePeriodSeconds"]
        self.end(key, own_seconds if grace_seconds is None else grace_seconds)
        if app in self.jobs:
            self.jobs[app].note_deletion(pod)
        elif recipe.get("owned", True):
            # A gated pod with a node is a test's way of putting a pod somewhere to begin with.
            unpinned = {name: value for name, value in recipe.items() if name != "nodeName"}
            self._make(app, namespace, **(unpinned if recipe.get("gated", True) else recipe))

    def end(self, key, seconds=0):
        stops_in = (
            self._recipes[key][2].get("stops_in", seconds) if key in self._recipes else seconds
        )
        self.ends_at[key] = self.stage.loop.time() + min(seconds, stops_in)
        deletion = {"deletionTimestamp": self.time(seconds), "deletionGracePeriodSeconds": seconds}
        pod = self.api.patch("pods", key, {"metadata": deletion})
        if not pod["spec"].get("nodeName"):
            self._end_reservations(pod)

    def _end_reservations(self, pod):
        """Kubernetes does not wait for an unbound pod to go before it frees what is reserved for it."""
        for key in self._claim_keys(pod):
            status = self.api.objects["resourceclaims"].get(key, {}).get("status", {})
            if [user["uid"] for user in status.get("reservedFor", ())] == [pod["metadata"]["uid"]]:
                freed = {"allocation": None, "reservedFor": None}
                self.api.patch("resourceclaims", key, {"status": freed})

    def _shorten(self, key, seconds):
        """As on a real server, the new grace period counts from the first deletion."""
        meta = self.api.objects["pods"][key]["metadata"]
        if seconds is not None and (less := meta["deletionGracePeriodSeconds"] - seconds) > 0:
            moment = datetime.fromisoformat(meta["deletionTimestamp"]) - timedelta(seconds=less)
            left = max(0, (moment - self.stage.wall()).total_seconds())
            self.ends_at[key] = min(self.ends_at[key], self.stage.loop.time() + min(left, seconds))
            deletion = {"deletionTimestamp": self.time(left), "deletionGracePeriodSeconds": seconds}
            self.api.patch("pods", key, {"metadata": deletion})

    def finish(self, key, phase="Succeeded"):
        """The pod's containers exit by themselves."""
        self._free_claims(self.api.patch("pods", key, {"status": {"phase": phase}}))

    def kill_node(self, name):
        """Its kubelet stops, and Kubernetes gives up its pods, which then never go."""
        self.dead_nodes.add(name)
        unknown = {"type": "Ready", "status": "Unknown"}
        self.api.patch("nodes", name, {"status": {"conditions": [unknown]}})
        for key, pod in self.pods().items():
            if pod["spec"].get("nodeName") == name:
                self.delete(key)

    def _claim_keys(self, pod):
        entries = pod["spec"].get("resourceClaims", ())
        return [f"{pod['metadata']['namespace']}/{entry['resourceClaimName']}" for entry in entries]

    def allocation(self, pod):
        claims = (self.api.objects["resourceclaims"].get(key, {}) for key in self._claim_keys(pod))
        return next((claim.get("status", {}).get("allocation") for claim in claims), None)

    def _remove(self, key):
        pod = self.api.objects["pods"][key]
        if any(name.startswith("example.com") for name in pod["metadata"].get("finalizers", ())):
            self.ends_at[key] = math.inf
            self.finish(key, "Failed")
            return
        self.api.delete("pods", key)
        del self.ends_at[key]
        self._free_claims(pod)

    def _free_claims(self, ended):
        claims, pods = self.api.objects["resourceclaims"], self.api.objects["pods"].values()
        for key in (key for key in self._claim_keys(ended) if key in claims):
            users = [pod for pod in pods if key in self._claim_keys(pod) and not is_finished(pod)]
            reserved = claims[key].get("status", {}).get("reservedFor", ())
            kept = [entry for entry in reserved if entry["uid"] != ended["metadata"]["uid"]]
            if not users:
                self.api.delete("resourceclaims", key)
            elif not kept and not any(user["spec"].get("nodeName") for user in users):
                status = {"allocation": None, "reservedFor": None}
                self.api.patch("resourceclaims", key, {"status": status})
            elif reserved:
                status = claims[key]["status"] | {"reservedFor": kept}
                self.api.put("resourceclaims", claims[key] | {"status": status})

    def _has_its_volumes(self, pod):
        names = (v["persistentVolumeClaim"]["claimName"] for v in pod["spec"].get("volumes", ()))
        stored, namespace = self.api.objects["persistentvolumeclaims"], pod["metadata"]["namespace"]
        claims = (stored.get(f"{namespace}/{name}", {}) for name in names)
        return all(claim.get("status", {}).get("phase") != "Pending" for claim in claims)

    def _report_to(self, key, pod):
        """Says what kube-scheduler would say of a pod that has volumes, if it cannot bind it."""
        lacks = "" if self.allocation(pod) else "a GPU"
        lacks = lacks if self._has_its_volumes(pod) else "a volume"
        said = [c.get("message") for c in pod.get("status", {}).get("conditions", ())]
        if lacks and lacks not in said:
            failure = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            self.api.patch("pods", key, {"status": {"conditions": [failure | {"message": lacks}]}})

    def start(self, key, pod):
        """Binds and starts a pod, if it can be."""
        node, is_gated = pod["spec"].get("nodeName"), pod["spec"].get("schedulingGates")
        if pod["spec"].get("volumes") and not is_gated:
            self._report_to(key, pod)
        if self._claim_keys(pod) and not (node and is_gated):
            is_held_up = is_gated or key in self.unschedulable or not self._has_its_volumes(pod)
            if is_held_up or not (allocation := self.allocation(pod)):
                return
            if (pool := allocation["devices"]["results"][0]["pool"]) != (node or pool):
                return
            self.stage.bind(pod["metadata"]["name"], pod["metadata"]["namespace"])
            node = pool
        if node and node not in self.dead_nodes:
            containers = [{"name": "main", "containerID": "c"}]
            status = {
                "phase": "Running",
                "startTime": self.time(),
                "containerStatuses": containers,
            }
            self.api.patch("pods", key, {"status": status})

    def _is_past_its_limit(self, key, pod):
        limit, status = pod["spec"].get("activeDeadlineSeconds"), pod.get("status", {})
        if (
            not limit
            or status.get("phase") != "Running"
            or pod["spec"]["nodeName"] in self.dead_nodes
        ):
            return False
        stops_in = self._recipes[key][2].get("stops_in", math.inf) if key in self._recipes else 0
        grace = min(stops_in, time_limits.grace_of(Pod.model_validate(pod), limit))
        ran = self.stage.wall() - datetime.fromisoformat(status["startTime"])
        return ran.total_seconds() >= limit + grace

    def _end_at_its_limit(self, key, pod):
        """A ReplicaSet replaces it."""
        status = {"phase": "Failed", "reason": time_limits.RUN_OUT}
        self._free_claims(self.api.patch("pods", key, {"status": status}))
        self.timed_out.append(pod["metadata"]["labels"].get("app"))
        if key in self._recipes and key not in self.ends_at:
            app, namespace, recipe = self._recipes[key]
            if recipe.get("owned", True) and app not in self.jobs:
                self._make(app, namespace, **recipe)

    def run(self, seconds=5, tick=TICK_SECONDS):
        for _ in range(round(seconds / tick)):
            self.stage.run(tick)
            if self.plugins:
                self.plugins.tick()
            self.on_tick()
            if self._unadmitted and self._admitted_at + _RETRY_SECONDS <= self.stage.loop.time():
                self._admit()
            for job in self.jobs.values():
                job.tick()
            for key, pod in list(self.api.objects["pods"].items()):
                if self._is_past_its_limit(key, pod):
                    self._end_at_its_limit(key, pod)
                elif key in self.ends_at:
                    is_due = self.ends_at[key] <= self.stage.loop.time()
                    if is_due and pod["spec"].get("nodeName") not in self.dead_nodes:
                        self._remove(key)
                elif "phase" not in pod.get("status", {}):
                    self.start(key, pod)

    def pods(self, app=None, running=None):
        """Those that are not leaving, by key."""
        return {
            key: pod
            for key, pod in self.api.objects["pods"].items()
            if key not in self.ends_at
            and not is_finished(pod)
            and app in (None, pod["metadata"]["labels"].get("app"))
            and running in (None, pod.get("status", {}).get("phase") == "Running")
        }

    def running(self):
        """How many pods of each app run."""
        counts = defaultdict(int)
        for pod in self.pods(running=True).values():
            counts[pod["metadata"]["labels"]["app"]] += 1
        return dict(counts)

    def condition(self, app):
        """Of the app's first pod that waits."""
        namespace, name = next(iter(self.pods(app, running=False))).split("/")
        return self.stage.condition(name, namespace)

    def reason(self, app):
        return self.condition(app).get("reason")

    def events(self, app):
        found = self.api.objects["events"].values()
        of_app = (e for e in found if e["involvedObject"]["name"].rpartition("-")[0] == app)
        return {event["reason"]: event["message"] for event in of_app}

    def status(self, budget):
        status = self.api.objects["gpubudgets"][budget]["status"]
        return status | {condition["type"]: condition for condition in status["conditions"]}
