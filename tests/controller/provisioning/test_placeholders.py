"""Placeholders on a real API server: each autoscaler's rules for them, and the policy that confines them.

No registry has cluster-autoscaler, so where it is not at hand these are all that holds us to its rules.
"""

import contextlib
import copy
import json

import pytest

from gpu_core import names
from gpu_core.k8s import node_selection
from gpu_core.k8s.pod import Pod
from gpu_sandbox import driver
from tests.controller.provisioning import cloud
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node, inventory, serve

pytestmark = pytest.mark.slow
HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
JUDGED = f"{make.GROUP}/judged"


def named(chart, ending):
    return [part for part in chart if part["metadata"]["name"].endswith(ending)]


@pytest.fixture
def asking(api, request):
    """The chart's recipe for one autoscaler, until the test ends. Returns its shape's labels."""
    values = cloud.values(request.param)
    setting = f"autoscaler={json.dumps(values)}"
    chart = driver.render(api.sandbox, [setting])
    parts = named(chart, "-placeholder")
    cloud.apply(api, *parts, *named(chart, "-own-marks"))
    api.set_controller(setting)
    yield values["nodeShapes"]["l4x4"]["labels"]
    api.run("kubectl", "delete", "-f-", stdin="\n".join(map(json.dumps, parts)))
    cloud.apply(api, *named(driver.render(api.sandbox, []), "-own-marks"))
    # They belong to the chart's PriorityClass, so none outlives the value that asked for them.
    eventually(lambda: cloud.placeholders(api) == [])


def settled(api, count, check=lambda pod: True):
    def found():
        pods = cloud.placeholders(api)
        assert [bool(pod["status"].get("conditions") and check(pod)) for pod in pods] == [
            True
        ] * count
        return pods

    return eventually(found)


def fits(placeholder, labels):
    selectors = node_selection.selectors_of(Pod.model_validate(placeholder))
    return all(node_selection.selects(selector, "any", labels) for selector in selectors)


def terms(placeholder):
    affinity = placeholder["spec"]["affinity"]["nodeAffinity"]
    return affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]


def wait_on_a_full_node(api, labels):
    """One node is full, and eight more pods wait. Returns their two placeholders."""
    add_node(api, "full", "l4:4", labels | {ZONE: "a"})
    api.create(make.template("whole", make.devices()))
    spot = [{"key": "spot", "operator": "Exists"}]
    fields = {"cpu": "1500m", "nodeSelector": {ZONE: "a"}, "tolerations": spot}
    api.create(make.deployment("web", 12, templates=["whole"], **fields))
    return settled(api, 2)


def assert_common_rules(api, placeholders, labels):
    for pod in placeholders:
        spec, (condition,) = pod["spec"], pod["status"]["conditions"]
        (container,) = spec["containers"]
        # Only an unbound, ungated pod with this condition counts, and not one that awaits a preemption.
        assert [condition[key] for key in ("type", "status", "reason")] == [
            "PodScheduled",
            "False",
            "Unschedulable",
        ]
        assert not {"nodeName", "schedulingGates", "resourceClaims"} & spec.keys()
        assert "nominatedNodeName" not in pod["status"]
        assert spec["priority"] >= -10
        # An owner that controls it, or a DaemonSet or Node, would let its starting node be removed.
        (owner,) = pod["metadata"]["ownerReferences"]
        assert (owner["kind"], owner.get("controller")) == ("PriorityClass", None)
        # The sum of its four pods, and no GPU resource.
        assert container["resources"] == {"requests": {"cpu": "6"}}
        assert [port["hostPort"] for port in container["ports"]] == [61999]
        assert {"spot", "nvidia.com/gpu"} <= {t["key"] for t in spec["tolerations"]}
        assert fits(pod, labels | {ZONE: "a", HOSTNAME: "new"})
        assert not fits(pod, labels | {ZONE: "b", HOSTNAME: "new"})
        assert not fits(pod, {ZONE: "a", HOSTNAME: "new"})
        assert not fits(pod, api.get("nodes", "full")["metadata"]["labels"])


