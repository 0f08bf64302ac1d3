"""The annotation and translation, under the API server's own admission and kubectl's own apply."""

import json

import pytest

from gpu_sandbox import driver
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, bound_pods, end
from tests.support.rest import ApiError

GPU, MEM = "nvidia.com/gpu", "nvidia.com/gpumem"
KEY = f"{make.GROUP}/gpu"
SHM = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}


def apply(api, item, *flags):
    return api.attempt(
        "kubectl", "apply", "-n", api.namespace, *flags, "-f-", stdin=json.dumps(item)
    )


def workloads(template):
    """One of each kind, around this pod template."""
    once = template | {"spec": template["spec"] | {"restartPolicy": "Never"}}
    selected = {"selector": {"matchLabels": {"app": "w"}}, "template": template}
    specs = {
        "Deployment": ("apps/v1", selected),
        "StatefulSet": ("apps/v1", selected),
        "DaemonSet": ("apps/v1", selected),
        "ReplicaSet": ("apps/v1", selected),
        "Job": ("batch/v1", {"template": once}),
        "CronJob": (
            "batch/v1",
            {"schedule": "@daily", "jobTemplate": {"spec": {"template": once}}},
        ),
    }
    made = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": "w"}, "spec": spec}
        for kind, (version, spec) in specs.items()
    ]
    return [
        *made,
        {
            "apiVersion": "v1",
            "kind": "Pod",
            **template,
            "metadata": template["metadata"] | {"name": "w"},
        },
    ]


def test_each_form_is_granted_and_no_pod_gets_a_warning(api):
    add_node(api, "a", "h100:8")
    api.add_sizes()
    api.create(make.parameters("half", make.mps(50, "10Gi")))
    forms = {
        "8Gi": "MPS 8Gi",
        "25%": "MPS 25% 19.7Gi",
        "25%,8Gi": "MPS 25% 8Gi",
        "1g.10gb": "MIG 1g.10gb",
        "2": "whole GPU",
        "half": "MPS 50% 10Gi",
        "small": "MPS 4Gi",
        "isolated": "MIG 1g.10gb",
        "pair": "whole GPU",
    }
    api.create(*(make.asking(make.pod(f"p{n}"), value) for n, value in enumerate(forms)))
    eventually(lambda: len(bound_pods(api)) == len(forms))
    listed = api.gpu("list")
    for number, (value, gives) in enumerate(forms.items()):
        assert listed.count(f"/p{number}  {gives}\n") == (2 if value in ("2", "pair") else 1), (
            listed
        )
    assert api.warnings() == []


def test_a_near_miss_is_refused_on_every_kind_of_workload(api):
    template = make.asking(make.deployment("w", 1), "8GB")["spec"]["template"]
    for item in workloads(template):
        with pytest.raises(ApiError, match=f'{item["kind"]} w: annotation {KEY}: .* mean "8Gi"'):
            api.create(item)
    api.translating()
    template = make.deployment("w", 1, limits={GPU: 1, "nvidia.com/priority": 0})["spec"][
        "template"
    ]
    for item in workloads(template):
        with pytest.raises(ApiError, match=r"nvidia\.com/priority is not supported"):
            api.create(item)


def test_an_annotation_in_the_wrong_place_is_refused_and_a_missing_name_is_waited_for(api):
    add_node(api, "a")
    with pytest.raises(ApiError, match="move it to the metadata of its pod template"):
        api.create(make.annotated(make.deployment("w", 1), gpu="8Gi"))
    with pytest.raises(ApiError, match="move it to the annotations"):
        api.create(make.pod("p", labels={KEY: "8Gi"}))
    with pytest.raises(ApiError, match=f"did you mean {KEY}"):
        api.create(make.annotated(make.pod("p"), gpus="8Gi"))
    with pytest.raises(ApiError, match="create it before the pod"):
        api.create(make.asking(make.pod("p"), "later"))
    done = apply(api, make.asking(make.deployment("w", 1), "later"))
    assert (done.returncode, "there is no GpuClaimParameters later" in done.stderr) == (0, True)
    eventually(lambda: "GpuClaimParameters later" in str(api.why("deploy/w")["details"][:1]))
    assert api.why("deploy/w")["reason"] == "FailedCreate"
    api.create(make.parameters("later", make.mps(10)))
    eventually(lambda: bound_pods(api))
    api.delete("gpuclaimparameters", "later")
    assert (
        api.attempt("kubectl", "scale", "-n", api.namespace, "deploy/w", "--replicas=0").stderr
        == ""
    )


