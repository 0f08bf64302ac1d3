"""The chart's own pods and RBAC, under an odd release name, namespace and name override."""

import base64
import json
import re
import shutil
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

from controller.admission import renewal
from gpu_sandbox import driver_image, faults, real_node, sources
from tests.controller.provisioning import cloud
from tests.kubectl_gpu.test_bundle import unpacked
from tests.support import checker, console, examples, grace_periods, make
from tests.support.cluster import Cluster, eventually, need_real_kubelet
from tests.support.rest import ApiError

# The first may build an image.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.each_release,
    pytest.mark.minutes(6),
]
RELEASE, NAMESPACE = "odd.release", "gpu-ops"
# As GKE has it: outside kube-system, critical pods need a quota that covers them.
CRITICAL = {
    "scopeName": "PriorityClass",
    "operator": "In",
    "values": ["system-node-critical", "system-cluster-critical"],
}
QUOTA_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [
        {
            "name": "ResourceQuota",
            "configuration": {
                "apiVersion": "apiserver.config.k8s.io/v1",
                "kind": "ResourceQuotaConfiguration",
                "limitedResources": [{"resource": "pods", "matchScopes": [CRITICAL]}],
            },
        }
    ],
}
PREFIX = "odd-release-shares"
GKE = {
    "cloud.google.com/gke-gpu-sharing-strategy": "time-sharing",
    "cloud.google.com/gke-max-shared-clients-per-gpu": "4",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    need_real_kubelet()
    settings = [
        "cgpu.mixStrategies=true",
        "nameOverride=shares",
        "controller.tolerations[0].operator=Exists",
    ]
    admission = tmp_path_factory.mktemp("admission") / "config.json"
    admission.write_text(json.dumps(QUOTA_ADMISSION))
    options = {
        "api_server_flags": [f"--admission-control-config-file={admission}"],
        "driver": "615.21.04",
        "gpus": examples.GPUS,
        "cgpu_policy": 2,
        "settings": settings,
        "release": RELEASE,
        "namespace": NAMESPACE,
    }
    with Cluster.up(tmp_path_factory.mktemp("helm"), helm=True, stock=True, **options) as cluster:
        yield cluster


@pytest.fixture
def cluster(installed):
    with installed.test():
        yield installed
    for pod in installed.list("pods", NAMESPACE):
        log = installed.attempt("kubectl", "logs", "-n", NAMESPACE, pod["metadata"]["name"]).stdout
        assert "forbidden: user" not in log.lower()


def helm(cluster, verb, *words):
    return cluster.attempt("helm", verb, RELEASE, *words, f"--namespace={NAMESPACE}")


def pods_of(cluster, component):
    return cluster.list("pods", NAMESPACE, f"labelSelector=app.kubernetes.io/component={component}")


def findings(cluster):
    found = json.loads(cluster.attempt("kubectl", "gpu", "doctor", "-o=json").stdout)["findings"]
    return {finding["check"]: finding for finding in found}


def secret(cluster, name):
    data = cluster.get("secrets", f"{PREFIX}-{name}", NAMESPACE)["data"]
    return {key: base64.b64decode(text).decode() for key, text in data.items()}


def test_helm_test_passes(cluster):
    done = helm(cluster, "test", "--logs")
    assert (done.returncode, "4 GPUs on 1 nodes" in done.stdout) == (0, True), done
    assert "the API server reaches the webhook" in done.stdout
    assert not {"webhook", "usage", "MPS", "room for plugins"} & findings(cluster).keys()


def test_the_chart_has_the_quota_without_which_this_server_refuses_critical_pods(cluster):
    with pytest.raises(ApiError, match="insufficient quota to match these scopes"):
        cluster.create(make.pod("critical", priorityClassName="system-node-critical"))
    assert pods_of(cluster, "mps")[0]["spec"]["priorityClassName"] == "system-node-critical"


def test_the_plugins_pod_may_kill_a_container_that_was_deleted_by_force(cluster):
    grace_periods.check_that_cutting_it_ends_the_pod(cluster, grace=0)


def selftest(cluster, *words):
    done = cluster.attempt("kubectl", "gpu", "selftest", "-n", cluster.namespace, "-o=json", *words)
    assert done.stdout, done.stderr
    return done.returncode, {row["strategy"]: row for row in json.loads(done.stdout)["items"]}


def test_the_selftest_passes_through_real_claims(cluster):
    (index,) = (gpu["index"] for gpu in cluster.inventory()["gpus"] if "H100" in gpu["productName"])
    code, rows = selftest(cluster, f"node-1/{index}")
    assert (code, {name: (row["outcome"], row["note"]) for name, row in rows.items()}) == (
        0,
        {
            "whole GPU": ("ok", ""),
            "time slicing": ("ok", ""),
            "time slicing, hard": ("ok", "hard memory limit per container"),
            "MPS": ("ok", "hard memory limit per container"),
            "cGPU": ("ok", "kernel"),
            "MIG 1g.10gb": ("ok", "hardware"),
            "suspend and resume": ("ok", "the memory was freed, and came back whole"),
        },
    )
    eventually(lambda: not cluster.list("resourceclaims") + cluster.list("pods"))


@pytest.mark.nightly
def test_the_selftest_fails_where_limits_are_planted_wrong(cluster):
    (index,) = (gpu["index"] for gpu in cluster.inventory()["gpus"] if "L4" in gpu["productName"])
    for fault in ("cgpu-limit-ignored", "cgroup-limit-ignored"):
        cluster.machine().set_fault(fault)
    try:
        code, rows = selftest(cluster, f"node-1/{index}")
    finally:
        faults.inject(cluster.sandbox, "node-1", 0, "repair", "")
    failed = {name for name, row in rows.items() if "more than its" in row["note"]}
    assert (code, failed) == (1, {"time slicing, hard", "MPS", "cGPU"})


@pytest.mark.parametrize("name", examples.NAMES)
def test_example_runs(cluster, name):
    examples.run(cluster, name)


def test_the_founding_manifest_runs_with_its_limits(cluster):
    examples.founding_manifest(cluster)


def test_pods_written_for_nos_and_ack_run(cluster):
    cluster.translating()
    cluster.create(
        make.pod(
            "nos-mps",
            limits={"nvidia.com/gpu-10gb": 1},
            hostIPC=True,
            securityContext={"runAsUser": 1000},
        ),
        make.pod("nos-mig", limits={"nvidia.com/mig-1g.10gb": 1}),
        make.pod("ack", limits={"aliyun.com/gpu-mem": 3}),
    )
    assert cluster.seen_by("nos-mps")[0]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=10240M"
    assert cluster.seen_by("nos-mig")[1][1].split()[1] == "1g.10gb"
    assert cluster.seen_by("ack")[0]["ALIYUN_COM_GPU_MEM_CONTAINER"] == "3"
    assert "test-" in cluster.gpu("top")


def test_four_pods_written_for_gke_share_one_l4(cluster):
    cluster.translating()
    cluster.patch("nodes", "node-1", {"metadata": {"labels": GKE}})
    cluster.create(make.deployment("gke", 4, limits={"nvidia.com/gpu": 1}, nodeSelector=GKE))
    (line,) = {cluster.seen_by(pod["metadata"]["name"])[1][0] for pod in cluster.all_running(4)}
    assert "NVIDIA L4" in line


def test_a_typed_pod_runs_on_a_tainted_node_as_do_the_drivers_own_pods(cluster):
    taint = {"key": "accelerator", "value": "nvidia-l4", "effect": "NoSchedule"}
    cluster.patch("nodes", "node-1", {"spec": {"taints": [taint]}})
    for component in ("mps", "plugin"):
        faults.restart(cluster.sandbox, component, "node-1")
    cluster.start("typed", {"gpuType": "nvidia-l4"} | make.mps(10))
    assert "NVIDIA L4" in cluster.seen_by("typed")[1][0]


# It comes before the upgrades, which leave a log level at which a healthy plugin logs nothing.
def test_the_console_and_the_bundle_work_with_the_charts_own_roles(cluster, tmp_path, request):
    other, sandbox = cluster.new_namespace(), cluster.sandbox
    cluster.start("secret-project", make.mps(10) | make.on_index(0), other)
    cluster.start("mine", make.mps(25, "4Gi") | make.on_index(1))
    cluster.running("secret-project", other)
    pid = cluster.machine().add_process(1, 1024, cluster.running("mine")["metadata"]["uid"], 30)
    request.addfinalizer(lambda: cluster.machine().end_process(pid))
    tenant, program = cluster.tenant_kubeconfig(), Path(sys.executable).with_name("kubectl-gpu")
    with console.chromium(sandbox) as chromium:
        for kubeconfig in (sandbox.kubeconfig, tenant):
            command = console.within(sandbox, program, "ui", f"--kubeconfig={kubeconfig}")
            with console.serving(*command) as address, console.opened(chromium, address) as page:
                assert ("secret-project" in page.content()) == (kubeconfig != tenant)
                page.get_by_label("Fits").fill("500Gi")
                expect(page.locator("main")).to_contain_text("ith room for 500Gi")
                page.goto(f"{address}?pod={cluster.namespace}/mine")
                expect(page.locator("main")).to_contain_text(re.compile(r"Memory in use\s*1Gi"))
    assert re.search(r"/mine +node-1/1 +1Gi/4Gi", cluster.gpu("top", f"--kubeconfig={tenant}"))
    cluster.attempt("kubectl", "gpu", "doctor", f"--bundle={tmp_path}/bundle")
    files = unpacked(tmp_path / "bundle")
    logs = {name.split("/")[1] for name, text in files.items() if name.startswith("logs/") and text}
    assert {p["metadata"]["name"] for p in pods_of(cluster, "plugin")} < logs
    assert (files["missing.txt"], "--kubelet-root" in files["driver-daemonsets.json"]) == ("", True)
    secrets = [
        secret(cluster, "metrics")["token"],
        cluster.inventory()["usageToken"],
        "PRIVATE KEY",
    ]
    assert not [name for name, text in files.items() if any(found in text for found in secrets)]


def test_a_broad_class_is_served(cluster):
    cluster.create(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "DeviceClass",
            "metadata": {"name": "all"},
            "spec": {},
        }
    )
    for name in "abcd":
        cluster.start(name, request={"device_class": "all"})
    assert len({cluster.seen_by(name)[1][0] for name in "abcd"}) == 4
    cluster.start("fifth", request={"device_class": "all"})
    cluster.waiting("fifth", "NoRoom")


