"""Judges the idle rule and suspending from raw API objects. It imports nothing of the product.

Budgets' limits are judged here too. Guarantees are left to `TreeJudge`.
"""

import json
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.support import checker
from tests.support.suspensions import (
    GROUP,
    PAUSE_SECONDS,
    asks_to_resume,
    condition,
    cpu_of,
    is_idle,
    is_suspended,
    record,
    seconds,
)
from tests.support.tree_judge import over_limits

LAG_SECONDS = 15
"""The controller may act on a node's word this much later, as writes fail and leaders change."""
_STEP_SECONDS = {"Suspending": 120, "Resuming": 600}
# Room is kept for a minute for the successor of a pod that has ended, and that is stored nowhere.
_RESUMES_WITHIN_SECONDS = 90
_EVICTING = ("Reclaim", "Eviction")
_FOR_OTHERS = ("EvictedIdle", "Reclaimed", "Rebalanced", "Preempted")
_QUOTA = "requests.nvidia.com/gpu"


def _is_deleted(pod):
    return "deletionTimestamp" in pod["metadata"]


def _inherited(budgets, name, field):
    while name in budgets and field not in budgets[name]:
        name = budgets[name].get("parent")
    return budgets.get(name, {}).get(field)


class Scene:
    """Who is on which GPU at one moment. A team's namespace has the name of its budget."""

    def __init__(self, objects):
        self.objects = objects
        self.budgets = {name: item["spec"] for name, item in objects["gpubudgets"].items()}
        statuses = [node["status"] for node in objects["gpunodes"].values()]
        self.gpus = {gpu["uuid"]: gpu for status in statuses for gpu in status["gpus"]}
        self._said = {e["podUid"]: e for status in statuses for e in status.get("activity", ())}
        self.pods = {
            key: pod
            for key, pod in objects["pods"].items()
            if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        }
        self.grants = {key: checker.grants_in(self._claim(pod)) for key, pod in self.pods.items()}
        self.off_gpu = {key for key, pod in self.pods.items() if self._is_off_its_gpu(pod)}
        self.on_gpu = [key for key in self.pods if self.grants[key] and key not in self.off_gpu]
        self.holds = {key: hold for key, pod in self.pods.items() if (hold := record(pod, "Hold"))}

    def _claim(self, pod):
        name = pod["spec"]["resourceClaims"][0]["resourceClaimName"]
        return self.objects["resourceclaims"].get(f"{pod['metadata']['namespace']}/{name}", {})

    def said_of(self, pod):
        return self._said.get(pod["metadata"]["uid"], {})

    def _is_off_its_gpu(self, pod):
        """The controller's word is not enough."""
        said, serial = self.said_of(pod), record(pod, "Suspended").get("serial")
        return is_suspended(pod) and (said.get("serial"), said.get("state")) == (
            serial,
            "Suspended",
        )

    def idle_after(self, pod):
        rule = _inherited(self.budgets, pod["metadata"]["namespace"], "idle")
        return int(rule["after"].removesuffix("s")) if rule else math.inf

    def excesses(self, keys):
        """What would be overbooked, or past a limit, with these pods on their GPUs."""
        grants = [grant for key in keys for grant in self.grants[key]]
        yield from checker.faults(self.gpus, grants)
        yield from over_limits(self.budgets, self.gpus, grants)
        counted = Counter()
        for key in keys:
            if "nvidia.com/gpu" in json.dumps(self._claim(self.pods[key])["spec"]):
                counted[key.partition("/")[0]] += len(self.grants[key])
        for quota in self.objects["resourcequotas"].values():
            if counted[name := quota["metadata"]["namespace"]] > int(quota["spec"]["hard"][_QUOTA]):
                yield f"{name} is over its ResourceQuota"

    def under_mig(self):
        in_mig = {
            g["gpuUUID"] for key in self.on_gpu for g in self.grants[key] if "mig" in g["share"]
        }
        return [key for key in self.off_gpu if self.grants[key][0]["gpuUUID"] in in_mig]

    def held_on_gpus_of(self, key):
        """By their pods, the shares that are held on this pod's GPUs."""
        own = {(grant["node"], self.gpus[grant["gpuUUID"]]["name"]) for grant in self.grants[key]}
        found = {
            other: [s["share"] for s in hold.get("shares", ()) if (hold["node"], s["gpu"]) in own]
            for other, hold in self.holds.items()
        }
        return {other: shares for other, shares in found.items() if shares and other != key}

    def _root_if_limited(self, key):
        name, is_limited = key.partition("/")[0], False
        while name in self.budgets:
            is_limited |= "limit" in self.budgets[name]
            if "parent" not in self.budgets[name]:
                break
            name = self.budgets[name]["parent"]
        return name, is_limited

    def _waits_for_it(self, other, shares, key):
        """Whether another pod's hold cannot come true until this suspended pod has ended."""
        cpus = self._cpus((pod := self.pods[key])["spec"]["nodeName"])
        needs_cpu = not self.grants[other] and cpu_of(self.pods[other]) + cpu_of(pod) > cpus
        needs_its_end = needs_cpu or any("mig" in share for share in shares)
        return needs_its_end and self.holds[other]["purpose"] == "Starvation"

    def could_resume(self, key):
        """Whether its GPU and its limits have room for it, and no hold has a claim on either."""
        held = self.held_on_gpus_of(key)
        if not all(self._waits_for_it(other, shares, key) for other, shares in held.items()):
            return False
        root, is_limited = self._root_if_limited(key)
        others = self.holds.keys() - {key}
        if is_limited and any(self._root_if_limited(other)[0] == root for other in others):
            return False
        return not any(self.excesses([*self.on_gpu, key]))

    def could_stay(self, key):
        """Whether those who have room held on its node need none of what it would keep."""
        pod = self.pods[key]
        node, held = pod["spec"]["nodeName"], self.held_on_gpus_of(key).values()
        coming = {other for other, hold in self.holds.items() if hold.get("node") == node}
        there = (k for k, grants in self.grants.items() if grants and grants[0]["node"] == node)
        pods = [self.pods[other] for other in coming.union(there)]
        has_rules = any("affinity" in other["spec"] for other in pods)
        needs_mig = any("mig" in share for shares in held for share in shares)
        return sum(map(cpu_of, pods)) <= self._cpus(node) and not has_rules and not needs_mig

    def _cpus(self, node):
        return int(self.objects["nodes"][node]["status"]["allocatable"]["cpu"])

    def is_waiting(self, key):
        pod = self.pods.get(key)
        return bool(pod) and not _is_deleted(pod) and (asks_to_resume(pod) or not self.grants[key])


