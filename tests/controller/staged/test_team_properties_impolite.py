"""Tenants who are not polite, in a cluster that is not well, judged from API objects alone.

TEAM_SEEDS=1000 runs more of them, and TEAM_SEEDS=200..300 those.
"""

import random

import pytest

from controller.scheduler.state import Tuning
from gpu_core.client.errors import error_for
from tests.support import make
from tests.support.judge import Judge
from tests.support.seeds import team_seeds
from tests.support.staged_jobs import StagedJob

CRITICAL = 2_000_000_000
DAY = 86400
TICK = 5
NAMESPACES = {"a": ["a1", "a2", "a3"], "b": ["b1", "b2", "b3"], "c": ["c1"], None: ["x1", "x2"]}
SEATS = {"sharing": make.seats(1000)["sharing"] | {"scope": "Namespace"}}
SPECS = [None, None, None, None, make.mps(memory="4Gi"), make.mps(25), make.seats(1000), SEATS]


class Tenants:
    """Each of the methods from `plain` on adds an app that is careless in one way."""

    def __init__(self, life, chance):
        self.life, self.api, self.chance = life, life.api, chance
        self.later = []
        """What tenants do to their apps once those may have started."""

    def add(self, app):
        chance = self.chance
        namespace = chance.choice(NAMESPACES[chance.choice(list(NAMESPACES))])
        recipe = {"spec": chance.choice(SPECS), "priority": chance.choice([0, 0, 0, 1])}
        if chance.random() < 0.5:
            recipe["terminationGracePeriodSeconds"] = chance.choice([30, 400, DAY, 365 * DAY])
            recipe |= chance.choice([{}, {}, {"stops_in": 2}])
        if chance.random() < 0.2:
            recipe["finalizers"] = ["example.com/keep"]
        if chance.random() < 0.2:
            self.life.protect(app, namespace)
        ways = [self.plain, self.gang, self.daemon_set, self.critical, self.adopted, self.users]
        ways += [self.deleted, self.joined, self.steps, self.failing, self.sweep, self.late_volume]
        chance.choice(ways)(app, namespace, recipe)

    def plain(self, app, namespace, recipe):
        count = self.chance.choice([1, 1, 2])
        self.life.add(
            app, namespace, self.chance.choice([1, 3]), request={"count": count}, **recipe
        )

    def gang(self, app, namespace, recipe):
        self.life.add(app, namespace, 2, notes={"gang-size": "2"}, **recipe)

    def daemon_set(self, app, namespace, recipe):
        self.life.add(app, namespace, 3, kind="DaemonSet", **recipe)

    def critical(self, app, namespace, recipe):
        self.life.add(app, namespace, 3, **recipe | {"priority": CRITICAL})

    def adopted(self, app, namespace, recipe):
        is_controller = self.chance.random() < 0.5
        owner = {"kind": "DaemonSet", "name": "d", "uid": "d", "controller": is_controller}

        def adopt():
            for key in self.life.pods(app, running=True):
                self.api.patch("pods", key, {"metadata": {"ownerReferences": [owner]}})

        self.life.add(app, namespace, 2, owned=False, **recipe)
        self.later.append(adopt)

    def users(self, app, namespace, recipe):
        for each in next(names for names in NAMESPACES.values() if namespace in names):
            self.life.add(app, each, owned=False, **recipe | {"spec": make.mps(memory="4Gi")})

    def deleted(self, app, namespace, recipe):
        def delete():
            for key in self.life.pods(app, running=True):
                self.life.delete(key)

        self.life.add(app, namespace, 2, **recipe | {"terminationGracePeriodSeconds": DAY})
        self.later.append(delete)

    def joined(self, app, namespace, recipe):
        """Pods with a nodeName come to the claim of a pod that runs."""
        recipe |= {"claim": app, "spec": self.chance.choice([None, make.mps(memory="30Gi")])}

        def join():
            for pod in self.life.pods(app, running=True).values():
                node = pod["spec"]["nodeName"]
                self.life.add(f"{app}pinned", namespace, 2, gated=False, nodeName=node, **recipe)

        self.life.add(app, namespace, **recipe)
        self.later.append(join)

    def steps(self, app, namespace, recipe):
        StagedJob(self.life, app, namespace, seconds=self.chance.choice([60, 200]), **recipe)

    def failing(self, app, namespace, recipe):
        StagedJob(self.life, app, namespace, seconds=0, fails=True, backoff_limit=3, **recipe)

    def sweep(self, app, namespace, recipe):
        StagedJob(self.life, app, namespace, parallelism=4, **recipe)

    def late_volume(self, app, namespace, recipe):
        claim = {"metadata": {"name": app}, "spec": {}, "status": {"phase": "Pending"}}
        self.life.stage.add("persistentvolumeclaims", claim, namespace)
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": app}}]
        self.life.add(app, namespace, volumes=volumes, **recipe)
        bound = {"spec": {"volumeName": app}, "status": {"phase": "Bound"}}
        bound["metadata"] = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        self.api.put("persistentvolumes", {"metadata": {"name": app}, "spec": {}})
        key = f"{namespace}/{app}"
        self.later.append(lambda: self.api.patch("persistentvolumeclaims", key, bound))


