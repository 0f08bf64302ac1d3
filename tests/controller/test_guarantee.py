"""What only real parts can show of the guarantee: the Job controller, RBAC, webhook and kubelet."""

import json
from datetime import datetime

import pytest

from gpu_core import names
from gpu_core.client import evictions
from gpu_core.client.client import Client, connect
from gpu_core.client.errors import DisruptionBudgetError
from gpu_core.k8s.pod import Pod
from gpu_sandbox.pod_endings import ON_SIGTERM
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.kubelets import Kubelets
from tests.support.rest import ApiError

pytestmark = [pytest.mark.minutes(2), pytest.mark.slow]
DEADLINE = 15
SHORT_DEADLINE = f"scheduling.reclaimDeadlineSeconds={DEADLINE}"
DAY = 24 * 3600
TRACKING = "batch.kubernetes.io/job-tracking"
POLICY = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
JOBS = {
    "plain": {},
    "plain-policy": {"podFailurePolicy": POLICY},
    "indexed": {"completionMode": "Indexed"},
    "indexed-policy": {"completionMode": "Indexed", "podFailurePolicy": POLICY},
}


@pytest.fixture
def t4(api):
    """One node with one T4, whose pods are reported as running."""
    add_node(api, "n", "t4:1")
    with Kubelets(api):
        yield api


def team(cluster, name, guaranteed=None, limit=None):
    """Returns its namespace, once the controller knows of its budget."""
    namespace = cluster.new_namespace()
    cluster.add_for_test(make.budget(name, [namespace], guaranteed, limit))
    eventually(lambda: cluster.budget_status(name))
    return namespace


def guarantee_met(cluster, budget):
    conditions = cluster.budget_status(budget).get("conditions", ())
    return next((c for c in conditions if c["type"] == "GuaranteeMet"), {})


def running(cluster, count, namespace=None):
    """Returns the pods' names, once there are so many and all run."""

    def check():
        pods = cluster.list("pods", namespace)
        assert [pod["status"]["phase"] for pod in pods] == ["Running"] * count
        return {pod["metadata"]["name"] for pod in pods}

    return eventually(check)


def reclaims(cluster):
    return cluster.list("events", None, "fieldSelector=reason=Reclaimed")


def is_paused(cluster, namespace):
    """Whether a pod waits because its owner's last one failed."""
    pods = cluster.list("pods", namespace, "fieldSelector=status.phase=Pending")
    said = (cluster.condition(pod["metadata"]["name"], namespace) for pod in pods)
    return any("which failed at once" in condition.get("message", "") for condition in said)


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def words(text):
    return " ".join(text.split())


def commanded(*command):
    """The fields of a pod that runs this on a whole GPU."""
    container = make.container(claims=["gpu"], command=list(command))
    return {"templates": ["gpu"], "containers": [container]}


def start_jobs(api, jobs):
    """Each has one pod, which exits 0 when it is told to end, and may never fail."""
    api.create(make.template("part", make.devices(make.mps(25))))
    for name, spec in jobs.items():
        job = make.noted(make.job(name, 1, templates=["part"]), {ON_SIGTERM: "Succeed"})
        api.create(job | {"spec": job["spec"] | spec | {"backoffLimit": 0}})
    return running(api, len(jobs))


def assert_made_again_and_not_counted(api, evicted):
    assert not running(api, len(JOBS)) & evicted

    def check():
        for job in api.list("jobs"):
            counts = {key: job["status"].get(key, 0) for key in ("ready", "failed", "succeeded")}
            assert counts == {"ready": 1, "failed": 0, "succeeded": 0}, job
            assert not job["status"].get("conditions"), job
            assert not job["status"].get("uncountedTerminatedPods"), job
        return True

    eventually(check)


@pytest.mark.each_release
def test_a_job_counts_a_reclaimed_pod_as_neither_failed_nor_done(t4):
    owner = team(t4, "owner", "15Gi")
    evicted = start_jobs(t4, JOBS)
    t4.start("want", namespace=owner)
    t4.running("want", owner)
    t4.remove("want", namespace=owner)
    assert_made_again_and_not_counted(t4, evicted)


@pytest.mark.each_release
def test_a_job_counts_a_drained_pod_as_neither_failed_nor_done(t4):
    evicted = start_jobs(t4, JOBS)
    assert "n drained" in t4.gpu("drain", "n")
    t4.gpu("uncordon", "n")
    assert_made_again_and_not_counted(t4, evicted)


def test_a_job_still_counts_a_pod_that_a_drain_could_not_evict(t4):
    (name,) = start_jobs(t4, {"kept": {}})
    t4.create(make.disruption_budget("keep", "kept"))
    eventually(lambda: t4.get("poddisruptionbudgets", "keep")["status"]["currentHealthy"])
    done = t4.attempt("kubectl", "gpu", "drain", "n", "--timeout=1s")
    assert done.returncode == 1
    assert f"blocked: pod {t4.namespace}/{name}" in words(done.stdout + done.stderr)
    metadata = t4.get("pods", name)["metadata"]
    assert (metadata["finalizers"], metadata.get("deletionTimestamp")) == ([TRACKING], None)
    t4.patch("pods", f"{name}/status", {"status": {"phase": "Succeeded"}})
    eventually(lambda: t4.get("jobs", "kept")["status"].get("succeeded") == 1)