def test_a_plugin_can_write_only_its_own_nodes_objects(cluster):
    token = cluster.shell(
        pods_of(cluster, "plugin")[0]["metadata"]["name"],
        "cat /var/run/secrets/*/*/token",
        NAMESPACE,
    )

    def create_as_plugin(item):
        return cluster.attempt(
            "kubectl",
            f"--token={token}",
            "create",
            "--dry-run=server",
            "--validate=false",
            "-f-",
            stdin=json.dumps(item),
        )

    def slice_on(node):
        spec = {
            "driver": make.DRIVER,
            "nodeName": node,
            "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
        }
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": "probe"},
            "spec": spec,
        }

    assert create_as_plugin(slice_on("node-1")).returncode == 0
    for item in (
        slice_on("node-2"),
        {"apiVersion": make.API, "kind": "GpuNode", "metadata": {"name": "node-2"}},
    ):
        assert "only its own node's objects" in create_as_plugin(item).stderr


def leader_pid(cluster):
    holder = cluster.get("leases", "gpu-dra-controller", NAMESPACE)["spec"][
        "holderIdentity"
    ].partition("_")[0]
    script = (
        'for p in /proc/[0-9]*; do grep -qsa "HOSTNAME=$0" $p/environ && grep -qsa gpu-dra '
        "$p/cmdline && basename $p; done; true"
    )
    return int(cluster.run("sh", "-c", script, holder))


