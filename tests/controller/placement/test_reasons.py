"""A reason says that waiting can help exactly where the pod would fit on the emptied cluster."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_core.api.reasons import NoFit
from tests.controller.placement.test_properties import ASK, NODES, PODS, spec_of
from tests.controller.placement.world import World
from tests.support import make

SMALLEST = "device.attributes['gpu.nvidia.com'].profile == '1g.10gb'"
ONE_GPU = [{"matchAttribute": "gpu.nvidia.com/parentUUID"}]


def instances(*counts, cel=SMALLEST, **fields):
    asks = (make.exactly("mig.nvidia.com", cel, count=count) for count in counts)
    return {
        "gpu": {"requests": [{"name": f"r{n}", "exactly": a} for n, a in enumerate(asks)], **fields}
    }


@pytest.mark.parametrize("counts", [(29,), (15, 14), (1,) * 29])
def test_requests_that_are_one_too_many_together_get_the_words_of_a_single_one(counts):
    world = World("h100:8")
    world.place_claims(instances(28))
    no_fit = world.place_claims(instances(*counts))
    assert (no_fit.reason, "needs 29; 28 is free" in no_fit.message) == ("NoRoom", True)


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        (instances(*[1] * 32, cel=None, constraints=ONE_GPU), "no GPU holds 32 instances"),
        (instances(8, constraints=ONE_GPU), "no GPU holds 8 instances (at most 7)"),
        (
            instances(5, 4, constraints=[{"distinctAttribute": "gpu.nvidia.com/parentUUID"}]),
            "no 9 of its devices differ in parentUUID (at most 8)",
        ),
    ],
)
def test_a_constraint_that_no_node_can_meet_is_too_large(claims, words):
    no_fit = World("h100:8").place_claims(claims)
    assert (no_fit.reason, words in no_fit.message) == ("TooLarge", True)


def test_distinct_attribute_takes_each_instance_from_another_gpu():
    world = World("h100:3")
    apart = [{"distinctAttribute": "gpu.nvidia.com/parentUUID"}]
    assert sorted(world.indexes(world.place_claims(instances(3, constraints=apart)))) == [0, 1, 2]


def place(world, namespace, asks):
    claims = {f"c{n}": make.devices(spec_of(*ask)) for n, ask in enumerate(asks)}
    containers = [make.container(name, [name]) for name in claims]
    return world.place_claims(claims, namespace=namespace, containers=containers)


@given(NODES, PODS, st.lists(ASK, min_size=1, max_size=3))
def test_waiting_is_said_to_help_only_where_it_does(nodes, before, asks):
    world = World(*nodes, cgpu_policy=2)
    for namespace, earlier in before:
        place(world, namespace, earlier)
    if isinstance(outcome := place(world, "a", asks), NoFit):
        fits_when_idle = isinstance(place(World(*nodes, cgpu_policy=2), "a", asks), list)
        assert outcome.reason.waiting_can_help == fits_when_idle, outcome