class Disturbance(NamedTuple):
    """A pod's suspension or eviction for the sake of others."""

    at: float
    key: str
    app: str
    claimants: frozenset[str]
    """The pods that had room being made for them then."""


class SuspendingJudge:
    """Call `look` as time passes, and `before_write` before each of the controller's writes."""

    def __init__(self, api, now):
        """`now` gives the seconds since the epoch."""
        self._api, self._now = api, now
        self._scene, self._version = None, None
        self._since, self._lasting = {}, {}
        self._steps, self._made_room_at = {}, {}
        self._got_gpu_at, self._resumed_at, self._idle_at, self._warned_at = {}, {}, {}, {}
        self._waited_at = defaultdict(lambda: -math.inf)
        self._not_for = {}
        """By evicted pod and by the reasons that its event could give, why that would be wrong."""
        self._open = []
        """The disturbances that nobody has gained by yet."""
        self.disturbances = []
        self.faults = set()

    def look(self):
        now = self._now()
        if self._version != self._api.version:
            self._scene, self._version = Scene(self._api.objects), self._api.version
            self._take_in(self._scene, now)
        scene = self._scene
        for key, pod in scene.pods.items():
            if "idleSince" in (said := scene.said_of(pod)):
                is_due = now >= seconds(said["idleSince"]) + scene.idle_after(pod)
                self._idle_at |= {key: now} if is_due else {}
            if is_idle(pod):
                self._warned_at[key] = now
        self._since = {fault: self._since.get(fault, now) for fault in self._lasting}
        self.faults |= {f for f, most in self._lasting.items() if now - self._since[f] >= most}
        for lost in self._open:
            if now > lost.at + 900 and lost.key not in scene.on_gpu:
                self.faults.add(f"{lost.key} has lost its GPU, and nobody has had it")

    def _take_in(self, scene, now):
        self.faults.update(scene.excesses(scene.on_gpu))
        self.faults.update(f"{key} is suspended under MIG" for key in scene.under_mig())
        for key, pod in scene.pods.items():
            self._follow(scene, key, record(pod, "Suspended"), now)
        for key in self._got_gpu_at.keys() - set(scene.on_gpu):
            del self._got_gpu_at[key]
        for key in set(scene.on_gpu) - self._got_gpu_at.keys():
            self._got_gpu_at[key] = now
            self._note_start(scene, key)
        self._open = [lost for lost in self._open if all(map(scene.is_waiting, lost.claimants))]
        self._lasting = dict(self._overdue(scene))

    def _overdue(self, scene):
        """Each fault comes with the seconds for which it may last."""
        for key, pod in scene.pods.items():
            found = record(pod, "Suspended")
            if found.get("step") in _STEP_SECONDS and not _is_deleted(pod):
                most = _STEP_SECONDS[found["step"]] + LAG_SECONDS
                yield f"{key} hangs in {found['step']} {found['serial']}", most
            if asks_to_resume(pod) and scene.could_resume(key):
                yield f"{key} waits, and its GPU is free", _RESUMES_WITHIN_SECONDS

    def _follow(self, scene, key, found, now):
        before, self._steps[key] = self._steps.get(key, {}), found
        step = found.get("step")
        if step == "Resuming" and before.get("step") != step:
            self._resumed_at[key] = now
            self._made_room_at.pop(key, None)
        has_withdrawn = step == "Suspended" and "waitsSince" in before.keys() - found.keys()
        if has_withdrawn and self._made_room_at.pop(key, None):
            self._resumed_at[key] = now  # its victim has been swapped all the same
        is_new = step == "Suspending" and before.get("serial") != found["serial"]
        if is_new and found["cause"] != "Asked":
            if found["cause"] == "Idle" and (why := self._why_not_idle(scene, key, now)):
                self.faults.add(f"{key} was suspended as idle, but {why}")
            self._note_disturbance(scene, key, now)

    def _note_start(self, scene, key):
        """A victim that woke, or could not be suspended, has only itself to blame."""
        pod = scene.pods[key]
        app, cause = pod["metadata"]["labels"]["app"], record(pod, "Suspended").get("cause")
        for lost in self._open:
            is_back = lost.key == key and cause == "Preempted"
            if is_back and all(map(scene.is_waiting, lost.claimants)):
                self.faults.add(f"{key} was suspended in vain")
        self._open = [
            lost for lost in self._open if lost.app == app and lost.key != key and not cause
        ]

    def _why_not_idle(self, scene, key, now):
        if now > self._warned_at.get(key, -math.inf) + LAG_SECONDS:
            return "it had not been warned"
        if now > self._idle_at.get(key, -math.inf) + LAG_SECONDS:
            return "its time was not up"
        if now < self._got_gpu_at[key] + scene.idle_after(scene.pods[key]) - LAG_SECONDS:
            return "it had only just got its GPU"
        return None

    def _note_disturbance(self, scene, key, now):
        claimants = {k for k, at in self._waited_at.items() if now <= at + LAG_SECONDS} - {key}
        if not claimants:
            self.faults.add(f"{key} was disturbed while nobody waited for room")
        app = scene.pods[key]["metadata"]["labels"]["app"]
        self.disturbances.append(lost := Disturbance(now, key, app, frozenset(claimants)))
        self._open.append(lost)

    def _check_pause(self, scene, key, now):
        """For a pod for which room is about to be made."""
        self._made_room_at[key] = now
        pause = min(PAUSE_SECONDS, scene.idle_after(scene.pods[key]))
        # The judge hears of a step when it is stored, which a failed write can delay.
        if now < self._resumed_at.get(key, -math.inf) + pause - LAG_SECONDS:
            self.faults.add(f"room is made for {key} again, right after it was resumed")

    def before_write(self, write):
        self.look()
        scene, now, key = self._scene, self._now(), write.key
        for other, hold in scene.holds.items():
            if hold["purpose"] in _EVICTING:
                self._waited_at[other] = now
        if write.plural == "events" and (about := write.body.get("involvedObject")):
            key, reason = f"{about.get('namespace')}/{about['name']}", write.body["reason"]
            if why := self._not_for.get(key, {}).get(reason):
                self.faults.add(f"{key} was evicted with {reason}, but {why}")
        if write.plural != "pods" or key not in scene.pods or write.is_dry_run:
            return
        if write.subresource == "eviction" or write.method == "DELETE":
            self._before_eviction(scene, key, now)
        elif write.subresource == "status":
            for found in write.body["status"].get("conditions", ()):
                is_hold = found["type"] == f"{GROUP}/Hold" and found["status"] == "True"
                if is_hold and found["reason"] in _EVICTING:
                    self._check_pause(scene, key, now)

    def _before_eviction(self, scene, key, now):
        pod = scene.pods[key]
        self._not_for[key] = not_for = {}
        if _is_deleted(pod) or not scene.grants[key]:
            return
        asks = "wherever" in condition(pod, "Suspendable").get("message", "")
        # It may have been chosen before it had started.
        has_state = now > self._got_gpu_at.get(key, now) + LAG_SECONDS
        can = is_suspended(pod) or (
            asks and has_state and "suspendProblem" not in scene.said_of(pod)
        )
        if can and scene.could_stay(key):
            not_for |= dict.fromkeys(_FOR_OTHERS, "its GPU would have been enough")
        # In the middle of a suspension a pod may be evicted for its own reasons.
        if record(pod, "Suspended"):
            return
        if why := self._why_not_idle(scene, key, now):
            not_for["EvictedIdle"] = why
        if not condition(pod, "Evicting"):  # or else the rest of its gang has gone before it
            self._note_disturbance(scene, key, now)