async def test_the_finalizer_is_put_back_if_a_disruption_budget_comes_after_the_dry_run(t4):
    (name,) = start_jobs(t4, {"kept": {}})

    class Overtaken(Client):
        async def evict(self, pod, *, dry_run=False, **options):
            if not dry_run:
                assert not t4.get("pods", name)["metadata"].get("finalizers")
                t4.create(make.disruption_budget("keep", "kept"))
                eventually(lambda: t4.list("poddisruptionbudgets")[0]["status"]["currentHealthy"])
            await super().evict(pod, dry_run=dry_run, **options)

    pod = Pod.model_validate(t4.get("pods", name))
    async with connect("test", str(t4.sandbox.kubeconfig)) as client:
        with pytest.raises(DisruptionBudgetError):
            await evictions.evict(Overtaken(client.transport), pod)
    metadata = t4.get("pods", name)["metadata"]
    assert metadata["finalizers"] == [TRACKING]
    assert names.UNTRACKED not in metadata.get("annotations", {})


def test_a_borrowers_disruption_budget_holds_until_just_before_the_deadline(t4):
    """The controller has the chart's rights, and only a deletion gets past the budget."""
    owner = team(t4, "owner", "15Gi")
    t4.create(make.template("gpu", make.devices()), make.deployment("hog", 1, templates=["gpu"]))
    (hog,) = running(t4, 1)
    t4.create(make.disruption_budget("keep", "hog"))
    eventually(lambda: t4.get("poddisruptionbudgets", "keep")["status"]["currentHealthy"])
    t4.start("want", namespace=owner)
    assert "are protected, and give way at" in t4.waiting("want", "EvictionBlocked", owner)
    eventually(lambda: "EvictionBlocked" in guarantee_met(t4, "owner").get("message", ""))
    assert guarantee_met(t4, "owner")["status"] == "False"
    since = seconds(t4.budget_status("owner")["waitingSince"])
    assert running(t4, 1) == {hog}

    # Only now, so that a slow machine cannot miss the wait.
    t4.set_controller(SHORT_DEADLINE)
    t4.running("want", owner)
    (event,) = eventually(lambda: reclaims(t4))
    assert event["involvedObject"]["name"] == hog
    assert seconds(event["metadata"]["creationTimestamp"]) >= since + DEADLINE // 2
    eventually(lambda: guarantee_met(t4, "owner")["status"] == "True")
    eventually(lambda: "waitingSince" not in t4.budget_status("owner"))


def test_the_controller_finds_out_that_a_pod_has_failed_though_its_watch_does_not_say(t4):
    add_node(t4, "m", "t4:1")
    owner, template = team(t4, "owner", "30Gi"), make.template("gpu", make.devices())
    t4.create(template, make.deployment("serve", 2, templates=["gpu"]))
    running(t4, 2)
    t4.create(template, make.job("job", 1, 2, templates=["gpu"]), namespace=owner)
    (name,) = running(t4, 1, owner)
    t4.patch("pods", f"{name}/status", {"status": {"phase": "Failed"}}, owner)
    eventually(lambda: t4.get("jobs", "job", owner)["status"].get("failed"))
    # The room that is kept does for one of its next two pods.
    t4.patch("jobs", "job", {"spec": {"parallelism": 2}}, owner)
    eventually(lambda: is_paused(t4, owner))
    assert len(eventually(lambda: reclaims(t4))) == 1


def test_the_webhook_holds_a_pod_with_a_node_name_to_its_teams_limit(t4):
    limited = team(t4, "limited", limit="8Gi")
    claim = make.claim("shared", make.devices(make.mps(memory="4Gi")))
    t4.create(claim, make.pod("first", claims=["shared"]), namespace=limited)
    t4.running("first", limited)
    t4.create(make.pod("second", claims=["shared"], nodeName="n"), namespace=limited)
    eventually(lambda: t4.list("resourceclaims", limited)[0]["status"]["reservedFor"][1:])
    eventually(lambda: t4.condition("second", limited).get("reason") == "Joined")
    eventually(lambda: t4.budget_status("limited")["used"]["memory"] == "8Gi")
    with pytest.raises(ApiError, match=r"spec\.nodeName: .* past GpuBudget limited: limit\.memory"):
        t4.create(make.pod("third", claims=["shared"], nodeName="n"), namespace=limited)
    with pytest.raises(ApiError, match=r"spec\.nodeName: .*/shared has its GPUs on node n,"):
        t4.create(make.pod("away", claims=["shared"], nodeName="other"), namespace=limited)
    orphan = json.dumps(make.budget("limited", [limited], parent="gone"))
    assert t4.attempt("kubectl", "apply", "-f-", stdin=orphan).returncode == 0
    with pytest.raises(ApiError, match=r"spec\.nodeName: .* not known .* no GpuBudget gone"):
        t4.create(make.pod("third", claims=["shared"], nodeName="n"), namespace=limited)
    assert running(t4, 2, limited) == {"first", "second"}


