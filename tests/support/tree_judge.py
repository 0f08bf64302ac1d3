"""Judges the promises to a tree of budgets from raw API objects. It imports nothing of the product.

It knows H100s and L4s, guarantees by type that are whole GPUs, and pods that take whole GPUs or close
one with a share. Where a rule leaves the controller a choice, it holds it to neither side.
"""

import itertools
import json
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.support import checker, suspensions
from tests.support.suspensions import GROUP, asks_to_resume, cpu_of, is_suspended

H100, L4 = "nvidia-h100-80gb", "nvidia-l4"
GIB = {H100: 80, L4: 23}
DEADLINE_SECONDS = 600
LAG_SECONDS = 45
"""A status may lag by this much."""
_UNDER_WAY = {"Reclaim", "Eviction", "Departure"}


def gib_of(gpus):
    return sum(GIB[kind] * count for kind, count in gpus.items())


def over_limits(specs, gpus, grants):
    used = {}
    for grant in grants:
        gpu, name = gpus[grant["gpuUUID"]], grant["share"]["namespace"]
        while name in specs:
            key = name, H100 if "H100" in gpu["productName"] else L4
            used[key] = used.get(key, 0) + checker.cost_gib(grant, gpu)
            name = specs[name].get("parent")
    for name, spec in specs.items():
        limit, own = spec.get("limit", {}), {kind: used.get((name, kind), 0) for kind in GIB}
        if "memory" in limit and sum(own.values()) > int(limit["memory"].removesuffix("Gi")):
            yield f"{name} is over its limit on memory"
        if any(own[kind] > most * GIB[kind] for kind, most in limit.get("gpus", {}).items()):
            yield f"{name} is over its limit on a type"


def _gib(amount):
    text = amount.get("memory")
    return text and int(text.removesuffix("Gi"))


class Level(NamedTuple):
    """A budget, or the namespaces of a parent itself, which have what its children do not."""

    name: str
    gib: int
    gpus: Counter
    limit_gib: int | None
    gpu_limits: dict


_NO_BUDGET = (Level("", 0, Counter(), None, {}),)


def _paths(budgets):
    """Each namespace's levels, from the root down."""

    def children(name):
        return [level(child) for child, spec in budgets.items() if spec.get("parent") == name]

    def given_away(name):
        below = children(name)
        return sum(child.gib for child in below), sum((child.gpus for child in below), Counter())

    def level(name):
        guaranteed, limit = budgets[name].get("guaranteed"), budgets[name].get("limit", {})
        own = guaranteed and (_gib(guaranteed) or 0, Counter(guaranteed.get("gpus")))
        return Level(name, *own or given_away(name), _gib(limit), limit.get("gpus", {}))

    def path(name):
        return (*path(budgets[name].get("parent")), level(name)) if name else ()

    found = {}
    for name, spec in budgets.items():
        levels, (gib, gpus) = path(name), given_away(name)
        if children(name):
            levels += (Level(f"{name}/", levels[-1].gib - gib, levels[-1].gpus - gpus, None, {}),)
        found |= dict.fromkeys(spec.get("namespaces", ()), levels)
    return found


def _shared(one, other):
    return sum(mine.name == theirs.name for mine, theirs in zip(one, other, strict=False))


def _key(pod):
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _is_deleted(pod):
    return "deletionTimestamp" in pod["metadata"]


def _purposes(pod):
    conditions = pod.get("status", {}).get("conditions", ())
    holds = (c for c in conditions if (c["type"], c["status"]) == (f"{GROUP}/Hold", "True"))
    return {json.loads(hold["message"])["purpose"] for hold in holds}


def _has_room_coming(pod):
    return not _purposes(pod).isdisjoint(("Reclaim", "Eviction"))


def _cannot_be_evicted(pod):
    owners = [owner["kind"] for owner in pod["metadata"]["ownerReferences"]]
    return pod["spec"].get("priority", 0) > 10**9 or "DaemonSet" in owners


