"""`kubectl gpu fit`, against what a real API server, its controllers and ours then do."""

import json
import os
import random
from collections import Counter

import pytest

from gpu_core.k8s.quantity import parse_quantity
from tests.support import make
from tests.support.cluster import ROOT, eventually
from tests.support.hardware import add_node
from tests.support.pods import bound_pods

GPU = "nvidia.com/gpu"


def as_text(items):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def run(api, text, *flags):
    return api.attempt("kubectl", "gpu", "fit", "-f-", "-n", api.namespace, *flags, stdin=text)


def fit(api, *items):
    done = run(api, as_text(items), "-o", "json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["workloads"]


def warnings(api, *items):
    return [warning["reason"] for found in fit(api, *items) for warning in found["warnings"]]


def test_it_says_how_many_would_start_where_and_at_what_cost_and_writes_nothing(api):
    add_node(api, "a", "t4:2")
    budget = make.budget("vision", [api.namespace], guaranteed="16Gi", limit="24Gi")
    done = run(api, as_text([budget, make.asking(make.deployment("web", 5), "6Gi")]))
    assert " ".join(done.stdout.split()) == (
        f"Deployment {api.namespace}/web: 4 of 5 would start now. - on a/0 (2 pods), a/1 (2 pods) "
        "- cost: 24Gi; team vision would use 24Gi (guaranteed: 16Gi; limit: 24Gi) - 1 would wait "
        "(BudgetLimit): GpuBudget vision: limit.memory: needs 6Gi; 24Gi of 24Gi is used or held; "
        "its start is not known: a pod of web has no time limit "
        "Waiting can help: it starts when others end. They have to count against that same limit, "
        "unless an administrator raises the limit. "
        "! NoRoomToSurge: a rolling update starts a new pod before it ends an old one, and there "
        "would be no room for that pod; set strategy.rollingUpdate.maxUnavailable: 1, or "
        "strategy.type: Recreate"
    )
    assert api.list("resourceclaimtemplates") == api.list("pods") == api.list("gpubudgets") == []


def test_it_suggests_no_gang_for_a_sweep_and_says_what_one_costs(api):
    add_node(api, "a", "t4:2")
    sweep = make.asking(make.job("sweep", 4, completions=20), "25%")
    nightly = sweep | {
        "kind": "CronJob",
        "spec": {"schedule": "@daily", "jobTemplate": {"spec": sweep["spec"]}},
    }
    train = make.asking(make.job("train", 4), "25%")
    by_index = {"completionMode": "Indexed", "backoffLimitPerIndex": 0}
    for item in (sweep, nightly, train | {"spec": train["spec"] | by_index}):
        assert warnings(api, item) == []
    (warning,) = fit(api, train)[0]["warnings"]
    assert "waits until there is room for all 4, and is evicted whole" in warning["message"]


def test_it_warns_when_all_of_a_services_replicas_would_share_one_gpu(api):
    add_node(api, "a", "l4:1")
    web = make.asking(make.deployment("web", 3), "4Gi")
    spread = make.template("spread", make.devices(make.mps(10) | {"placement": "Spread"}))
    spread = spread, make.deployment("web", 3, templates=["spread"])
    assert "another GPU needs room" in fit(api, *spread)[0]["warnings"][0]["message"]
    add_node(api, "b", "l4:1")
    ((reason, message),) = (warning.values() for warning in fit(api, web)[0]["warnings"])
    assert (reason, "all 3 replicas that start would share the GPU a/0" in message) == (
        "OneGpu",
        True,
    )
    assert f"{make.GROUP}/placement: Spread" in message
    apart = make.asking(make.deployment("web", 3, affinity=make.rather_apart("web")), "4Gi")
    single = make.asking(make.deployment("web", 1), "4Gi")
    assert warnings(api, *spread) == warnings(api, apart) == warnings(api, single) == []


def test_a_volume_claim_in_the_manifest_counts_as_bound(api):
    add_node(api, "a")
    api.add_for_test(make.priority_class("high", 1000))
    api.start("low")
    eventually(lambda: bound_pods(api))
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
    volumes = [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]
    pod = make.asking(make.pod("db", volumes=volumes, priorityClassName="high"), "1")
    assert fit(api, pod)[0]["evicts"] == []
    assert fit(api, claim, pod)[0]["evicts"] == [f"{api.namespace}/low"]


def test_it_warns_of_each_trap_and_of_nothing_in_the_recipes(api):
    add_node(api, "a", "t4:4")
    full = make.asking(make.deployment("web", 2), "2")
    assert warnings(api, full) == ["NoRoomToSurge"]
    recreated = full | {"spec": full["spec"] | {"strategy": {"type": "Recreate"}}}
    assert (
        warnings(api, recreated) == warnings(api, make.asking(make.deployment("web", 4), "1")) == []
    )
    one = make.claim("one", make.devices())
    assert warnings(api, one, make.deployment("web", 3, claims=["one"])) == ["SharedClaim"]
    rdma = {"selectors": [{"cel": {"expression": 'device.driver == "dra.net"'}}]}
    nics = one | {"kind": "DeviceClass", "metadata": {"name": "rdma"}, "spec": rdma}
    nic = make.claim("nic", make.devices(device_class="rdma"))
    assert (
        warnings(api, nics, nic, make.asking(make.deployment("web", 3, claims=["nic"]), "1")) == []
    )
    assert warnings(api, make.asking(make.job("train", 2), "1")) == ["NoGang"]
    mounts = [make.limited("c", {}, volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}])]
    assert warnings(api, make.asking(make.pod("p", containers=mounts), "4Gi")) == ["ShmReplaced"]
    own, plain = (
        make.template("own", make.devices(make.mps(10))),
        make.template("plain", make.devices()),
    )
    for job, expected in (
        (make.asking(make.pod("j"), "1"), []),
        (make.asking(make.pod("j"), "tenth"), ["KueueCannotCount"]),
        (make.job("j", 1, templates=["own"]), ["KueueCannotCount"]),
        (make.job("j", 1, claims=["one"]), ["KueueCannotCount"]),
        (make.job("j", 1, templates=["plain"]), []),
    ):
        job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "gpus"}
        tenth = make.parameters("tenth", make.mps(10))
        assert warnings(api, own, plain, one, tenth, job) == expected
    done = run(api, as_text([make.asking(make.job("j", 1), "1") | {"metadata": job["metadata"]}]))
    assert "Kueue cannot count the annotation" in " ".join((done.stdout + done.stderr).split())
    for name in ("vllm", "training"):
        done = run(api, (ROOT / f"examples/recipes/{name}.yaml").read_text())
        assert ("2 of 2 would start now" in done.stdout, "!" in done.stdout) == (True, False)
    done = run(api, (ROOT / "examples/recipes/sweep.yaml").read_text())
    assert ("4 of 4 would start now" in done.stdout, "!" in done.stdout) == (True, False)


