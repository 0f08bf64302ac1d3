"""The controller replaces the driver's own pods only where that harms nobody."""

import pytest

from controller.reconcilers.provisioning.placeholders import Installation
from tests.support import make

NODES = [f"node-{number:02}" for number in range(12)]
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
NO_ROOM = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def owned_by(component, name, revision):
    owner = {"kind": "DaemonSet", "name": f"gpu-{component}", "uid": component, "controller": True}
    labels = {"controller-revision-hash": revision}
    return {"name": name, "labels": labels, "ownerReferences": [owner]}


def add_pod(stage, component, node, revision, status=READY, cpu="50m"):
    pod = make.pod("any", containers=[{"name": "c", "resources": {"requests": {"cpu": cpu}}}])
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    pod["spec"] |= {"affinity": {"nodeAffinity": required}}
    pod["spec"] |= {} if status is NO_ROOM else {"nodeName": node}
    metadata = owned_by(component, f"{component}-{revision}-{node}", revision)
    stage.add("pods", pod | {"metadata": metadata, "status": status}, "ops")


def left(stage, prefix):
    keys = (key for key in stage.api.objects["pods"] if key.startswith(f"ops/{prefix}-"))
    return sorted(key.removeprefix(f"ops/{prefix}-") for key in keys)


@pytest.fixture
def stage(stage):
    stage.home = Installation("ops", release="gpu")
    for node in NODES:
        stage.node(node)
    return stage


def upgrade_mps(stage, successors):
    """Plays the DaemonSet, whose new pods get this status."""

    def replace(key, _):
        node = stage.api.objects["pods"][key]["spec"]["nodeName"]
        stage.api.delete("pods", key)
        add_pod(stage, "mps", node, "new", successors)

    stage.api.end_pod = replace
    notes = {"deprecated.daemonset.template.generation": "2"}
    stage.add("daemonsets", {"metadata": {"name": "gpu-mps", "annotations": notes}}, "ops")
    for number, name in enumerate(("old", "new")):
        revision = {"metadata": owned_by("mps", name, name), "revision": number}
        stage.add("controllerrevisions", revision, "ops")
    for node in NODES:
        add_pod(stage, "mps", node, "old")
    stage.run(60)


def test_an_mps_pod_waits_for_the_mps_claims_of_its_node_alone(stage):
    stage.lead()
    stage.running("share", make.mps(10))
    stage.running("whole")
    upgrade_mps(stage, READY)
    assert left(stage, "mps-old") == [stage.node_of("share")]
    stage.end("share")
    stage.run(5)
    assert left(stage, "mps-new") == NODES


def test_successors_that_never_work_cost_a_tenth_of_the_nodes(stage):
    stage.lead()
    upgrade_mps(stage, {"phase": "Pending"})
    assert len(left(stage, "mps-new")) == 2


@pytest.mark.parametrize(("cpu", "ends"), [("50m", True), ("60m", False)])
def test_an_old_plugin_makes_room_only_if_its_successor_would_then_fit(stage, cpu, ends):
    for node in NODES:
        add_pod(stage, "plugin", node, "old")
    add_pod(stage, "plugin", NODES[0], "new", NO_ROOM, cpu)
    add_pod(stage, "plugin", NODES[1], "new", {"phase": "Pending"})
    stage.lead(30)
    assert left(stage, "plugin-old") == NODES[ends:]
