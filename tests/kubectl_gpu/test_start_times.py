"""`why`, `queue`, `fit` and the console give the same start, on a real API server."""

import json
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

from gpu_core import names
from gpu_core.k8s.pod import Pod
from kubectl_gpu.views import answers
from tests.controller.test_time_limits import gpu_pod, limited
from tests.kubectl_gpu.test_fit import as_text, run
from tests.support import console, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound


@pytest.fixture
def start(api):
    """That of `large`, which waits for `first`, and has `behind` waiting for it."""
    add_node(api, "n", "t4:2")
    api.create(gpu_pod("first", "1h"))
    bound(api, "first")
    api.create(make.asking(make.pod("large"), "2"))
    found = datetime.fromisoformat(eventually(lambda: api.why("large").get("startsBy")))
    api.create(gpu_pod("behind"))
    eventually(lambda: "No start is known" in api.gpu("queue", "-n", api.namespace))
    return found


def words(moment):
    return f"{moment:%H:%M} UTC on {moment:%Y-%m-%d}"


def test_why_queue_and_fit_give_the_start_or_the_pod_that_makes_it_unknown(api, start):
    created = datetime.fromisoformat(api.get("pods", "first")["metadata"]["creationTimestamp"])
    assert timedelta(hours=1) < start - created < timedelta(hours=1, minutes=5)
    promise = f"it starts by {words(start)} at the latest, unless a higher claim comes"
    assert promise in api.why("large")["details"]
    queue = " ".join(api.gpu("queue", "-n", api.namespace).split())
    assert f"{words(start)} NoRoom" in queue
    unknown = "pod large is ahead of it, and has no time limit"
    assert f"No start is known for {api.namespace}/behind: {unknown}." in queue

    def fit(limit):
        done = run(api, as_text([gpu_pod("new", limit)]), "-o=json")
        return json.loads(done.stdout)["workloads"][0]

    assert fit("30m")["wouldStart"] == 1
    assert f"its start is not known: {unknown}" in fit("2h")["details"]


def test_fit_gives_the_start_that_the_controller_then_gives(api):
    add_node(api, "n", "t4:2")
    api.create(gpu_pod("first", "1h"))
    bound(api, "first")
    large = limited(make.asking(make.pod("large"), "2"), "1h")
    (found,) = json.loads(run(api, as_text([large]), "-o=json").stdout)["workloads"]
    api.create(large)
    told = datetime.fromisoformat(eventually(lambda: api.why("large").get("startsBy")))
    assert abs(datetime.fromisoformat(*found["startsBy"]) - told) <= timedelta(minutes=1)


@pytest.mark.slow
def test_the_console_gives_each_start_once(api, start):
    program = Path(sys.executable).with_name("kubectl-gpu")
    with (
        console.serving(program, "ui", f"--kubeconfig={api.sandbox.kubeconfig}") as address,
        console.chromium() as chromium,
        console.opened(chromium, address) as page,
    ):
        page.get_by_role("link", name="Queue").click()
        expect(page.get_by_text(f"starts by {words(start)} at the latest")).to_have_count(1)
        expect(page.get_by_text("its start is not known: pod large is ahead")).to_have_count(1)


@pytest.mark.parametrize("status", [{}, {"phase": "Failed", "reason": "DeadlineExceeded"}])
def test_why_says_that_a_pod_with_a_node_name_uses_up_its_time_while_it_waits(status):
    waits = {"type": names.POD_CONDITION, "status": "False", "reason": "NoRoom", "message": "full"}
    status = {
        "phase": "Pending",
        "startTime": "2026-01-01T00:00:00Z",
        "conditions": [waits],
    } | status
    pod = make.pod("named", nodeName="n", activeDeadlineSeconds=60) | {"status": status}
    last = answers.answer_for(Pod.model_validate(pod), {}).details[-1]
    assert "with spec.nodeName, the time that it waits counts too" in last


@pytest.mark.slow
def test_fit_leaves_the_starts_that_others_have_been_told_where_they_are(api):
    add_node(api, "n", "t4:1")
    api.create(gpu_pod("first", "10h"))
    bound(api, "first")
    api.create(gpu_pod("second", "1h"))
    eventually(lambda: api.why("second").get("startsBy"))
    api.create(gpu_pod("endless"))  # a later round, in which no earlier start is found for `second`
    eventually(lambda: api.why("endless").get("startsBy"))
    api.patch("pods", "first", {"metadata": {"annotations": {names.MAX_RUNTIME: "1h"}}})
    eventually(lambda: api.get("pods", "first")["spec"]["activeDeadlineSeconds"] == 3600)
    new = gpu_pod("new", "1h")
    (found,) = json.loads(run(api, as_text([new]), "-o=json").stdout)["workloads"]
    api.create(new)
    told = datetime.fromisoformat(eventually(lambda: api.why("new").get("startsBy")))
    assert abs(datetime.fromisoformat(*found["startsBy"]) - told) <= timedelta(minutes=1)
