"""No workload starts later than it was told, unless a higher claim came. TEAM_SEEDS runs more."""

import dataclasses
import json
import math
import random
from dataclasses import dataclass, field
from datetime import datetime

import pytest

from gpu_core import names
from tests.support import checker, make
from tests.support.seeds import team_seeds

TICK = 10
SPECS = [None, None, None, make.mps(50, "8Gi"), make.mps(30, "4Gi"), make.seats(3)]
SPECS += [make.mig("1g.10gb"), make.mig("3g.40gb")]
HABITS = ["apart", "ports", "topology", "quota", "users", "shared", "movable", "owned", "clock"]


@dataclass(eq=False)
class App:
    """One pod, or one gang."""

    name: str
    team: str
    user: str
    priority: int
    gpus: int
    """It is 1 for a share too."""
    arrived: float
    runs_for: float
    started: float = math.inf
    told: dict[float, float] = field(default_factory=dict)
    """When it was first told each start."""
    last_told: str = ""
    has_evicted: bool = False
    skips_the_queue: bool = False
    """It lost a shared claim after its gate was gone, and so joins that again unasked."""


class Organisation:
    """Random teams and workloads, and a record of what each was told and when it started."""

    def __init__(self, life, chance, *, is_contested):
        self.life, self.chance, self.apps = life, chance, {}
        self.priorities = [0, 0, 0, 1] if is_contested else [0]
        self.teams = "abc" if is_contested else "a"
        self.guaranteed = set()
        self.habits = chance.sample(HABITS, 3)
        self.users = "uv" if is_contested and "users" in self.habits else "u"
        for number in range(chance.choice([1, 2, 3])):
            gpus = chance.choice(["h100:2", "h100:4", "h100:1,l4:2"])
            life.stage.node(f"n{number}", gpus, {"rack": str(number // 2)})
        life.budget("top", limit=chance.choice([None, None, "240Gi"]))
        for team in self.teams:
            self._add_budget(team, is_contested)
        life.on_tick = self._watch
        self._note_evictions()
        life.stage.lead()

    def _add_budget(self, team, is_contested):
        chance = self.chance
        spec = {"limit": chance.choice([None, None, "170Gi"]), "userLabel": "user"}
        if is_contested and chance.random() < 0.2:
            spec["guaranteed"] = chance.choice(["40Gi", {"gpus": {"nvidia-l4": 1}}])
            self.guaranteed.add(team)
        elif chance.random() < 0.5:
            spec["parent"] = "top"
        self.life.budget(team, **spec)
        if self._has("quota"):
            quota = make.quota({"requests.nvidia.com/gpu": chance.choice(["3", "5"])})
            self.life.stage.add("resourcequotas", quota, team)

    def _has(self, habit):
        return habit in self.habits and self.chance.random() < 0.5

    def now(self):
        """It goes on evenly when the wall clock is set."""
        return self.life.stage.wall().timestamp() - self.life.stage.clock_step_seconds

    def set_the_clock(self):
        if self._has("clock"):
            self.life.stage.clock_step_seconds += self.chance.choice([90, 3600])
            self.life.run(TICK, tick=TICK)

    def _with_habits(self, recipe, pods):
        if self._has("apart"):
            recipe["labels"]["kind"] = "shy"
            term = {"labelSelector": {"matchLabels": {"kind": "shy"}}}
            rules = [term | {"topologyKey": names.HOSTNAME}]
            anti = {"requiredDuringSchedulingIgnoredDuringExecution": rules}
            recipe |= {"affinity": {"podAntiAffinity": anti}} if self._has("apart") else {}
        if pods > 1 and self._has("topology"):
            recipe["notes"]["topology"] = "rack"
        if pods == 1 and recipe["request"]["count"] == 1 and self._has("shared"):
            recipe |= {"claim": "shared", "spec": make.seats(3)}
        if self._has("ports") and self._has("ports"):
            ports = [{"containerPort": 80, "hostPort": 80}]
            recipe |= {
                "initContainers": [{"name": "web", "restartPolicy": "Always", "ports": ports}]
            }
        if pods == 1 and self._has("movable"):
            recipe["notes"]["movable"], recipe["owned"] = "true", True
        if pods == 1 and self._has("owned"):
            recipe["owned"] = True
        return recipe

    def arrive(self):
        chance, name = self.chance, f"app{len(self.apps)}"
        spec, limit = chance.choice(SPECS), chance.choice([100, 200, 400, 900])
        count, pods = (1, 1) if spec else chance.choice([(1, 1), (1, 1), (2, 1), (1, 2), (1, 3)])
        notes = {"gang-size": str(pods)} if pods > 1 else {}
        notes |= {"max-runtime": f"{limit}s"} if chance.random() < 0.93 else {}
        team, priority = chance.choice(self.teams), chance.choice(self.priorities)
        runs_for = limit * chance.choice([0.2, 0.7, 2])
        user = chance.choice(self.users)
        self.apps[name] = App(name, team, user, priority, count * pods, self.now(), runs_for)
        recipe = {"spec": spec, "request": {"count": count}, "notes": notes, "priority": priority}
        recipe |= {"labels": {f"{make.GROUP}/gang": name} if pods > 1 else {}, "owned": False}
        recipe |= {"terminationGracePeriodSeconds": chance.choice([0, 30])}
        recipe["labels"]["user"] = user
        recipe = self._with_habits(recipe, pods)
        self.life.add(name, team, pods, cpu=chance.choice(["1", "1", "20"]), **recipe)
        self.apps |= dict.fromkeys(self.life.pods(name), self.apps[name])

    def _app_of(self, key, pod):
        """A pod's replacement is a workload of its own."""
        if key not in self.apps:
            first = self.apps[pod["metadata"]["labels"]["app"]]
            anew = {"arrived": self.now(), "started": math.inf, "told": {}, "runs_for": 100}
            self.apps[key] = dataclasses.replace(first, name=key, **anew)
        return self.apps[key]

    def has_started(self, pod):
        return bool(self.life.allocation(pod)) and not pod["spec"].get("schedulingGates")

    def _note_evictions(self):
        """A pod can get its GPU and be moved within one tick."""
        end_pod = self.life.api.end_pod

        def evict(key, grace_seconds):
            pod = self.life.api.objects["pods"][key]
            if self.life.allocation(pod):
                app = self._app_of(key, pod)
                app.started = min(app.started, self.now())
            end_pod(key, grace_seconds)

        self.life.api.end_pod = evict

    def _watch(self):
        for key, pod in self.life.pods().items():
            app = self._app_of(key, pod)
            is_shared = pod["spec"]["resourceClaims"][0]["resourceClaimName"] == "shared"
            if is_shared and self.life.allocation(pod) and not self.has_started(pod):
                app.told.clear()  # another pod has got the claim first
            elif is_shared and not (
                self.life.allocation(pod) or pod["spec"].get("schedulingGates")
            ):
                app.skips_the_queue, app.started = True, math.inf
            if self.has_started(pod):
                app.started = min(app.started, self.now())
                if pod["spec"].get("nodeName") and self.now() > app.started + app.runs_for:
                    self.life.finish(key)
            for found in pod.get("status", {}).get("conditions", ()):
                if found["type"] == names.HOLD_CONDITION and found["reason"] == "Planned":
                    self._note(app, json.loads(found["message"])["until"])
                app.has_evicted |= found["reason"] == "Eviction" and app.priority > 0

    def _note(self, app, text):
        if text != app.last_told:
            moment = datetime.fromisoformat(text).timestamp() - self.life.stage.clock_step_seconds
            app.told.setdefault(moment, self.now())
            app.last_told = text

    def _is_higher(self, other, app, told_at):
        if other.team in self.guaranteed or other.skips_the_queue:
            return True
        if other.team == app.team and (other.priority != app.priority or other.user == app.user):
            return other.priority > app.priority
        if other.team != app.team and other.has_evicted and app.gpus == 1:
            return True
        # Another's turn may come before it, but a smaller workload never delays a large one.
        return (app.gpus == 1 or other.gpus > 1) and other.arrived > told_at - TICK

    def promises(self):
        """For each start that was told: whether it held, or else whether a higher claim came."""
        apps = dict.fromkeys(self.apps.values())
        for app in apps:
            for moment, told_at in app.told.items():
                rivals = [
                    other
                    for other in apps
                    if other is not app
                    and other.arrived < moment
                    and other.started > told_at - TICK
                ]
                is_excused = any(self._is_higher(other, app, told_at) for other in rivals)
                yield app, moment, app.started <= moment + TICK, is_excused


def played(life, seed, *, is_contested):
    chance = random.Random(seed)
    found = Organisation(life, chance, is_contested=is_contested)
    for _ in range(4):
        for _ in range(chance.choice([2, 5, 8])):
            found.arrive()
            life.run(chance.choice([0, 0, 10]), tick=TICK)
        if chance.random() < 0.4:
            life.stage.lead()
        else:
            found.set_the_clock()
        life.run(chance.choice([30, 150, 400]), tick=TICK)
    while any(
        app.started > found.now() < max(app.told, default=0) + TICK for app in found.apps.values()
    ):
        life.run(60, tick=TICK)
    assert checker.split_gangs(life.pods().values(), found.has_started) == []
    return list(found.promises())


RARE_CASES = {
    86: "two pods of one user come in the same second",
    181: "a pod starts early on another node",
    187: "a waiting claim gains a pod",
    246: "a pod is moved as soon as it has its GPU",
    283: "a moved pod would cost more on its new GPU",
    291: "a start is brought forward as another pod starts",
    345: "a higher claim's anti-affinity rules out a planned pod",
    362: "a claim grows as a pod joins it",
    381: "a start is given just after the clock has been set",
    520: "the clock is set past some limits",
    562: "a pod awaits a host port that is planned for another",
    788: "a planned pod has room made for it on another node",
    804: "another team evicts for its priority",
}


@pytest.mark.slow
@pytest.mark.parametrize("is_contested", [False, True])
@pytest.mark.parametrize("seed", sorted({*team_seeds(3), *RARE_CASES}))
def test_only_a_higher_claim_delays_a_start(life, seed, is_contested):
    """Among one team's equals there is none."""
    promises = played(life, seed, is_contested=is_contested)
    broken = [
        (app, at) for app, at, has_held, is_excused in promises if not (has_held or is_excused)
    ]
    assert broken == []