def test_a_workload_is_warned_of_its_shm_under_mps_and_of_nothing_else(api):
    fields = {
        "containers": [make.limited("c", {}, **SHM)],
        "volumes": [{"name": "shm", "emptyDir": {}}],
    }
    item = make.deployment("w", 0, **fields)
    assert "replaces its volume at /dev/shm" in apply(api, make.asking(item, "8Gi")).stderr
    assert apply(api, make.asking(item, "1")).stderr == ""


def test_with_the_webhook_down_only_pods_that_would_start_without_their_gpu_are_refused(api):
    add_node(api, "a")
    api.translating()
    api.create(make.asking(make.pod("before"), "1Gi"))
    bound(api, "before")
    api.sandbox.stop("controller")
    for notes in ({KEY: "8Gi"}, {"gpu-fraction": "0.5"}):
        with pytest.raises(ApiError, match="failed calling webhook"):
            api.create(make.noted(make.pod("p"), notes))
    api.create(make.pod("plain"), make.asking(make.deployment("w", 1), "8Gi"))
    bound(api, "plain")
    api.patch("pods", "before", {"metadata": {"labels": {"still": "editable"}}})
    api.sandbox.start("controller")
    eventually(lambda: len(bound_pods(api)) == 3)


def test_the_charts_default_strategy_reaches_the_webhook(api):
    api.set_controller("sharing.defaultStrategy=CGPU")
    with pytest.raises(ApiError, match="cGPU splits memory in whole Gi"):
        api.create(make.asking(make.pod("p"), "1.5Gi"))


def test_with_the_webhook_switched_off_a_policy_refuses_the_annotation(api):
    def refusal(pod):
        return apply(api, pod, "--dry-run=server").stderr

    rendered = driver.render(api.sandbox, ["webhook.enabled=false"])
    policy = [item for item in rendered if item["metadata"]["name"].endswith("no-annotation")]
    api.add_for_test(*policy)
    asking = make.asking(make.pod("p"), "8Gi")
    eventually(lambda: "kubectl gpu convert" in refusal(asking))
    assert refusal(make.pod("p")) == ""
    api.run("kubectl", "delete", "-f-", stdin="\n".join(map(json.dumps, policy)))
    eventually(lambda: refusal(asking) == "")


def test_the_controller_makes_a_template_that_the_webhook_could_not(api):
    add_node(api, "a")
    api.translating()
    api.create(make.quota({"count/resourceclaimtemplates.resource.k8s.io": "0"}))
    eventually(lambda: api.get("resourcequotas", "gpus")["status"].get("used"))
    api.create(make.pod("p", limits={GPU: 1}))
    assert "exceeded quota" in api.waiting("p", "MissingClaim")
    api.delete("resourcequotas", "gpus")
    bound(api, "p")


@pytest.mark.parametrize("flags", [(), ("--server-side",)])
def test_a_second_apply_changes_nothing_and_a_changed_request_is_refused(api, flags):
    add_node(api, "a", "t4:8")
    api.translating()
    api.create(make.template("own", make.devices()))
    tolerant = {"tolerations": [{"key": "example.com/spot", "operator": "Exists"}]}
    beside = [make.container("a", ["own"]), make.limited("b", {GPU: 1})]
    pods = [
        make.pod("whole", limits={GPU: 1, "cpu": 1}, **tolerant),
        make.pod("zero", limits={GPU: 0}),
        make.pod("init", limits={GPU: 2}, initContainers=[make.limited("i", {GPU: 1})]),
        make.pod("hami", limits={MEM: 3000}, initContainers=[make.limited("i", {MEM: 1000})]),
        make.pod("mixed", ["own"], containers=beside),
        make.noted(make.pod("kai"), {"gpu-fraction": "0.25"}),
        make.asking(make.pod("line", **tolerant), "1Gi"),
    ]
    for pod in pods:  # as people write them
        for container in pod["spec"]["containers"]:
            container["resources"] = {k: v for k, v in container["resources"].items() if v}
    listed = {"apiVersion": "v1", "kind": "List", "items": pods}
    assert apply(api, listed, *flags).stderr == ""
    eventually(lambda: len(bound_pods(api)) == len(pods))
    before = [(pod["spec"], pod["metadata"]["generation"]) for pod in api.list("pods")]
    for _ in range(2):
        assert apply(api, listed, *flags).stderr == ""
    assert [(pod["spec"], pod["metadata"]["generation"]) for pod in api.list("pods")] == before
    pods[0]["metadata"]["labels"] = {"other": "change"}
    assert apply(api, pods[0], *flags).stderr == ""
    for changed in (
        make.pod("whole", limits={GPU: 2, "cpu": 1}, **tolerant),
        make.pod("hami", limits={MEM: 2000}, initContainers=[make.limited("i", {MEM: 1000})]),
        make.noted(pods[0], {"nvidia.com/use-gputype": "H100"}),
        make.noted(pods[5], {"gpu-fraction": "0.5"}),
        make.asking(pods[6], "2Gi"),
        make.asking(pods[1], "2Gi"),
    ):
        assert "a pod's GPUs cannot change" in apply(api, changed, *flags).stderr