def add_teams(life, chance):
    for name in (name for names in NAMESPACES.values() for name in names):
        life.api.put("namespaces", {"metadata": {"name": name}})
    for team, cards in zip("abc", chance.choice([(2, 1, 0), (3, 0, 0), (2, 2, 1)]), strict=True):
        limit = chance.choice([None, None, f"{80 * cards + chance.choice([0, 40, 160])}Gi"])
        terms = {"minRuntime": "120s"} if chance.random() < 0.15 else {}
        budget = make.budget(team, NAMESPACES[team], f"{80 * cards}Gi", limit, **terms)
        life.api.put("gpubudgets", budget)


def upset(stage, life, chance):
    """Does one of the things that befall a cluster, or nothing."""
    match chance.randrange(12):
        case 0 | 1 | 2:
            stage.run(chance.uniform(0, 0.03))  # into the middle of the writes
            stage.lead()
        case 3:
            stage.clock_step_seconds += chance.choice([-3600, -90, 90, 3600])
        case 4 if not life.dead_nodes:
            life.kill_node("n0")


def evictions_under_fixed_demand(life):
    """A failing Job's retry is new demand, so a stretch that has one does not count. They are few."""

    def failures():
        pods = life.api.objects["pods"].values()
        return sum(pod.get("status", {}).get("phase") == "Failed" for pod in pods)

    while True:
        evicted, failed = len(life.evicted), failures()
        life.run(700, tick=TICK)
        if failures() == failed:
            return life.evicted[evicted:]


# The last two have a change of leader while a shared claim is being reclaimed.
@pytest.mark.slow
@pytest.mark.parametrize("seed", sorted({*team_seeds(20), 227, 233}))
def test_the_promises_hold_among_careless_tenants(stage, life, logs, seed):
    chance, refusals = random.Random(seed), random.Random(seed)
    stage.tuning = Tuning(rebalance_after_seconds=chance.choice([20, 600]))
    stage.step_seconds = chance.choice([0.0001, 0.001])  # the second pauses searches often
    for number in range(3):
        stage.node(f"n{number}", "h100:2")
    add_teams(life, chance)
    judge, tenants, refusal_odds = Judge(stage.api), Tenants(life, chance), 0.03

    async def before_write(write):
        if refusals.random() < refusal_odds:
            raise error_for(refusals.choice([403, 429, 500]), "not now")
        is_eviction = write.subresource == "eviction"
        is_ending = (is_eviction or write.method == "DELETE") and not write.is_dry_run
        if is_ending and write.key in stage.api.objects["pods"]:
            options = write.body.get("deleteOptions", write.body)
            judge.look_at_ending(write.key, options.get("gracePeriodSeconds"), is_eviction)

    stage.api.before_write = before_write
    life.on_tick = lambda: judge.look(stage.loop.time())
    stage.lead()
    for number in range(8):
        tenants.add(f"app{number}")
        stage.run(chance.uniform(0, 0.02))  # the next may come while a search is paused
        upset(stage, life, chance)
        life.run(chance.choice([0, TICK, 4 * TICK]), tick=TICK)
        if tenants.later and chance.random() < 0.5:
            tenants.later.pop(0)()
    for action in tenants.later:
        action()
    refusal_odds, life.has_webhook = 0, True
    # Teams with a guarantee come for it, on a cluster that others have filled.
    for team in "ab":
        for _ in range(chance.choice([1, 1, 2])):
            life.add(f"owner{team}", chance.choice(NAMESPACES[team]))
            stage.run(chance.uniform(0, 0.02))
    for _ in range(3):
        life.run(chance.choice([TICK, 200, 530]), tick=TICK)
        upset(stage, life, chance) if life.dead_nodes else stage.lead()
    life.run(1800, tick=TICK)

    assert evictions_under_fixed_demand(life) == []
    assert sorted(judge.faults) == []
    counted = (pod for job in life.jobs.values() for pod in job.deleted_and_counted)
    assert [
        p["metadata"]["name"] for p in counted if p["spec"]["nodeName"] not in life.dead_nodes
    ] == []
    logs[:] = [line for line in logs if "not now" not in str(line)]
