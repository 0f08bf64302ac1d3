"""What the controller tells a user who has only the role `view` in one namespace."""

import json

import pytest

from gpu_core import names
from gpu_core.api import overview
from tests.kubectl_gpu.test_commands import lines, place
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node


@pytest.fixture
def neighbours(api):
    """Another team of the same department has one T4, and half of the other is ours."""
    other = "hush-" + api.namespace
    api.apply(json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": other}}))
    eventually(lambda: api.get("serviceaccounts", "default", other))
    api.add_for_test(
        make.budget("dept", None, limit="40Gi"),
        make.budget("ours", [api.namespace], parent="dept"),
        make.budget("hush-team", [other], parent="dept"),
    )
    add_node(api, "a", "t4:2,l4", cpu="10")
    place(api, "hush-pod", make.mps(10, "1Gi") | make.on_index(0), other, cpu="7")
    place(api, "mine", make.mps(50, "4Gi") | make.on_index(1))
    return other


def path_for(api, namespace, token, path=overview.OVERVIEW_PATH):
    service = api.get("deviceclasses", names.GPU_CLASS)["metadata"]["annotations"]
    where, name = service[names.TENANT_SERVICE].split("/")
    return f"/api/v1/namespaces/{where}/services/{name}/proxy{path}?namespace={namespace}&token={token}"


def test_list_has_the_types_the_room_that_is_open_and_the_limit(api, neighbours):
    assert lines(api.gpu("list", f"--kubeconfig={api.tenant_kubeconfig()}")) == [
        f"TYPE MEMORY GPUS FREE FOR {api.namespace}",
        "nvidia-l4 22Gi 1 1 x whole GPU",
        "nvidia-tesla-t4 14Gi 2 1 x 50% 10.5Gi MPS, with the same image",
        "! the limit of GpuBudget dept leaves 31Gi",
        "",
        "POD NODE SHARE",
        "mine a MPS 50% 4Gi",
    ]


@pytest.mark.parametrize(
    ("size", "cpu", "count", "reason"),
    [
        ("5Gi", None, 6, "BudgetLimit"),
        ("1Gi", "1", 3, "NodeResources"),
        ("1", None, 1, "BudgetLimit"),
    ],
)
def test_fit_counts_as_for_an_administrator(api, neighbours, size, cpu, count, reason):
    text = json.dumps(make.asking(make.job("sweep", 8, cpu=cpu), size))
    for flags in ([], [f"--kubeconfig={api.tenant_kubeconfig()}"]):
        said = api.run(
            "kubectl", "gpu", "fit", "-f-", "-ojson", "-n", api.namespace, *flags, stdin=text
        )
        (found,) = json.loads(said)["workloads"]
        assert (found["wouldStart"], found["reason"]) == (count, reason)
    assert ("hush" in said, found["team"]["departments"]) == (False, [])


def test_an_answer_needs_the_namespaces_token_and_names_nobody_else(api, neighbours):
    flag = f"--kubeconfig={api.tenant_kubeconfig()}"
    api.gpu("list", flag)
    token = api.get("gpustandings", "gpu")["status"]["token"]
    for path in (overview.OVERVIEW_PATH, overview.USAGE_PATH):
        told = api.run("kubectl", "get", flag, f"--raw={path_for(api, api.namespace, token, path)}")
        assert ('"a"' in told, "hush" in told) == (True, False)
        for namespace, given in ((neighbours, token), (api.namespace, ""), ("absent", token)):
            done = api.attempt(
                "kubectl", "get", flag, f"--raw={path_for(api, namespace, given, path)}"
            )
            assert (done.returncode, done.stdout) == (1, "")
    refused = api.attempt("kubectl", "gpu", "list", flag, "-n", neighbours)
    assert (refused.returncode, "hush-pod" in refused.stdout + refused.stderr) == (1, False)


def test_with_no_controller_a_tenant_has_their_pods_and_is_told_what_is_unknown(api, neighbours):
    flag = f"--kubeconfig={api.tenant_kubeconfig()}"
    api.sandbox.stop("controller")
    done = api.attempt("kubectl", "gpu", "list", flag)
    assert lines(done.stdout) == ["POD NODE SHARE", "mine a MPS 50% 4Gi"]
    assert "free room are not known, as the GPU controller does not answer" in done.stderr
    assert api.attempt("kubectl", "gpu", "top", "--idle=1s", flag).returncode == 1
    assert "controller is not running" in api.attempt("kubectl", "gpu", "queue", flag).stderr