@pytest.mark.parametrize("how", ["KILL", pytest.param("STOP", marks=pytest.mark.nightly)])
def test_a_burst_survives_the_leader_being_killed_or_frozen(cluster, how):
    pid = leader_pid(cluster)
    with checker.Watcher(cluster) as watcher:
        cluster.create(
            make.template("gpu", make.devices(make.mps(25))),
            make.deployment("burst", 20, templates=["gpu"]),
        )
        eventually(lambda: watcher.allocations)
        cluster.run("sh", "-c", f"kill -{how} {pid}")
        cluster.patch("deployments", "burst", {"spec": {"replicas": 22}})
        eventually(
            lambda: sum(p["status"]["phase"] == "Running" for p in cluster.list("pods")) == 16, 150
        )
        eventually(lambda: leader_pid(cluster) != pid, 90)
        cluster.attempt("sh", "-c", f"kill -CONT {pid}")
        eventually(
            lambda: (
                sum(
                    cluster.condition(p["metadata"]["name"]).get("status") == "False"
                    for p in cluster.list("pods")
                )
                == 6
            ),
            90,
        )
    assert watcher.faults == []
    cluster.run(
        "kubectl",
        "wait",
        "--for=condition=Ready",
        "-n",
        NAMESPACE,
        "pod",
        "-l=app.kubernetes.io/component=controller",
    )


