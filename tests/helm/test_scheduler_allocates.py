"""The chart with `allocator: scheduler`, on the real kubelet."""

import base64
import json
from pathlib import Path

import pytest

from gpu_sandbox import sources
from tests.support import examples, make, release
from tests.support.cluster import Cluster, eventually, need_real_kubelet
from tests.support.rest import ApiError

# The first may build an image.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.each_release,
    pytest.mark.minutes(5),
]
LABEL = f"{make.GROUP}/strategy"
STRATEGIES = {
    "mps-two-teams": "MPS",
    "translated": "MPS",
    "time-slicing": "TimeSlicing",
    "mig": "MIG",
    "cgpu": "CGPU",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    need_real_kubelet()
    settings = ["allocator=scheduler", "cgpu.mixStrategies=true"]
    if release.minor() >= 36:
        settings.append("extendedResourceName=nvidia.com/gpu")
    options = {
        "gpus": examples.GPUS,
        "driver": "615.21.04",
        "cgpu_policy": 2,
        "settings": settings,
    }
    with Cluster.up(tmp_path_factory.mktemp("scheduler"), helm=True, **options) as cluster:
        yield cluster


@pytest.fixture
def cluster(installed):
    with installed.test():
        yield installed


def offered(cluster):
    devices = [
        d for item in cluster.list("resourceslices") for d in item["spec"].get("devices", ())
    ]
    return {device["attributes"]["strategy"]["string"] for device in devices}


def use(cluster, strategy):
    cluster.patch("nodes", "node-1", {"metadata": {"labels": {LABEL: strategy}}})
    eventually(lambda: offered(cluster) - {"Exclusive"} == {strategy} - {"Exclusive"})


@pytest.mark.parametrize("name", examples.NAMES)
def test_each_example_gives_its_container_the_same_as_under_the_controller(cluster, name):
    use(cluster, STRATEGIES.get(name, "Exclusive"))
    examples.run(cluster, name)
    assert "GpuGrant" not in json.dumps(cluster.list("resourceclaims", ""))


def test_the_founding_manifest_runs_with_its_limits(cluster):
    use(cluster, "MPS")
    examples.founding_manifest(cluster, "--allocator=scheduler")


def test_a_claim_that_insists_gets_its_hard_limit(cluster):
    use(cluster, "MPS")
    cluster.start("hard", make.hard(make.mps(20, "3Gi")))
    assert "holds container main to 3Gi" in cluster.event("hard", "HardLimitSet")
    assert "(hard limit)" in cluster.gpu("list")


def test_clients_that_fit_one_by_one_and_not_together_get_the_gpu_whole(cluster):
    use(cluster, "MPS")
    # One at a time, as kube-scheduler 1.34.3 looks no further than a node's first GPU.
    for name, clients, words in (("few", 2, "MPS 10% 12Gi x 2"), ("many", 8, "whole GPU MPS")):
        cluster.start(name, make.mps(10, "12Gi", clients=clients))
        assert cluster.seen_by(name)[0]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=12288M"
        assert f"/{name}  {words}" in cluster.gpu("list")
        cluster.remove(name)
        eventually(lambda: not cluster.list("resourceclaims"))


def test_limits_come_from_what_was_consumed_whatever_the_config_asks(cluster):
    use(cluster, "MPS")
    consumed = {"capacity": {"requests": {"memory": "2Gi", "compute": "10"}}}
    cluster.start("liar", make.mps(90, "20Gi"), request=consumed)
    cluster.start("plain", request=consumed)
    silent = make.devices(**consumed) | {
        "config": [make.config(kind="GpuConfig", sharing={"strategy": "MPS"})]
    }
    cluster.create(make.template("silent", silent), make.pod("silent", ["silent"]))
    for name in ("liar", "plain", "silent"):
        env, _ = cluster.seen_by(name)
        assert (
            env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"],
            env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"],
        ) == ("10", "0=2048M")


def test_the_tools_and_metrics_work_and_changes_wait_for_an_idle_node(cluster):
    use(cluster, "MPS")
    open_to_all = make.mps(50, "4Gi", scope="Cluster")
    assert "schedulingGates" not in cluster.start("share", open_to_all)["spec"]
    cluster.running("share")
    assert f"- {cluster.namespace}/share  MPS 50% 4Gi" in cluster.gpu("list")
    assert "0Mi/4Gi" in cluster.gpu("top")
    controllers = cluster.list(
        "pods", "gpu-dra-driver", "labelSelector=app.kubernetes.io/component=controller"
    )
    stored = cluster.get("secrets", "gpu-dra-driver-metrics", "gpu-dra-driver")["data"]["token"]
    wget = f"wget -qO- --header 'Authorization: Bearer {base64.b64decode(stored).decode()}'"
    script = "; ".join(f"{wget} http://{p['status']['podIP']}:8080/metrics" for p in controllers)
    eventually(lambda: 'pod="share",strategy="MPS"} 0.5' in cluster.shell("share", script), 120)

    cluster.patch("nodes", "node-1", {"metadata": {"labels": {LABEL: "TimeSlicing"}}})
    cluster.gpu("cordon", "node-1/3")
    eventually(lambda: len(cluster.list("resourceslices")[0]["spec"]["devices"]) == 3)
    assert offered(cluster) == {"MPS"}
    cluster.gpu("uncordon", "node-1/3")
    done = cluster.attempt(
        "helm",
        "upgrade",
        "gpu-dra-driver",
        sources.CHART,
        "-ngpu-dra-driver",
        "--reuse-values",
        "--set=allocator=controller",
    )
    assert "allocator cannot change while claims hold GPUs" in done.stderr
    cluster.remove("share")
    eventually(lambda: offered(cluster) == {"TimeSlicing"})


def test_teams_that_apply_at_once_get_gpus_of_their_own(cluster):
    use(cluster, "MPS")
    teams = [cluster.namespace, cluster.new_namespace(), cluster.new_namespace()]
    for team in teams:
        cluster.create(make.template("share", make.devices(make.mps(10, "1Gi"))), namespace=team)
    for name in ("first", "second"):
        for team in teams:
            cluster.create(make.pod(name, ["share"]), namespace=team)
    gpus = [{cluster.seen_by(name, team)[1][0] for name in ("first", "second")} for team in teams]
    assert sum(map(len, gpus)) == len(set.union(*gpus))


def test_another_namespaces_daemon_is_refused_at_prepare_if_a_claim_gets_onto_its_gpu(cluster):
    use(cluster, "MPS")
    cluster.start("first", make.mps(10, "1Gi"))
    cluster.running("first")
    other = cluster.new_namespace()
    cluster.start("second", None, other, {"capacity": {"requests": {"memory": "1Gi"}}})
    assert "shared by another namespace" in cluster.waiting("second", "PrepareFailed", other)


@pytest.mark.parametrize(
    ("strategy", "forms"),
    [
        ("MPS", {"8Gi": "MPS 8Gi", "25%": "MPS 25% 9.8Gi", "25%,8Gi": "MPS 25% 8Gi"}),
        ("MPS", {"small": "MPS 4Gi", "half": "MPS 50% 10Gi"}),
        ("MIG", {"1g.10gb": "MIG 1g.10gb", "isolated": "MIG 1g.10gb"}),
        ("Exclusive", {"2": "whole GPU", "pair": "whole GPU"}),
    ],
)
def test_each_form_of_the_annotation_runs(cluster, strategy, forms):
    use(cluster, strategy)
    cluster.add_sizes()
    cluster.create(make.parameters("half", make.mps(50, "10Gi")))
    cluster.create(*(make.asking(make.pod(f"p{n}"), value) for n, value in enumerate(forms)))
    cluster.all_running(len(forms))
    listed = cluster.gpu("list")
    for number, gives in enumerate(forms.values()):
        assert listed.count(f"/p{number}  {gives}") == (2 if strategy == "Exclusive" else 1), listed
    assert cluster.warnings() == []


def test_a_list_of_types_is_served_and_the_other_two_annotations_are_refused(cluster):
    use(cluster, "MPS")
    typed = make.annotated(make.pod("p"), gpu="25%,4Gi", gpu_type="nvidia-b200, nvidia-l4")
    cluster.create(typed)
    env, listed = cluster.seen_by("p")
    assert (env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"], "L4" in listed[0]) == ("0=4096M", True)
    web = make.asking(make.deployment("web", 2), "25%,4Gi")
    for name, value in (("placement", "Spread"), ("neighbours", "capped")):
        with pytest.raises(ApiError, match=r"needs? allocator: controller"):
            cluster.create(make.noted(web, {f"{make.GROUP}/{name}": value}))


def test_a_claim_gets_a_size_by_its_class_and_cannot_raise_it(cluster):
    use(cluster, "MPS")
    cluster.add_sizes()
    with pytest.raises(ApiError, match="named size"):
        cluster.create(
            make.claim("big", make.devices(make.mps(memory="9Gi"), device_class="small"))
        )
    cluster.start("lower", make.mps(memory="2Gi"), request={"device_class": "small"})
    assert cluster.seen_by("lower")[0]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=2048M"


def test_translated_pods_get_the_gpu_that_they_name(cluster):
    use(cluster, "MIG")
    cluster.translating()
    product = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"}
    cluster.patch("nodes", "node-1", {"metadata": {"labels": product}})
    one = {"nvidia.com/gpu": 1}
    cluster.create(make.pod("single", limits=one, nodeSelector=product))
    cluster.create(make.noted(make.pod("typed", limits=one), {"nvidia.com/use-gputype": "V100,L4"}))
    assert cluster.seen_by("single")[1][1].split()[1] == "1g.10gb"
    assert "NVIDIA L4" in cluster.seen_by("typed")[1][0]
    with pytest.raises(ApiError, match="cannot book a percentage of memory"):
        cluster.create(make.noted(make.pod("kai"), {"gpu-fraction": "0.5"}))


def test_a_name_is_resolved_or_refused_and_the_manifest_can_be_applied_again(cluster):
    claim = make.claim("named", make.devices() | {"config": [make.config(name="half")]})
    with pytest.raises(ApiError, match="GpuClaimParameters half does not exist"):
        cluster.create(claim)
    cluster.create(make.parameters("half", make.mps(50, "4Gi")))
    for _ in range(2):
        cluster.run("kubectl", "apply", "-n", cluster.namespace, "-f-", stdin=json.dumps(claim))
    request = cluster.get("resourceclaims", "named")["spec"]["devices"]["requests"][0]["exactly"]
    assert request["capacity"]["requests"] == {"memory": "4Gi", "compute": "50", "clients": "1"}


def test_budgets_and_gangs_say_that_they_need_the_controller(cluster):
    with pytest.raises(ApiError, match="budgets need the chart value allocator: controller"):
        cluster.create(make.budget("team", [cluster.namespace], limit="1Gi"))
    use(cluster, "Exclusive")
    cluster.create(make.template("gpu", make.devices()))
    cluster.create(make.annotated(make.pod("member", ["gpu"]), gang_size="1"))
    assert "gang-size does nothing here" in cluster.event("member", "NeedsController")


def test_translation_keeps_to_a_quota(cluster):
    use(cluster, "Exclusive")
    cluster.translating()
    cluster.create(make.quota({"requests.nvidia.com/gpu": "1"}))
    eventually(lambda: cluster.get("resourcequotas", "gpus")["status"].get("used"))
    cluster.create(make.pod("first", limits={"nvidia.com/gpu": 1}))
    cluster.running("first")
    cluster.create(make.pod("second", limits={"nvidia.com/gpu": 1}))
    if release.minor() >= 36:  # the class has the resource's name, so Kubernetes counts the claims
        assert "exceeded quota" in cluster.event("second", "FailedResourceClaimCreation")
    else:
        cluster.waiting("second", "QuotaExceeded")
    cluster.remove("first")
    cluster.running("second")


@pytest.mark.upstream
def test_the_kubelet_is_told_each_shares_id(cluster):
    release.need(36)
    use(cluster, "MPS")
    cluster.start("share", make.mps(50, "4Gi"))
    cluster.running("share")
    (claim,) = cluster.list("resourceclaims")
    (result,) = claim["status"]["allocation"]["devices"]["results"]
    state = cluster.sandbox.outside(Path("/var/lib/kubelet/dra_manager_state"))
    assert result["shareID"] in state.read_text()


@pytest.mark.upstream
def test_kube_scheduler_serves_an_extended_resource_with_no_translation(cluster):
    release.need(36)
    use(cluster, "Exclusive")
    cluster.create(make.pod("plain", limits={"nvidia.com/gpu": 3}))
    assert len(cluster.seen_by("plain")[1]) == 3
    assert "resourceClaims" not in cluster.get("pods", "plain")["spec"]
    assert cluster.gpu("list").count(f"- {cluster.namespace}/plain  whole GPU") == 3
    assert f"pod {cluster.namespace}/plain evicted" in cluster.gpu(
        "drain", "node-1", "--dry-run", "--force"
    )
    cluster.create(make.pod("next", limits={"nvidia.com/gpu": 2}))
    eventually(lambda: cluster.why("next")["headline"] == "is waiting for its scheduler")
    assert "NotTranslated" not in cluster.events("next")
    cluster.remove("plain")
    assert len(cluster.seen_by("next")[1]) == 2


@pytest.mark.nightly
def test_with_the_gates_off_whole_gpus_work_and_a_share_is_refused_with_the_reason(tmp_path):
    if release.minor() >= 38:
        pytest.skip("from 1.38 DRAPartitionableDevices cannot be turned off")
    gates = ["DRAConsumableCapacity=false", "DRAPartitionableDevices=false"]
    with (
        Cluster.up(
            tmp_path, gpus="h100:1", settings=["allocator=scheduler"], gates=gates
        ) as cluster,
        cluster.test(),
    ):
        for strategy, gate in (
            ("MIG", "DRAPartitionableDevices"),
            ("MPS", "DRAConsumableCapacity"),
        ):
            cluster.patch("nodes", "node-1", {"metadata": {"labels": {LABEL: strategy}}})
            eventually(lambda gate=gate: gate in cluster.attempt("kubectl", "gpu", "doctor").stdout)
            assert offered(cluster) == {"Exclusive"}
        cluster.start("whole")
        cluster.running("whole")
        with pytest.raises(ApiError, match="needs the feature gate DRAConsumableCapacity"):
            cluster.create(make.claim("share", make.devices(make.mps(50, "4Gi"))))
        plain = make.devices(capacity={"requests": {"memory": "4Gi"}})
        for item in (make.asking(make.pod("line"), "4Gi"), make.template("plain", plain)):
            with pytest.raises(ApiError, match="needs the feature gate DRAConsumableCapacity"):
                cluster.create(item)
        cluster.start("share", make.mps(50, "4Gi"))
        assert "DRAConsumableCapacity" in cluster.event("share", "FailedResourceClaimCreation")
