"""kube-scheduler's way with other drivers' devices, on the stage: it chooses first, and writes later."""

from collections import Counter

from tests.support import nics

TICK_SECONDS = 0.1


class StagedScheduler:
    """It knows counts and one kind of selector, which names a device. It fails at any double booking
    for a pod that is bound.
    """

    def __init__(self, stage):
        self.stage, self.api = stage, stage.api
        self.slow = set()
        """The names of the pods for which it stops between Reserve and PreBind."""
        self.ignored = set()
        self.unseen = set()
        """The keys of the claims whose allocations its watch has not brought yet."""
        self.in_memory = {}

    def _claims(self, pod):
        namespace, stored = pod["metadata"]["namespace"], self.api.objects["resourceclaims"]
        keys = (f"{namespace}/{e['resourceClaimName']}" for e in pod["spec"]["resourceClaims"])
        return {key: stored[key] for key in keys}

    def _taken(self):
        stored = self.api.objects["resourceclaims"].items()
        taken = {d for key, claim in stored if key not in self.unseen for d in nics.results(claim)}
        chosen = (r for _, own in self.in_memory.values() for rs in own.values() for r in rs)
        return taken | {f"{r['pool']}/{r['device']}" for r in chosen}

    def _choose(self, claims, node):
        taken, chosen = self._taken(), {}
        listed = self.api.objects["resourceslices"].get(f"{nics.DRIVER}-{node}")
        names = [device["name"] for device in listed["spec"]["devices"]] if listed else []
        for key, claim in claims.items():
            if allocation := claim.get("status", {}).get("allocation"):
                if allocation["devices"]["results"][0]["pool"] != node:
                    return None
                continue
            for request in claim["spec"]["devices"]["requests"]:
                asks = request["exactly"]
                rule = "".join(s["cel"]["expression"] for s in asks.get("selectors", ()))
                free = [n for n in names if f"{node}/{n}" not in taken and (n in rule or not rule)]
                if asks["deviceClassName"] != "nic" or len(free) < asks.get("count", 1):
                    return None
                for name in free[: asks.get("count", 1)]:
                    taken.add(f"{node}/{name}")
                    result = {"request": request["name"], "driver": nics.DRIVER, "pool": node}
                    chosen.setdefault(key, []).append(result | {"device": name})
        return chosen

    def _reserve(self, key, pod):
        for node in self.api.objects["nodes"]:
            if (chosen := self._choose(self._claims(pod), node)) is not None:
                self.in_memory[key] = node, chosen
                return
        if not any(
            c["type"] == "PodScheduled" for c in pod.get("status", {}).get("conditions", ())
        ):
            failure = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            self.api.patch("pods", key, {"status": {"conditions": [failure]}})

    def _bind(self, key, pod):
        node, chosen = self.in_memory.pop(key)
        on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        consumer = {"resource": "pods", **{f: pod["metadata"][f] for f in ("name", "uid")}}
        for claim_key in self._claims(pod):
            status = {"reservedFor": [consumer]}
            if results := chosen.get(claim_key):
                selector = {"nodeSelectorTerms": [on_node]}
                status["allocation"] = {"devices": {"results": results}, "nodeSelector": selector}
            self.api.patch("resourceclaims", claim_key, {"status": status})
        self.api.patch("pods", key, {"spec": {"nodeName": node}})

    def run(self, seconds=10):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.stage.run(TICK_SECONDS)
            # The last first, which is the order that is likeliest to upset the controller's plans.
            for key, pod in reversed(list(self.api.objects["pods"].items())):
                spec, name = pod["spec"], pod["metadata"]["name"]
                if spec.get("nodeName") or spec.get("schedulingGates") or name in self.ignored:
                    continue
                if key not in self.in_memory and spec.get("resourceClaims"):
                    self._reserve(key, pod)
                if key in self.in_memory and name not in self.slow:
                    self._bind(key, pod)
            assert max(self.in_use().values(), default=1) == 1

    def in_use(self):
        """How many claims have each device, of those whose pods are past their gates."""
        pods = self.api.objects["pods"].values()
        through = (p for p in pods if not p["spec"].get("schedulingGates"))
        claims = {
            k: c
            for p in through
            if "resourceClaims" in p["spec"]
            for k, c in self._claims(p).items()
        }
        return Counter(device for claim in claims.values() for device in nics.results(claim))

    def bound(self):
        pods = self.api.objects["pods"].values()
        return {p["metadata"]["name"]: node for p in pods if (node := p["spec"].get("nodeName"))}
