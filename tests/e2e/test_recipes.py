"""The README's first example and docs/workloads.md, on the real kubelet."""

import json
import re

import pytest
from ruamel.yaml import YAML

from gpu_sandbox.loads import LOAD
from tests.support import make
from tests.support.cluster import ROOT, eventually

RECIPES = ROOT / "examples/recipes"
MEMORY, THREADS = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


def apply(cluster, text):
    done = cluster.attempt("kubectl", "apply", "-n", cluster.namespace, "-f-", stdin=text)
    assert (done.returncode, done.stderr) == (0, "")


def apply_asleep(cluster, text):
    """With containers that sleep in place of the images, which the sandbox does not have."""
    items = [item for item in YAML(typ="safe").load_all(text) if item]
    for spec in (
        item["spec"]["template"]["spec"] for item in items if "template" in item.get("spec", ())
    ):
        for container in spec["containers"]:
            container |= {"image": "busybox:1.37", "command": ["sh", "-c", "exec sleep 9999", "sh"]}
            container |= {"livenessProbe": None, "readinessProbe": None}
        spec["terminationGracePeriodSeconds"] = 1
    apply(cluster, json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))


def views(cluster, count):
    return [cluster.seen_by(pod["metadata"]["name"]) for pod in cluster.all_running(count)]


def test_the_readmes_first_example_runs_as_printed_and_gets_no_warning(cluster):
    cluster.use_gpus("a100-40gb:1")
    language, text = re.search(
        r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    ).groups()
    assert (language, text.count("gpu.resource.nvidia.com")) == ("yaml", 1)
    apply(cluster, text)
    [(env, listed)] = views(cluster, 1)
    assert (env[MEMORY], THREADS in env, len(listed)) == ("0=8192M", False, 1)
    apply(cluster, text)
    assert cluster.warnings() == []


@pytest.mark.slow
def test_vllm_gets_its_shares_and_rolls_over_on_a_full_gpu(cluster):
    cluster.use_gpus("l4:1")
    apply_asleep(cluster, (RECIPES / "vllm.yaml").read_text())
    assert [env[MEMORY] for env, _ in views(cluster, 2)] == ["0=8192M"] * 2
    assert cluster.warnings() == []
    for verb in (["restart"], ["status", "--timeout=90s"]):
        cluster.run("kubectl", "rollout", *verb, "deploy/vllm", "-n", cluster.namespace)


@pytest.mark.slow
def test_the_service_with_a_latency_target_is_spread_and_has_no_uncapped_neighbour(cluster):
    cluster.use_gpus("l4:4")
    cluster.create(make.asking(make.pod("loose"), "16Gi"))
    _, taken = cluster.seen_by("loose")
    apply_asleep(cluster, (RECIPES / "latency.yaml").read_text())
    replicas = [(env, listed) for env, listed in views(cluster, 4) if listed != taken]
    assert [(env[THREADS], env[MEMORY]) for env, _ in replicas] == [("30", "0=4096M")] * 3
    assert len({listed[0].partition("UUID")[2] for _, listed in replicas}) == 3
    assert cluster.warnings() == []
    cluster.create(make.asking(make.pod("batch"), "8Gi"), make.asking(make.pod("fair"), "50%,8Gi"))
    assert "3 GPUs: shared by a claim that asks for capped" in cluster.waiting("batch", "NoRoom")
    cluster.running("fair")


@pytest.mark.nightly
def test_each_jupyterhub_profile_gets_its_gpu(cluster):
    cluster.use_gpus("h100:3")
    cluster.add_sizes()
    profiles = YAML(typ="safe").load(RECIPES / "jupyterhub-values.yaml")["singleuser"][
        "profileList"
    ]
    for number, profile in enumerate(profiles):
        notes = profile.get("kubespawner_override", {}).get("extra_annotations", {})
        notebook = [make.limited("notebook", {}, command=["sleep", "9999"])]
        cluster.create(make.noted(make.pod(f"jupyter-{number}", containers=notebook), notes))
    assert "resourceClaims" not in cluster.running("jupyter-0")["spec"]
    small, isolated, whole = (cluster.seen_by(f"jupyter-{number}") for number in (1, 2, 3))
    assert (small[0][MEMORY], isolated[1][1].split()[1]) == ("0=4096M", "1g.10gb")
    assert (MEMORY in whole[0], len(whole[1])) == (False, 1)


