"""The nodes' plugins on the stage: they report idleness, and suspend and resume as they are told."""

import math

from gpu_core import names
from gpu_core.api import suspension
from gpu_core.api.suspension import Step
from gpu_core.k8s.pod import Pod


class StagedPlugins:
    """Every GPU is proved. All that a test sets is by app."""

    def __init__(self, life):
        self.life, self.api, life.plugins = life, life.api, self
        self.copy_seconds = 4
        self.problems = {}
        self.outcomes = {}
        """`hang`, `refuse` or `fail`, by app and step."""
        self.idlers = set()
        """The apps whose pods are idle from the moment that they have a GPU."""
        self.suspended = []
        """The app of each pod that has been suspended."""
        self.off_gpu = set()
        """The keys of the pods whose memory is on the host."""
        self._idle_since = {}
        self._woken = set()
        self._begun = {}

    def idle(self, app):
        self._idle_since |= {key: self.life.time() for key in self.life.pods(app, running=True)}

    def work(self, app):
        self.idlers.discard(app)
        for key, pod in self.life.pods(app).items():
            self._idle_since.pop(key, None)
            if found := suspension.current(Pod.model_validate(pod)):
                self._woken.add((key, found.serial))

    def ask(self, app, action):
        """As `kubectl gpu suspend` and `resume` do."""
        for key, stored in self.life.pods(app, running=True).items():
            pod = Pod.model_validate(stored)
            text = suspension.wish_for(pod, action).text_for(pod)
            self.api.patch("pods", key, {"metadata": {"annotations": {names.OWNER_ASKS: text}}})

    def steps(self, app):
        found = (suspension.read(Pod.model_validate(p)) for p in self.life.pods(app).values())
        return [record.step.value if record else None for record in found]

    def _answer(self, key, app, found):
        phase = Step.SUSPENDING if found.keeps_off_the_gpu else Step.RESUMING
        now = self.life.stage.loop.time()
        begun = now, self.outcomes.get((app, phase.value))
        began, outcome = self._begun.setdefault((key, found.serial, phase), begun)
        if now < began + (math.inf if outcome == "hang" else self.copy_seconds):
            return {}
        if outcome == "fail":
            return {"state": "Failed", "failure": "the driver has ruined it"}
        if outcome == "refuse":
            self.problems[app] = "it has too little RAM"
            return {"state": "Running", "failure": self.problems[app]}
        if phase is Step.RESUMING:
            self.off_gpu.discard(key)
            return {"state": "Running"}
        if key not in self.off_gpu:
            self.off_gpu.add(key)
            self.suspended.append(app)
            self._idle_since.pop(key, None)
        return {"state": "Suspended", "woke": (key, found.serial) in self._woken}

    def _entry(self, key, stored):
        app, entry = stored["metadata"]["labels"].get("app"), {}
        conditions = stored["status"].get("conditions", ())
        is_ordered = any(c["type"] == names.SUSPENDED_CONDITION for c in conditions)
        if is_ordered and (found := suspension.current(Pod.model_validate(stored))):
            entry = {"serial": found.serial, **self._answer(key, app, found)}
        elif app in self.idlers:
            self._idle_since.setdefault(key, self.life.time())
        entry |= {"idleSince": self._idle_since[key]} if key in self._idle_since else {}
        return entry | ({"suspendProblem": self.problems[app]} if app in self.problems else {})

    def tick(self):
        by_node = {name: [] for name in self.api.objects["gpunodes"]}
        for key, pod in self.api.objects["pods"].items():
            if pod.get("status", {}).get("phase") == "Running" and (entry := self._entry(key, pod)):
                by_node[pod["spec"]["nodeName"]].append({"podUid": pod["metadata"]["uid"], **entry})
        for name, activity in by_node.items():
            stored = self.api.objects["gpunodes"][name]
            offer = {"proved": [gpu["uuid"] for gpu in stored["status"]["gpus"]]}
            status = stored["status"] | {"activity": activity, "suspending": offer}
            if status != stored["status"] and name not in self.life.dead_nodes:
                self.api.put("gpunodes", stored | {"status": status})
