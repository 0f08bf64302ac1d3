"""The placer remembers verdicts. What it remembers must never differ from a fresh look."""

from hypothesis import given
from hypothesis import strategies as st

from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.placement.placer import Placer
from gpu_core.runtime.steps import finish
from tests.controller.placement.world import World
from tests.support import make

SOURCE = World("t4", "t4:2", "a100-40gb")
NODES = SOURCE.snapshot.nodes()
DEMANDS = [
    SOURCE.demand({"gpu": devices})
    for devices in (make.devices(), make.devices(count=2), make.devices(make.mps(memory="20Gi")))
]
CHANGES = st.tuples(st.sampled_from(["update", "remove"]), st.sampled_from(NODES))


def test_a_demand_that_was_judged_before_any_node_came_gets_the_first_node():
    placer, demand = Placer(Fragmentation()), DEMANDS[0]
    assert finish(placer.place(demand)) is None
    placer.update(NODES[0])
    assert finish(placer.place(demand)).node is NODES[0]


def answer(placer, demand):
    plan = finish(placer.place(demand))
    return plan and plan.fit.score


@given(st.lists(st.tuples(st.lists(CHANGES, max_size=3), st.sampled_from(DEMANDS)), max_size=8))
def test_remembered_verdicts_agree_with_a_fresh_look(steps):
    placer = Placer(Fragmentation())
    for changes, demand in steps:
        for change, node in changes:
            if change == "update":
                placer.update(node)
            else:
                placer.remove(node.name)
        fresh = Placer(Fragmentation())
        for node in placer.nodes.values():
            fresh.update(node)
        assert answer(placer, demand) == answer(fresh, demand)
