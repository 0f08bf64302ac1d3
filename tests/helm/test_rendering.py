import json
import subprocess

import pytest
from ruamel.yaml import YAML

from gpu_core import VERSION
from gpu_core.api import autoscaler
from gpu_core.api.devices import Device
from gpu_core.cel import compile_selector
from gpu_core.k8s import node_selection
from gpu_core.k8s.pod import PodSpec
from gpu_sandbox import programs, sources

RECIPES = sources.ROOT / "docs/values"
OPERATOR = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.deploy.client": "true"}
GKE = {
    "cloud.google.com/gke-accelerator": "nvidia-l4",
    "gke-no-default-nvidia-gpu-device-plugin": "true",
}
# Each recipe's GPU nodes, by the labels that their provider gives them, and their driver root.
GPU_NODES = [
    ("host", {"feature.node.kubernetes.io/pci-10de.present": "true"}, "/"),
    ("gpu-operator", OPERATOR, "/run/nvidia/driver"),
    ("gke", GKE, "/home/kubernetes/bin/nvidia"),
    ("eks", {"nvidia.com/gpu.present": "true"}, "/"),
    ("eks", {"k8s.amazonaws.com/accelerator": "nvidia-a10g"}, "/"),
    ("eks", {"karpenter.k8s.aws/instance-gpu-manufacturer": "nvidia"}, "/"),
    ("eks", {"eks.amazonaws.com/instance-gpu-manufacturer": "nvidia"}, "/"),
    ("aks", {"kubernetes.azure.com/accelerator": "nvidia"}, "/"),
]


def helm(*arguments):
    return subprocess.run(
        [programs.packaged() / "helm", *arguments], capture_output=True, text=True
    )


def render(*settings, recipe=None):
    values = [f"--set={setting}" for setting in settings]
    values += [f"--values={RECIPES}/{recipe}.yaml"] if recipe else []
    done = helm("template", "gpu", sources.CHART, "--kube-version=1.34.3", *values)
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
    assert {"/data/kubelet/plugins_registry", "/run/nvidia"} <= {
        v["hostPath"]["path"] for v in spec["volumes"] if "hostPath" in v
    }
    assert spec["imagePullSecrets"] == [{"name": "key"}]


def test_by_default_node_pods_go_to_labelled_gpu_nodes_only():
    def affinity(*settings):
        return json.dumps(
            render(*settings)["DaemonSet", "mps"]["spec"]["template"]["spec"].get("affinity")
        )

    assert "nvidia.com/gpu.present" in affinity()
    assert affinity("node.nodeSelector.pool=gpu") == "null"


def runs_on(daemon_set, labels):
    spec = PodSpec.model_validate(daemon_set["spec"]["template"]["spec"])
    required = spec.affinity.node_affinity.required
    by_affinity = required is None or node_selection.selects(required, "node", labels)
    return by_affinity and spec.node_selector.items() <= labels.items()


@pytest.mark.parametrize(("recipe", "labels", "root"), GPU_NODES)
def test_each_recipe_runs_on_its_gpu_nodes_and_finds_their_driver(recipe, labels, root):
    assert {file.stem for file in RECIPES.iterdir()} == {name for name, _, _ in GPU_NODES}
    found = render(recipe=recipe)
    for component in ("plugin", "mps"):
        daemon_set = found["DaemonSet", component]
        assert runs_on(daemon_set, labels)
        assert runs_on(render()["DaemonSet", component], labels)
        assert not runs_on(daemon_set, {"karpenter.k8s.aws/instance-gpu-manufacturer": "amd"})
        spec = daemon_set["spec"]["template"]["spec"]
        flags = dict(flag.split("=", 1) for flag in spec["containers"][0]["args"])
        (volume,) = (v["hostPath"]["path"] for v in spec["volumes"] if v["name"] == "driver-root")
        assert volume + flags["--driver-root"].removeprefix("/driver-root") == root
        assert flags["--host-driver-root"] == root
        # The Operator replaces the mount at its root, and only the parent folder shows that.
        assert (volume != root) == (recipe == "gpu-operator")