@pytest.mark.slow
def test_it_counts_the_pods_of_other_kinds(api):
    add_node(api, "a", "t4:3")
    add_node(api, "b", "t4:2")
    template = make.asking(make.deployment("w", 1), "1")["spec"]["template"]
    gang = make.noted({"spec": {"template": template}}, {f"{make.GROUP}/gang-size": "2"})["spec"]
    roles = {"Master": {"template": template}, "Worker": {"replicas": 5, "template": template}}
    jobs = [
        {"name": "w", "replicas": 2, "template": {"spec": {"parallelism": 2, "template": template}}}
    ]
    groups = {
        "replicas": 3,
        "leaderWorkerTemplate": {"size": 2, "workerTemplate": gang["template"]},
    }
    for kind, spec, counts in (
        ("DaemonSet", {"template": template}, [(None, 2, 2)]),
        ("CronJob", {"jobTemplate": {"spec": {"template": template}}}, [(None, 1, 1)]),
        ("PyTorchJob", {"pytorchReplicaSpecs": roles}, [("Master", 1, 1), ("Worker", 5, 4)]),
        ("JobSet", {"replicatedJobs": jobs}, [("w", 4, 4)]),
        ("LeaderWorkerSet", groups, [("worker", 6, 4)]),
    ):
        found = fit(api, {"kind": kind, "metadata": {"name": "w"}, "spec": spec})
        assert [(w["role"], w["replicas"], w["wouldStart"]) for w in found] == counts


@pytest.mark.slow
def test_it_names_the_pods_that_would_be_evicted_and_frees_a_workloads_own(api):
    add_node(api, "a", "t4:1")
    low = make.asking(make.deployment("low", 1), "1")
    api.create(low)
    (victim,) = eventually(lambda: bound_pods(api))
    (again,) = fit(api, low)
    assert (again["replaces"], again["wouldStart"]) == (1, 1)
    urgent = make.asking(make.pod("urgent", priorityClassName="urgent"), "1")
    (found,) = fit(api, make.priority_class("urgent", 10), urgent)
    assert (found["wouldStart"], found["wouldStartAfterEvictions"]) == (0, 1)
    assert found["evicts"] == [f"{api.namespace}/{victim['metadata']['name']}"]
    assert "deletionTimestamp" not in api.list("pods")[0]["metadata"]


def test_a_tenant_gets_the_checks_and_is_told_what_the_count_leaves_out(api):
    add_node(api, "a")
    flag = f"--kubeconfig={api.tenant_kubeconfig()}"
    done = run(api, as_text([make.asking(make.job("train", 2), "1")]), flag)
    text = " ".join(done.stdout.split())
    assert (done.returncode, "NoGang" in text, "this leaves out evictions" in text) == (
        0,
        True,
        True,
    )


