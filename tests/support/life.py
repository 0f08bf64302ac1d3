"""Plays the rest of Kubernetes on the stage: the scheduler, the kubelets and the pods' owners."""

import itertools
from collections import defaultdict
from datetime import timedelta

from tests.support import make
from tests.support.memory_api import START
from tests.support.stage import GATE

TICK_SECONDS = 0.5


class Life:
    """An evicted pod takes its grace period to end. One with an owner is replaced at once."""

    def __init__(self, stage):
        self.stage, self.api = stage, stage.api
        self.api.on_eviction = self._evict
        self.evicted = []
        """The app of each evicted pod."""
        self.unschedulable = set()
        self.on_tick = lambda: None
        self._recipes = {}
        self.ends_at = {}
        self._numbers = itertools.count()

    def time(self, seconds=0):
        return (START + timedelta(seconds=self.stage.loop.time() + seconds)).isoformat()

    def budget(self, name, **spec):
        self.api.put("namespaces", {"metadata": {"name": name}})
        self.api.put("gpubudgets", make.budget(name, **{"namespaces": [name], **spec}))

    def add(self, app, namespace="team", replicas=1, **recipe):
        """`spec` and `request` are the claim's, `notes` the annotations, and the rest the pod's."""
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
        owners = [owner] if fields.pop("owned", True) else []
        labels = {"app": app, **fields.pop("labels", {})}
        if claim and f"{namespace}/{claim}" not in self.api.objects["resourceclaims"]:
            self.stage.claim(claim, devices, namespace)
        fields |= {"schedulingGates": [GATE]} if claim else {}
        pod = make.pod(name, claims=[claim] if claim else [], labels=labels, **fields)
        pod["metadata"] |= {"annotations": notes, "ownerReferences": owners}
        pod["metadata"] |= {"creationTimestamp": self.time()}
        self.stage.add("pods", pod, namespace)
        self._recipes[f"{namespace}/{name}"] = (app, namespace, recipe)

    def _evict(self, key):
        pod = self.api.objects["pods"][key]
        if key in self.ends_at:
            return
        app, namespace, recipe = self._recipes[key]
        self.evicted.append(app)
        self.end(key, pod["spec"]["terminationGracePeriodSeconds"])
        if pod["metadata"]["ownerReferences"]:
            self._make(app, namespace, **{k: v for k, v in recipe.items() if k != "nodeName"})

    def end(self, key, seconds=0):
        self.ends_at[key] = self.stage.loop.time() + seconds
        self.api.patch("pods", key, {"metadata": {"deletionTimestamp": self.time(seconds)}})

    def _claim_keys(self, pod):
        entries = pod["spec"].get("resourceClaims", ())
        return [f"{pod['metadata']['namespace']}/{entry['resourceClaimName']}" for entry in entries]

    def allocation(self, pod):
        claims = (self.api.objects["resourceclaims"].get(key, {}) for key in self._claim_keys(pod))
        return next((claim.get("status", {}).get("allocation") for claim in claims), None)

    def _remove(self, key):
        pod = self.api.objects["pods"][key]
        self.api.delete("pods", key)
        del self.ends_at[key]
        for claim in self._claim_keys(pod):
            users = [p for p in self.api.objects["pods"].values() if claim in self._claim_keys(p)]
            if not users:
                self.api.delete("resourceclaims", claim)
            elif not any(user["spec"].get("nodeName") for user in users):
                status = {"allocation": None, "reservedFor": None}
                self.api.patch("resourceclaims", claim, {"status": status})

    def _start(self, key, pod):
        node = pod["spec"].get("nodeName")
        if (
            not node
            and key not in self.unschedulable
            and not pod["spec"].get("schedulingGates")
            and self.allocation(pod)
        ):
            self.stage.bind(pod["metadata"]["name"], pod["metadata"]["namespace"])
            node = True
        if node:
            containers = [{"name": "main", "containerID": "c"}]
            status = {
                "phase": "Running",
                "startTime": self.time(),
                "containerStatuses": containers,
            }
            self.api.patch("pods", key, {"status": status})

    def run(self, seconds=5, tick=TICK_SECONDS):
        for _ in range(round(seconds / tick)):
            self.stage.run(tick)
            self.on_tick()
            for key, pod in list(self.api.objects["pods"].items()):
                if key in self.ends_at:
                    if self.ends_at[key] <= self.stage.loop.time():
                        self._remove(key)
                elif "phase" not in pod.get("status", {}):
                    self._start(key, pod)

    def pods(self, app=None, running=None):
        """Those that are not leaving, by key."""
        return {
            key: pod
            for key, pod in self.api.objects["pods"].items()
            if key not in self.ends_at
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
