"""`doctor` knows each way in which an autoscaler or Kueue can fail GPU pods."""

from datetime import UTC, datetime

import pytest

from gpu_core.api import autoscaler
from gpu_core.api.budget import Standing, WaitingWorkload
from gpu_core.api.inventory import GpuNode
from gpu_core.k8s.objects import Node, Unparsed
from gpu_core.k8s.pod import PodSpec
from kubectl_gpu.commands.doctor import autoscalers, queues
from kubectl_gpu.commands.doctor.autoscalers import ClusterAutoscaler, Facts
from tests.controller.provisioning import cloud
from tests.support import make
from tests.support.hardware import add_node

NOW = datetime(2026, 1, 2, tzinfo=UTC)
CA, KARPENTER = "cluster-autoscaler", "karpenter"
AWS, GKE = {"k8s.amazonaws.com/accelerator": "l4"}, {"cloud.google.com/gke-accelerator": "l4"}
POOL = Unparsed.model_validate(cloud.recipe("karpenter-nodepool"))
PLUGIN = PodSpec(node_selector={"nvidia.com/gpu.present": "true"})


def node(labels):
    metadata = {"name": "n", "labels": labels, "creationTimestamp": "2026-01-01T00:00:00Z"}
    return Node.model_validate({"metadata": metadata})


def deployment(image, *args):
    item = make.deployment("any", 1, containers=[{"name": "c", "image": image, "args": list(args)}])
    return Unparsed.model_validate(item)


def running(*args, version="1.36.1"):
    image = f"registry.k8s.io/autoscaling/cluster-autoscaler:v{version}"
    return autoscalers.cluster_autoscaler_in([deployment("nginx"), deployment(image, *args)])


def waiting(reason):
    entry = {"pod": "p", "place": 1, "placeInTeam": 1, "since": "2026-01-01T00:00:00+00:00"}
    entry |= {"reason": reason, "newNode": f"news of {reason}"}
    return [Standing(waiting=(WaitingWorkload.model_validate(entry),))]


def problems(kind, values=None, **facts):
    """For the recipe of this autoscaler, with these changes."""
    settings = autoscaler.read(cloud.recipe(f"{kind}-values")["autoscaler"] | (values or {}))
    evidence = {"cluster_autoscaler": running()} if kind == CA else {"node_pools": [POOL]}
    facts = {"allocator": "controller", "plugin": PLUGIN} | evidence | facts
    return [(f.problem, f.fatal) for f in autoscalers.findings(Facts(settings, **facts), NOW)]


def shape_with(labels):
    return {"nodeShapes": {"s": cloud.values(CA)["nodeShapes"]["l4x4"] | {"labels": labels}}}


@pytest.mark.parametrize("kind", [CA, KARPENTER])
def test_the_recipes_pass(kind):
    assert problems(kind, standings=waiting("NodeComing")) == []


NEVER = POOL.model_copy(update={"spec": {"template": {"spec": {"expireAfter": "Never"}}}})
FOR_A_DEVICE_PLUGIN = Unparsed(
    spec={"resources": {"requests": {"nvidia.com/gpu": "1"}}}, status={"nodeName": "n"}
)
OURS = [GpuNode.model_validate({"metadata": {"name": "n"}})]
OFF = {"kind": "none", "consolidate": False}
SHAPES_NODE = node(cloud.values(CA)["nodeShapes"]["l4x4"]["labels"])


