"""Idle rules and suspending among restless tenants and ailing nodes, judged from API objects alone.

The bound on swaps: once a pod has been resumed, no room is made for it again for a minute, or for
its team's idle `after` if that is shorter. So two pods swap a GPU back and forth at most that often.

TEAM_SEEDS=1000 runs more of them, and TEAM_SEEDS=200..300 those.
"""

import math
import random

import pytest

from controller.scheduler.state import Tuning
from gpu_core.client.errors import UnavailableError, error_for
from tests.controller.staged.test_team_properties import starvation_holds
from tests.controller.staged.test_team_properties_in_trees import CRITICAL, DAY, namespaces_of
from tests.support import make, random_trees
from tests.support.random_trees import of_type
from tests.support.seeds import team_seeds
from tests.support.staged_plugins import StagedPlugins
from tests.support.suspending_judge import SuspendingJudge
from tests.support.translating import claims_of
from tests.support.tree_judge import GIB, H100, L4, TreeJudge

TICK = 4
CPU_PER_GPU = 4
SEATS = {"sharing": make.seats(2)["sharing"] | {"scope": "Cluster"}}
SHARES = [None, None, None, SEATS, SEATS, make.seats(3), make.sliced("12Gi"), make.mps(50)]
SHARES += [make.mig("1g.10gb"), make.mig("3g.40gb")]


class World:
    """A random tree of teams with their rules, and all that befalls their pods."""

    def __init__(self, life, seed):
        self.life, self.stage, self.api = life, life.stage, life.api
        self.chance, self._writes = random.Random(seed), random.Random(seed)
        self.plugins, self.apps, self.fidgets = StagedPlugins(life), [], set()
        self.failure_odds = self.chance.choice([0, 0.04])
        self._tune()
        self.specs = random_trees.add_budgets(life, self.chance, self._add_nodes())
        self.teams = self._few_teams()
        self._add_rules()
        self.judge = SuspendingJudge(self.api, lambda: self.stage.wall().timestamp())
        self.of_guarantees = None
        self.api.before_write, life.on_tick = self._before_write, self._on_tick

    def _tune(self):
        chance = self.chance
        self.stage.tuning = Tuning(
            rebalance_after_seconds=chance.choice([20, 600]),
            hold_after_seconds=chance.choice([15, 600]),
            suspend_limit_seconds=chance.choice([400, DAY]),
        )
        self.stage.step_seconds = chance.choice([0.0001, 0.001])  # the second pauses searches often
        self.plugins.copy_seconds = chance.choice([1, 4, 35])

    def _add_nodes(self):
        """Only the CPU that suspended pods keep can make a node short of it."""
        gpus = random_trees.add_nodes(self.stage, self.chance)
        for name, node in self.api.objects["gpunodes"].items():
            cpus = str(CPU_PER_GPU * len(node["status"]["gpus"]))
            self.api.patch("nodes", name, {"status": {"allocatable": {"cpu": cpus}}})
        return gpus

    def _few_teams(self):
        """Among many, or with a limit of nothing, they would seldom want each other's GPUs."""

        def may_run(name):
            limit = self.specs[name].get("limit", {}) if name else {}
            is_closed = limit.get("memory") == "0Gi"
            return not name or (not is_closed and may_run(self.specs[name].get("parent")))

        teams = list(filter(may_run, namespaces_of(self.specs))) or ["other"]
        return self.chance.sample(teams, min(5, len(teams)))

    def _add_rules(self):
        chance = self.chance
        for name in self.specs:
            rules = {"suspend": chance.random() < 0.8} if chance.random() < 0.7 else {}
            if chance.random() < 0.7:
                rules["idle"] = {"after": chance.choice(["30s", "30s", "100s", "400s"])}
            self.api.patch("gpubudgets", name, {"spec": rules})

    async def _before_write(self, write):
        if self._writes.random() < self.failure_odds:
            errors = [error_for(429, "not now"), error_for(500, "not now")]
            raise self._writes.choice([*errors, UnavailableError("not now")])
        self.judge.before_write(write)
        if self.of_guarantees:
            self.of_guarantees.before_write(write)

    def _on_tick(self):
        for app in sorted(self.fidgets):
            self.plugins.ask(app, self.chance.choice(["suspend", "resume"]))
            self.fidgets -= {app} if self.chance.random() < 0.03 else set()
        self.judge.look()
        if self.of_guarantees:
            self.of_guarantees.look(self.stage.loop.time())
            assert not self.of_guarantees.faults, sorted(self.of_guarantees.faults)
        assert not self.judge.faults, sorted(self.judge.faults)

    def add(self, namespace, recipe, *, is_timed=False):
        """The app may be careless in several ways."""
        chance, app = self.chance, f"app{len(self.apps)}"
        recipe = {"priority": chance.choice([0, 0, 0, 1]), "notes": {}, **recipe}
        replicas = chance.choice([1, 1, 2, 3])
        if chance.random() < 0.4:
            recipe["notes"]["suspend"] = chance.choice(["true", "true", "false"])
        if chance.random() < 0.3:
            recipe["terminationGracePeriodSeconds"] = chance.choice([30, 400, DAY])
        if chance.random() < 0.15:
            self.life.protect(app, namespace)
        if is_timed and chance.random() < 0.8:
            recipe["notes"]["max-runtime"] = chance.choice(["7m", "13m", "25m", "4h"])
            recipe["stops_in"] = 2
        match chance.randrange(16):
            case 0 if replicas > 1:
                recipe["notes"]["gang-size"] = str(replicas)
            case 1:
                recipe["kind"] = "DaemonSet"
            case 2:
                recipe["priority"] = CRITICAL
            case 3 | 4 | 5:
                recipe["owned"] = False
        self.life.add(app, namespace, replicas, **recipe)
        self.apps.append(app)
        self.plugins.idlers.update([app] if chance.random() < 0.4 else [])

    def stir(self, steps):
        for _ in range(steps):
            self._upset(self.chance.choice(self.apps))
            self.life.run(self.chance.choice([0, TICK, TICK, 5 * TICK, 25 * TICK]), tick=TICK)

    def _upset(self, app):
        chance, plugins = self.chance, self.plugins
        match chance.randrange(16):
            case 0 | 1 | 2 | 3:
                plugins.idlers.add(app)
            case 4:
                plugins.work(app)
            case 5 | 6:
                self._wake_for_a_moment()
            case 7 | 8:
                plugins.ask(app, chance.choice(["suspend", "resume"]))
            case 9:
                self.fidgets.add(app)
            case 10:
                plugins.outcomes[app, "Suspending"] = chance.choice(["hang", "refuse", "fail"])
            case 11:
                plugins.outcomes[app, "Resuming"] = chance.choice(["hang", "fail"])
            case 12:
                plugins.outcomes.clear()
                plugins.problems.clear()
            case 13:
                for key in list(self.life.pods(app, running=True))[:1]:
                    self.life.delete(key, TICK)
        if chance.random() < 0.2:
            self.stage.run(chance.uniform(0, 0.03))  # into the middle of the writes
            self.stage.lead()

    def _wake_for_a_moment(self):
        for app in sorted(self.plugins.idlers):
            if "Suspended" in self.plugins.steps(app):
                self.plugins.work(app)
                self.plugins.idlers.add(app)

    def calm_down(self):
        """From now on demand is fixed. Pods that are idle stay so, and so are their replacements."""
        self.fidgets.clear()
        self.plugins.outcomes.clear()
        self.failure_odds = 0

    def assert_disturbances_end(self):
        """Holds go on being taken and lapsing. Only room that one lets go may be contested anew.

        Whoever wins it may be idle, and give way once more within the longest `after`.
        """
        life, lost = self.life, self.judge.disturbances
        life.run(3000, tick=20)
        contests, let_go_at = 0, -math.inf
        self.stage.lead()
        for _ in range(28):
            holds, so_far = starvation_holds(life), len(lost)
            life.run(50, tick=10)
            now = self.stage.loop.time()
            let_go_at = now if holds - starvation_holds(life) else let_go_at
            assert lost[so_far:] == [] or now <= let_go_at + 500
            contests += len(lost) > so_far
        assert contests <= 3