@pytest.mark.parametrize("limits", [{GPU: 1}, {GPU: 1, "cpu": "1"}])
def test_a_pod_can_be_applied_on_either_side_in_turn(api, limits):
    add_node(api, "a", "t4:2")
    api.translating()
    pod = make.pod("p", containers=[make.limited("main", limits)])
    for name, sides in (("a", [False, True, True, False]), ("b", [True, False, True])):
        specs = []
        for is_server_side in sides:
            flags = ["--server-side"] if is_server_side else []
            assert apply(api, pod | {"metadata": {"name": name}}, *flags).returncode == 0
            bound(api, name)
            specs.append(api.get("pods", name)["spec"])
        assert specs == [specs[0]] * len(sides)


def test_a_pod_with_tolerations_and_a_claim_of_its_own_can_be_applied_again(api):
    add_node(api, "a")
    api.create(make.template("own", make.devices()))
    pod = make.pod("p", ["own"], tolerations=[{"key": "example.com/spot", "operator": "Exists"}])
    apply(api, pod)
    bound(api, "p")
    before = api.get("pods", "p")["spec"]
    assert (apply(api, pod).stderr, api.get("pods", "p")["spec"]) == ("", before)


@pytest.mark.parametrize("limit", [{"max": {GPU: 1}}, {"default": {GPU: 1}}])
def test_a_limit_ranges_default_is_served_once_and_gives_way_to_an_annotation(api, limit):
    add_node(api, "a", "t4:3")
    api.translating()
    api.create(make.limit_range(**limit))
    pods = [
        make.pod("asks", limits={GPU: 1}),
        make.pod("silent"),
        make.asking(make.pod("line"), "1Gi"),
    ]
    for pod in pods * 2:
        assert apply(api, pod).stderr == ""
    eventually(lambda: len(bound_pods(api)) == 3)
    assert [len(api.grants(name)) for name in ("asks", "silent", "line")] == [1, 1, 1]
    assert "/line  MPS 1Gi" in api.gpu("list")


def test_a_limit_ranges_maximum_holds(api):
    api.translating()
    api.create(make.limit_range(default={GPU: 0}, max={GPU: 1}))
    for item in (make.pod("p", limits={GPU: 2}), make.asking(make.pod("p"), "2")):
        with pytest.raises(ApiError, match="usage per Container is 1, but it asks for 2"):
            api.create(item)


def test_a_quota_counts_an_init_container_once_and_memory_on_every_gpu(api):
    add_node(api, "a", "t4:2")
    api.translating()
    api.create(make.quota({f"requests.{GPU}": "2", f"limits.{MEM}": "30000"}))
    eventually(lambda: api.get("resourcequotas", "gpus")["status"].get("used"))
    api.create(make.pod("init", limits={GPU: 2}, initContainers=[make.limited("i", {GPU: 1})]))
    bound(api, "init")
    end(api, "init")
    api.patch("resourcequotas", "gpus", {"spec": {"hard": {f"limits.{MEM}": "4096"}}})
    api.create(make.pod("two", limits={GPU: 2, MEM: 4000}), make.asking(make.pod("line"), "8Gi"))
    eventually(lambda: "needs 8000; 0 of 4096" in api.waiting("two", "QuotaExceeded"))
    assert "needs 8192" in api.waiting("line", "QuotaExceeded")
    assert api.why("two")["waitingCanHelp"] is False