def without_ram_request(resources):
    """The test machine has less RAM than a GPU node. The limit is what the copy is held to."""
    return {"requests": {"memory": "16Mi"}, "limits": resources["limits"]}


def start_notebook(cluster):
    """As the hub would, under the recipe's budget with the shortest idle rule."""
    cluster.add_sizes("notebooks")
    budget = YAML(typ="safe").load(RECIPES / "notebooks-budget.yaml")
    budget["spec"] |= {"namespaces": [cluster.namespace], "idle": {"after": "10s"}}
    cluster.add_for_test(budget)
    values = YAML(typ="safe").load(RECIPES / "notebooks-jupyterhub-values.yaml")
    profile = values["singleuser"]["profileList"][1]["kubespawner_override"]
    resources = without_ram_request({"limits": {"memory": f"{profile['mem_limit']}i"}})
    containers = [
        make.limited("notebook", {}, command=["sleep", "9999"]) | {"resources": resources}
    ]
    notes = profile["extra_annotations"] | {LOAD: "1000,0"}
    cluster.create(make.noted(make.pod("notebook", containers=containers), notes))
    cluster.running("notebook")


def start_sweep(cluster, namespace):
    """One trial of it, which keeps its GPU busy. Returns the pod's name."""
    priority, job = YAML(typ="safe").load_all(RECIPES / "sweep.yaml")
    cluster.add_for_test(priority)
    pod = job["spec"]["template"]["spec"]
    (trial,) = pod["containers"]
    trial |= {"image": "busybox:1.37", "command": ["sleep", "9999"]}
    trial["resources"] = without_ram_request(trial["resources"])
    job["spec"]["parallelism"] = pod["terminationGracePeriodSeconds"] = 1
    cluster.create(make.noted(job, {LOAD: "1000,90"}), namespace=namespace)
    return cluster.all_running(1, namespace)[0]["metadata"]["name"]


@pytest.mark.slow
@pytest.mark.minutes(3)
def test_an_idle_notebook_and_a_sweep_take_turns_on_one_gpu_and_the_commands_show_it(cluster):
    def data(*words):
        return json.loads(cluster.gpu(*words, "-o", "json"))

    cluster.use_gpus("l4:1", driver_version="580.65.06")
    start_notebook(cluster)
    eventually(lambda: "Suspendable: " in " ".join(cluster.why("notebook")["details"]))
    (idle,) = eventually(lambda: data("top", "--idle=5s")["items"])
    assert (idle["name"], data("top", "--idle=1h")["items"]) == ("notebook", [])
    batch = cluster.new_namespace()
    fit = ("kubectl", "gpu", "fit", "-f-", "-n", batch)
    rival = json.dumps(make.asking(make.pod("rival"), "1"))
    eventually(lambda: f"suspending {cluster.namespace}/notebook" in cluster.run(*fit, stdin=rival))
    trial = start_sweep(cluster, batch)
    assert cluster.why("notebook")["suspension"]["cause"] == "Idle"
    totals = data("list")["totals"]
    assert (totals["bookedGpus"], totals["wonBackGpus"]) == (1, 1)
    assert data("top", "--idle=1s", "-n", cluster.namespace)["items"] == []
    eventually(lambda: cluster.metric("gpu_dra_won_back_gpu_seconds_total") > 0)
    assert cluster.metric("gpu_dra_suspended_pods{") == 1

    eventually(lambda: "Suspendable: " in cluster.gpu("why", trial, "-n", batch))
    cluster.patch("pods", "notebook", {"metadata": {"annotations": {LOAD: "1000,50"}}})
    as_tenant = f"--kubeconfig={cluster.tenant_kubeconfig(role='edit')}"
    eventually(lambda: cluster.gpu("resume", "notebook", as_tenant))
    (waiting,) = eventually(lambda: data("queue")["waiting"])
    assert (waiting["pod"], waiting["suspended"]) == (trial, True)
    done = cluster.attempt("kubectl", "gpu", "resume", trial, "-n", batch)
    assert (done.returncode, "waits in the queue" in done.stdout) == (3, True)
    assert "evicted if it still waits" in " ".join(data("why", trial, "-n", batch)["details"][-1:])

    assert data("suspend", "notebook", as_tenant)["items"][0]["state"] == "Suspended"
    eventually(lambda: data("why", trial, "-n", batch)["reason"] == "NotWaiting")
    pods = cluster.running("notebook"), cluster.running(trial, batch)
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods] == [0, 0]