@pytest.fixture
def world(life, logs, seed):
    yield World(life, seed)
    logs[:] = [line for line in logs if "not now" not in str(line)]


def seeds(count, *named):
    numbers = sorted({*team_seeds(count), *named})
    return [pytest.param(n, marks=[pytest.mark.slow] if n else []) for n in numbers]


# In seed 305 the leader changes while two teams wait for the guarantee of their ancestor.
# In seed 312, two pods that are suspended on one GPU both search for a hold on it at once.
@pytest.mark.parametrize("seed", seeds(3, 305, 312))
def test_the_guarantee_holds_with_idle_rules_and_suspending(life, world):
    chance, world.of_guarantees = world.chance, TreeJudge(life.api)
    is_timed, cpu = chance.random() < 0.3, chance.choice([None, str(CPU_PER_GPU)])
    life.stage.lead()
    for _ in range(7):
        devices = of_type(chance.choice([None, H100, H100, L4]))
        namespace = chance.choice([*world.teams, "other"])
        world.add(namespace, {"devices": devices, "cpu": cpu}, is_timed=is_timed)
        world.stir(2)
    # Teams come for their guarantees, on a cluster that others have filled.
    for team in chance.sample(world.teams, min(4, len(world.teams))):
        kind = chance.choice(
            [None, *world.specs.get(team, {}).get("guaranteed", {}).get("gpus", GIB)]
        )
        world.add(team, {"devices": of_type(kind), "cpu": cpu, "priority": 0})
        world.stir(6)
    world.stir(20)
    world.calm_down()
    life.run(700, tick=TICK)
    if not is_timed:
        world.assert_disturbances_end()


@pytest.mark.parametrize("seed", seeds(4))
def test_with_shares_of_every_kind_nothing_is_overbooked_or_lost_in_vain(life, world):
    chance, is_timed = world.chance, world.chance.random() < 0.3
    with_quota = [team for team in world.teams if chance.random() < 0.3]
    for team in with_quota:
        quota = make.quota({"requests.nvidia.com/gpu": chance.choice(["1", "2"])})
        life.stage.add("resourcequotas", quota, team)
    (translated,) = claims_of(make.pod("p", limits={"nvidia.com/gpu": 1})).values()
    life.stage.lead()
    for _ in range(12):
        spec = chance.choice(SHARES)
        count = 1 if spec else chance.choice([1, 1, 2])
        devices = of_type(chance.choice([None, None, H100]), spec, count=count)
        team = chance.choice([*world.teams, "other"])
        recipe = {"devices": translated if team in with_quota else devices}
        recipe["cpu"] = chance.choice([None, "1", "1", "5"])
        if chance.random() < 0.1:
            recipe["affinity"] = make.apart(f"app{chance.randrange(12)}")
        world.add(team, recipe, is_timed=is_timed)
        world.stir(3)
    world.stir(20)
    world.calm_down()
    life.run(300, tick=TICK)
    if not is_timed:
        world.assert_disturbances_end()