def test_with_the_webhook_down_ordinary_pods_and_claim_pods_still_start(cluster):
    def point_at(port):
        kinds = "mutatingwebhookconfiguration,validatingwebhookconfiguration"
        for stored in json.loads(cluster.run("kubectl", "get", kinds, "-o=json"))["items"]:
            steps = [
                {"op": "replace", "path": f"/webhooks/{n}/clientConfig/service/port", "value": port}
                for n in range(len(stored["webhooks"]))
            ]
            named = (stored["kind"], stored["metadata"]["name"])
            cluster.run("kubectl", "patch", *named, "--type=json", "-p", json.dumps(steps))

    point_at(444)
    try:
        dry_run = cluster.path("pods") + "?dryRun=All"
        eventually(
            lambda: (
                "schedulingGates" not in cluster.call("POST", dry_run, make.pod("p", ["t"]))["spec"]
            )
        )
        with pytest.raises(cluster.Error, match="failed calling webhook"):
            cluster.create(make.asking(make.pod("asking"), "8Gi"))
        assert "webhook.port" in findings(cluster)["webhook"]["fix"]
        done = helm(cluster, "test", "--filter", f"name={PREFIX}-check-webhook")
        assert (done.returncode, "does not reach the webhook" in done.stdout + done.stderr) == (
            1,
            True,
        )
        cluster.create(make.pod("ordinary"))
        cluster.start("claiming", make.mps(10))
        cluster.all_running(2)
    finally:
        point_at(443)


