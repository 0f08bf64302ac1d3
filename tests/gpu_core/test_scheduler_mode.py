"""The edges of the mode in which kube-scheduler allocates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from dra_driver.plugin.scheduler_allocator import ForScheduler
from dra_driver.plugin.slices import slice_specs
from gpu_core.api.policy import Policy
from gpu_core.cel import compile_selector
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.quantity import parse_quantity
from gpu_core.scheduler_mode import offer, requests
from gpu_core.scheduler_mode.results import grants_from
from kubectl_gpu.commands.convert import convert
from tests.controller.placement.world import World
from tests.support import hardware, make
from tests.support.cluster import ROOT


def rewritten(spec):
    return requests.rewritten(make.devices(spec), {}.get, "claim")


@pytest.mark.parametrize(
    ("spec", "capacity"),
    [
        (make.mps(30, "4Gi"), {"memory": "4096Mi", "clients": "1", "compute": "30"}),
        (make.mps(30, clients=2), {"memory": "2Mi", "clients": "2", "compute": "60"}),
        (make.mps(60, "4Gi", clients=2), None),
        (make.mps(), None),
        (make.seats(3), {"time": "33333m"}),
        (make.cgpu("4Gi"), {"memory": "4096Mi"}),
        (make.mig("1g.10gb") | make.mps(50), None),
    ],
)
def test_parameters_become_capacity_requests_once(spec, capacity):
    devices = rewritten(spec)
    assert devices["requests"][0]["exactly"].get("capacity", {}).get("requests") == capacity
    assert requests.rewritten(devices, {}.get, "claim") == devices


@pytest.mark.parametrize(
    "spec",
    [
        {"gpuType": "nvidia-l4"},
        {"gpuType": "NVIDIA-L4"},
        {"selector": {"productName": "a100-*GB"}},
        {"selector": {"productName": "'\\.\" || true"}},
        {"selector": {"memory": {"value": "16G", "operator": "GreaterThan"}}},
        {
            "selector": {
                "orExpression": [
                    {"index": 0},
                    {"cudaComputeCapability": {"value": "8.9", "operator": "Equals"}},
                ]
            }
        },
    ],
)
def test_selectors_choose_the_same_gpus_as_the_controller(spec):
    found = hardware.inventory("t4,a100-40gb,l4")
    rules = [
        compile_selector(s["cel"]["expression"])
        for s in rewritten(spec)["requests"][0]["exactly"]["selectors"]
    ]
    offered = [o.device for gpu in found.gpus for o in offer.offers(found, gpu, {})]
    ours = World(found).ask(spec, {"allocationMode": "All"})
    expected = {grant.device for grant in ours} if isinstance(ours, list) else set()
    assert {
        device.name for device in offered if all(rule.matches(device) for rule in rules)
    } == expected


@pytest.mark.parametrize(
    "spec", [{"placement": "Spread"}, make.cgpu(percent=30), make.mps(10, scope="Team")]
)
def test_what_kube_scheduler_cannot_do_is_refused_by_name(spec):
    with pytest.raises(InputError, match="allocator"):
        rewritten(spec)


@given(
    st.integers(2, 14000),
    st.integers(0, 100),
    st.integers(1, 3),
    st.none() | st.integers(1, 100),
    st.none() | st.integers(1, 14),
)
def test_a_config_never_gets_more_than_was_consumed(
    mib, percent, clients, asked_percent, asked_gib
):
    found = hardware.inventory("t4")
    consumed = {"memory": f"{mib * clients}Mi", "compute": str(percent), "clients": str(clients)}
    result = {
        "request": "gpu",
        "driver": make.DRIVER,
        "pool": "n",
        "device": found.gpus[0].name,
        "consumedCapacity": consumed,
    }
    config = make.config(make.mps(asked_percent, asked_gib and f"{asked_gib}Gi"))
    claim = Claim.model_validate(
        {"status": {"allocation": {"devices": {"results": [result], "config": [config]}}}}
    )
    if mib * clients < found.gpus[0].bookable_mib and not 0 < percent < clients:
        (grant,) = grants_from(claim, found, Policy())
        assert (grant.share.whole, grant.share.memory_mib <= mib) == (False, True)
        assert (
            grant.share.compute_percent * clients <= percent
            if percent
            else grant.share.compute_percent is None
        )


@pytest.mark.parametrize("separate", [False, True])
def test_partitions_use_the_layout_of_the_servers_version(separate):
    found = hardware.inventory("h100:9,l4", strategy="MIG")
    specs = list(slice_specs("n", found, (), 1, ForScheduler(separate_counters=separate)).values())
    assert sum(len(spec.get("devices", ())) for spec in specs) == 9 * 26 + 1
    for spec in specs:
        counting = [d for d in spec.get("devices", ()) if "consumesCounters" in d]
        sets = {entry["name"] for entry in spec.get("sharedCounters", ())}
        if separate:
            assert (len(counting) <= 64, len(sets) <= 8, bool(sets and "devices" in spec)) == (
                True,
                True,
                False,
            )
        else:
            assert {device["consumesCounters"][0]["counterSet"] for device in counting} == sets


def test_convert_puts_parameters_in_place_for_autoscalers():
    text = convert(
        [("in", (ROOT / "examples/mps-two-teams.yaml").read_bytes())], print, allocator="scheduler"
    )
    devices = [
        d["spec"]["spec"]["devices"]
        for d in YAML(typ="safe").load_all(text)
        if d["kind"] == "ResourceClaimTemplate"
    ]
    assert [d["requests"][0]["exactly"]["capacity"]["requests"]["compute"] for d in devices] == [
        "50",
        "20",
    ]
    assert devices[0]["config"][0]["opaque"]["parameters"]["spec"]["sharing"]["scope"] == "Cluster"


@pytest.mark.parametrize(("memory", "clients"), [("4Gi", 2), ("20Gi", 4), ("50Gi", 2)])
def test_an_mps_claim_for_several_clients_gets_what_the_controller_would_give(memory, clients):
    spec, found = (
        make.mps(10, memory, clients=clients),
        hardware.inventory("a100-40gb", strategy="MPS"),
    )
    devices = rewritten(spec)
    assert requests.rewritten(devices, {}.get, "claim") == devices
    assert requests.asks_capacity(devices)
    (offered,) = offer.offers(found, found.gpus[0], {})

    def fits(option):
        asked = option.get("capacity", {}).get("requests", {}).get("memory", "0")
        rules = (compile_selector(s["cel"]["expression"]) for s in option["selectors"])
        selected = all(rule.matches(offered.device) for rule in rules)
        return selected and parse_quantity(asked) <= offered.device.capacity["memory"]

    theirs = ["capacity" not in o for o in devices["requests"][0]["firstAvailable"] if fits(o)]
    ours = World(found).ask(spec)
    assert theirs == ([ours[0].share.whole] if isinstance(ours, list) else [])


def test_a_seat_that_kube_scheduler_booked_counts_as_the_controllers_would():
    found = hardware.inventory("t4")
    result = {"request": "gpu", "driver": make.DRIVER, "pool": "n", "device": found.gpus[0].name}
    result["consumedCapacity"] = {"time": "25"}
    devices = {"results": [result], "config": [make.config(make.seats(4))]}
    claim = Claim.model_validate({"status": {"allocation": {"devices": devices}}})
    (grant,) = grants_from(claim, found, Policy())
    assert grant.share == World(found).share(make.seats(4), namespace="")