@pytest.mark.parametrize(
    ("guaranteed", "limit", "reason", "cause"),
    [
        ("30Gi", None, "Overcommitted", "guarantee 30Gi, and the usable GPUs have 15Gi"),
        ("15Gi", {"gpus": {"nvidia-tesla-t4": 0.2}}, "BeyondLimit", "limit.gpus allows only 3Gi"),
    ],
    ids=["beyond the cluster", "beyond its own limit"],
)
def test_a_guarantee_that_cannot_be_met_is_warned_of(t4, guaranteed, limit, reason, cause):
    def warnings(*amounts):
        text = json.dumps(make.budget("owner", [t4.namespace], *amounts))
        done = t4.attempt("kubectl", "apply", "-f-", stdin=text)
        assert done.returncode == 0, done.stderr
        return done.stderr

    t4.add_for_test(make.budget("owner", [t4.namespace]))
    said = warnings(guaranteed, limit)
    assert said.startswith("Warning: GpuBudget owner: its guarantee cannot be met: ")
    assert cause in said
    eventually(lambda: cause in guarantee_met(t4, "owner").get("message", ""))
    condition = guarantee_met(t4, "owner")
    assert (condition["status"], condition["reason"]) == ("False", reason)
    assert warnings("15Gi") == ""
    eventually(lambda: guarantee_met(t4, "owner")["status"] == "True")


@pytest.mark.parametrize(
    "is_deleted",
    [pytest.param(False, marks=pytest.mark.nightly), True],
    ids=["evicted", "deleted by its tenant"],
)
def test_a_days_grace_is_cut_to_the_deadline(cluster, is_deleted):
    cluster.set_controller(SHORT_DEADLINE)
    owner = team(cluster, "owner", "40Gi")
    deaf = commanded("sh", "-c", "trap '' TERM; sleep 999999")
    slow = make.pod("slow", terminationGracePeriodSeconds=DAY, **deaf)
    cluster.create(make.template("gpu", make.devices()), slow)
    cluster.running("slow")
    if is_deleted:
        cluster.delete("pods", "slow")
    cluster.start("want", namespace=owner)

    def shortened():
        metadata = cluster.get("pods", "slow")["metadata"]
        assert 0 < metadata.get("deletionGracePeriodSeconds", DAY) < DAY
        return metadata

    metadata = eventually(shortened)
    if is_deleted:
        # The kubelet ignores a grace period that is shortened, so the kill is the plugin's.
        killed_at = seconds(metadata["deletionTimestamp"]) + evictions.KILL_MARGIN_SECONDS
        since = eventually(lambda: cluster.budget_status("owner").get("waitingSince"))
        assert killed_at <= seconds(since) + DEADLINE
    else:
        assert metadata["deletionGracePeriodSeconds"] < DEADLINE
    cluster.running("want", owner)
    eventually(lambda: not cluster.list("pods"))


def test_pods_with_a_node_name_do_not_keep_a_shared_claim_from_being_reclaimed(cluster):
    owner = team(cluster, "owner", "40Gi")
    claim = make.claim("shared", make.devices(make.mps(memory="4Gi")))
    cluster.create(claim, make.pod("first", claims=["shared"]))
    cluster.running("first")
    cluster.create(make.deployment("pinned", 2, claims=["shared"], nodeName="node-1"))
    running(cluster, 3)
    cluster.start("want", namespace=owner)
    cluster.running("want", owner)
    assert "allocation" not in cluster.get("resourceclaims", "shared")["status"]
    eventually(lambda: {pod["status"]["phase"] for pod in cluster.list("pods")} == {"Pending"})


def job_beside_a_borrower(cluster, command, completions):
    """Returns the namespace of a guaranteed Job, whose pods each need the borrower's GPU."""
    owner, template = team(cluster, "owner", "40Gi"), make.template("gpu", make.devices())
    cluster.create(template, make.deployment("serve", 1, templates=["gpu"]))
    running(cluster, 1)
    cluster.create(template, make.job("job", 1, completions, **commanded(command)), namespace=owner)
    return owner


def test_a_job_whose_pods_run_one_after_another_evicts_once(cluster):
    owner = job_beside_a_borrower(cluster, "true", completions=3)
    eventually(lambda: cluster.get("jobs", "job", owner)["status"].get("succeeded") == 3, 120)
    assert len(eventually(lambda: reclaims(cluster))) == 1


@pytest.mark.nightly
def test_a_job_whose_pods_fail_at_once_evicts_once(cluster):
    """Its first retries find the room kept. A later one comes too late, and waits."""
    owner = job_beside_a_borrower(cluster, "false", completions=1)
    eventually(lambda: is_paused(cluster, owner), 300)
    running(cluster, 1)
    assert len(eventually(lambda: reclaims(cluster))) == 1
