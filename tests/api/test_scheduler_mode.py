"""The edges of the mode in which kube-scheduler allocates."""

import pytest
from dra_driver.api.scheduler_mode.results import grants_from
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from controller.placement.cel import compile_selector
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim
from dra_driver.api.policy import Policy
from dra_driver.api.scheduler_mode import offer, requests
from dra_driver.plugin.slices import ForScheduler, slice_specs
from kubectl_gpu.convert import convert
from tests.placement.world import World
from tests.support import hardware, make
from tests.support.cluster import ROOT


def rewritten(spec):
    return requests.rewritten(make.devices(spec), {}.get, "claim")


@pytest.mark.parametrize(
    ("spec", "capacity"),
    [
        (make.mps(30, "4Gi", clients=2), {"memory": "8192Mi", "clients": "2", "compute": "60"}),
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
    types = ("nvidia-tesla-t4", "nvidia-tesla-a100", "nvidia-l4")
    offered = [
        o.device
        for gpu, kind in zip(found.gpus, types, strict=True)
        for o in offer.offers(found, gpu, kind)
    ]
    ours = World(found).ask(spec, {"allocationMode": "All"})
    expected = {grant.device for grant in ours} if isinstance(ours, list) else set()
    assert {
        device.name for device in offered if all(rule.matches(device) for rule in rules)
    } == expected


@pytest.mark.parametrize("spec", [{"placement": "Spread"}, make.cgpu(percent=30)])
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
