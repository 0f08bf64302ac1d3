"""Decisions do not grow costly with the number of idle pods, or of nodes."""

from collections import Counter

import pytest

from controller.cache import Cache
from controller.scheduler.forecast import Forecaster
from gpu_core.api.settings import Settings
from gpu_core.runtime.steps import finish
from kubectl_gpu.commands.simulate import trace
from tests.support.staged_plugins import StagedPlugins

NODES = 110


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or real(*args))

    count(Cache, "can_suspend")
    count(Forecaster, "residents")
    return counts


def test_few_of_the_idle_pods_are_looked_into_and_one_that_wakes_looks_at_its_own_node(life, calls):
    plugins = StagedPlugins(life)
    for number in range(NODES):
        life.stage.node(f"n{number}", "t4:2")
    life.budget("lab", guaranteed=f"{30 * NODES}Gi", idle={"after": "10s"}, suspend=True)
    life.stage.lead()
    life.add("notebook", "lab", 2 * NODES - 1)
    life.add("first", "lab")
    life.run(3, tick=1)
    plugins.idle("first")
    life.run(2, tick=1)
    plugins.idle("notebook")
    life.run(15, tick=5)

    calls.clear()
    life.add("batch", "other")
    life.run(8, tick=1)
    assert (plugins.suspended, life.running()["batch"]) == (["first"], 1)
    assert calls["can_suspend"] < 2 * NODES

    calls.clear()
    plugins.work("first")
    life.run(2, tick=1)
    assert life.evicted == ["batch"]
    assert calls["residents"] < 2 * NODES  # the evicted pod's replacement looks at all


def test_no_node_is_judged_again_because_a_pod_gives_way(life):
    plugins = StagedPlugins(life)
    life.stage.node("n", "t4:2")
    life.budget("lab", idle={"after": "10s"})
    life.stage.lead()
    life.add("notebook", "lab")
    life.run()
    snapshot = life.stage.leader.cache.state.snapshot
    demand = trace.demand_for(Settings(), 1, 0, 0)
    before = finish(snapshot.place(demand))
    plugins.idle("notebook")
    life.run(15)
    assert snapshot.neighbours.giving_way_in
    after = finish(snapshot.place(demand))
    assert after.fit is before.fit
    assert after.node is snapshot.node("n")