@pytest.mark.slow
def test_bad_input_gets_a_message_that_names_the_cause(api):
    web = make.asking(make.deployment("web", 1), "1")
    for item, message in (
        (make.asking(web, "8GB"), 'did you mean "8Gi"'),
        (web | {"kind": "deployment"}, "did you mean Deployment"),
        (web | {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "Jobset"}, "did you mean JobSet"),
        (make.asking(web, 2), "put it in quotes"),
        (make.pod("p", limits={GPU: 1}), "translate=true"),
        (make.pod("p", ["absent"]), "no ResourceClaimTemplate absent"),
        (make.asking(make.pod("p", cpu="1 core"), "1"), "cpu: '1 core' is not a quantity"),
        (web | {"spec": web["spec"] | {"replicas": "2"}}, "replicas: '2' is not a whole number"),
        (web | {"spec": web["spec"] | {"replicas": 10**9}}, "more than 10,000 pods"),
        (web | {"spec": web["spec"] | {"strategy": "Recreate"}}, "a field has the wrong type"),
        (make.template("t", make.devices(make.mps(500))), "defaultActiveThreadPercentage"),
    ):
        done = run(api, as_text([item]))
        assert (done.returncode, message in " ".join((done.stdout + done.stderr).split())) == (
            1,
            True,
        ), done


# In 27, pods that wait change which GPU is best for the others.
SEEDS = sorted({*range(int(os.environ.get("FIT_SEEDS", "5"))), 27})
ASKS = ["2Gi", "6Gi", "12Gi", "25%", "40%,4Gi", "1", "2", "1g.10gb", "3g.40gb", "half"]
LIMITS = [{GPU: 1}, {GPU: 1, "nvidia.com/gpumem": 5000}, {"nvidia.com/gpu.shared": 1}]


def random_workload(chance, name, most):
    fields = {"cpu": chance.choice([None, "1", "3"])}
    if chance.random() < 0.2:
        fields["nodeSelector"] = {"zone": chance.choice("ab")}
    if chance.random() < 0.15:
        fields["affinity"] = make.apart(name)
    is_translated, count = chance.random() < 0.3, chance.randint(1, most)
    fields["limits"] = chance.choice(LIMITS) if is_translated else None
    if chance.random() < 0.6:
        item = make.deployment(name, count, **fields)
    else:
        item = make.job(name, count, gang_size=chance.choice([None, count]), **fields)
    return item if is_translated else make.asking(item, chance.choice(ASKS))


def random_limits(chance, namespace):
    hard = chance.choice(
        [
            {"pods": "7"},
            {f"requests.{GPU}": "3"},
            {"limits.nvidia.com/gpumem": "60000"},
            {"cpu": "9"},
        ]
    )
    choices = [
        make.budget("team", [namespace], limit=f"{chance.choice([20, 50, 120])}Gi"),
        make.quota(hard),
    ]
    given = [item for item in choices if chance.random() < 0.4]
    return [
        make.parameters("half", make.mps(50, "7Gi")),
        make.limit_range(defaultRequest={"cpu": "500m"}),
        *given,
    ]


def outcome(api, item):
    """Once each of its pods is bound, or has a reason to wait: the nodes of the first."""
    name, spec = item["metadata"]["name"], item["spec"]
    pods = api.list("pods", None, f"labelSelector=app={name}")
    for pod in (pod for pod in pods if not pod["spec"].get("nodeName")):
        condition = api.condition(pod["metadata"]["name"])
        assert (condition.get("status"), "schedulingGates" in pod["spec"]) == ("False", True)
    is_refused = any(
        "exceeded quota" in m and owner.startswith(name) for owner, _, m in api.warnings()
    )
    assert is_refused or len(pods) == spec.get("replicas", spec.get("parallelism"))
    return Counter(filter(None, (pod["spec"].get("nodeName") for pod in pods)))


def used_by_team(api):
    status = api.budget_status("team")
    return status and parse_quantity(status["used"]["memory"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=() if s in (0, 27) else pytest.mark.nightly) for s in SEEDS]
)
def test_it_agrees_with_what_then_happens(api, seed):
    chance = random.Random(seed)
    api.translating()
    for number in range(chance.randint(1, 3)):
        gpus = f"{chance.choice(['t4', 'l4', 'a100-40gb', 'h100', 'h100'])}:{chance.randint(1, 4)}"
        add_node(api, f"n{number}", gpus, {"zone": chance.choice("ab")}, chance.choice(["8", "64"]))
    limits = random_limits(chance, api.namespace)
    for number in range(3):
        item = random_workload(chance, f"w{number}", 8)
        api.set_controller()  # like `fit`, it then knows of requests only by the pods that exist
        (found,) = fit(api, *limits, item)
        for given in limits:
            api.add_for_test(given) if given["kind"] == "GpuBudget" else api.create(given)
        limits = []
        eventually(lambda: all(q["status"].get("hard") for q in api.list("resourcequotas")))
        api.create(item)
        expected = Counter(place["node"] for place in found["places"])
        eventually(lambda item=item, expected=expected: outcome(api, item) == expected, 30)
        if team := found["team"]:
            eventually(lambda team=team: used_by_team(api) == parse_quantity(team["wouldUse"]))
