"""Other drivers' devices are counted, and never booked twice, whenever kube-scheduler acts."""

import asyncio
import contextlib
import random

import pytest

from controller.admission import earmarked
from gpu_core import names
from gpu_core.k8s.model import InputError
from gpu_core.k8s.node_selection import only_node
from gpu_core.k8s.objects import Allocation
from tests.support import hardware, make, nics
from tests.support.stage import GATE
from tests.support.staged_cloud import StagedCloud, shape
from tests.support.staged_scheduler import StagedScheduler

ONLY_FIRST = "device.attributes['dra.net'].name == 'nic-0'"


@pytest.fixture
def scheduler(stage):
    stage.api.put("deviceclasses", nics.CLASS)
    return StagedScheduler(stage)


def node(stage, name, count, gpus=2, labels=None):
    """GPU n and NIC n are under one root."""
    stage.bare_node(name, labels, "64")
    cards = [hardware.gpu("t4", False, n, name, pcie_root=f"pci{n}") for n in range(gpus)]
    stage.serve(name, cards)
    if count:
        publish(stage, name, count)


def publish(stage, name, count):
    listed = [nics.device(f"nic-{n}", f"pci{n}") for n in range(count)]
    for device in listed:
        device["attributes"]["name"] = {"string": device["name"]}
    stage.api.put("resourceslices", nics.slice_of(name, listed))


