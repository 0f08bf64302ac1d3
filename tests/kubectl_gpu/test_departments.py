"""What `fit` and the console say of a tree of budgets, on a real API server."""

import json
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import console, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.organisation import H100, budget, h100s, memory, selecting


@pytest.fixture
def namespaces(api):
    """Research may have two of three H100s, and speech has one of those."""
    add_node(api, "n", "h100:3")
    found = {name: api.new_namespace({"team": name}) for name in ("vision", "speech")}
    api.add_for_test(
        budget("research", guaranteed=h100s(2), limit=h100s(2)),
        *(selecting(name, parent="research", guaranteed=h100s(1)) for name in found),
    )
    api.create(make.asking(make.pod("first"), "1"), namespace=found["speech"])
    eventually(lambda: api.get("pods", "first", found["speech"])["spec"].get("nodeName"))
    return found


def test_fit_holds_a_selected_namespace_to_its_departments_limit(api, namespaces):
    def fit(namespace, *more, flags=()):
        items = [*more, make.asking(make.job("train", 2), "1")]
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        done = api.attempt("kubectl", "gpu", "fit", "-f-", "-n", namespace, *flags, stdin=text)
        return " ".join(done.stdout.split())

    def written(name, **labels):
        metadata = {"name": name, "labels": labels}
        return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}

    own = namespaces["vision"]
    said = (
        f"- cost: 80Gi; team vision would use 80Gi, of which 1 {H100} (guaranteed: 1 {H100}; "
        f"limit: none) - department research would use 160Gi, of which 2 {H100} (guaranteed: "
        f"2 {H100}; limit: 2 {H100}) - 1 would wait (BudgetLimit): GpuBudget research: "
    )
    assert said in fit(own)
    # A manifest that names the namespace leaves its other labels on it.
    assert said in fit(own, written(own))
    (found,) = json.loads(fit("new", written("new", team="vision"), flags=["-ojson"]))["workloads"]
    assert (found["wouldStart"], found["team"]["wouldBorrow"]) == (1, "0")
    assert [(d["name"], d["limitGpus"]) for d in found["team"]["departments"]] == [
        ("research", {H100: "2"})
    ]
    # Only one H100 is guaranteed to nobody, and research lends its other.
    by_name = {"matchLabels": {"kubernetes.io/metadata.name": "new"}}
    sales = budget("sales", namespaceSelector=by_name, guaranteed=memory(160))
    assert f"- the team would borrow 1 {H100} " in fit("new", written("new"), sales)


@pytest.mark.slow
def test_the_console_draws_the_tree_and_follows_a_new_label(api, namespaces):
    program = Path(sys.executable).with_name("kubectl-gpu")
    with (
        console.serving(program, "ui", f"--kubeconfig={api.sandbox.kubeconfig}") as address,
        console.chromium() as chromium,
        console.opened(chromium, address) as page,
    ):
        page.get_by_role("link", name="Teams").click()
        top, speech, vision = (page.locator(f"#team-{n}") for n in ("research", "speech", "vision"))
        expect(top).to_contain_text(f"{H100}: 1 of 2")
        expect(speech).to_contain_text(f"{H100}: 1 of 1")
        above, below = (row.locator("th .dim").last.bounding_box() for row in (top, speech))
        assert (below["x"] > above["x"], below["y"] > above["y"]) == (True, True)
        api.run("kubectl", "label", "--overwrite", "namespace", namespaces["speech"], "team=vision")
        expect(vision).to_contain_text(namespaces["speech"])
        expect(vision).to_contain_text(f"{H100}: 1 of 1")
        expect(speech).to_contain_text(f"{H100}: 0 of 1")
        expect(top).to_contain_text(f"{H100}: 1 of 2")