@pytest.mark.parametrize("asking", ["cluster-autoscaler"], indirect=True)
def test_placeholders_follow_cluster_autoscalers_rules(api, asking):
    api.add_for_test(make.priority_class("lowly", -100) | {"globalDefault": True})
    placeholders = wait_on_a_full_node(api, asking)
    assert_common_rules(api, placeholders, asking)
    # It imagines a new node as a copy of a live one, with all its labels but the host name.
    copied = api.get("nodes", "full")["metadata"]["labels"] | {HOSTNAME: "template"}
    assert all(fits(pod, copied) for pod in placeholders)

    # A starting node is not ruled out, or it would be bought again, and look unneeded.
    add_node(api, "new", [], asking | {ZONE: "a"})
    labels = api.get("nodes", "new")["metadata"]["labels"]
    eventually(lambda: "NodeComing" in api.gpu("queue"))
    assert all(fits(pod, labels) for pod in settled(api, 2))

    # Once it serves, one placeholder goes, and the other is replaced by one that rules it out.
    serve(api, "new", inventory("l4:4", "new"))
    (left,) = settled(api, 1, lambda pod: not fits(pod, labels))
    assert left["metadata"]["uid"] not in {pod["metadata"]["uid"] for pod in placeholders}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "refusal"}}
    subject = {key: left["metadata"][key] for key in ("name", "namespace", "uid")}
    event |= {"involvedObject": subject | {"kind": "Pod"}, "reason": "NotTriggerScaleUp"}
    api.create(event | {"message": "max node group size reached"}, namespace=api.sandbox.namespace)
    eventually(lambda: "max node group size reached" in " ".join(api.gpu("why", "-A").split()))


@pytest.mark.parametrize("asking", ["karpenter"], indirect=True)
def test_placeholders_follow_karpenters_rules_and_are_all_that_the_controller_may_make(api, asking):
    placeholders = wait_on_a_full_node(api, asking)
    assert_common_rules(api, placeholders, asking)
    (term,) = terms(placeholders[0])
    assert list(term) == ["matchExpressions"]
    assert [rule["key"] for rule in term["matchExpressions"]] == [ZONE, JUDGED]

    namespace = api.sandbox.namespace
    as_controller = ("kubectl", f"--kubeconfig={api.sandbox.folder}/tls/controller.kubeconfig")

    def refusal_of(*words, stdin=""):
        return api.attempt(*as_controller, *words, "--dry-run=server", stdin=stdin).stderr

    def refusal(where=namespace, container=None, **changes):
        spec = copy.deepcopy(placeholders[0]["spec"]) | changes
        spec["containers"][0] |= container or {}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}
        return refusal_of("create", "-n", where, "-f-", stdin=json.dumps(pod))

    eventually(lambda: "may make only placeholders" in refusal(nodeName="full"))
    assert "may make only placeholders" in refusal(schedulerName="default-scheduler")
    assert refusal() == ""
    assert refusal(container={"env": [{"name": "HTTP_PROXY", "value": "injected"}]}) == ""
    secret = {"name": "any", "key": "any"}
    assert "forbidden" in refusal(where=api.namespace)
    for changes in (
        {"automountServiceAccountToken": True},
        {"hostPID": True},
        {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]},
        {"container": {"securityContext": {"privileged": True}}},
        {"container": {"command": ["sh"]}},
        {"container": {"env": [{"name": "A", "valueFrom": {"secretKeyRef": secret}}]}},
    ):
        assert "a placeholder may have no token" in refusal(**changes)
    api.create(make.pod("other", schedulerName="nobody"), namespace=namespace)
    assert "may delete only placeholders" in refusal_of("delete", "pod", "other", "-n", namespace)
    api.delete("pods", "other", namespace)
    api.create(make.pod("borrower", claims=["any"], schedulerName="nobody"))
    assert not refusal_of("delete", "pod", "borrower", "-n", api.namespace)
    for change, is_refused in (
        ({"metadata": {"labels": {JUDGED: "again"}}}, False),
        ({"metadata": {"labels": {"other": "x"}}}, True),
        ({"metadata": {"labels": {ZONE: None}}}, True),
        ({"metadata": {"annotations": {"other": "x"}}}, True),
        ({"spec": {"unschedulable": True}}, True),
    ):
        path = "/api/v1/nodes/full?dryRun=All"
        user = f"system:serviceaccount:{namespace}:gpu-dra-driver-controller"
        assert ("may change nothing of a node" in patched_as(api, user, path, change)) == is_refused


def test_helm_test_accepts_no_nodes_only_where_a_shape_is_declared(api):
    def check():
        kubeconfig = f"--kubeconfig={api.sandbox.kubeconfig}"
        return api.attempt("gpu-dra-controller", "check-serving", kubeconfig)

    def note(values):
        patch = json.dumps({"metadata": {"annotations": {names.INSTALLED_WITH: values}}})
        api.run("kubectl", "patch", "deviceclass", make.DRIVER, "--type=merge", "-p", patch)

    assert "no node runs the plugin" in check().stderr
    before = api.get("deviceclasses", make.DRIVER)["metadata"]["annotations"][names.INSTALLED_WITH]
    note(json.dumps({"autoscaler": cloud.values("karpenter")}))
    done = check()
    note(before)
    assert (done.returncode, done.stdout) == (0, "0 GPUs on 0 nodes\n")


def patched_as(api, user, path, body):
    """The server's answer. kubectl would first read the object, which the controller may not."""
    headers = {"Content-Type": "application/merge-patch+json", "Impersonate-User": user}
    with contextlib.closing(api.connect()) as connection:
        connection.request("PATCH", path, json.dumps(body), headers)
        return connection.getresponse().read().decode()
