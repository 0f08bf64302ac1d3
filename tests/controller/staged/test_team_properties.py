"""Random teams, gangs and priorities through the whole controller, judged by code of their own.

TEAM_SEEDS=2000 runs more of them.
"""

import itertools
import json
import random
from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest

from controller.scheduler.state import Tuning
from tests.support import checker, make
from tests.support.memory_api import START
from tests.support.seeds import team_seeds

TEAMS = "abc"
SPECS = [
    *(None, None, make.mps(25), make.mps(50, scope="Cluster"), make.mps(30, scope="Cluster")),
    *(make.mps(10, "30Gi"), make.seats(3), make.mig("1g.10gb"), make.mig("3g.40gb")),
]


def random_app(chance):
    recipe = {"spec": chance.choice(SPECS), "priority": chance.randrange(3), "notes": {}}
    recipe |= {"replicas": chance.choice([1, 1, 2, 3, 5]), "cpu": chance.choice(["1", "1", "20"])}
    if recipe["spec"] is None:
        recipe["request"] = {"count": chance.choice([1, 1, 2])}
    if recipe["replicas"] > 1 and chance.random() < 0.4:
        recipe["notes"]["gang-size"] = str(recipe["replicas"])
    if chance.random() < 0.3:
        recipe["notes"]["movable"] = "true"
    return recipe | {"terminationGracePeriodSeconds": chance.choice([0, 1, 6])}


def holds_in_vain(life):
    """Victims end within seconds here, so a hold that is about to expire has evicted for nothing."""
    soon = START + timedelta(seconds=life.stage.loop.time() + 15)
    return [
        f"{key} has not started"
        for key, pod in life.pods(running=False).items()
        for condition in pod.get("status", {}).get("conditions", ())
        if condition["reason"] in ("Reclaim", "Eviction")
        and condition["message"]
        and datetime.fromisoformat(json.loads(condition["message"])["until"]) < soon
    ]


def starvation_holds(life):
    statuses = (pod.get("status", {}) for pod in life.pods().values())
    conditions = (condition for status in statuses for condition in status.get("conditions", ()))
    return {condition["message"] for condition in conditions if condition["reason"] == "Starvation"}


# The named seeds are rare cases: rebalancing behind holds, a GPU that only a hold has closed,
# cycles of reclaiming and of rebalancing, and a contested limit.
@pytest.mark.parametrize("seed", sorted({*team_seeds(40), 167, 191, 204, 276, 660, 716, 768}))
def test_under_fixed_demand_no_limit_is_passed_and_evictions_stop(stage, life, seed):
    chance = random.Random(seed)
    stage.tuning = Tuning(rebalance_after_seconds=20, hold_after_seconds=chance.choice([15, 600]))
    nodes = [
        stage.node(f"n{n}", chance.choice(["h100:2", "h100:3", "h100:1,l4:1"])) for n in range(2)
    ]
    gpus = {gpu.uuid: gpu.to_json() for node in nodes for gpu in node.gpus}
    limits = {}
    for team in TEAMS[: chance.choice([0, 2, 3, 3])]:
        guaranteed = chance.choice([0, 40, 80, 120, 160])
        if chance.random() < 0.5:
            limits[team] = guaranteed + chance.choice([0, 40, 100])
        limit = f"{limits[team]}Gi" if team in limits else None
        life.budget(
            team, guaranteed=f"{guaranteed}Gi", limit=limit, weight=chance.choice([1, 1, 3])
        )

    async def check(_=None):
        claims = stage.api.objects["resourceclaims"].values()
        grants = [grant for claim in claims for grant in checker.grants_in(claim)]
        faults.extend(checker.faults(gpus, grants) + checker.over_limits(gpus, grants, limits))

    faults, stage.api.before_write = [], check
    life.on_tick = lambda: faults.extend(holds_in_vain(life))
    stage.lead()
    for number in range(8):
        life.add(f"app{number}", chance.choice(TEAMS), **random_app(chance))
        if chance.random() < 0.4:
            stage.run(chance.uniform(0, 0.03))  # into the middle of the writes
            stage.lead()
        life.run(chance.choice([0, 2, 8]), tick=2)
    # A rebalance may have to wait for a first hold, which lapses after five minutes.
    life.run(360, tick=3)
    evicted = len(life.evicted)
    stage.lead()
    life.run(200, tick=10)
    assert life.evicted[evicted:] == []
    # Holds go on being taken and lapsing. Only room that one lets go may be contested anew.
    writes = len(life.api.writes)
    for _ in range(56):
        holds, so_far = starvation_holds(life), len(life.evicted)
        life.run(50, tick=25)
        assert life.evicted[so_far:] == [] or holds - starvation_holds(life)
    assert len(life.evicted) - evicted <= 2
    assert len(life.api.writes) - writes < 2000, "a hold goes back and forth"
    assert faults == []
    assert checker.split_gangs(life.pods().values(), lambda pod: bool(life.allocation(pod))) == []