def test_no_probe_can_restart_the_mps_pod_once_it_runs():
    (container,) = render()["DaemonSet", "mps"]["spec"]["template"]["spec"]["containers"]
    assert "livenessProbe" not in container


def test_hard_limits_can_be_turned_off():
    def is_off(*settings):
        return "--hard-limits=false" in json.dumps(render(*settings)["DaemonSet", "plugin"])

    assert (is_off(), is_off("sharing.hardLimits=false")) == (False, True)


def test_cert_manager_replaces_the_charts_own_certificate():
    found = render("webhook.certManager.enabled=true")
    assert [name for kind, name in found if kind == "Secret"] == ["metrics"]
    assert "webhookconfigurations" not in json.dumps(found["ClusterRole", "controller"])
    assert found["Certificate", "webhook"]["spec"]["issuerRef"] == {
        "name": found["Issuer", "webhook"]["metadata"]["name"]
    }
    assert "inject-ca-from" in json.dumps(
        found["MutatingWebhookConfiguration", "webhook"]["metadata"]
    )


def hooks(*settings):
    found = render(*settings)
    every = (hook for item in found.values() for hook in item.get("webhooks", ()))
    return {hook["name"].partition(".")[0]: hook for hook in every}


def test_translation_everywhere_leaves_a_way_to_opt_out():
    rules = {
        name: [(r["operator"], r["values"]) for r in hook["namespaceSelector"]["matchExpressions"]]
        for name, hook in hooks("translate.everywhere=true").items()
        if "namespaceSelector" in hook
    }
    translating = ["translate", "translate-annotations", "late-translate"]
    translating += ["translated", "check-translation"]
    assert rules.pop("warn-untranslated") == [("In", ["false"])]
    assert rules == {name: [("NotIn", ["false"])] for name in translating}


@pytest.mark.parametrize(("allocator", "more"), [("controller", {"join"}), ("scheduler", set())])
def test_only_the_hooks_for_pods_that_would_go_wrong_without_them_fail_closed(allocator, more):
    found = hooks(f"allocator={allocator}")
    closed = {name for name, hook in found.items() if hook["failurePolicy"] == "Fail"}
    of_pods = {"annotation", "late-annotation", "translate-annotations", "served", "translated"}
    assert closed == {*of_pods, "queued-workload", *more}
    is_gang_closed = "gang-size" in found["served"]["matchConditions"][0]["expression"]
    assert is_gang_closed == (allocator == "controller")


def test_the_controller_may_fill_in_the_authority_of_every_configuration():
    found = render()
    names = {item["metadata"]["name"] for item in found.values() if "webhooks" in item}
    rules = found["ClusterRole", "controller"]["rules"]
    (rule,) = (rule for rule in rules if "mutatingwebhookconfigurations" in rule["resources"])
    assert (set(rule["resourceNames"]), len(names)) == (names, 3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sizes.8gi.parameters.count=1", "8gi"),
        ("sizes.small.description=x", "parameters"),
        ("sizes.small.parameters.memory=8Gi", "memory"),
        ("sharing.defaultStrategy=mps", "defaultStrategy"),
    ],
)
def test_a_size_or_a_strategy_that_could_not_work_is_refused(setting, message):
    done = helm("template", sources.CHART, "--kube-version=1.34.3", f"--set={setting}")
    assert (done.returncode, message in done.stderr) == (1, True)


SHAPE = "autoscaler.kind=karpenter,autoscaler.nodeShapes.a"
WHOLE_SHAPE = ",autoscaler.nodeShapes.a.".join(
    [
        f"{SHAPE}.labels.pool=gpu",
        *("gpus.count=4", "gpus.productName=NVIDIA L4", "gpus.memory=22Gi"),
        *("resources.cpu=7.5", "resources.memory=30Gi", "price=0.85"),
    ]
)


def test_the_controller_reads_the_autoscalers_values_as_they_are_set():
    (container,) = render(WHOLE_SHAPE)["Deployment", "controller"]["spec"]["template"]["spec"][
        "containers"
    ]
    flags = dict(flag.split("=", 1) for flag in container["args"])
    shape = autoscaler.read(json.loads(flags["--autoscaler"])).node_shapes["a"]
    assert (shape.price, shape.resources["cpu"], shape.gpus.memory) == (0.85, "7.5", 22 * 2**30)


