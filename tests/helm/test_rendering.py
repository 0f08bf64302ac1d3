import json
import subprocess

import pytest
from ruamel.yaml import YAML

from gpu_sandbox import programs, sources


def helm(*arguments):
    return subprocess.run(
        [programs.packaged() / "helm", *arguments], capture_output=True, text=True
    )


def render(*settings):
    done = helm(
        "template", "gpu", sources.CHART, "--kube-version=1.34.3", *(f"--set={s}" for s in settings)
    )
    assert done.returncode == 0, done.stderr
    return {
        (d["kind"], d["metadata"]["name"].removeprefix("gpu-gpu-dra-driver-")): d
        for d in YAML(typ="safe").load_all(done.stdout)
        if d
    }


def test_the_chart_lints():
    done = helm("lint", "--strict", "--kube-version=1.34.3", sources.CHART)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "setting", ["cgpu.policy=6", "driverroot=/x", "driverRoot=relative", "mps.shmSize=8GB"]
)
def test_the_schema_refuses_bad_values(setting):
    assert (
        "schema"
        in helm("template", sources.CHART, "--kube-version=1.34.3", f"--set={setting}").stderr
    )


def test_roots_and_policy_zero_reach_the_plugin():
    found = render(
        "kubeletRoot=/data/kubelet/",
        "driverRoot=/run/nvidia/driver",
        "cgpu.policy=0",
        "imagePullSecrets[0].name=key",
    )
    spec = found["DaemonSet", "plugin"]["spec"]["template"]["spec"]
    assert {
        "--kubelet-root=/data/kubelet",
        "--host-driver-root=/run/nvidia/driver",
        "--cgpu-policy=0",
    } <= set(spec["containers"][0]["args"])
    assert {"/data/kubelet/plugins_registry", "/run/nvidia/driver"} <= {
        v["hostPath"]["path"] for v in spec["volumes"]
    }
    assert spec["imagePullSecrets"] == [{"name": "key"}]


def test_by_default_node_pods_go_to_labelled_gpu_nodes_only():
    def affinity(*settings):
        return json.dumps(
            render(*settings)["DaemonSet", "mps"]["spec"]["template"]["spec"].get("affinity")
        )

    assert "nvidia.com/gpu.present" in affinity()
    assert affinity("node.nodeSelector.pool=gpu") == "null"


def test_cert_manager_replaces_the_charts_own_certificate():
    found = render("webhook.certManager.enabled=true")
    assert ("Secret", "webhook") not in found
    assert found["Certificate", "webhook"]["spec"]["issuerRef"] == {
        "name": found["Issuer", "webhook"]["metadata"]["name"]
    }
    assert "inject-ca-from" in json.dumps(
        found["MutatingWebhookConfiguration", "webhook"]["metadata"]
    )


def test_translation_everywhere_leaves_a_way_to_opt_out():
    hook = render("translate.everywhere=true")["MutatingWebhookConfiguration", "webhook"][
        "webhooks"
    ][1]
    assert [
        (rule["operator"], rule["values"]) for rule in hook["namespaceSelector"]["matchExpressions"]
    ] == [("NotIn", ["false"])]


def test_monitoring_objects_carry_the_shipped_rules_and_dashboard():
    found = render(
        "monitoring.podMonitor=true",
        "monitoring.rules=true",
        "monitoring.dashboard=true",
        "monitoring.labels.release=prom",
    )
    assert found["PodMonitor", "metrics"]["metadata"]["labels"]["release"] == "prom"
    assert found["PrometheusRule", "alerts"]["spec"] == YAML(typ="safe").load(
        sources.CHART / "files/alerts.yaml"
    )
    assert (
        found["ConfigMap", "dashboard"]["data"]["gpu-sharing.json"]
        == (sources.CHART / "files/dashboard.json").read_text()
    )


def test_with_the_scheduler_allocating_the_gate_and_the_one_allocator_policy_are_off():
    found = render("allocator=scheduler")
    assert ("ValidatingAdmissionPolicy", "one-allocator") not in found
    assert [
        hook["name"].partition(".")[0]
        for hook in found["MutatingWebhookConfiguration", "webhook"]["webhooks"]
    ] == ["rewrite", "translate"]


def test_an_extended_resource_name_needs_the_scheduler_to_allocate():
    setting = "extendedResourceName=nvidia.com/gpu"
    found = render("allocator=scheduler", setting)
    assert [
        found["DeviceClass", f"{kind}.nvidia.com"]["spec"].get("extendedResourceName")
        for kind in ("gpu", "mig")
    ] == ["nvidia.com/gpu", None]
    refused = helm("template", sources.CHART, "--kube-version=1.34.3", f"--set={setting}")
    assert "extendedResourceName needs allocator=scheduler" in refused.stderr


@pytest.mark.parametrize(("value", "surge"), [("true", "10%"), ("null", "10%"), ("false", 0)])
def test_the_plugin_surges_unless_told_not_to(value, surge):
    strategy = render(f"plugin.surge={value}")["DaemonSet", "plugin"]["spec"]["updateStrategy"]
    assert strategy["rollingUpdate"]["maxSurge"] == surge