@dataclass(frozen=True)
class App:
    """Its pods run, or are evicted, together. Each takes `percent` of `gpus` GPUs."""

    name: str
    team: str
    priority: int
    pods: int
    gpus: int
    percent: int
    cpu: int

    @property
    def cost(self):
        return self.pods * self.gpus * self.percent

    @classmethod
    def random(cls, name, chance):
        gpus, percent = chance.choice([(1, 100), (1, 100), (2, 100), (1, 25), (1, 50), (1, 75)])
        pods, cpu = chance.choice([1, 1, 1, 2, 3]), chance.choice([1, 1, 1, 4])
        return cls(name, chance.choice(TEAMS), chance.randrange(3), pods, gpus, percent, cpu)

    def add_to(self, life):
        spec = make.mps(self.percent, scope="Cluster") if self.percent < 100 else None
        fields = {"priority": self.priority, "cpu": str(self.cpu), "owned": False}
        fields |= {"notes": {"gang-size": str(self.pods)}, "request": {"count": self.gpus}}
        fields |= {"labels": {f"{make.GROUP}/gang": self.name}}
        life.add(self.name, self.team, self.pods, spec=spec, **fields)


NODE_CPUS = 8


def fits(claimant, staying, places, gpus_of):
    """The claimant's pods are alike, so counting the room on each node is exact."""
    room = 0
    for node, uuids in gpus_of.items():
        here = [(app, used) for app in staying for on, used in places[app] if on == node]
        free = [100 - sum(app.percent for app, used in here if uuid in used) for uuid in uuids]
        by_gpus = sum(percent // claimant.percent for percent in free) // claimant.gpus
        room += min(by_gpus, (NODE_CPUS - sum(app.cpu for app, _ in here)) // claimant.cpu)
    return room >= claimant.pods


def is_lawful(victims, claimant, running, guaranteed):
    for team in TEAMS:
        lost = [app for app in victims if app.team == team]
        if team == claimant.team:
            if any(app.priority >= claimant.priority for app in lost):
                return False
        elif lost:
            left = sum(app.cost for app in running if app.team == team and app not in lost)
            if left + min(app.cost for app in lost) <= guaranteed[team]:
                return False
    return True


@pytest.mark.parametrize("seed", team_seeds(40, times=3))
def test_a_guaranteed_workload_starts_if_any_lawful_victims_would_let_it(stage, life, seed):
    chance = random.Random(seed)
    gpus_of = {
        name: [gpu.uuid for gpu in stage.node(name, "h100:3", cpu=str(NODE_CPUS)).gpus]
        for name in ("n0", "n1")
    }
    apps = [App.random(f"app{number}", chance) for number in range(10)]
    stage.tuning = Tuning(preemption=False)
    stage.lead()
    for app in apps:
        app.add_to(life)
        life.run(0.5)
    for key in life.pods(running=False):
        life.end(key)
    life.run(1)
    running = [app for app in apps if app.name in life.running()]
    places = {
        app: [
            (
                pod["spec"]["nodeName"],
                [
                    g["gpuUUID"]
                    for g in checker.grants_in({"status": {"allocation": life.allocation(pod)}})
                ],
            )
            for pod in life.pods(app.name).values()
        ]
        for app in running
    }
    used = {team: sum(app.cost for app in running if app.team == team) for team in TEAMS}
    claimant = App.random("claimant", chance)
    guaranteed = {
        team: chance.choice([0, 25 * chance.randrange(used[team] // 25 + 2)]) for team in TEAMS
    }
    guaranteed[claimant.team] = used[claimant.team] + claimant.cost
    for team in TEAMS:
        life.budget(team, guaranteed=f"{guaranteed[team] * 80 // 100}Gi")
    stage.tuning = Tuning()
    stage.lead()
    claimant.add_to(life)
    life.run(6)

    def is_enough(victims):
        return fits(claimant, set(running) - set(victims), places, gpus_of)

    sets = (s for count in range(len(running) + 1) for s in itertools.combinations(running, count))
    could_start = any(is_lawful(s, claimant, running, guaranteed) and is_enough(s) for s in sets)
    victims = {app for app in running if app.name in life.evicted}
    assert life.running().get("claimant", 0) == (claimant.pods if could_start or victims else 0)
    assert sorted(life.evicted) == sorted(app.name for app in victims for _ in range(app.pods))
    assert not any(is_enough(victims - {app}) for app in victims)
    assert all(
        app.team == claimant.team or used[app.team] > guaranteed[app.team] for app in victims
    )
    if could_start:
        assert is_lawful(victims, claimant, running, guaranteed)
