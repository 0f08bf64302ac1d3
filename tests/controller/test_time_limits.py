"""Time limits under the API server's own admission, quotas and validation."""

import json
import re

import pytest
from ruamel.yaml import YAML

from gpu_core import names
from gpu_core.api.time_limits import KUEUE_LABEL, RUN_OUT
from tests.controller.test_asking import apply, workloads
from tests.support import make
from tests.support.cluster import ROOT, Cluster, eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, end
from tests.support.rest import ApiError

HOUR = 3600


def limited(pod, text):
    notes = pod["metadata"].get("annotations", {}) | {names.MAX_RUNTIME: text}
    return pod | {"metadata": pod["metadata"] | {"annotations": notes}}


def gpu_pod(name, limit=None, **fields):
    pod = make.asking(make.pod(name, labels={"app": "w"}, **fields), "1")
    return limited(pod, limit) if limit else pod


def deadline(api, name):
    return api.get("pods", name)["spec"].get("activeDeadlineSeconds")


def queued(item):
    return item | {"metadata": item["metadata"] | {"labels": {KUEUE_LABEL: "600"}}}


def pod_of(api, job):
    """Creates the Job, and returns the name of its pod."""
    selector = f"labelSelector=job-name={api.create(job)['metadata']['name']}"
    return eventually(lambda: api.list("pods", None, selector))[0]["metadata"]["name"]


def within(api, most):
    """Puts the test's namespace in a team whose department has this maxRuntime."""
    department = make.budget("department", []) | {"spec": {"maxRuntime": most}}
    api.add_for_test(department, make.budget("team", [api.namespace], parent="department"))
    eventually(lambda: api.get("gpustandings", "gpu")["status"].get("maxRuntime"))


def test_more_than_the_budget_allows_is_refused_with_the_figure_at_every_kind_and_by_fit(api):
    within(api, "4h")
    said = "it asks for 2d, and GpuBudget department allows at most 4h (maxRuntime)"
    pod = gpu_pod("w", "2d")
    each = workloads({"metadata": pod["metadata"], "spec": pod["spec"]})
    for item in each:
        with pytest.raises(ApiError) as refusal:
            api.create(item)
        assert f"{item['kind']} w: annotation {names.MAX_RUNTIME}: {said}" in str(refusal.value)
    with pytest.raises(ApiError, match=r"'4 hours' is not a duration; did you mean 4h\?"):
        api.create(gpu_pod("bad", "4 hours"))
    for flags in ([], [f"--kubeconfig={api.tenant_kubeconfig()}"]):
        words = ["kubectl", "gpu", "fit", "-f-", "-n", api.namespace, "-o=json", *flags]
        done = api.attempt(*words, stdin=json.dumps(each[0]))
        assert (done.returncode, said in done.stdout) == (1, True)


def test_a_generous_deadline_is_cut_with_a_warning_and_the_manifest_can_be_applied_again(api):
    add_node(api, "a", "t4:1")
    within(api, "4h")
    pod = gpu_pod("generous", activeDeadlineSeconds=168 * HOUR)
    assert "its time limit of 7d is cut short, as GpuBudget department" in apply(api, pod).stderr
    bound(api, "generous")
    again = apply(api, pod)
    assert (again.returncode, deadline(api, "generous")) == (0, 4 * HOUR)
    assert "spec.activeDeadlineSeconds stays 14400" in again.stderr

    def annotate(text):
        api.patch("pods", "generous", {"metadata": {"annotations": {names.MAX_RUNTIME: text}}})

    annotate("1h")
    eventually(lambda: deadline(api, "generous") == HOUR)
    for text, said in {"2h": "can only be lowered", "1": "give it a unit"}.items():
        with pytest.raises(ApiError, match=said):
            annotate(text)