@pytest.mark.parametrize(
    ("kind", "values", "facts", "words", "fatal"),
    [
        (CA, {}, {"nodes": [node(AWS)]}, "as unready", True),
        (CA, OFF, {"nodes": [node(GKE)], "allocator": None}, "as unready", True),
        (
            CA,
            shape_with(AWS | PLUGIN.node_selector),
            {},
            "shape s: cluster-autoscaler counts",
            True,
        ),
        (
            CA,
            {},
            {"cluster_autoscaler": running("--allowed-scheduler-names", "a,b")},
            "scheduler",
            True,
        ),
        (
            CA,
            {},
            {"cluster_autoscaler": running("--expendable-pods-priority-cutoff=1")},
            "priority",
            True,
        ),
        (CA, OFF, {}, "a waiting GPU pod adds no node", False),
        (CA, OFF, {"allocator": "scheduler"}, "may not scale a GPU group from zero", False),
        (CA, {}, {"cluster_autoscaler": None}, "no sign", False),
        (CA, {}, {"cluster_autoscaler": None, "node_pools": [POOL]}, "karpenter runs here", True),
        (CA, {"nodeShapes": {}}, {}, "no shape is declared", False),
        (CA, {"consolidate": False}, {}, "removes no node", False),
        (CA, shape_with({"pool": "gpu"}), {}, "no label that would start the plugin", False),
        (CA, {}, {"nodes": [SHAPES_NODE]}, "the plugin has not started", True),
        (CA, {}, {"standings": waiting("NodeRefused")}, "news of NodeRefused", False),
        (CA, {}, {"standings": waiting("NodeRequested")}, "news of NodeRequested", False),
        (KARPENTER, {}, {"node_pools": [NEVER]}, "replaces no drifted node", False),
        (KARPENTER, OFF, {"allocator": "scheduler"}, "Karpenter adds no node", False),
        (
            KARPENTER,
            {},
            {"node_claims": [FOR_A_DEVICE_PLUGIN], "gpu_nodes": OURS},
            "waits for",
            False,
        ),
    ],
)
def test_each_trap_is_found(kind, values, facts, words, fatal):
    ((problem, is_fatal),) = problems(kind, values, **facts)
    assert (words in problem, is_fatal) == (True, fatal)


def test_what_only_looks_like_a_trap_passes():
    exempt = node(GKE | {"cloud.google.com/gke-gpu-dra-driver": "true"})
    flags = (
        "--allowed-scheduler-names=a,gpu-dra-placeholder",
        "--expendable-pods-priority-cutoff",
        "-5",
    )
    assert problems(CA, nodes=[exempt], cluster_autoscaler=running(*flags)) == []
    assert problems(KARPENTER, nodes=[node(AWS)]) == []
    assert (
        autoscalers.cluster_autoscaler_in([deployment("cluster-autoscaler-operator:v1.2")]) is None
    )


@pytest.mark.parametrize(
    ("found", "ignores"),
    [
        (running(version="1.34.2"), True),
        (running("--enable-dynamic-resource-allocation", "--v=4", version="1.34.2"), False),
        (running(version="1.35.0"), False),
        (ClusterAutoscaler(), False),
    ],
)
def test_with_the_scheduler_allocating_an_old_cluster_autoscaler_needs_a_flag(found, ignores):
    listed = problems(CA, OFF, allocator="scheduler", cluster_autoscaler=found)
    assert (("this cluster-autoscaler ignores claims", True) in listed) == ignores


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        (make.devices(), None),
        (make.devices(make.mps(10), device_class="nic"), None),
        (make.devices(make.mps(10)), "config"),
        (make.devices(cel="true"), "selectors"),
        (make.devices(allocationMode="All"), "allocationMode: All"),
        (
            {"requests": [{"name": "r", "firstAvailable": [make.exactly(name="a")]}]},
            "firstAvailable",
        ),
    ],
)
def test_templates_that_kueue_never_admits_are_found(devices, words):
    job, template = make.job("j", 1, templates=["t"]), make.template("t", devices)
    job["metadata"] |= {"namespace": "a", "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    job["spec"]["suspend"], template["metadata"]["namespace"] = True, "a"
    jobs, templates = [Unparsed.model_validate(job)], [Unparsed.model_validate(template)]
    found = [
        f.problem.rpartition(" has ")[2]
        for f in queues.findings(jobs, templates, [], {make.DRIVER})
    ]
    assert found == ([words] if words else [])


def test_kueues_own_way_to_ask_for_nodes_is_warned_of():
    check = Unparsed(spec={"controllerName": "kueue.x-k8s.io/provisioning-request"})
    (finding,) = queues.findings([], [], [check, Unparsed(spec={})], ())
    assert "cannot work out" in finding.problem


@pytest.mark.slow
def test_the_command_finds_an_autoscaler_by_its_deployment(api):
    add_node(api, "a", labels=AWS)
    assert "none  autoscaler: none was found" in api.gpu("doctor")
    api.create(
        make.deployment("ca", 0, containers=[{"name": "c", "image": "cluster-autoscaler:v1.36.1"}])
    )
    done = api.attempt("kubectl", "gpu", "doctor")
    assert (done.returncode, "FAIL  autoscaler" in done.stdout) == (1, True)
    assert "set autoscaler.kind=cluster-autoscaler" in done.stdout
