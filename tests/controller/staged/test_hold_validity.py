"""A hold lasts only while its pod could still start in the room that is held."""

import pytest

from controller.scheduler.state import Tuning
from tests.controller.staged.test_healing import set_gpus
from tests.support.holds import held_nodes, holds_of, pods_on

NODES = ("node-x", "node-y", "node-z")
RULES = {
    "nodeSelector": {"pool": "training"},
    "tolerations": [{"key": "tolerated", "operator": "Exists"}],
}
SLOW = {"owned": False, "terminationGracePeriodSeconds": 600}
PROMPTLY_SECONDS = 10


def taint(life, node, key="repairs", effect="NoSchedule"):
    life.api.patch("nodes", node, {"spec": {"taints": [{"key": key, "effect": effect}]}})


def label(life, node, **labels):
    life.api.patch("nodes", node, {"metadata": {"labels": labels}})


def end_pods(life, node):
    for key in pods_on(life, node):
        life.end(key)


def cordon(life, node):
    life.api.patch("nodes", node, {"spec": {"unschedulable": True}})


def drain(life, node):
    cordon(life, node)
    end_pods(life, node)


def delete_with_all_on_it(life, node):
    for plural in ("nodes", "gpunodes", "resourceslices"):
        life.api.delete(plural, node)
    end_pods(life, node)


def make_not_ready(life, node, status="False", key="not-ready"):
    """Kubernetes adds a taint to go with the condition."""
    life.api.patch("nodes", node, {"status": {"conditions": [{"type": "Ready", "status": status}]}})
    taint(life, node, f"node.kubernetes.io/{key}")


def cordon_gpu(life, node, index=0):
    gpu = life.api.objects["gpunodes"][node]["status"]["gpus"][index]
    life.api.patch("gpunodes", node, {"spec": {"cordonedGpus": [gpu["uuid"]]}})


LOSSES = {
    "deleted": lambda life, node: life.api.delete("nodes", node),
    "deleted with all on it": delete_with_all_on_it,
    "cordoned": cordon,
    "drained": drain,
    "tainted": taint,
    "tainted to evict": lambda life, node: taint(life, node, effect="NoExecute"),
    "no longer selected": lambda life, node: label(life, node, pool="serving"),
    "not ready": make_not_ready,
    "unreachable": lambda life, node: make_not_ready(life, node, "Unknown", "unreachable"),
    "GPU cordoned": cordon_gpu,
    "GPU withdrawn": lambda life, node: set_gpus(life, node, [0], problem="it raised Xid 63"),
}
HARMLESS = {
    "tolerated taint": lambda life, node: taint(life, node, "tolerated"),
    "taint that is a preference": lambda life, node: taint(life, node, effect="PreferNoSchedule"),
    "unrelated label": lambda life, node: label(life, node, rack="7"),
}
PURPOSES = pytest.mark.parametrize("purpose", ["Starvation", "Eviction"])


def hold_room(life, purpose, size=1):
    """Each pod of "large" holds both GPUs of a full node. Returns those nodes and the other one."""
    nodes = NODES[: size + 1]
    life.stage.tuning = Tuning(hold_after_seconds=5 if purpose == "Starvation" else 600)
    for name in nodes:
        life.stage.node(name, "t4:2", RULES["nodeSelector"])
    # Only an eighth of the GPUs may be held against starvation, and no pod here can use these.
    for number in range(4):
        life.stage.node(f"other-{number}", "t4:8")
    life.add("small", replicas=2 * len(nodes), nodeSelector=RULES["nodeSelector"], **SLOW)
    life.stage.lead()
    life.run(3, tick=1)
    life.add(
        "large",
        replicas=size,
        request={"count": 2},
        priority=1 if purpose == "Eviction" else 0,
        notes={"gang-size": str(size)} if size > 1 else {},
        **RULES,
    )
    life.run(16, tick=2)
    assert [hold["purpose"] for hold in holds_of(life, "large")] == [purpose] * size
    held = held_nodes(life, "large")
    (other,) = set(nodes) - set(held)
    return *held, other


def assert_moves_on(life, purpose, lost, remaining):
    life.run(PROMPTLY_SECONDS, tick=1)
    assert held_nodes(life, "large") == remaining
    on_the_rest = [key for node in remaining for key in pods_on(life, node)]
    assert {key in life.ends_at for key in on_the_rest} == {purpose == "Eviction"}
    for _ in range(4):
        message = life.condition("large")["message"]
        assert (lost in message, remaining[0] in message) == (False, True), message
        life.run(30, tick=30)
    for node in remaining:
        end_pods(life, node)
    life.run(5, tick=1)
    assert sorted(p["spec"].get("nodeName", "") for p in life.pods("large").values()) == remaining


@pytest.mark.parametrize("loss", LOSSES)
@PURPOSES
def test_a_hold_moves_on_at_once_from_room_that_is_lost(life, purpose, loss):
    held, other = hold_room(life, purpose)
    LOSSES[loss](life, held)
    assert_moves_on(life, purpose, held, [other])


@pytest.mark.parametrize("loss", ["deleted with all on it", "cordoned", "GPU withdrawn"])
@PURPOSES
def test_a_gangs_hold_moves_on_when_one_of_its_nodes_is_lost(life, purpose, loss):
    kept, lost, other = hold_room(life, purpose, size=2)
    LOSSES[loss](life, lost)
    assert_moves_on(life, purpose, lost, sorted([kept, other]))


@pytest.mark.parametrize("loss", ["deleted with all on it", "cordoned"])
@PURPOSES
def test_a_new_leader_does_not_keep_a_stored_hold_on_room_that_is_lost(life, purpose, loss):
    held, other = hold_room(life, purpose)
    LOSSES[loss](life, held)
    life.stage.lead()
    assert_moves_on(life, purpose, held, [other])


@pytest.mark.parametrize("change", HARMLESS)
@PURPOSES
def test_a_hold_stays_through_a_change_that_does_not_concern_its_pod(life, purpose, change):
    held, _ = hold_room(life, purpose)
    before = (holds_of(life, "large"), list(life.evicted))
    HARMLESS[change](life, held)
    life.run(60, tick=5)
    assert (holds_of(life, "large"), life.evicted) == before