def add(stage, name, *claims, gang=None, size=2, gated=True, **fields):
    """Each of `claims` is a claim's devices, or the name of one that exists."""
    keys = [c if isinstance(c, str) else f"{name}-{n}" for n, c in enumerate(claims)]
    for key, devices in zip(keys, claims, strict=True):
        if not isinstance(devices, str):
            stage.claim(key, devices)
    pod = make.pod(name, claims=keys, schedulingGates=[GATE] if gated else [], **fields)
    owner = {"kind": "Job", "name": gang or name, "uid": gang or name, "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    if gang:
        pod["metadata"]["annotations"] = {names.GANG_SIZE: str(size)}
    stage.add("pods", pod)


def separate(**request):
    return make.devices(), nics.alone(**request)


def gang(stage, name, claims, size=2, **fields):
    for number in range(size):
        add(stage, f"{name}{number}", *claims, gang=name, size=size, **fields)


def end(stage, name):
    stage.api.delete("pods", f"team/{name}")
    for key in [k for k in stage.api.objects["resourceclaims"] if k.startswith(f"team/{name}-")]:
        stage.api.delete("resourceclaims", key)


def holds_nothing(stage, *pods):
    claims = (c for k, c in stage.api.objects["resourceclaims"].items() if k[5:-2] in pods)
    is_free = not any(claim.get("status", {}).get("allocation") for claim in claims)
    return is_free and all(map(stage.is_gated, pods))


both_ways = pytest.mark.parametrize(
    "claims", [separate(), (nics.with_gpu(),)], ids=["separate", "mixed"]
)


@both_ways
def test_a_gang_waits_whole_for_a_second_nic_and_wakes_when_it_is_published(
    stage, scheduler, claims
):
    node(stage, "a", 1)
    node(stage, "b", 0)
    gang(stage, "g", claims)
    stage.lead()
    scheduler.run()
    assert holds_nothing(stage, "g0", "g1")
    assert "no device of DeviceClass nic for request nic" in stage.condition("g0")["message"]
    publish(stage, "b", 1)
    scheduler.run()
    assert sorted(scheduler.bound().values()) == ["a", "b"]


@both_ways
def test_a_nic_in_use_is_named_and_its_end_wakes_the_gang(stage, scheduler, claims):
    node(stage, "a", 2)
    stage.lead()
    add(stage, "plain", nics.alone())
    scheduler.run(1)
    gang(stage, "g", claims)
    scheduler.run()
    assert holds_nothing(stage, "g0", "g1")
    assert stage.reason("g0") == "NodeResources"
    assert "too few free devices of DeviceClass nic" in stage.condition("g0")["message"]
    end(stage, "plain")
    scheduler.run()
    assert set(scheduler.bound()) == {"g0", "g1"}


@both_ways
def test_of_two_gangs_at_once_one_starts_even_while_the_scheduler_is_slow(stage, scheduler, claims):
    node(stage, "a", 3, gpus=4)
    stage.lead()
    scheduler.ignored = {"g0", "g1", "h0", "h1"}
    gang(stage, "g", claims)
    gang(stage, "h", claims)
    scheduler.run(15)
    assert holds_nothing(stage, "h0", "h1")
    scheduler.ignored = set()
    scheduler.run()
    assert set(scheduler.bound()) == {"g0", "g1"}
    assert holds_nothing(stage, "h0", "h1")


@both_ways
@pytest.mark.parametrize("gated", [True, False])
def test_a_gang_yields_whole_to_a_choice_that_is_only_in_the_schedulers_memory(
    stage, scheduler, claims, gated
):
    node(stage, "a", 2)
    stage.lead()
    scheduler.slow = {"plain"}
    add(stage, "plain", nics.alone(), gated=gated)
    scheduler.run(1)
    gang(stage, "g", claims)
    scheduler.run(5)
    scheduler.slow = set()
    scheduler.run()
    assert set(scheduler.bound()) == {"plain"}
    assert holds_nothing(stage, "g0", "g1")
    assert "dra.net/a/nic-" in stage.events("g0")["DeviceContested"]
    assert not [write for write in stage.api.writes if write.has('"results"')]


@both_ways
def test_a_pod_with_no_gpu_waits_at_its_gate_until_the_scheduler_has_seen_the_gang(
    stage, scheduler, claims
):
    node(stage, "a", 2)
    stage.lead()
    scheduler.ignored, scheduler.unseen = {"g0", "g1"}, {"team/g0-0", "team/g1-0"}
    gang(stage, "g", claims)
    scheduler.run(2)
    add(stage, "plain", nics.alone())
    scheduler.run(5)
    assert stage.is_gated("plain")
    scheduler.ignored, scheduler.unseen = set(), set()
    scheduler.run(2)
    assert set(scheduler.bound()) == {"g0", "g1"}
    assert not stage.is_gated("plain")


def test_a_pod_counts_as_a_rival_from_before_its_gate_is_lifted(stage, scheduler):
    node(stage, "a", 1)
    stage.lead()

    async def answer_late(write):
        await asyncio.sleep(3 if write.key == "team/plain" and write.has("schedulingGates") else 0)

    stage.api.before_write = answer_late
    add(stage, "plain", nics.alone())
    scheduler.run(0.1)
    add(stage, "both", nics.with_gpu())
    scheduler.run()
    assert set(scheduler.bound()) == {"plain"}
    assert not [write for write in stage.api.writes if write.has('"results"')]


def test_the_webhook_refuses_an_earmarked_nic_to_others_for_as_long_as_it_is_ours(stage, scheduler):
    def is_refused(device):
        result = {"request": "nic", "driver": nics.DRIVER, "pool": "a", "device": device}
        given = {"devices": {"results": [result]}, "nodeSelector": only_node("a").to_json()}
        check = earmarked.check(stage.client(), Allocation(**given), stage.wall().timestamp())
        with contextlib.suppress(InputError):
            stage.loop.run_until_complete(check)
            return False
        return True

    node(stage, "a", 2, gpus=1)
    stage.lead()
    add(stage, "both", nics.with_gpu())
    stage.run(0.2)
    assert holds_nothing(stage, "both")
    assert (is_refused("nic-0"), is_refused("nic-1")) == (True, False)
    scheduler.run(2)
    stage.run(120)
    assert is_refused("nic-0")
    end(stage, "both")
    assert not is_refused("nic-0")


def test_an_allocation_that_just_beat_the_earmark_is_found_before_ours_is_written(stage, scheduler):
    node(stage, "a", 1)
    stage.lead()
    add(stage, "both", nics.with_gpu())
    stage.run(0.2)
    add(stage, "plain", nics.alone(), gated=False)
    scheduler.run()
    assert set(scheduler.bound()) == {"plain"}
    assert not [write for write in stage.api.writes if write.has('"results"')]
    assert not stage.api.objects["gpunodes"]["a"]["metadata"]["annotations"]


@pytest.mark.parametrize("restarts", [False, True])
def test_with_no_webhook_a_write_that_the_scheduler_missed_is_taken_back_behind_the_gate(
    stage, scheduler, restarts
):
    node(stage, "a", 1)
    stage.lead()
    scheduler.unseen = {"team/both-0"}

    async def come_with_the_write(write):
        if write.has('"results"') and "team/plain" not in stage.api.objects["pods"]:
            add(stage, "plain", nics.alone(), gated=False)

    stage.api.before_write = come_with_the_write
    add(stage, "both", nics.with_gpu())
    stage.run(0.8)
    assert nics.results(stage.get("resourceclaims", "both-0")) == ["a/nic-0"]
    if restarts:
        stage.lead(0.1)
    scheduler.run()
    assert set(scheduler.bound()) == {"plain"}
    assert holds_nothing(stage, "both")


def test_a_pod_that_has_not_started_is_evicted_if_its_nic_is_booked_again_all_the_same(
    stage, scheduler
):
    node(stage, "a", 1)
    stage.lead()
    add(stage, "both", nics.with_gpu())
    scheduler.run(2)
    assert scheduler.bound() == {"both": "a"}
    result = {"request": "nic", "driver": nics.DRIVER, "pool": "a", "device": "nic-0"}
    status = {"allocation": {"devices": {"results": [result]}}}
    stage.add("resourceclaims", make.claim("late", nics.alone()) | {"status": status})
    stage.run(2)
    assert scheduler.bound() == {}


@both_ways
@pytest.mark.parametrize("kind", ["turned down", "never looked at"])
def test_a_stream_of_pods_that_are_never_bound_keeps_nobody_waiting_for_long(
    stage, scheduler, claims, kind
):
    node(stage, "a", 2)
    stage.lead()
    for number in range(20):
        scheduler.ignored |= {f"stuck{number}"} if kind == "never looked at" else set()
        add(stage, f"stuck{number}", nics.alone(count=9), gated=number % 2 == 0)
        if number == 2:
            gang(stage, "g", claims)
        scheduler.run(1.5)
    assert set(scheduler.bound()) == {"g0", "g1"}
    assert not stage.is_gated("stuck0")


@both_ways
def test_a_node_on_which_the_scheduler_keeps_devices_for_minutes_is_passed_over(
    stage, scheduler, claims
):
    node(stage, "a", 1)
    stage.lead()
    scheduler.slow = {"plain"}
    add(stage, "plain", nics.alone())
    scheduler.run(1)
    stage.api.patch("pods", "team/plain", {"status": {"nominatedNodeName": "a"}})
    add(stage, "p", *claims)
    scheduler.run(30)
    assert holds_nothing(stage, "p")
    node(stage, "b", 1)
    scheduler.run()
    assert scheduler.bound() == {"p": "b"}


def test_members_that_ask_differently_of_one_node_reach_the_scheduler_in_order(stage, scheduler):
    node(stage, "a", 2)
    stage.lead()
    add(stage, "g0", *separate(cel=ONLY_FIRST), gang="g")
    add(stage, "g1", *separate(), gang="g")
    scheduler.run()
    assert scheduler.bound() == {"g0": "a", "g1": "a"}


def test_a_member_that_takes_any_nic_leaves_the_one_that_another_needs(stage, scheduler):
    node(stage, "a", 2)
    stage.lead()
    add(stage, "g0", *separate(), gang="g")
    add(stage, "g1", *separate(cel=ONLY_FIRST), gang="g")
    scheduler.run()
    assert scheduler.bound() == {"g0": "a", "g1": "a"}


@pytest.mark.parametrize("name", ["g", None])
def test_pods_that_name_one_nic_claim_go_to_one_node_and_count_once(stage, scheduler, name):
    for each in "ab":
        node(stage, each, 1)
    stage.claim("shared", nics.alone())
    for number in range(2):
        add(stage, f"p{number}", make.devices({"placement": "Spread"}), "shared", gang=name)
    stage.lead()
    scheduler.run()
    assert scheduler.bound() in ({"p0": "a", "p1": "a"}, {"p0": "b", "p1": "b"})


@both_ways
def test_the_victim_is_the_pod_that_has_the_nic(stage, scheduler, claims):
    node(stage, "a", 1, gpus=3)
    stage.lead()
    add(stage, "with", *claims, priority=5)
    scheduler.run(2)
    add(stage, "without", make.devices())
    scheduler.run(2)
    evicted = []
    stage.api.end_pod = lambda key, _: evicted.append(key)
    add(stage, "urgent", *claims, priority=10)
    scheduler.run(2)
    assert evicted == ["team/with"]


@both_ways
def test_a_held_nic_outlasts_the_leader_and_goes_to_its_owner(stage, scheduler, claims):
    node(stage, "a", 1, gpus=2)
    stage.lead()
    add(stage, "with", *claims)
    scheduler.run(2)
    stage.api.end_pod = lambda key, _: None
    add(stage, "urgent", *claims, priority=10)
    scheduler.run(2)
    stage.lead()
    (held,) = stage.leader.cache.state.reservations.all()
    assert held.spots[0].devices == (("dra.net", "a", "nic-0"),)
    add(stage, "other", *claims)
    end(stage, "with")
    scheduler.run(3)
    assert scheduler.bound() == {"urgent": "a"}


@both_ways
def test_nobody_is_evicted_where_the_nic_would_stay_taken(stage, scheduler, claims):
    node(stage, "a", 1, gpus=1)
    stage.lead()
    add(stage, "plain", nics.alone(), priority=100)
    add(stage, "low", make.devices())
    scheduler.run(2)
    add(stage, "urgent", *claims, priority=10)
    scheduler.run()
    assert set(scheduler.bound()) == {"plain", "low"}
    end(stage, "plain")
    scheduler.run()
    assert "low" not in scheduler.bound()


@pytest.mark.parametrize(
    ("listed", "field"),
    [
        (nics.slice_of(None, 1), "not of one node"),
        (nics.slice_of("a", [{"name": "n", "allowMultipleAllocations": True}]), "allowMultiple"),
        (
            nics.slice_of("a", [{"name": "n", "consumesCounters": [{"counterSet": "c"}]}]),
            "consumesC",
        ),
        (nics.slice_of("a", [{"name": "n", "bindingConditions": ["up"]}]), "bindingConditions"),
        (nics.slice_of("a", [{"name": "n", "yetUnknown": 1}]), "yetUnknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_device_that_is_not_plain_serves_a_separate_claim_only(stage, scheduler, listed, field):
    node(stage, "a", 0)
    stage.api.put("resourceslices", listed)
    add(stage, "both", nics.with_gpu() | {"constraints": []})
    add(stage, "apart", *separate())
    stage.lead(5)
    assert (stage.is_gated("both"), stage.is_gated("apart")) == (True, False)
    message = stage.condition("both")["message"]
    assert field in message
    assert "a claim of its own" in message


def test_a_selector_that_only_kube_scheduler_can_run_stops_no_separate_claim(stage, scheduler):
    node(stage, "a", 1)
    rule = "isIP(device.attributes['dra.net'].name)"
    add(stage, "both", nics.with_gpu(cel=rule))
    add(stage, "apart", *separate(cel=rule))
    stage.lead(5)
    assert not stage.is_gated("apart")
    assert "request nic: the selector" in stage.condition("both")["message"]


@pytest.mark.parametrize("kind", ["old generation", "half a pool", "own taint", "rule"])
def test_a_device_that_kube_scheduler_would_not_give_is_not_counted(stage, scheduler, kind):
    node(stage, "a", 0)
    listed, taint = nics.slice_of("a", 1), {"key": "broken", "effect": "NoSchedule"}
    if kind == "old generation":
        newer = nics.slice_of("a", 0) | {"metadata": {"name": "newer"}}
        newer["spec"]["pool"]["generation"] = 2
        stage.api.put("resourceslices", newer)
    elif kind == "half a pool":
        listed["spec"]["pool"]["resourceSliceCount"] = 2
    elif kind == "own taint":
        listed["spec"]["devices"][0]["taints"] = [taint]
    else:
        spec = {"deviceSelector": {"driver": nics.DRIVER, "pool": "a"}, "taint": taint}
        stage.api.put("devicetaintrules", {"metadata": {"name": "r"}, "spec": spec})
    stage.api.put("resourceslices", listed)
    add(stage, "strict", *separate())
    add(stage, "lenient", *separate(tolerations=[{"key": "broken", "operator": "Exists"}]))
    stage.lead(5)
    is_taint = kind in ("own taint", "rule")
    assert (stage.is_gated("strict"), stage.is_gated("lenient")) == (True, not is_taint)
    assert stage.reason("strict") == ("DeviceTaint" if is_taint else "NoMatch")


@both_ways
def test_as_many_nodes_are_asked_for_as_the_nics_of_a_live_one_call_for(stage, life, claims):
    stage.api.put("deviceclasses", nics.CLASS)
    cloud = StagedCloud(life, shape("t4x4"))
    node(stage, "live", 1, gpus=4, labels={"node.kubernetes.io/instance-type": "t4x4"})
    gang(stage, "g", claims, size=3)
    stage.lead(15)
    made = sorted(found["metadata"]["generateName"] for found in cloud.placeholders())
    assert ["kept" in name for name in made].count(False) == 2


def test_a_node_is_asked_for_a_mixed_claim_though_its_roots_are_not_known_yet(stage, life):
    stage.api.put("deviceclasses", nics.CLASS)
    cloud = StagedCloud(life, shape("t4x1"))
    add(stage, "both", nics.with_gpu())
    stage.lead(15)
    assert len(cloud.placeholders()) == 1


CHANNELS = make.device_class(
    "compute-domain-default-channel.nvidia.com",
    "device.driver == 'compute-domain.nvidia.com' && "
    "device.attributes['compute-domain.nvidia.com'].type == 'channel' && "
    "device.attributes['compute-domain.nvidia.com'].id == 0",
)


@pytest.mark.parametrize(
    ("cliques", "nodes"),
    [("xyyz", "bc"), ("x--y", "bc"), ("xy-z", ""), ("----", "ab")],
)
def test_a_gang_with_channels_has_a_node_for_each_member_all_in_one_clique(stage, cliques, nodes):
    stage.api.put("deviceclasses", CHANNELS)
    for name, clique in zip("abcd", cliques, strict=True):
        node(stage, name, 0, labels={} if clique == "-" else {names.GFD_CLIQUE: clique})
        listed = [nics.device(f"{kind}-0", type=kind, id=0) for kind in ("channel", "daemon")]
        stage.api.put("resourceslices", nics.slice_of(name, listed, names.COMPUTE_DOMAIN_DRIVER))
    gang(stage, "g", separate(device_class=CHANNELS["metadata"]["name"]))
    stage.lead(5)
    assert "".join(sorted(filter(None, map(stage.node_of, ("g0-0", "g1-0"))))) == nodes
    assert nodes or names.GFD_CLIQUE in stage.condition("g0")["message"]


def test_nobody_is_evicted_for_the_nic_of_a_pod_that_is_being_bound(stage, scheduler):
    node(stage, "a", 1, gpus=1)
    stage.lead()
    add(stage, "plain", nics.alone(), priority=100)
    add(stage, "low", make.devices())
    scheduler.run(2)
    scheduler.ignored = {"plain"}
    stage.api.patch("pods", "team/plain", {"spec": {"nodeName": None}})
    add(stage, "urgent", *separate(), priority=10)
    scheduler.run()
    assert scheduler.bound() == {"low": "a"}


@pytest.mark.parametrize("seed", [*range(5), 121])
def test_under_churn_gangs_are_whole_and_no_nic_stays_idle_beside_a_pod_that_waits(
    stage, scheduler, seed
):
    dice, pods = random.Random(seed), stage.api.objects["pods"]
    beside_no_nic = make.devices(cel="device.attributes['gpu.nvidia.com'].index >= 3")
    counts = {name: dice.randint(0, 3) for name in "abc"}
    for name, count in counts.items():
        node(stage, name, count, gpus=12)
    stage.api.end_pod = lambda key, _: end(stage, key.removeprefix("team/"))
    stage.lead()
    for number in range(14):
        claims = dice.choice([(beside_no_nic, nics.alone()), (nics.with_gpu(),)])
        kind, priority = dice.choice(["gang", "gang", "pod", "plain", "end"]), dice.randint(0, 2)
        if kind == "gang":
            gang(stage, f"g{number}m", claims, priority=priority)
        elif kind == "end" and scheduler.bound():
            first = dice.choice(sorted(scheduler.bound()))
            for name in [k[5:] for k in pods if k[5:].split("m")[0] == first.split("m")[0]]:
                end(stage, name)
        else:
            add(
                stage,
                f"p{number}",
                *(claims if kind == "pod" else [nics.alone()]),
                priority=priority,
            )
        if dice.random() < 0.1:
            stage.lead(0.1)
        scheduler.run(dice.choice([0.1, 0.3, 1, 3]))
    scheduler.run(40)
    bound = scheduler.bound()
    waiting = {key[5:] for key in pods} - bound.keys()
    started = {name.split("m")[0] for name in bound}
    assert not [name for name in waiting if name.split("m")[0] in started]
    free = sum(counts.values()) - len(scheduler.in_use())
    assert all(free < (2 if "m" in name else 1) for name in waiting)
    assert not [name for name in waiting if nics.results(stage.get("resourceclaims", f"{name}-0"))]
