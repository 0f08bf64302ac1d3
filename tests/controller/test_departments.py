"""The guide to an organisation, and a tree's mistakes, on a real API server and scheduler."""

import functools
import json
import re
import shlex

import pytest
from ruamel.yaml import YAML

from tests.support.cluster import ROOT, eventually
from tests.support.hardware import add_node
from tests.support.kubelets import Kubelets
from tests.support.organisation import H100, budget, h100s, memory, selecting

GUIDE = (ROOT / "docs/organisation.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_the_guide_quotes_its_manifests():
    read = YAML(typ="safe").load_all
    applied = list(read(ROOT / "examples/organisation/budgets.yaml"))
    assert list(read(blocks("yaml")[0])) == applied[:2]


def shows(api, words, output):
    assert api.run(*words) == output
    return True


@pytest.mark.slow
@pytest.mark.minutes(3)
def test_the_guides_commands_print_what_it_shows(api):
    add_node(api, "n", "h100:4,l4:4")
    steps = re.findall(r"(?m)^(tenant)?\$ (.*)\n((?:(?!\w*\$ ).*\n)*)", "".join(blocks("console")))
    assert len(steps) == GUIDE.count("$ kubectl")
    with Kubelets(api):
        for is_tenant, command, output in steps:
            words = shlex.split(command)
            words += [f"--kubeconfig={api.tenant_kubeconfig(words[-1])}"] if is_tenant else []
            if words[1] == "apply":
                for namespace in api.apply((ROOT / words[-1]).read_text()):
                    eventually(functools.partial(api.get, "serviceaccounts", "default", namespace))
            elif output:
                eventually(functools.partial(shows, api, words, output))
            else:
                api.run(*words)
    listed = json.loads(api.gpu("budget", "-o", "json"))["budgets"]
    assert [(b["name"], b["parent"], b["level"], b["namespaces"]) for b in listed[2:]] == [
        ("research", None, 1, []),
        ("speech", "research", 2, []),
        ("vision", "research", 2, ["speech-lab", "vision-lab"]),
    ]
    rows = api.run("kubectl", "get", "gpubudget", "vision").splitlines()
    assert rows[0].split()[:2] == ["NAME", "PARENT"]
    assert rows[1].split()[:3] == ["vision", "research", '{"nvidia-h100-80gb":3}']


@pytest.mark.slow
@pytest.mark.parametrize(("role", "may"), [("admin", False), ("cluster-admin", True)])
def test_who_may_label_their_namespace_is_as_the_manual_says(api, role, may):
    tenant = f"--kubeconfig={api.tenant_kubeconfig(role=role)}"
    done = api.attempt("kubectl", tenant, "label", "namespace", api.namespace, "team=vision")
    assert (done.returncode == 0, "forbidden" in done.stderr) == (may, not may)


@pytest.mark.slow
def test_budgets_converge_in_any_order_and_each_mistake_is_told(api):
    def apply(*items):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return api.attempt("kubectl", "apply", "-f-", stdin=text)

    def reach(**expected):
        def check():
            found = {b["metadata"]["name"]: b.get("status", {}) for b in api.list("gpubudgets")}
            reasons = {n: s["conditions"][0]["reason"] for n, s in found.items() if s}
            assert reasons == expected
            return True

        eventually(check)

    add_node(api, "n", "h100:4")
    namespace = api.new_namespace({"team": "child", "project": "rival"})
    child = selecting("child", parent="top", guaranteed=h100s(2))
    api.add_for_test(child, budget("top", guaranteed=h100s(2), limit=memory(320)))
    reach(child="Valid", top="Valid")

    assert (
        "spec.parent: makes a loop (top > child > top)"
        in apply(budget("top", parent="child")).stderr
    )
    done = apply(selecting("child", parent="top", guaranteed=h100s(3)))
    assert done.stderr.startswith("Warning: GpuBudget child: spec.guaranteed.gpus.")
    reach(child="OverGuaranteed", top="OverGuaranteed")
    for field in ("limit", "guaranteed"):
        text = json.dumps(budget("typo", **{field: {"gpus": {"h100": 3}}}))
        said = api.attempt("kubectl", "apply", "--dry-run=server", "-f-", stdin=text).stderr
        assert f"spec.{field}.gpus: no GPU has the type h100; the types here are {H100}" in said
    assert apply(budget("top", guaranteed=h100s(3))).stderr == ""

    api.add_for_test(budget("rival"))
    done = apply(selecting("rival", "project"))
    assert f"namespace {namespace} is in GpuBudget child too" in done.stderr
    reach(child="Valid", top="Valid", rival="Overlap")

    done = api.attempt("kubectl", "delete", "gpubudget", "top")
    assert "Warning: GpuBudget child: spec.parent: there is no GpuBudget top" in done.stderr
    reach(child="MissingParent", rival="Overlap")
