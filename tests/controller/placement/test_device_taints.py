from datetime import UTC, datetime, timedelta

import pytest

from gpu_core.k8s import taints
from gpu_core.k8s.objects import DeviceToleration
from tests.controller.placement.world import World
from tests.support import hardware, make

INVENTORY = hardware.inventory("h100:2", "node-0")
FIRST, SECOND = (gpu.name for gpu in INVENTORY.gpus)
INDEX = "device.attributes['gpu.nvidia.com'].index"


def usable(rule, spec=None, **request):
    """The indexes of the GPUs on which the request can be placed."""
    outcomes = (
        World(INVENTORY, rules=[rule]).ask((spec or {}) | make.on_index(index), request)
        for index in (0, 1)
    )
    return [index for index, outcome in enumerate(outcomes) if isinstance(outcome, list)]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({}, []),
        ({"driver": make.DRIVER}, []),
        ({"driver": "nic.example.com"}, [0, 1]),
        ({"pool": "node-0"}, []),
        ({"pool": "node-1"}, [0, 1]),
        ({"device": FIRST}, [1]),
        ({"driver": make.DRIVER, "pool": "node-0", "device": SECOND}, [0]),
        ({"pool": "node-1", "device": FIRST}, [0, 1]),
        ({"device": FIRST[:-1]}, [0, 1]),
        ({"deviceClassName": "gpu.nvidia.com"}, []),
        ({"deviceClassName": "nic.example.com"}, [0, 1]),
        ({"selectors": [{"cel": {"expression": f"{INDEX} == 1"}}]}, [0]),
    ],
)
@pytest.mark.parametrize("spec", [None, make.mps(10), make.mig("1g.10gb")])
def test_a_rule_bars_the_gpus_that_it_selects_however_they_are_asked_for(selector, expected, spec):
    assert usable(make.taint_rule(**selector), spec) == expected


def test_a_rule_with_no_selector_or_another_effect_bars_nothing():
    rule = make.taint_rule()
    del rule["spec"]["deviceSelector"]
    assert usable(rule) == usable(make.taint_rule(effect="None")) == [0, 1]
    assert usable(make.taint_rule(effect="NoSchedule")) == []


def test_a_rule_on_one_mig_device_bars_only_that_one():
    rule = make.taint_rule(device=f"{FIRST}-mig-7g80gb-0")
    assert usable(rule, make.mig("7g.80gb")) == [1]
    assert usable(rule, make.mig("3g.40gb")) == usable(rule) == [0, 1]


@pytest.mark.parametrize(
    ("effect", "seconds", "expected"),
    [
        ("NoExecute", [3600], [0, 1]),
        ("NoExecute", [30], []),
        ("NoExecute", [3600, 30], []),
        ("NoExecute", [30, None], [0, 1]),
        ("NoSchedule", [30], [0, 1]),
    ],
)
def test_a_toleration_whose_seconds_have_run_out_admits_no_new_pod(effect, seconds, expected):
    added = datetime.now(UTC) - timedelta(minutes=1)
    rule = make.taint_rule(effect=effect, taint={"timeAdded": added.isoformat()})
    tolerations = [{"operator": "Exists", "tolerationSeconds": limit} for limit in seconds]
    assert usable(rule, tolerations=tolerations) == expected


def test_each_alternative_has_its_own_tolerations():
    options = [
        {"name": "clean", **make.exactly()},
        {"name": "any", **make.exactly(**make.tolerating())},
    ]
    world = World(INVENTORY, rules=[make.taint_rule()])
    (grant,) = world.place_claims({"gpu": {"requests": [{"name": "r", "firstAvailable": options}]}})
    assert grant.request == "r/any"


@pytest.mark.parametrize("request_fields", [{"count": 2}, {"allocationMode": "All"}])
def test_a_request_that_needs_the_tainted_gpu_too_is_told_of_the_taint(request_fields):
    no_fit = World(INVENTORY, rules=[make.taint_rule(device=FIRST)]).ask(None, request_fields)
    assert no_fit.reason == "DeviceTaint"
    assert "example.com/repair:NoExecute (DeviceTaintRule repair)" in no_fit.message


def test_results_keep_a_tolerations_seconds_and_name_the_effect_for_the_evictor():
    given = [
        {"key": "a", "operator": "Equal", "value": "b", "effect": "NoSchedule"},
        {"operator": "Exists", "tolerationSeconds": 0},
    ]
    assert taints.for_result(list(map(DeviceToleration.model_validate, given))) == [
        given[0],
        given[1] | {"effect": "NoExecute"},
    ]
