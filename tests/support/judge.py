"""Judges the promises to teams from raw API objects. It imports nothing of the product, on purpose.

It knows only H100s, and guarantees that are whole H100s. Where it cannot be sure that the cluster
could hold a workload, it does not hold the controller to starting it.
"""

import json
from collections import Counter, defaultdict
from fractions import Fraction

GROUP = "gpu.resource.nvidia.com"
CARD_GIB = 80
DEADLINE_SECONDS = 600
# A status, or the eviction of a pod that skipped the gate, may lag by this much.
LAG_SECONDS = 45


def _gib(amount):
    return int(amount["memory"].removesuffix("Gi")) if amount else None


def _is_over(pod):
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _is_deleted(pod):
    return "deletionTimestamp" in pod["metadata"]


def _is_critical(pod):
    return pod["spec"].get("priority", 0) >= 2_000_000_000


def _claim_key(pod):
    return f"{pod['metadata']['namespace']}/{pod['spec']['resourceClaims'][0]['resourceClaimName']}"


def _cost_gib(share, users):
    if share["whole"]:
        return CARD_GIB
    part = Fraction(share.get("computePercent", 0), 100)
    if "memoryMib" not in share:
        part = max(Fraction(1, 8), Fraction(1, share["maxClients"]))
    each = max(CARD_GIB * part, Fraction(share.get("memoryMib", 0), 1024))
    return min(CARD_GIB, each * max(users, share["clients"]))


class Scene:
    """Who has which GPU at one moment. A team is named by its budget, and is None without one."""

    def __init__(self, objects):
        self.objects = objects
        self.budgets = {name: item["spec"] for name, item in objects["gpubudgets"].items()}
        self._teams = {n: name for name, spec in self.budgets.items() for n in spec["namespaces"]}
        nodes = objects["nodes"]
        self.ready = {n for n in nodes if nodes[n]["status"]["conditions"][0]["status"] == "True"}
        listed = (objects["gpunodes"][name]["status"]["gpus"] for name in self.ready)
        self.gpus = [gpu["uuid"] for gpus in listed for gpu in gpus]
        self.pods = {key: pod for key, pod in objects["pods"].items() if not _is_over(pod)}
        self.charged, self._open = Counter(), Counter()
        self._closed, self._teams_on = defaultdict(set), defaultdict(set)
        self._critical = set()
        users = defaultdict(list)
        for pod in self.pods.values():
            if pod["spec"].get("nodeName") or not pod["spec"].get("schedulingGates"):
                users[_claim_key(pod)].append(pod)
        for key, claim in objects["resourceclaims"].items():
            allocation = claim.get("status", {}).get("allocation") or {}
            for config in allocation.get("devices", {}).get("config", ()):
                self._add(config["opaque"]["parameters"], users[key])

    def _add(self, grant, users):
        share, gpu = grant["share"], grant["gpuUUID"]
        if grant["node"] not in self.ready and all(map(_is_deleted, users)):
            return
        team = self._teams.get(share["namespace"])
        self.charged[team] += (cost := _cost_gib(share, len(users)))
        self._teams_on[gpu].add(team)
        if share["whole"] or share["scope"] != "Cluster":
            self._closed[team].add(gpu)
        else:
            self._open[team] += cost
        if any(map(_is_critical, users)):
            self._critical.add(gpu)

    def team_of(self, pod):
        return self._teams.get(pod["metadata"]["namespace"])

    def guaranteed(self, team):
        return _gib(self.budgets.get(team, {}).get("guaranteed")) or 0

    def limit(self, team):
        return _gib(self.budgets[team].get("limit"))

    def at_most_used(self, team):
        """With each GPU that it has closed in full. The guarantee may cover a little more."""
        return self._open[team] + CARD_GIB * len(self._closed[team])

    def takeable(self, wanting):
        """How many GPUs are surely free or borrowed, for these teams to have."""
        # A node's death can turn room that nobody was guaranteed into room that somebody is.
        has_lost_a_node = len(self.ready) < len(self.objects["nodes"])
        gpus = [gpu for gpu in self.gpus if not (has_lost_a_node and gpu in self._critical)]
        count = sum(not any(map(self.guaranteed, self._teams_on[gpu])) for gpu in gpus)
        for team in self.budgets.keys() - wanting:
            if covered := self.guaranteed(team) // CARD_GIB:
                count += max(0, len(self._closed[team].intersection(gpus)) - covered)
        return count

    def waiting(self):
        """By team, the pods that have no GPU."""
        found, claims = defaultdict(list), self.objects["resourceclaims"]
        for pod in self.pods.values():
            status = claims.get(_claim_key(pod), {}).get("status", {})
            if not _is_deleted(pod) and not status.get("allocation"):
                found[self.team_of(pod)].append(pod)
        return found

    def gpus_asked(self, pod):
        claim = self.objects["resourceclaims"][_claim_key(pod)]
        return claim["spec"]["devices"]["requests"][0]["exactly"].get("count", 1)

    def is_simple(self, pod):
        """Whether any one idle GPU would let it start, and nothing of its own holds it back."""
        namespace, spec = pod["metadata"]["namespace"], pod["spec"]
        for volume in spec.get("volumes", ()):
            key = f"{namespace}/{volume['persistentVolumeClaim']['claimName']}"
            if self.objects["persistentvolumeclaims"][key]["status"]["phase"] != "Bound":
                return False
        siblings = (
            other
            for other in self.objects["pods"].values()
            if other["metadata"]["labels"] == pod["metadata"]["labels"] and not _is_deleted(other)
        )
        has_failed = any(other.get("status", {}).get("phase") == "Failed" for other in siblings)
        return self.gpus_asked(pod) == 1 and not has_failed and "nodeName" not in spec

    def says_met(self, team):
        conditions = self.objects["gpubudgets"][team].get("status", {}).get("conditions", ())
        return any((c["type"], c["status"]) == ("GuaranteeMet", "True") for c in conditions)