def test_pods_that_the_cycle_may_not_see_are_made_with_their_limits(api):
    add_node(api, "a", "t4:1")
    within(api, "4h")
    api.create(make.claim("shared", make.devices()), make.pod("first", claims=["shared"]))
    bound(api, "first")
    made = (
        make.pod("pinned", claims=["shared"], nodeName="a"),
        limited(make.pod("launcher"), "2d"),
        make.pod("plain"),
    )
    stored = [api.create(pod)["spec"].get("activeDeadlineSeconds") for pod in made]
    assert (deadline(api, "first"), stored) == (4 * HOUR, [4 * HOUR, 48 * HOUR, None])


@pytest.mark.slow
def test_kueues_label_is_read_on_the_job(api):
    add_node(api, "a", "t4:2")
    api.create(make.template("gpu", make.devices()))
    name = pod_of(api, queued(make.job("queued", 1, templates=["gpu"])))
    bound(api, name)
    assert deadline(api, name) == 600
    api.create(make.claim("shared", make.devices()), make.pod("first", claims=["shared"]))
    bound(api, "first")
    pinned = make.job("pinned", 1, claims=["shared"], nodeName="a")
    assert deadline(api, pod_of(api, queued(pinned))) == 600


@pytest.mark.slow
def test_the_manuals_job_ends_and_is_refused_as_it_says(api):
    add_node(api, "a", "t4:1")
    page = (ROOT / "docs/time-limits.md").read_text()
    job, budget = map(YAML(typ="safe").load, re.findall(r"```yaml\n(.*?)```", page, re.S)[:2])
    name = pod_of(api, job)
    bound(api, name)
    assert deadline(api, name) == 4 * HOUR
    api.patch("pods", f"{name}/status", {"status": {"phase": "Failed", "reason": RUN_OUT}})
    eventually(lambda: api.get("jobs", "train")["status"].get("failed"))
    shown = re.search(r"\$ kubectl gpu why .*?\n(.*?)```", page, re.S)[1]
    shown = shown.replace("team-a/train-x7k2p", f"{api.namespace}/{name}")
    for subject in (name, "job/train"):
        assert " ".join(shown.split()) in " ".join(
            api.gpu("why", subject, "-n", api.namespace).split()
        )

    api.add_for_test(budget | {"spec": budget["spec"] | {"namespaces": [api.namespace]}})
    with pytest.raises(ApiError) as refusal:
        api.call("POST", f"{api.path('jobs')}?dryRun=All", job)
    assert re.search(r"```text\n(.*)\n", page)[1] in str(refusal.value)


@pytest.mark.slow
def test_a_quota_on_terminating_pods_holds_a_limited_pod_back_before_it_gets_a_gpu(api):
    add_node(api, "a", "t4:2")
    spec = {"hard": {"pods": "1"}, "scopes": ["Terminating"]}
    api.create(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": spec}
    )
    eventually(lambda: api.get("resourcequotas", "q")["status"].get("used"))
    api.create(gpu_pod("first", "1h"))
    bound(api, "first")
    api.create(gpu_pod("second", "1h"))
    assert "exceeded quota: q" in api.waiting("second", "QuotaExceeded")
    assert api.grants("second") == []
    end(api, "first")
    bound(api, "second")
    assert deadline(api, "second") == HOUR


@pytest.mark.slow
def test_the_annotation_works_when_kube_scheduler_allocates(tmp_path):
    options = {"gpus": "t4:1", "stand_in": True, "settings": ["allocator=scheduler"]}
    with Cluster.up(tmp_path, **options) as api, api.test():
        assert api.create(gpu_pod("short", "6s"))["spec"]["activeDeadlineSeconds"] == 6
        api.running("short")
        api.create(gpu_pod("next"))
        assert "its time limit of 6s ends it at" in api.event("short", "TimeLimitNear")
        api.running("next")
        assert api.why("short")["headline"] == "has ended at its time limit of 6s"
        assert api.create(queued(gpu_pod("labelled")))["spec"]["activeDeadlineSeconds"] == 600
        assert "activeDeadlineSeconds" not in api.create(queued(make.pod("plain")))["spec"]
        api.create(make.template("gpu", make.devices()))
        assert deadline(api, pod_of(api, queued(make.job("job", 1, templates=["gpu"])))) == 600