class Scene:
    """Who has which GPU at one moment."""

    def __init__(self, objects, paths):
        self.objects, self._paths = objects, paths
        listed = (gpu for node in objects["gpunodes"].values() for gpu in node["status"]["gpus"])
        self.kinds = {gpu["uuid"]: H100 if "H100" in gpu["productName"] else L4 for gpu in listed}
        self.gpus_of, self.waiting = {}, defaultdict(list)
        """By pod; and the pods that have none, by workload."""
        self.suspended_on = {}
        """By pod, its GPU."""
        self.holders, self.kept_for_good = {}, set()
        self.charged = defaultdict(Counter)
        """By level, in GiB of each type."""
        for key, pod in objects["pods"].items():
            if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed"):
                self._add(key, pod)
        self.has = defaultdict(Counter)
        """By level, how many GPUs of each type, with those that it has closed."""
        for gpu, path in self.holders.items():
            for level in path:
                self.has[level.name][self.kinds[gpu]] += 1

    def path_of(self, pod):
        return self._paths.get(pod["metadata"]["namespace"], _NO_BUDGET)

    def _claim(self, pod):
        name = pod["spec"]["resourceClaims"][0]["resourceClaimName"]
        return self.objects["resourceclaims"].get(f"{pod['metadata']['namespace']}/{name}", {})

    def _add(self, key, pod):
        allocation = self._claim(pod).get("status", {}).get("allocation")
        if is_suspended(pod):
            self.suspended_on[key] = checker.grants_in(self._claim(pod))[0]["gpuUUID"]
            self.waiting |= {key: [pod]} if asks_to_resume(pod) else {}
            return
        if not allocation and not _is_deleted(pod):
            is_gang = f"{GROUP}/gang-size" in pod["metadata"]["annotations"]
            self.waiting[pod["metadata"]["labels"]["app"] if is_gang else key].append(pod)
        for config in allocation["devices"]["config"] if allocation else ():
            gpu, share = map(config["opaque"]["parameters"].get, ("gpuUUID", "share"))
            self.gpus_of.setdefault(key, []).append(gpu)
            self.holders[gpu], kind = self.path_of(pod), self.kinds[gpu]
            self.kept_for_good.update([gpu] if _cannot_be_evicted(pod) else [])
            for level in self.path_of(pod):
                gib = GIB[kind] if share["whole"] else share["memoryMib"] // 1024
                self.charged[level.name][kind] += gib

    def allows(self, level, more):
        charged = self.charged[level.name] + Counter({t: n * GIB[t] for t, n in more.items()})
        if level.limit_gib is not None and charged.total() > level.limit_gib:
            return False
        return all(charged[kind] <= most * GIB[kind] for kind, most in level.gpu_limits.items())

    def _spare(self, path, at, kind):
        """How many GPUs of a type are left for guarantees of memory."""
        roots = {levels[0].name: levels[0] for levels in self._paths.values()}.values()
        cluster = sum(k == kind for k in self.kinds.values()) - sum(r.gpus[kind] for r in roots)
        limited = (p for p in path[:at] if p.gpus[kind] and kind in p.gpu_limits)
        return min([cluster, *(p.gpu_limits[kind] - p.gpus[kind] for p in limited)])

    def is_within_by_type(self, level, more):
        return all(self.has[level.name][kind] + n <= level.gpus[kind] for kind, n in more.items())

    def is_within_by_memory(self, path, at, more):
        beyond = self.has[path[at].name] + more - path[at].gpus
        is_spare = all(n <= self._spare(path, at, kind) for kind, n in beyond.items())
        return is_spare and gib_of(beyond) <= path[at].gib

    def surely_keeps(self, path, at, kind):
        """Whether that level's GPUs of a type are guaranteed, and nobody has a better right to them."""
        if self.is_within_by_type(path[at], {kind: 0}):
            return True
        # Guarantees of memory give way where they may together cover more than is spare.
        with_memory = (levels for levels in self._paths.values() if any(t.gib for t in levels))
        leaves = {levels[-1].name: levels[-1] for levels in with_memory}.values()
        on_memory = sum((self.has[leaf.name] - leaf.gpus)[kind] for leaf in leaves)
        on_memory += sum(self.kinds[gpu] == kind for gpu in self.kept_for_good)
        is_spare = on_memory <= self._spare(path, at, kind)
        return is_spare and self.is_within_by_memory(path, at, Counter())

    def _surely_borrows(self, path, at, kind):
        by_memory = min(self._spare(path, at, kind), -(-path[at].gib // GIB[kind]))
        return self.has[path[at].name][kind] > path[at].gpus[kind] + by_memory

    def _could_take_one(self, path, at, kind, among):
        """Whether a GPU of the type is free, or borrowed by a team that this level may take it from."""
        for gpu in among - self.kept_for_good:
            theirs = self.holders.get(gpu, ())
            below = range(shared := _shared(path, theirs), len(theirs))
            is_lent = shared <= at and all(self._surely_borrows(theirs, n, kind) for n in below)
            if self.kinds[gpu] == kind and is_lent:
                return True
        return False

    def _is_owed(self, path, at, more):
        level = path[at]
        if not all(self.allows(lower, more) for lower in path[at:]):
            return False
        is_allowed = all(self.allows(upper, more) for upper in path[:at])
        if self.is_within_by_type(level, more):
            # What it has borrowed itself, of other types, is not taken from it to free a limit.
            return is_allowed or self.is_within_by_memory(path, at, more)
        is_within = more.total() == 1 and self.is_within_by_memory(path, at, more)
        return is_allowed and is_within and self._could_take_one(path, at, *more, self.kinds.keys())

    def _owed_to_resume(self, pod):
        """Only its own GPU will do, so whoever is on that has to be a borrower."""
        path, gpu = self.path_of(pod), self.suspended_on[_key(pod)]
        kind, levels = self.kinds[gpu], range(len(path))[-1 if _cannot_be_evicted(pod) else 0 :]
        return [
            at
            for at in levels
            if self._is_owed(path, at, Counter([kind]))
            and self._could_take_one(path, at, kind, {gpu})
        ]

    def lacks_cpu_kept_by_its_own(self, pods, at):
        """A guarantee takes nothing from a suspended pod that is under it too, or cannot be evicted.

        Only such pods can make a node short of CPU, as each has enough for one pod on each GPU.
        """
        path, short = self.path_of(pods[0]), set()
        for other in (self.objects["pods"][key] for key in self.suspended_on):
            is_safe = _shared(path, self.path_of(other)) > at or _cannot_be_evicted(other)
            short.update([other["spec"]["nodeName"]] if is_safe and cpu_of(other) else [])
        if not short or not cpu_of(pods[0]) or is_suspended(pods[0]):
            return False
        others = (node for name, node in self.objects["gpunodes"].items() if name not in short)
        elsewhere = {gpu["uuid"] for node in others for gpu in node["status"]["gpus"]}
        kinds = (k for k in self._kinds_for(pods[0]) if self._is_owed(path, at, Counter([k])))
        return len(pods) > 1 or not any(self._could_take_one(path, at, k, elsewhere) for k in kinds)

    def _kinds_for(self, pod):
        configs = self._claim(pod)["spec"]["devices"]["config"]
        return (
            list(filter(None, (c["opaque"]["parameters"].get("gpuType") for c in configs))) or GIB
        )

    def owed_by(self, pods):
        """The levels whose guarantee a waiting workload is within, if the cluster could hold it."""
        if is_suspended(pods[0]):
            return self._owed_to_resume(pods[0])
        path, devices = self.path_of(pods[0]), self._claim(pods[0])["spec"]["devices"]
        size = int(pods[0]["metadata"]["annotations"].get(f"{GROUP}/gang-size", 1))
        if devices["requests"][0]["exactly"].get("count", 1) > 1 or len(pods) != size:
            return []
        kinds = self._kinds_for(pods[0])
        ways = [Counter(way) for way in itertools.combinations_with_replacement(kinds, size)]
        if _cannot_be_evicted(pods[0]):
            # It has only its own team's guarantee, which must cover any type that it could get.
            own = len(path) - 1
            return [own] if all(self._is_owed(path, own, way) for way in ways) else []
        return [at for at in range(len(path)) if any(self._is_owed(path, at, way) for way in ways)]

    def waits_behind_its_own(self, pods, at):
        """Part of a limit may be held for another workload under the same guarantee."""
        path = self.path_of(pods[0])
        is_limited = any(level.limit_gib is not None or level.gpu_limits for level in path)
        others = (other[0] for other in self.waiting.values() if other is not pods)
        own = (pod for pod in others if _shared(path, self.path_of(pod)) > at)
        return is_limited and any(map(_purposes, own))

    def may_lose_to(self, key, claimant):
        pod = self.objects["pods"][key]
        path, theirs = self.path_of(pod), self.path_of(claimant)
        if (shared := _shared(path, theirs)) == len(path):
            return pod["spec"]["priority"] < claimant["spec"]["priority"]
        # A gang goes as one, so it is enough that any of it is borrowed.
        app, pods = pod["metadata"]["labels"]["app"], self.objects["pods"]
        is_gang = f"{GROUP}/gang-size" in pod["metadata"]["annotations"]
        keys = [k for k in self.gpus_of if is_gang and pods[k]["metadata"]["labels"]["app"] == app]
        kinds = {self.kinds[gpu] for each in keys or [key] for gpu in self.gpus_of[each]}
        below = range(shared, len(path))
        return any(not any(self.surely_keeps(path, at, kind) for at in below) for kind in kinds)


class TreeJudge:
    """Call `look` as time passes, and `before_write` before each of the controller's writes."""

    def __init__(self, api):
        self._api, self._objects = api, api.objects
        self._paths = _paths({name: b["spec"] for name, b in api.objects["gpubudgets"].items()})
        self._levels = {level.name: level for path in self._paths.values() for level in path}
        self._since, self._lasting, self._version = {}, {}, None
        self.faults = set()

    def look(self, now):
        if self._version != self._api.version:
            scene, self._version = Scene(self._objects, self._paths), self._api.version
            self._lasting = dict(self._broken_guarantees(scene)) | dict(self._wrong_figures(scene))
            over = (name for name, level in self._levels.items() if not scene.allows(level, {}))
            self.faults.update(f"{name} is over its limit" for name in over)
        lasting = self._lasting
        self._since = {fault: self._since.get(fault, now) for fault in lasting}
        self.faults |= {f for f, seconds in lasting.items() if now - self._since[f] >= seconds}

    def _status(self, level):
        return self._objects["gpubudgets"][level.name.removesuffix("/")].get("status", {})

    def _says_met(self, level):
        conditions = self._status(level).get("conditions", ())
        return any((c["type"], c["status"]) == ("GuaranteeMet", "True") for c in conditions)

    def _is_ignored(self, scene, path, at):
        """Another workload may be ahead of it for the same guarantee."""
        firsts = (pods[0] for pods in scene.waiting.values())
        return all(
            _purposes(pod).isdisjoint(_UNDER_WAY) and self._says_met(scene.path_of(pod)[-1])
            for pod in firsts
            if _shared(path, scene.path_of(pod)) > at
        )

    def _broken_guarantees(self, scene):
        """Each fault comes with the seconds for which it may last."""
        for name, pods in scene.waiting.items():
            path = scene.path_of(pods[0])
            for at in scene.owed_by(pods):
                if scene.lacks_cpu_kept_by_its_own(pods, at):
                    continue
                fault = f"{name} is within {path[at].name}'s guarantee, and late"
                pause = suspensions.pause_of(pods[0])
                if fault in self._since or not scene.waits_behind_its_own(pods, at):
                    yield fault, pause + DEADLINE_SECONDS
                    if self._is_ignored(scene, path, at):
                        fault = f"nothing is done for {name}, and its budget says met"
                        yield fault, pause + LAG_SECONDS

    def _wrong_figures(self, scene):
        for path in self._paths.values():
            for at, level in enumerate(path):
                if level.name.endswith("/") or not (status := self._status(level)):
                    continue
                if (used := scene.charged[level.name].total()) != _gib(status["used"]):
                    yield f"{level.name} uses {used}Gi, and says {status['used']}", LAG_SECONDS
                said, beyond = status["borrowed"], scene.has[level.name] - level.gpus
                if scene.is_within_by_memory(path, at, Counter()) or not level.gib:
                    borrowed = max(0, gib_of(beyond) - level.gib)
                    if borrowed != _gib(said):
                        yield f"{level.name} borrows {borrowed}Gi, and says {said}", LAG_SECONDS

    def before_write(self, write):
        is_ending = write.subresource == "eviction" or write.method == "DELETE"
        pod = self._objects["pods"].get(write.key)
        if write.is_dry_run or pod is None or _is_deleted(pod):
            return
        if suspensions.is_preempted_by(write):
            is_ending = True
        elif suspensions.record(pod, "Suspended") or suspensions.is_idle(pod):
            return  # whether these may go is for `SuspendingJudge` to say
        if not is_ending or write.key not in (scene := Scene(self._objects, self._paths)).gpus_of:
            return
        claimants = filter(_has_room_coming, self._objects["pods"].values())
        if not any(scene.may_lose_to(write.key, claimant) for claimant in claimants):
            self.faults.add(f"{write.key} was guaranteed, and has lost its GPU")