@pytest.mark.parametrize("setting", ["autoscaler.kind=none", "autoscaler=null"])
def test_without_an_autoscaler_the_controller_may_make_no_pod(setting):
    assert [key for key in render(setting) if key[1] == "placeholder"] == []


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("autoscaler.kind=Karpenter", "kind"),
        ("autoscaler.consolidate=true", "needs autoscaler.kind"),
        ("autoscaler.kind=karpenter,allocator=scheduler", "needs allocator=controller"),
        (f"{SHAPE}.labels.pool=gpu", "gpus"),
        (f"{WHOLE_SHAPE},{SHAPE}.gpus.memory=24GB", "memory"),
        (f"{WHOLE_SHAPE},{SHAPE}.resources.memory=30", "memory"),
        (f"{WHOLE_SHAPE},{SHAPE}.resources.cpu=0", "cpu"),
        (f"{WHOLE_SHAPE},{SHAPE}.price=$4", "price"),
        (f"{WHOLE_SHAPE},{SHAPE}.labels.present=true", "present"),
    ],
)
def test_autoscaler_values_that_could_not_work_are_refused(setting, message):
    done = helm("template", sources.CHART, "--kube-version=1.34.3", f"--set={setting}")
    assert (done.returncode, message in done.stderr) == (1, True)


@pytest.mark.parametrize(("allocator", "passes"), [("scheduler", True), ("controller", False)])
def test_a_device_that_an_autoscaler_makes_up_matches_only_if_the_scheduler_allocates(
    allocator, passes
):
    selectors = render(f"allocator={allocator}")["DeviceClass", "gpu.nvidia.com"]["spec"][
        "selectors"
    ]

    def matches(**attributes):
        device = Device("d", {"type": "gpu", **attributes}, {})
        return all(
            compile_selector(s["cel"]["expression"]).verdict(device) is True for s in selectors
        )

    assert (matches(), matches(allocator="scheduler"), matches(allocator="controller")) == (
        passes,
        True,
        False,
    )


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


def test_with_the_scheduler_allocating_claims_are_rewritten_and_the_one_allocator_policy_is_off():
    assert ("ValidatingAdmissionPolicy", "one-allocator") not in render("allocator=scheduler")
    assert hooks("allocator=scheduler").keys() ^ hooks().keys() == {"rewrite", "join", "allocation"}


def test_an_extended_resource_name_needs_the_scheduler_to_allocate():
    setting = "extendedResourceName=nvidia.com/gpu"
    found = render("allocator=scheduler", setting)
    assert [
        found["DeviceClass", f"{kind}.nvidia.com"]["spec"].get("extendedResourceName")
        for kind in ("gpu", "mig")
    ] == ["nvidia.com/gpu", None]
    refused = helm("template", sources.CHART, "--kube-version=1.34.3", f"--set={setting}")
    assert "extendedResourceName needs allocator=scheduler" in refused.stderr


def test_a_size_that_suspends_says_so_on_its_class_and_needs_the_controller():
    settings = "sizes.notebook.suspend=true,sizes.notebook.parameters.count=1"
    annotations = render(settings)["DeviceClass", "notebook"]["metadata"]["annotations"]
    assert annotations["gpu.resource.nvidia.com/suspend"] == "true"
    flag = f"--set=allocator=scheduler,{settings}"
    refused = helm("template", sources.CHART, "--kube-version=1.34.3", flag)
    assert "sizes.notebook.suspend needs allocator=controller" in refused.stderr


@pytest.mark.parametrize("value", ["movableByDefault", "keepCpuForGpus"])
def test_moves_and_keeping_cpu_need_the_controller_to_allocate(value):
    settings = f"--set=allocator=scheduler,scheduling.{value}=true"
    refused = helm("template", sources.CHART, "--kube-version=1.34.3", settings)
    assert f"scheduling.{value} needs allocator=controller" in refused.stderr