@pytest.mark.nightly
def test_upgrade_and_rollback_restart_no_workload_or_daemon_and_crds_follow(cluster, tmp_path):
    specs = {
        "mps": make.mps(50),
        "mig": make.mig("1g.10gb"),
        "seat": make.seats(2, "Long"),
        "cgpu": make.cgpu("4Gi"),
    }
    for name, spec in specs.items():
        cluster.start(name, spec)
    cluster.all_running(4)

    def untouched():
        pods = [
            p["status"]["containerStatuses"] for p in cluster.list("pods") + pods_of(cluster, "mps")
        ]
        secrets = [secret(cluster, name) for name in ("certificate", "metrics")]
        selectors = [d["spec"]["selector"] for d in cluster.list("daemonsets", NAMESPACE)]
        return [s[0]["containerID"] for s in pods], cluster.machine().gpus(), secrets, selectors

    before, plugin = untouched(), pods_of(cluster, "plugin")[0]["metadata"]["name"]
    chart = shutil.copytree(sources.CHART, tmp_path / "chart")
    crd = chart / "files/crds/gpunodes.yaml"
    field = "              cordonedGpus:\n"
    crd.write_text(
        crd.read_text().replace(field, f"              addedLater: {{type: string}}\n{field}")
    )
    real_node.ctr(cluster.sandbox, "images", "tag", driver_image.NAME, f"{driver_image.NAME}-next")
    done = helm(
        cluster,
        "upgrade",
        chart,
        "--reuse-values",
        "--set=image.tag=sandbox-next,logLevel=debug",
        "--wait",
    )
    assert done.returncode == 0, done.stderr
    eventually(
        lambda: [p["metadata"]["name"] for p in pods_of(cluster, "plugin")] not in ([], [plugin])
    )
    eventually(
        lambda: (
            "addedLater"
            in cluster.patch("gpunodes", "node-1", {"spec": {"addedLater": "x"}}).get("spec", {})
        )
    )
    assert untouched() == before
    done = helm(cluster, "rollback", "--wait")
    assert (done.returncode, untouched()) == (0, before), done.stderr
    assert before[3][0] != before[3][1]


def test_a_change_to_the_mps_pod_ends_at_once_and_waits_for_its_clients(cluster):
    def shm_sizes():
        pods = [pod for pod in pods_of(cluster, "mps") if pod["status"]["phase"] == "Running"]
        return [pod["spec"]["containers"][0]["args"][-1] for pod in pods]

    cluster.start("client", make.mps(10))
    cluster.running("client")
    daemons = cluster.machine().mps_daemon_pids()
    words = ("--reuse-values", "--set=mps.shmSize=2Gi", "--wait", "--timeout=90s")
    done = helm(cluster, "upgrade", sources.CHART, *words)
    assert done.returncode == 0, done.stderr
    assert findings(cluster)["MPS"]["node"] == "node-1"
    assert (shm_sizes(), cluster.machine().mps_daemon_pids()) == (["--shm-size=50%"], daemons)
    cluster.remove("client")
    eventually(lambda: shm_sizes() == ["--shm-size=2Gi"])
    eventually(lambda: "MPS" not in findings(cluster))  # its supervisor has yet to start
    cluster.start("next", make.mps(10))
    cluster.running("next")
    assert str(2 * 2**20) in cluster.shell("next", "df -k /dev/shm")


def test_an_upgrade_on_a_full_node_ends_and_preempts_nothing(cluster):
    def millicores(text):
        return int(text[:-1]) if text.endswith("m") else 1000 * int(text)

    free = millicores(cluster.get("nodes", "node-1")["status"]["allocatable"]["cpu"])
    for pod in cluster.list("pods", "", "fieldSelector=status.phase=Running"):
        for container in pod["spec"]["containers"]:
            free -= millicores(container["resources"].get("requests", {}).get("cpu", "0"))
    filler = make.pod("filler")
    filler["spec"]["containers"][0]["resources"] = {"requests": {"cpu": f"{free}m"}}
    cluster.create(filler)
    before = cluster.running("filler")["status"]["containerStatuses"]
    (old,) = pods_of(cluster, "plugin")
    words = ("--reuse-values", "--set=logLevel=warning", "--wait", "--timeout=3m")
    done = helm(cluster, "upgrade", sources.CHART, *words)
    assert done.returncode == 0, done.stderr
    assert "no room" in cluster.event(old["metadata"]["name"], "Replaced", NAMESPACE)
    filler = cluster.get("pods", "filler")
    assert filler["status"]["containerStatuses"] == before
    assert "deletionTimestamp" not in filler["metadata"]


