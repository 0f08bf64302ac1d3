"""What the commands say of borrowing and its terms, on a real API server."""

import json
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import console, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.kubelets import Kubelets

CLOSED = "as a GPU that its shares close to other teams counts in full"


def words(text):
    return " ".join(text.split())


def why(api, name, namespace):
    return words(api.gpu("why", name, "-n", namespace))


def notebook(name):
    return make.asking(make.pod(name), "4Gi")


def start(api, pod, namespace):
    api.create(pod, namespace=namespace)
    eventually(lambda: api.get("pods", pod["metadata"]["name"], namespace)["spec"].get("nodeName"))


@pytest.fixture
def users(api):
    """Three namespaces of a team that is guaranteed one of two T4s. The first has a notebook."""
    add_node(api, "a", "t4:2")
    namespaces = [api.new_namespace() for _ in range(3)]
    api.add_for_test(make.budget("users", namespaces, "15Gi"))
    start(api, notebook("first"), namespaces[0])
    return namespaces


def test_fit_budget_and_why_say_that_closed_gpus_are_borrowed(api, users):
    def fit(namespace):
        command = ("kubectl", "gpu", "fit", "-f-", "-n", namespace)
        return words(api.run(*command, stdin=json.dumps(notebook("second"))))

    assert "borrow" not in fit(users[0])
    assert f"limit: none) - the team would borrow 15Gi, {CLOSED}" in fit(users[1])
    eventually(lambda: words(api.gpu("budget")).endswith("users 15Gi 4Gi 0 0 1 none"))

    start(api, notebook("second"), users[1])
    api.create(notebook("third"), namespace=users[2])
    said = f"users 15Gi 8Gi 15Gi 1 1 none Team users borrows more than its use shows, {CLOSED}."
    eventually(lambda: words(api.gpu("budget")).endswith(said))
    eventually(lambda: f"the team borrows 15Gi, {CLOSED}" in why(api, "third", users[2]))


@pytest.mark.slow
def test_the_consoles_bar_shows_closed_gpus_as_borrowed(api, users):
    start(api, notebook("second"), users[1])
    program = Path(sys.executable).with_name("kubectl-gpu")
    with (
        console.serving(program, "ui", f"--kubeconfig={api.sandbox.kubeconfig}") as address,
        console.chromium() as chromium,
        console.opened(chromium, address) as page,
    ):
        page.get_by_role("link", name="Teams").click()
        within, borrowed = (page.locator(f"#team-users .{part}") for part in ("within", "borrowed"))
        expect(borrowed).to_be_visible()
        assert borrowed.bounding_box()["width"] == pytest.approx(
            within.bounding_box()["width"], 1e-2
        )


def test_why_says_that_a_disruption_budget_gives_way_to_a_guarantee(api):
    add_node(api, "a", "t4:1")
    owner = api.new_namespace()
    api.add_for_test(make.budget("owner", [owner], "15Gi"))
    with Kubelets(api):
        api.start("hog", labels={"app": "hog"})
        api.running("hog")
        api.create(make.disruption_budget("keep", "hog"))
        eventually(lambda: api.get("poddisruptionbudgets", "keep")["status"]["currentHealthy"])
        api.start("want", namespace=owner)
        api.waiting("want", "EvictionBlocked", owner)
    assert "gives way only to a guarantee, just before its deadline" in why(api, "want", owner)
    said = "otherwise be evicted for it; 1 GPU: taken whole"
    eventually(lambda: said in api.gpu("budget"))


def test_why_blames_no_limit_where_a_pod_may_not_borrow(api):
    add_node(api, "a", "t4:1")
    limited = api.new_namespace()
    api.add_for_test(make.budget("owner", [limited], "15Gi", "15Gi"))
    eventually(lambda: api.budget_status("owner"))
    api.start("critical", priorityClassName="system-cluster-critical")
    api.waiting("critical", "BudgetLimit")
    said = why(api, "critical", api.namespace)
    assert said.endswith("Waiting helps only if other pods end that cannot be evicted either.")

    start(api, notebook("first"), limited)
    api.create(make.asking(make.pod("more"), "12Gi"), namespace=limited)
    api.waiting("more", "BudgetLimit", limited)
    assert why(api, "more", limited).endswith("unless an administrator raises the limit.")


def test_why_says_that_a_gang_waits_for_its_volume_and_names_only_some_holders(api):
    add_node(api, "a", "t4:2")
    owner = api.new_namespace()
    api.add_for_test(make.budget("owner", [owner], "30Gi"))
    for name in ("one", "two"):
        start(api, make.asking(make.pod(name), "1"), api.namespace)
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    head = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    job = make.asking(make.job("train", 2, gang_size=2, volumes=volumes), "1")
    api.create(head | {"spec": spec}, job, namespace=owner)
    name = eventually(lambda: api.list("pods", owner))[0]["metadata"]["name"]
    outlook = "it starts when its volume claims are bound, and there is room."
    eventually(lambda: why(api, name, owner).endswith(outlook))
    eventually(lambda: "those GPUs of a are used by" in why(api, name, owner))