@pytest.mark.slow
def test_the_training_workers_start_together_with_their_own_shm(cluster):
    cluster.use_gpus("t4:4")
    cluster.create(make.asking(make.pod("other"), "1"))
    cluster.running("other")
    apply_asleep(cluster, (RECIPES / "training.yaml").read_text())
    eventually(lambda: "there is room for 1" in " ".join(cluster.why("job/train")["details"]))
    assert len(cluster.why("job/train")["waiting"][0]["pods"]) == 2
    cluster.remove("other")
    seen = views(cluster, 2)
    assert len({line.partition("UUID")[2] for _, listed in seen for line in listed}) == 4
    assert sorted(env["JOB_COMPLETION_INDEX"] for env, _ in seen) == ["0", "1"]
    assert "ShmReplaced" not in [reason for _, reason, _ in cluster.warnings()]


@pytest.mark.slow
def test_a_chart_with_only_pod_annotations_gets_a_share(cluster):
    cluster.use_gpus("a100-40gb:1")
    chart = cluster.sandbox.folder / "cache/their-chart"
    cluster.run("helm", "create", chart)
    values = f"--values={RECIPES / 'pod-annotations-values.yaml'}"
    apply_asleep(
        cluster,
        cluster.run(
            "helm", "template", "web", chart, "--skip-tests", values, "-n", cluster.namespace
        ),
    )
    [(env, _)] = views(cluster, 1)
    assert (env[THREADS], env[MEMORY]) == ("25", "0=8192M")
    flag = re.search("--set-string '(.*)'", (ROOT / "docs/workloads.md").read_text())[1]
    assert f"{make.GROUP}/gpu: 8Gi" in cluster.run("helm", "template", chart, "--set-string", flag)


@pytest.mark.slow
def test_an_init_container_sees_only_as_many_of_the_pods_gpus_as_it_asked_for(cluster):
    cluster.use_gpus("t4:2")
    cluster.translating()
    check = make.limited("check", {"nvidia.com/gpu": 1}, command=["nvidia-smi", "-L"])
    cluster.create(make.pod("p", limits={"nvidia.com/gpu": 2}, initContainers=[check]))
    _, listed = cluster.seen_by("p", container="main")
    (own,) = cluster.run(
        "kubectl", "logs", "-n", cluster.namespace, "p", "-c", "check"
    ).splitlines()
    assert (len(listed), own.partition("UUID")[2] in "".join(listed)) == (2, True)


@pytest.mark.slow
def test_a_converted_manifest_needs_no_webhook(cluster):
    cluster.use_gpus("a100-40gb:1")
    text = json.dumps(make.asking(make.pod("p"), "25%,8Gi"))
    converted = cluster.run("kubectl", "gpu", "convert", "-f-", stdin=text)
    cluster.sandbox.stop("controller")
    try:
        apply(cluster, converted)
    finally:
        cluster.sandbox.start("controller")
    env, _ = cluster.seen_by("p")
    assert (env[THREADS], env[MEMORY]) == ("25", "0=8192M")
