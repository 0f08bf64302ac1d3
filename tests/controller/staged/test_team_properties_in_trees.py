"""Random trees, types and limits through the whole controller, judged from API objects alone.

TEAM_SEEDS=1000 runs more of them, and TEAM_SEEDS=200..300 those.
"""

import random

import pytest

from controller.scheduler.state import Tuning
from tests.controller.staged.test_team_properties import holds_in_vain, random_app, starvation_holds
from tests.support import checker, make, random_trees
from tests.support.random_trees import of_type
from tests.support.seeds import team_seeds
from tests.support.tree_judge import GIB, H100, L4, TreeJudge, over_limits

CRITICAL = 2_000_000_000
DAY = 86400
TICK = 5


def namespaces_of(specs):
    return [name for name, spec in specs.items() if "namespaces" in spec]


def add_app(life, chance, app, namespace, *, is_timed):
    """It may be careless in several ways."""
    spec, count = chance.choice([(None, 1)] * 5 + [(None, 2), (make.mps(memory="4Gi"), 1)])
    recipe = {"devices": of_type(chance.choice([None, H100, H100, L4]), spec, count=count)}
    recipe |= {"priority": chance.choice([0, 0, 0, 1]), "notes": {}}
    replicas = chance.choice([1, 1, 2, 3, 5])
    if chance.random() < 0.3:
        recipe["terminationGracePeriodSeconds"] = chance.choice([30, 400, DAY])
    if chance.random() < 0.15:
        life.protect(app, namespace)
    if is_timed and chance.random() < 0.8:
        recipe["notes"]["max-runtime"] = chance.choice(["7m", "13m", "25m", "4h"])
        recipe["stops_in"] = 2
    match chance.randrange(12):
        case 0 | 1 if replicas in (2, 3):
            recipe["notes"]["gang-size"] = str(replicas)
        case 2:
            recipe["kind"] = "DaemonSet"
        case 3:
            recipe["priority"] = CRITICAL
    life.add(app, namespace, replicas, **recipe)


@pytest.mark.parametrize("is_timed", [False, True], ids=["endless", "timed"])
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] if seed else []) for seed in team_seeds(6)]
)
def test_the_guarantee_holds_at_every_level_and_for_every_type(stage, life, seed, is_timed):
    chance = random.Random(seed)
    stage.tuning = Tuning(
        rebalance_after_seconds=chance.choice([20, 600]),
        hold_after_seconds=chance.choice([15, 600]),
    )
    stage.step_seconds = chance.choice([0.0001, 0.001])  # the second pauses searches often
    specs = random_trees.add_budgets(life, chance, random_trees.add_nodes(stage, chance))
    judge, teams = TreeJudge(stage.api), namespaces_of(specs)

    async def before_write(write):
        judge.before_write(write)

    stage.api.before_write = before_write
    life.on_tick = lambda: judge.look(stage.loop.time())
    stage.lead()
    for number in range(8):
        add_app(life, chance, f"app{number}", chance.choice([*teams, "other"]), is_timed=is_timed)
        if chance.random() < 0.2:
            stage.run(chance.uniform(0, 0.03))  # into the middle of the writes
            stage.lead()
        life.run(chance.choice([0, TICK, 6 * TICK]), tick=TICK)
    # Teams come for their guarantees, on a cluster that others have filled.
    for number, team in enumerate(chance.sample(teams, min(4, len(teams)))):
        kind = chance.choice([None, *specs[team].get("guaranteed", {}).get("gpus", GIB)])
        replicas = chance.choice([1, 1, 2])
        notes = {"gang-size": "2"} if replicas > 1 and chance.random() < 0.5 else {}
        life.add(f"owner{number}", team, replicas, devices=of_type(kind), priority=0, notes=notes)
        life.run(chance.choice([0, TICK, 200]), tick=TICK)
    stage.lead()
    life.run(900, tick=TICK)
    assert not judge.faults, sorted(judge.faults)
    if not is_timed:
        assert_evictions_stop(life)
        assert not judge.faults, sorted(judge.faults)


def assert_evictions_stop(life):
    """Holds go on being taken and lapsing. Only room that one lets go may be contested anew."""
    life.run(1200, tick=10)
    evicted = len(life.evicted)
    life.stage.lead()
    for _ in range(28):
        holds, so_far = starvation_holds(life), len(life.evicted)
        life.run(50, tick=25)
        assert life.evicted[so_far:] == [] or holds - starvation_holds(life)
    assert len(life.evicted) - evicted <= 2


# In the named seed a workload has a higher priority than a later hold on its team's limit.
@pytest.mark.parametrize("seed", sorted({*team_seeds(1), 83}))
def test_with_shares_of_every_kind_no_limit_is_passed_and_evictions_stop(stage, life, seed):
    chance = random.Random(seed)
    stage.tuning = Tuning(rebalance_after_seconds=20, hold_after_seconds=chance.choice([15, 600]))
    gpus = random_trees.add_nodes(stage, chance)
    specs = random_trees.add_budgets(life, chance, gpus)

    async def check(_=None):
        claims = stage.api.objects["resourceclaims"].values()
        grants = [grant for claim in claims for grant in checker.grants_in(claim)]
        faults.update(checker.faults(gpus, grants), over_limits(specs, gpus, grants))

    faults, stage.api.before_write = set(), check
    life.on_tick = lambda: faults.update(holds_in_vain(life))
    stage.lead()
    for number in range(12):
        recipe, kind = random_app(chance), chance.choice([None, None, H100, L4])
        recipe["devices"] = of_type(kind, recipe.pop("spec"), **recipe.pop("request", {}))
        life.add(f"app{number}", chance.choice([*namespaces_of(specs), "other"]), **recipe)
        if chance.random() < 0.2:
            stage.run(chance.uniform(0, 0.03))
            stage.lead()
        life.run(chance.choice([0, 2, 8]), tick=2)
    life.run(120, tick=3)
    assert_evictions_stop(life)
    assert not faults, sorted(faults)
    assert checker.split_gangs(life.pods().values(), lambda pod: bool(life.allocation(pod))) == []