def test_a_tenants_pod_learns_no_names_from_the_drivers_ports_and_a_scraper_does(cluster):
    def fetched(component, path, token="guess"):
        """By the tenant's pod, from each of these pods."""
        script = ""
        for pod in pods_of(cluster, component):
            address = f"http://{pod['status']['podIP']}:8080{path}"
            script += f"wget -qO- --header 'Authorization: Bearer {token}' '{address}' 2>&1; "
        return cluster.shell("snoop", script + "true")

    other = cluster.new_namespace()
    cluster.start("secret-project", make.mps(10), other)
    cluster.create(make.pod("snoop"))
    cluster.running("secret-project", other)
    cluster.running("snoop")
    token = secret(cluster, "metrics")["token"]
    for component in ("controller", "plugin"):
        eventually(lambda c=component: "secret-project" in fetched(c, "/metrics", token), 120)
    assert "secret-project" in cluster.gpu("top")
    for where in (
        ("controller", "/metrics"),
        ("plugin", "/metrics"),
        ("plugin", "/usage"),
        ("plugin", "/usage?token="),
    ):
        assert all("401 Unauthorized" in line for line in fetched(*where).splitlines() or [""])


def test_a_certificate_that_nears_its_end_is_renewed_with_no_pod_refused(cluster):
    def is_served():
        pod = make.asking(make.pod("asking"), "8Gi")
        return cluster.call("POST", cluster.path("pods") + "?dryRun=All", pod)["spec"][
            "resourceClaims"
        ]

    def store(data):
        encoded = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
        cluster.patch("secrets", f"{PREFIX}-certificate", {"data": encoded}, NAMESPACE)

    def bundles():
        kinds = "mutatingwebhookconfiguration,validatingwebhookconfiguration"
        listed = json.loads(cluster.run("kubectl", "get", kinds, "-o=json"))
        hooks = (hook for item in listed["items"] for hook in item["webhooks"])
        return {base64.b64decode(hook["clientConfig"]["caBundle"]).decode() for hook in hooks}

    def served():
        names = (pod["metadata"]["name"] for pod in pods_of(cluster, "controller"))
        return {cluster.shell(name, "cat /tls/tls.crt", NAMESPACE) for name in names}

    # As if the successor had been made long ago, so that it takes over and is at once due itself.
    host, long_ago = f"{PREFIX}-webhook.{NAMESPACE}.svc", datetime.now(UTC) - timedelta(days=300)
    aged = renewal.renewed({}, host, long_ago)
    bundle = secret(cluster, "certificate")["ca.crt"] + aged["ca.crt"]
    store({"ca.crt": bundle})
    eventually(lambda: bundles() == {bundle})
    store({"next.crt": aged["tls.crt"], "next.key": aged["tls.key"]})
    for _ in range(200):
        assert is_served()
        successor = secret(cluster, "certificate").get("next.crt", aged["tls.crt"])
        if served() == {aged["tls.crt"]} != {successor} and bundles() == {bundle + successor}:
            return
    pytest.fail("the certificate was not renewed")


def test_the_controller_cannot_turn_its_webhook_on_other_objects(cluster):
    steps = [{"op": "replace", "path": "/webhooks/0/rules/0/resources", "value": ["secrets"]}]
    done = cluster.attempt(
        *("kubectl", "patch", "mutatingwebhookconfiguration", f"{PREFIX}-webhook", "--type=json"),
        *("-p", json.dumps(steps), "--dry-run=server"),
        f"--as=system:serviceaccount:{NAMESPACE}:{PREFIX}-controller",
    )
    assert "may not change what its webhook is called for" in done.stderr


