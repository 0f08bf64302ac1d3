"""`kubectl gpu suspend` and `resume`, and what the other commands show of a suspended pod."""

import json
import re
import sys
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpu_core import names
from gpu_core.api.suspension import Suspension, Wish
from gpu_core.k8s.pod import Pod
from kubectl_gpu.commands.suspending import known_at_once, outcome_of
from kubectl_gpu.reading.controller import DOWN
from kubectl_gpu.views.answers import answer_for
from tests.support import console, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound

NOW = datetime.now(UTC)


def stored(step, serial=1, cause="Asked", since=NOW, **fields):
    record = Suspension(serial=serial, step=step, cause=cause, since=since, **fields)
    status = "False" if step == "Resumed" else "True"
    message = json.dumps(record.to_json())
    return {"type": names.SUSPENDED_CONDITION, "status": status, "reason": step, "message": message}


def told(kind, reason, message):
    return {"type": kind, "status": "False", "reason": reason, "message": message}


def pod_with(*conditions, **metadata):
    status = {"phase": "Running", "conditions": conditions}
    return Pod.model_validate({"metadata": {"name": "it", "uid": "1"} | metadata, "status": status})


NO_RAM = told(names.SUSPENDABLE_CONDITION, "CannotSuspend", "too little RAM")
NO_ROOM = told(names.POD_CONDITION, "NoRoom", "taken whole")
MAKING_ROOM = told(names.POD_CONDITION, "MakingRoom", "a pod is ending")
WAITS = stored("Suspended", 2, waits_since=NOW)


@pytest.mark.parametrize(
    ("action", "pod", "state", "is_final"),
    [
        ("suspend", pod_with(stored("Resumed", 1)), "Pending", False),
        ("suspend", pod_with(stored("Resumed", 1), NO_RAM), "Failed", True),
        ("suspend", pod_with(stored("Suspending", 2)), "Pending", False),
        ("suspend", pod_with(WAITS), "Pending", False),
        ("suspend", pod_with(stored("Suspended", 2)), "Suspended", True),
        ("suspend", pod_with(stored("Resumed", 2)), "Failed", False),
        ("suspend", pod_with(stored("Resumed", 2), NO_RAM), "Failed", True),
        ("suspend", pod_with(stored("Suspended", 2), uid="2"), "Failed", True),
        ("resume", pod_with(stored("Suspended", 2), NO_ROOM), "Pending", False),
        ("resume", pod_with(WAITS, MAKING_ROOM), "Waiting", False),
        ("resume", pod_with(WAITS, NO_ROOM), "Waiting", True),
        ("resume", pod_with(stored("Resuming", 2), NO_ROOM), "Pending", False),
        ("resume", pod_with(stored("Resumed", 2)), "Running", True),
        ("resume", pod_with(stored("Resuming", 2), deletionTimestamp=NOW), "Failed", True),
        ("resume", None, "Failed", True),
    ],
)
def test_only_word_of_the_suspension_that_was_asked_for_ends_the_wait(action, pod, state, is_final):
    outcome = outcome_of(pod_with(), pod, Wish(action, 2))
    assert (outcome.state, outcome.is_final) == (state, is_final)


def test_a_pod_that_a_reboot_has_made_pending_can_still_be_resumed():
    pod = pod_with(stored("Suspended"))
    pending = pod.model_copy(update={"status": pod.status.model_copy(update={"phase": "Pending"})})
    assert known_at_once(pending, [], "resume") is None


def run(api, name, spec=None, namespace=None, **fields):
    api.start(name, spec, namespace, **fields)
    bound(api, name, namespace)
    api.patch("pods", f"{name}/status", {"status": {"phase": "Running"}}, namespace)


def attempt(api, *words):
    done = api.attempt("kubectl", "gpu", *words)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def wish_on(api, name, namespace=None):
    return api.get("pods", name, namespace)["metadata"].get("annotations", {}).get(names.OWNER_ASKS)


def test_what_cannot_work_is_said_at_once_and_nothing_is_written(api):
    add_node(api, "a", "t4:3")
    run(api, "shared", make.mps(10))
    run(api, "pair", request={"count": 2})
    api.start("waiting")
    api.create(make.pod("plain", nodeName="a"))
    api.patch("pods", "plain/status", {"status": {"phase": "Running"}})
    causes = {
        "shared": "a process under MPS cannot be suspended",
        "pair": "it has 2 GPUs",
        "waiting": "it is Pending",
        "plain": "it has no GPU",
    }
    code, said = attempt(api, "suspend", "-n", api.namespace, *causes)
    assert code == 1
    for name, cause in causes.items():
        assert f"error: pod {api.namespace}/{name} cannot be suspended: {cause}" in said
        assert wish_on(api, name) is None
    assert attempt(api, "resume", "-A", "pod/pair") == (
        0,
        f"pod {api.namespace}/pair is not suspended",
    )
    assert "does not name a pod" in attempt(api, "suspend", "deploy/web")[1]
    assert "there is no pod default/pair" in attempt(api, "resume", "pair")[1]


