"""`doctor` and `drain` beside NVIDIA's DRA driver, whose objects are made up after its chart."""

import json

from gpu_core import names
from tests.support import make, nics
from tests.support.hardware import add_node
from tests.support.pods import bound, end

DRIVER = names.COMPUTE_DOMAIN_DRIVER


def add_domain_node(api, name, labels=None):
    add_node(api, name, "t4:1", labels)
    listed = [nics.device(f"{kind}-0", type=kind, id=0) for kind in ("channel", "daemon")]
    api.create(nics.slice_of(name, listed, DRIVER))


def plugins(api, *programs):
    containers = [make.container(p, command=["bash", "-c"], args=[f"{p} -v 4"]) for p in programs]
    pods = make.deployment("nvidia", 0, containers=containers, nodeSelector={"none": "none"})
    del pods["spec"]["replicas"]
    pods["metadata"]["namespace"] = api.namespace
    api.run("kubectl", "apply", "-f-", stdin=json.dumps(pods | {"kind": "DaemonSet"}))


def findings(api):
    found = json.loads(api.attempt("kubectl", "gpu", "doctor", "-o=json").stdout)["findings"]
    return [(f["fatal"], f["node"], f["fix"]) for f in found if f["check"] == "NVIDIA's DRA driver"]


def test_doctor_accepts_nvidias_driver_only_without_its_gpu_plugin_and_webhook(api):
    add_domain_node(api, "a", {names.GFD_CLIQUE: "u.1"})
    plugins(api, "compute-domain-kubelet-plugin")
    assert "ok    NVIDIA's DRA driver" in api.gpu("doctor")
    add_domain_node(api, "b")
    plugins(api, "compute-domain-kubelet-plugin", "gpu-kubelet-plugin")
    hook = {
        "name": "gpu.nvidia.com",
        "clientConfig": {"service": {"namespace": api.namespace, "name": "absent"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "nvidia"}}
    api.add_for_test(head | {"kind": "ValidatingWebhookConfiguration", "webhooks": [hook]})
    found = findings(api)
    api.run("kubectl", "delete", "daemonset", "nvidia", "-n", api.namespace)
    assert found[:2] == [
        (True, "", "set resources.gpus.enabled=false in its chart"),
        (True, "", "set webhook.enabled=false in its chart"),
    ]
    assert [entry[:2] for entry in found[2:]] == [(False, "b")]


def test_maintenance_evicts_a_channels_pod_and_waits_for_the_imex_daemon(api):
    add_domain_node(api, "a")
    api.patch("gpunodes", "a/status", {"status": {"inMaintenance": True}})
    for kind in ("channel", "daemon"):
        rule = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == '{kind}'"
        api.add_for_test(make.device_class(kind, rule))
        pod = make.pod(kind, [kind], labels={"resource.nvidia.com/computeDomain": "uid"})
        owner = make.owner() | ({"kind": "DaemonSet"} if kind == "daemon" else {})
        pod["metadata"]["ownerReferences"] = [owner]
        api.create(make.template(kind, nics.alone(device_class=kind)), pod)
        bound(api, kind)
    assert "evicted" not in api.gpu("drain", "a")
    done = api.attempt("kubectl", "gpu", "drain", "a", "--maintenance", "--timeout=1s")
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode == 1
    assert f"pod {api.namespace}/channel evicted" in said
    assert f"blocked: pod {api.namespace}/daemon: its ComputeDomain has yet to leave" in said
    end(api, "channel", "daemon")
    assert "a is in maintenance" in api.gpu("drain", "a", "--maintenance")