def _has_room_coming(pod):
    conditions = pod.get("status", {}).get("conditions", ())
    holds = (c for c in conditions if (c["type"], c["status"]) == (f"{GROUP}/Hold", "True"))
    return any(json.loads(hold["message"])["purpose"] != "Starvation" for hold in holds)


class Judge:
    """Call `look` as time passes, and `look_at_ending` before the controller ends a pod."""

    def __init__(self, api):
        self._api, self._objects = api, api.objects
        self._since, self._lasting, self._version = {}, {}, None
        self.faults = set()
        self.owed = set()
        """The pods that the guarantee has applied to at some time."""

    def look(self, now):
        """`now` is in seconds that never step."""
        if self._version != self._api.version:
            scene, self._version = Scene(self._objects), self._api.version
            self._lasting = dict(self._over_limits(scene)) | dict(self._broken_guarantees(scene))
        lasting = self._lasting
        self._since = {fault: self._since.get(fault, now) for fault in lasting}
        self.faults |= {f for f, seconds in lasting.items() if now - self._since[f] >= seconds}

    def _over_limits(self, scene):
        """Each fault comes with the seconds for which it may last."""
        for team in scene.budgets:
            if (limit := scene.limit(team)) is not None and scene.charged[team] > limit:
                own = (pod for pod in scene.pods.values() if scene.team_of(pod) == team)
                # With no webhook, nothing keeps an owner from replacing a pod that skipped the gate.
                skipped = [p["metadata"]["name"] for p in own if "schedulingGates" not in p["spec"]]
                yield f"{team} is over its limit {skipped[-1:]}", LAG_SECONDS if skipped else 0

    def _broken_guarantees(self, scene):
        waiting = scene.waiting()
        asked = {team: sum(map(scene.gpus_asked, pods)) for team, pods in waiting.items()}
        owed = {
            team
            for team in waiting
            if scene.at_most_used(team) + CARD_GIB * asked[team] <= scene.guaranteed(team)
        }
        # Any team may be within its guarantee for some of what it asks.
        wanted = sum(min(asked[team], scene.guaranteed(team) // CARD_GIB) for team in waiting)
        could_hold = wanted <= scene.takeable(owed)
        delay = max(int(spec.get("minRuntime", "0s")[:-1]) for spec in scene.budgets.values())
        for team in owed:
            for pod in filter(scene.is_simple, waiting[team]):
                name = pod["metadata"]["name"]
                if could_hold:
                    self.owed.add(name)
                    yield f"{name} has missed its deadline", DEADLINE_SECONDS + delay
                if scene.says_met(team):
                    yield (
                        f"{team} says GuaranteeMet, and {name} is late",
                        DEADLINE_SECONDS + delay + LAG_SECONDS,
                    )
                    if not _has_room_coming(pod):
                        yield (
                            f"{team} says GuaranteeMet, and nothing is done for {name}",
                            LAG_SECONDS,
                        )

    def look_at_ending(self, key, grace_seconds, is_eviction):
        """Only borrowed room, and pods that skipped the gate, may lose their protections."""
        scene, pod = Scene(self._objects), self._objects["pods"][key]
        if "schedulingGates" not in pod["spec"]:
            return
        if _is_critical(pod):
            self.faults.add(f"{key} is system-critical, and was evicted")
        team, own_seconds = scene.team_of(pod), pod["spec"]["terminationGracePeriodSeconds"]
        is_cut = grace_seconds is not None and grace_seconds < own_seconds
        if scene.at_most_used(team) <= scene.guaranteed(team) and (is_cut or not is_eviction):
            self.faults.add(f"{key} was guaranteed, and lost a protection")
