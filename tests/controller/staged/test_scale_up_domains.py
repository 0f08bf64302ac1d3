"""Nodes for a gang that has to stay together are bought within one domain."""

from tests.support import make
from tests.support.staged_cloud import TYPE, ZONE, StagedCloud, shape


def gang(life, size, label=ZONE, **recipe):
    life.add("job", replicas=size, notes={"gang-size": str(size), "topology": label}, **recipe)


def values_of(life, label=ZONE):
    nodes = life.api.objects["nodes"]
    running = life.pods("job", running=True).values()
    return [nodes[pod["spec"]["nodeName"]]["metadata"]["labels"][label] for pod in running]


def test_nodes_are_bought_in_the_zone_that_lacks_the_least(stage, life):
    cloud = StagedCloud(life, shape("t4x1"))
    cloud.removal_seconds = 3600
    cloud.add_serving("a0", "t4x1")
    for name in ("b0", "b1"):
        cloud.add_serving(name, "t4x1", **{ZONE: "b"})
    stage.lead()
    gang(life, 3)
    life.run(90, tick=1)
    assert (values_of(life), cloud.bought) == (["b"] * 3, ["t4x1"])


def test_a_zone_that_the_autoscaler_refuses_is_left_for_another(stage, life):
    cloud = StagedCloud(life, shape("t4x1"))
    cloud.removal_seconds, cloud.zones = 3600, ["b"]
    cloud.add_serving("a0", "t4x1")
    stage.bare_node("no-gpus", {ZONE: "b"}, "4")
    stage.lead()
    gang(life, 2)
    life.run(200, tick=1)
    assert (values_of(life), cloud.bought) == (["b"] * 2, ["t4x1"] * 2)


def test_a_replacements_node_is_bought_in_its_gangs_zone(stage, life):
    cloud = StagedCloud(life, shape("t4x1"))
    cloud.removal_seconds = 3600
    for name, zone in {"a0": "a", "b0": "b", "b1": "b"}.items():
        cloud.add_serving(name, "t4x1", **{ZONE: zone})
    stage.lead()
    gang(life, 2)
    life.run()
    life.kill_node("b0")
    life.run(90, tick=1)
    assert (values_of(life), cloud.bought) == (["b"] * 2, ["t4x1"])


def test_a_gang_for_one_host_buys_one_large_node(stage, life):
    cloud = StagedCloud(life, shape("t4x1", price=1), shape("t4x4", price=8))
    stage.lead()
    gang(life, 3, "kubernetes.io/hostname")
    life.run(90, tick=1)
    assert (values_of(life, TYPE), cloud.bought) == (["t4x4"] * 3, ["t4x4"])


def test_nothing_is_bought_for_a_label_that_no_node_is_known_to_have(stage, life):
    cloud = StagedCloud(life, shape("t4x4"))
    stage.lead()
    gang(life, 2, "example.com/rack")
    life.run(60, tick=1)
    assert cloud.bought == []
    assert "no node and no shape shows a domain" in life.condition("job")["message"]


def test_a_learnt_shape_is_asked_for_in_the_rack_of_its_nodes(stage, life):
    cloud = StagedCloud(life)
    cloud.add_serving("a0", "t4x1", rack="r1")
    stage.lead()
    gang(life, 2, "rack")
    life.run(10, tick=1)
    (asking,) = (p for p in cloud.placeholders() if not p["metadata"]["annotations"])
    required = asking["spec"]["affinity"]["nodeAffinity"]
    (term,) = required["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert {"key": "rack", "operator": "In", "values": ["r1"]} in term["matchExpressions"]


def test_each_exclusive_job_has_nodes_bought_in_a_zone_of_its_own(stage, life):
    cloud = StagedCloud(life, shape("t4x1"))
    cloud.removal_seconds = 3600
    for zone in cloud.zones:
        stage.bare_node(f"no-gpus-{zone}", {ZONE: zone}, "4")
    for job in ("one", "two"):
        labels = {f"{make.GROUP}/gang": "g", "jobset.sigs.k8s.io/job-key": job}
        life.add("job", replicas=2, labels=labels, notes={"gang-size": "4"})
    for key in life.pods():
        notes = {"alpha.jobset.sigs.k8s.io/exclusive-topology": ZONE}
        life.api.patch("pods", key, {"metadata": {"annotations": notes}})
    stage.lead()
    life.run(90, tick=1)
    assert (values_of(life), len(cloud.bought)) in [(list("aabb"), 4), (list("bbaa"), 4)]