@pytest.mark.nightly
def test_the_autoscaling_recipe_is_applied_by_an_upgrade_and_undone_by_a_rollback(cluster):
    recipe = ["--reset-then-reuse-values", f"--values={cloud.RECIPES}/karpenter-values.yaml"]
    done = helm(cluster, "upgrade", sources.CHART, *recipe, "--wait")
    assert done.returncode == 0, done.stderr
    cluster.create(make.template("whole", make.devices()))
    cluster.create(make.pod("far", ["whole"], nodeSelector={"topology.kubernetes.io/zone": "far"}))
    (placeholder,) = eventually(lambda: cloud.placeholders(cluster), 120)
    assert placeholder["metadata"]["labels"] == {f"{make.GROUP}/placeholder": "l4x1"}
    cluster.waiting("far", "NodeRequested")
    done = helm(cluster, "rollback", "--wait")
    assert done.returncode == 0, done.stderr
    eventually(lambda: cloud.placeholders(cluster) == [])
    cluster.waiting("far", "NodeAffinity")
    # Helm takes the rights away while the old leader still runs. Its log may be gone by now, but
    # a refusal would also have reached the pod's events.
    assert [e["message"] for e in cluster.list("events") if "forbidden" in e["message"]] == []
    # The old standby may lead for a moment too, and then opens its watches anew.
    as_controller = f"--as=system:serviceaccount:{NAMESPACE}:{PREFIX}-controller"
    may = [
        cluster.attempt("kubectl", "auth", "can-i", *words, as_controller, "-n", NAMESPACE).stdout
        for words in (("list", "events"), ("watch", "events"), ("create", "pods"))
    ]
    assert may == ["yes\n", "yes\n", "no\n"]


def test_slices_stay_and_pods_start_while_an_upgrade_waits_for_its_image(cluster):
    def uids():
        return [item["metadata"]["uid"] for item in cluster.list("resourceslices")]

    before, (old,) = uids(), pods_of(cluster, "plugin")
    image = f"{driver_image.NAME}-late"
    cluster.run(
        "kubectl", "set", "image", "-n", NAMESPACE, f"daemonset/{PREFIX}-plugin", f"plugin={image}"
    )
    (new,) = eventually(
        lambda: [
            p for p in pods_of(cluster, "plugin") if p["spec"]["containers"][0]["image"] == image
        ]
    )
    cluster.event(new["metadata"]["name"], "ErrImageNeverPull", NAMESPACE)
    cluster.start("meanwhile", make.mps(10))
    cluster.running("meanwhile")
    assert (
        "deletionTimestamp"
        not in cluster.get("pods", old["metadata"]["name"], NAMESPACE)["metadata"]
    )

    real_node.ctr(cluster.sandbox, "images", "tag", driver_image.NAME, image)
    eventually(lambda: new["metadata"]["name"] in cluster.inventory()["usagePath"], 120)
    cluster.start("after", make.mps(10))
    cluster.running("after")
    assert uids() == before != []
    # Helm would otherwise find the field in another's hands.
    was = old["spec"]["containers"][0]["image"]
    cluster.run(
        "kubectl", "set", "image", "-n", NAMESPACE, f"daemonset/{PREFIX}-plugin", f"plugin={was}"
    )


def test_removal_stops_while_claims_are_prepared_and_then_goes_through(installed):
    """The last test: it takes the driver away."""
    installed.namespace = installed.new_namespace()
    installed.start("holder")
    installed.running("holder")
    done = helm(installed, "uninstall", "--wait")
    assert done.returncode != 0
    assert "Delete the pods that `kubectl gpu list` shows" in done.stdout + done.stderr
    (way_back,) = set(re.findall(r"`(helm rollback [^`]*)`", done.stdout + done.stderr))
    installed.run(*way_back.split())
    done = helm(installed, "upgrade", sources.CHART, "--reuse-values", "--wait")
    assert done.returncode == 0, done.stderr
    installed.running("holder")
    installed.clear()
    done = helm(installed, "uninstall", "--wait")
    assert done.returncode == 0, done.stderr
    assert installed.list("daemonsets", NAMESPACE) == []