def test_a_pod_waits_for_the_model_that_it_names_and_why_names_the_annotation(api):
    add_node(api, "a", "t4:1")
    api.translating()
    api.create(make.noted(make.pod("p", limits={GPU: 1}), {"nvidia.com/use-gputype": "H100"}))
    api.waiting("p", "NoMatch")
    assert api.why("p")["details"][-1] == "it has the annotation nvidia.com/use-gputype: H100"
    add_node(api, "b", "h100:1")
    assert bound(api, "p") == "b"


def test_capacity_requests_are_refused_at_apply_time_for_our_classes_only(api):
    asked = {"capacity": {"requests": {"memory": "4Gi"}}}
    for kind in (make.template, make.claim):
        with pytest.raises(ApiError, match=r"capacity\.requests is not supported"):
            api.create(kind("four", make.devices(**asked)))
    api.add_for_test(make.device_class("link", "device.driver == 'nic.example.com'"))
    api.create(make.template("four", make.devices(device_class="link", **asked)))


def test_any_user_can_list_the_sizes_and_no_claim_can_raise_one(api):
    api.add_sizes()
    api.create(
        make.parameters("half", make.mps(50, "10Gi")), make.parameters("pair", make.seats(4))
    )
    rows = [" ".join(line.split()) for line in api.gpu("sizes", "-n", api.namespace).splitlines()]
    assert rows[1:] == [
        "isolated MIG 1g.10gb cluster A MIG instance, for code that you do not trust",
        "small MPS 4Gi cluster For notebooks",
        f"half MPS 50% 10Gi {api.namespace}",
        f"pair TimeSlicing 1 of 4 seats {api.namespace}",
    ]
    nobody = api.tenant_kubeconfig(role="system:discovery")
    listed = json.loads(api.gpu("sizes", f"--kubeconfig={nobody}", "-o", "json"))["sizes"]
    assert [size["name"] for size in listed] == ["isolated", "pair", "small"]
    with pytest.raises(ApiError, match="named size"):
        api.create(
            make.template("big", make.devices(make.mps(memory="30Gi"), device_class="small"))
        )
    with pytest.raises(ApiError, match='did you mean "small"'):
        api.create(make.asking(make.deployment("w", 1), "smal"))


def test_why_knows_a_rollout_that_waits_for_its_own_old_pods(api):
    add_node(api, "a", "t4:1")
    web = make.asking(make.deployment("web", 1), "1")
    apply(api, web)
    eventually(lambda: bound_pods(api))
    assert api.why("deployment.apps/web")["reason"] == "NotWaiting"
    apply(api, make.noted(web, {"restarted": "now"}))
    eventually(lambda: api.why("deploy/web")["reason"] == "RolloutBlocked")
    answer = api.why("deploy/web")
    assert (answer["waitingCanHelp"], "maxUnavailable: 1" in answer["details"][1]) == (False, True)
    (new,) = answer["waiting"][0]["pods"]
    assert "RolloutBlocked" in api.why(new.partition("/")[2])["details"][-1]
    api.patch(
        "deployments", "web", {"spec": {"strategy": {"rollingUpdate": {"maxUnavailable": 1}}}}
    )
    eventually(lambda: api.why("deploy/web")["reason"] != "RolloutBlocked")


def test_why_answers_for_a_job_and_for_all_namespaces(api):
    add_node(api, "a", "t4:1")
    other = api.new_namespace()
    api.create(make.asking(make.job("train", 3), "1"))
    api.create(make.asking(make.pod("huge"), "8"), make.pod("cpu", cpu="999"), namespace=other)
    api.waiting("huge", "TooLarge", other)
    eventually(lambda: [len(g["pods"]) for g in api.why("job/train")["waiting"]] == [2])
    eventually(lambda: api.why("job/train")["reason"] == "NoRoom")
    text = api.gpu("why", "job/train", "-n", api.namespace)
    assert text.startswith(f"Job {api.namespace}/train has 2 of its 3 pods waiting (NoRoom).")
    everywhere = json.loads(api.gpu("why", "-A", "-o", "json"))["waiting"]
    assert sorted(group["reason"] for group in everywhere) == ["NoRoom", "TooLarge"]
    assert api.gpu("why", "huge", "-A").startswith(f"Pod {other}/huge is waiting")
    assert api.gpu("why", "-n", "default") == "No pod in default is waiting for a GPU.\n"
    assert "is not a kind" in api.attempt("kubectl", "gpu", "why", "svc/x").stderr