@pytest.mark.parametrize(("settings", "surge"), [([], "10%"), (["plugin.surge=false"], 0)])
def test_the_plugin_surges_unless_told_not_to(settings, surge):
    strategy = render(*settings)["DaemonSet", "plugin"]["spec"]["updateStrategy"]
    assert strategy["rollingUpdate"]["maxSurge"] == surge


def pod_of(found, kind, component):
    return found[kind, component]["spec"]["template"]["spec"]


def test_two_renderings_are_the_same_bytes():
    words = ("template", sources.CHART, "--kube-version=1.34.3", "--set=monitoring.podMonitor=true")
    assert helm(*words).stdout == helm(*words).stdout != ""


def test_the_image_has_the_releases_number_which_the_changelog_leads_with():
    (container,) = pod_of(render(), "DaemonSet", "plugin")["containers"]
    assert container["image"] == f"gpu-dra-driver:{VERSION}"
    changes = (sources.ROOT / "CHANGELOG.md").read_text().splitlines()
    assert next(line for line in changes if line.startswith("## ")) == f"## {VERSION}"


def test_the_enforcer_of_aks_is_told_to_leave_the_hooks_alone():
    found = render()
    for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
        notes = found[kind, "webhook"]["metadata"]["annotations"]
        assert notes["admissions.enforcer/disabled"] == "true"


def test_on_gke_outsiders_get_no_role_and_the_webhook_has_a_port_that_is_open():
    found = render(recipe="gke")
    assert "system:authenticated" in json.dumps(list(render().values()))
    assert "system:authenticated" not in json.dumps(list(found.values()))
    assert found["Service", "webhook"]["spec"]["ports"][0]["targetPort"] == 10250
    (container,) = pod_of(found, "Deployment", "controller")["containers"]
    assert "--webhook-address=:10250" in container["args"]


def test_no_pod_that_starts_beside_an_old_one_may_preempt():
    found = render()
    own = found["PriorityClass", "driver"]
    assert own["preemptionPolicy"] == "Never"
    for workload in (("DaemonSet", "plugin"), ("Deployment", "controller")):
        assert pod_of(found, *workload)["priorityClassName"] == own["metadata"]["name"]
    alone = pod_of(render("plugin.surge=false"), "DaemonSet", "plugin")
    assert alone["priorityClassName"] == "system-node-critical"


def test_the_pod_monitor_sends_the_token_that_the_pods_ask_for():
    found = render("monitoring.podMonitor=true")
    (endpoint,) = found["PodMonitor", "metrics"]["spec"]["podMetricsEndpoints"]
    sent = endpoint["authorization"]["credentials"]
    assert sent["name"] == found["Secret", "metrics"]["metadata"]["name"]
    for workload in (("DaemonSet", "plugin"), ("Deployment", "controller")):
        spec = pod_of(found, *workload)
        (container,) = spec["containers"]
        volume = next(
            v for v in spec["volumes"] if v.get("secret", {}).get("secretName") == sent["name"]
        )
        (folder,) = (
            m["mountPath"] for m in container["volumeMounts"] if m["name"] == volume["name"]
        )
        assert f"--metrics-token-file={folder}/{sent['key']}" in container["args"]


@pytest.mark.parametrize(
    "missing",
    ["rbac", "health.contextMarginMib", "webhook.port", "plugin.surge", "sharing.hardLimits"],
)
def test_values_that_lack_one_of_the_charts_defaults_are_refused_by_its_name(missing):
    done = helm("template", sources.CHART, "--kube-version=1.34.3", f"--set={missing}=null")
    assert f"missing property '{missing.rpartition('.')[2]}'" in done.stderr


@pytest.mark.parametrize(("value", "flag"), [(None, "120"), ("0", "0"), ("null", "never")])
def test_healing_is_off_only_for_null(value, flag):
    setting = [f"--set=health.evictAfterSeconds={value}"] if value else []
    done = helm("template", sources.CHART, "--kube-version=1.34.3", *setting)
    assert done.stdout.count(f"--heal-after-seconds={flag}\n") == 2, done.stderr