def test_a_tenant_asks_only_for_the_pods_that_it_may_edit(api):
    add_node(api, "a", "t4:2")
    other = api.new_namespace()
    run(api, "mine")
    run(api, "theirs", namespace=other)
    as_viewer = f"--kubeconfig={api.tenant_kubeconfig(other)}"
    code, said = attempt(api, "suspend", "theirs", as_viewer)
    assert (code, "takes `patch` on it" in said) == (1, True)
    as_editor = f"--kubeconfig={api.tenant_kubeconfig(role='edit')}"
    code, said = attempt(api, "suspend", "theirs", "-n", other, as_editor)
    assert (code, "forbidden" in said, wish_on(api, "theirs", other)) == (1, True, None)
    assert attempt(api, "suspend", "mine", "--dry-run", as_editor)[0] == 0
    assert wish_on(api, "mine") is None
    assert attempt(api, "suspend", "mine", "--no-wait", as_editor)[0] == 0
    assert wish_on(api, "mine") == f"suspend 1 {api.get('pods', 'mine')['metadata']['uid']}"


def tell(api, name, *conditions, **activity):
    """Writes what the controller and the node's plugin would."""
    pod = api.patch("pods", f"{name}/status", {"status": {"conditions": conditions}})
    entry = {"podUid": pod["metadata"]["uid"], **activity}
    api.patch("gpunodes", "a/status", {"status": {"activity": [entry]}})


def test_each_step_is_shown_and_only_a_suspended_pods_room_is_free(api):
    add_node(api, "a", "h100:1")
    run(api, "notebook")
    api.sandbox.stop("controller")
    as_tenant = f"--kubeconfig={api.tenant_kubeconfig()}"
    then = NOW - timedelta(hours=3)
    for step, words, fit in (
        ("Suspending", "being suspended as idle", "-"),
        ("Resuming", "suspended as idle 3h ago; is resuming", "-"),
        ("Suspended", "suspended as idle 3h ago; sleeps", "whole GPU"),
    ):
        tell(api, "notebook", stored(step, cause="Idle", since=then), serial=1)
        listed = json.loads(api.gpu("list", "-ojson"))
        (gpu,) = listed["items"]
        assert (gpu["largestFit"], gpu["holders"][0]["suspension"]["step"]) == (fit, step)
        assert listed["totals"]["bookedGpus"] == 1 - listed["totals"]["suspendedGpus"]
        assert f"notebook a whole GPU ({words})" in attempt(api, "list", as_tenant)[1]
        assert api.why("notebook")["reason"] == step
    assert (
        "1 suspended pod has given up 1.00 GPUs. Others have booked 0.00" in attempt(api, "list")[1]
    )
    assert attempt(api, "top", as_tenant)[1].count("?/- ? - suspended") == 1
    assert attempt(api, "why", as_tenant)[1] == (
        f"Pod {api.namespace}/notebook is suspended (Suspended). - it was suspended as idle 3h "
        "ago, and its GPU memory is in host RAM - it sleeps, and asks for its GPU again when its "
        f"CPU use rises, or after `kubectl gpu resume -n {api.namespace} notebook` warning: {DOWN}; "
        "an administrator can run `kubectl gpu doctor`"
    )
    assert f"{api.namespace}/notebook evicted" in api.gpu("drain", "a", "--force", "--dry-run")


@pytest.mark.slow
def test_the_console_shows_a_suspended_pod_that_waits_to_a_tenant_too(api):
    def page(address, query):
        with urllib.request.urlopen(f"{address}?{query}") as response:
            return " ".join(re.sub("<[^>]*>", " ", response.read().decode()).split())

    add_node(api, "a", "h100:1")
    run(api, "trial")
    api.sandbox.stop("controller")
    tell(api, "trial", stored("Suspended", cause="Preempted", waits_since=NOW), NO_ROOM, serial=1)
    program, key = Path(sys.executable).with_name("kubectl-gpu"), f"{api.namespace}/trial"
    for kubeconfig in (api.tenant_kubeconfig(), api.sandbox.kubeconfig):
        with console.serving(program, "ui", f"--kubeconfig={kubeconfig}") as address:
            eventually(lambda at=address: "suspended for another pod" in page(at, ""))
            assert "NoRoom ‖ suspended" in page(address, "view=queue")
            assert "is suspended, and is waiting for its GPU" in page(address, f"pod={key}")
            if kubeconfig == api.sandbox.kubeconfig:
                assert "1 GPU, 0% booked" in page(address, "state=suspended")
                assert "1 suspended pod has given up 1.00 GPUs" in page(address, "")
                assert "waits for its GPU" in page(address, "gpu=a/0")


@pytest.mark.parametrize(("cause", "outcome"), [("Asked", "resumed"), ("Idle", "evicted")])
def test_why_says_what_follows_if_the_node_does_not_answer(cause, outcome):
    pod = pod_with(stored("Suspending", cause=cause, step_by=NOW + timedelta(hours=9)))
    assert f"it is {outcome} unless" in answer_for(pod, {}).details[-1]


def test_why_tells_a_running_pod_that_it_is_idle_and_could_not_be_suspended():
    soon = told(names.IDLE_CONDITION, "IdleSoon", "it gives way in 10m")
    assert answer_for(pod_with(soon, NO_RAM), {}).details == (
        "IdleSoon: it gives way in 10m",
        "CannotSuspend: too little RAM",
    )
    assert answer_for(pod_with(told(names.IDLE_CONDITION, "Busy", "it works")), {}).details == ()
