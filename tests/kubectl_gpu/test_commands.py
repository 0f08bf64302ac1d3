"""Through real kubectl. Most need no kubelet: they read what the controller and plugin publish."""

import itertools
import json
import re
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from gpu_core.api.inventory import Inventory
from gpu_sandbox import sources
from tests.support import hardware, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node


def place(api, name, spec=None, namespace=None, **fields):
    api.start(name, spec, namespace, **fields)
    eventually(lambda: api.get("pods", name, namespace)["spec"].get("nodeName"))


def lines(text):
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    return [" ".join(line.split()) for line in text.splitlines()]


def test_list_and_describe_show_strategy_bookings_holders_and_what_still_fits(api):
    add_node(api, "a", "a100-40gb,l4,h100,t4", labels={"pool": "main"})
    for index, spec in enumerate([make.mps(50, "10Gi"), make.seats(4), make.mig("3g.40gb")]):
        place(api, f"p{index}", spec | make.on_index(index))
    assert lines(api.gpu("list")) == [
        "GPU MODEL STRATEGY MEMORY COMPUTE FREE",
        "a/0 A100-40GB MPS #.... 10/39Gi ##... 50% 50% 29.4Gi",
        f"+ free only for namespace {api.namespace}, with the same image",
        f"- {api.namespace}/p0 MPS 50% 10Gi",
        "a/1 L4 TimeSlicing ..... 0/22Gi #.... 25% 3 seats",
        f"- {api.namespace}/p1 TimeSlicing 1 of 4 seats",
        "a/2 H100 80GB MIG ##... 40/79Gi ##... 50% 4g.40gb",
        f"- {api.namespace}/p2 MIG 3g.40gb",
        "a/3 T4 idle ..... 0/14Gi ..... 0% whole GPU",
        "",
        "MODEL GPUS IN USE HELD IDLE CLOSED BOOKED MEMORY",
        "A100-40GB 1 1 0 0 0 0.50 (50%) 10/39Gi",
        "H100 80GB 1 1 0 0 0 0.50 (50%) 40/79Gi",
        "L4 1 1 0 0 0 0.25 (25%) 0/22Gi",
        "T4 1 0 0 1 0 0.00 (0%) 0/14Gi",
        "Total 4 3 0 1 0 1.25 (31%) 50/155Gi",
    ]
    assert api.event("p0", "Granted").startswith("a/0 (gpu-")
    assert 'index="2",node="a"} 0.5' in api.fetch("controller", "/metrics")
    described = lines(api.gpu("describe", "a/2"))
    assert {
        "Health: healthy",
        "MIG map: [ . | . | . | . | 3g.40gb ]",
        "MIG 3g.40gb; enforcement: hardware",
    } <= set(described)
    data = json.loads(api.gpu("-o", "json", "list", "--context=gpu-sandbox", "-l", "pool=main"))
    assert data == YAML(typ="safe").load(api.gpu("list", "-oyaml", "-A"))
    assert data["items"][0]["uuid"] in api.gpu("list", "-o", "wide")
    assert json.loads(api.gpu("list", "-l", "pool=other", "-o", "json")) == {"items": []}
    assert "p0" not in api.gpu("list", "-n", "default")
    failed = api.attempt("kubectl", "gpu", "describe", "a/9")
    assert (failed.returncode, "does not name one GPU of node a" in failed.stderr) == (1, True)


def test_what_fits_and_a_gpus_type_are_what_placement_goes_by(api):
    add_node(api, "a", "t4,h100", labels={"cloud.google.com/gke-accelerator": "our-type"})
    assert "type our-type" in api.gpu("describe", "a/0")
    for allowed, fits in {"MPS": ["100% 14.5Gi", "100% 79.1Gi"], "MIG": ["-", "7g.80gb"]}.items():
        api.patch("gpunodes", "a", {"spec": {"allowedStrategies": [allowed]}})
        items = json.loads(api.gpu("list", "-o", "json"))["items"]
        assert [item["largestFit"] for item in items] == fits


def test_the_gpus_of_a_node_that_takes_no_pods_are_closed(api):
    for name in "abcd":
        add_node(api, name, "t4")
    api.run("kubectl", "drain", "a")
    api.patch(
        "nodes", "b/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    )
    taint = {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}
    api.patch("nodes", "c", {"spec": {"taints": [taint]}})
    data = json.loads(api.gpu("list", "-o", "json"))
    assert [(item["largestFit"], item["closed"]) for item in data["items"]] == [
        ("closed", "the node is cordoned or drained"),
        ("closed", "the node is not ready"),
        ("closed", "the node is being removed"),
        ("whole GPU", None),
    ]
    assert [data["totals"][name] for name in ("gpus", "idle", "closed")] == [4, 1, 3]
    assert lines(api.gpu("list"))[1:3] == [
        "a/0 T4 idle ..... 0/14Gi ..... 0% closed",
        "! the node is cordoned or drained",
    ]


def test_a_cordons_reason_lasts_as_long_as_the_cordon(api):
    add_node(api, "a", "t4:2")

    def reasons():
        return [item["cordonReason"] for item in json.loads(api.gpu("list", "-ojson"))["items"]]

    api.gpu("cordon", "a/0", "--reason", "fan \x1b[2J")
    api.gpu("cordon", "a")
    assert reasons() == ["fan \x1b[2J", None]
    assert r"! cordoned: fan \x1b[2J" in lines(api.gpu("list"))
    api.gpu("drain", "a/1", "--reason=upgrade")
    api.gpu("uncordon", "a/0")
    assert list(api.get("gpunodes", "a")["spec"]["cordonReasons"].values()) == ["upgrade"]
    api.patch("gpunodes", "a", {"spec": {"cordonedGpus": None}})
    api.gpu("cordon", "a/1")
    assert "cordonReasons" not in api.get("gpunodes", "a")["spec"]


def test_version_names_all_three_and_its_own_even_with_no_cluster(api):
    chart = YAML(typ="safe").load(sources.CHART / "Chart.yaml")["appVersion"]
    found = json.loads(api.gpu("version", "-o", "json"))
    assert (found["client"], found["driver"]) == (chart, chart)
    assert found["kubernetes"] == api.call("GET", "/version")["gitVersion"]
    for flags, status in (([], 1), (["--client"], 0)):
        done = api.attempt("kubectl", "gpu", "version", "--kubeconfig=/absent", *flags)
        assert (done.returncode, done.stdout) == (status, f"Client: {chart}\n")


def test_explain_calls_no_number_an_object_and_numbers_in_quotes_still_apply(api):
    def objects_without_fields(kind):
        found = re.findall(
            r"(?m)^( +)(\w+)\t<(.*)>", api.run("kubectl", "explain", f"{kind}.spec", "--recursive")
        )
        pairs = itertools.pairwise([*found, ("", "", "")])
        return {
            name
            for (depth, name, shown), (after, _, _) in pairs
            if "Object" in shown and len(after) <= len(depth)
        }

    # These take fractions as well as text, or are the selector itself again.
    assert objects_without_fields("gpuclaimparameters") == {
        "value",
        "andExpression",
        "orExpression",
    }
    assert objects_without_fields("gpubudget") == {"gpus"}
    assert "A whole number from 1 to 32." in api.run(
        "kubectl", "explain", "gpuclaimparameters.spec.count"
    )
    for spec in (make.mps("50", 2**30), make.mps(50, "1Gi")):
        text = json.dumps(make.parameters("half", spec))
        api.run("kubectl", "apply", "--server-side", "-n", api.namespace, "-f-", stdin=text)


def test_a_tenant_gets_an_answer_and_no_other_tenants_names(api):
    add_node(api, "a", "t4:2")
    place(api, "mine", make.mps(10, "1Gi"))
    place(api, "secret-project", namespace=api.new_namespace())
    api.start("stuck")
    api.waiting("stuck", "NoRoom")
    file = api.tenant_kubeconfig()
    answers = [
        api.gpu(*words, f"--kubeconfig={file}") for words in (["list"], ["top"], ["why", "stuck"])
    ]
    assert lines(answers[0])[-1] == "mine a MPS 10% 1Gi"
    assert re.fullmatch(rf"{api.namespace}/mine a/. \?/1Gi \? 10%", lines(answers[1])[1])
    refused = api.attempt("kubectl", "gpu", "describe", "a/0", f"--kubeconfig={file}")
    assert (refused.returncode, "`kubectl gpu list` shows" in refused.stderr) == (1, True)
    assert "taken whole" in answers[2]
    assert "secret-project" not in "".join(answers)


def hold(*specs, **fields):
    return lambda api: [place(api, f"holder-{n}", spec, **fields) for n, spec in enumerate(specs)]


def withdraw(api):
    gpus = [gpu | {"problem": "it raised Xid 79"} for gpu in api.inventory("a")["gpus"]]
    api.patch("gpunodes", "a/status", {"status": {"gpus": gpus}})


def by_name(api):
    api.create(
        make.template("it", make.devices() | {"config": [make.config(name="absent")]}),
        make.pod("it", ["it"]),
    )


def asking(spec=None, **fields):
    return lambda api: api.start("it", spec, **fields)


def nothing(api):
    pass


def other_team(api):
    hold(make.mps(60), make.mps(60), namespace=api.new_namespace())(api)


TAINT = {"spec": {"taints": [{"key": "team", "value": "x", "effect": "NoSchedule"}]}}
PROBES = itertools.count()
TEN = make.mps(memory="10Gi")
WHY = {
    "NoRoom": (hold(None, None), asking(), "2 GPUs: taken whole", True),
    "Fragmented": (
        hold(TEN, TEN),
        asking(make.mps(memory="8Gi")),
        "needs 8Gi; 9.1Gi is free, at most 4.5Gi on one GPU",
        True,
    ),
    "StrategyConflict": (hold(TEN, TEN), asking(make.seats(2)), "2 GPUs: in use with MPS", True),
    "UnknownType": (
        nothing,
        asking({"gpuType": "a100"}),
        "the types here are nvidia-tesla-t4",
        False,
    ),
    "MissingParameters": (nothing, by_name, "/absent does not exist", False),
    "InvalidParameters": (
        nothing,
        asking(request={"cel": "device.attributes['gpu.nvidia.com'].size > 1"}),
        "fails",
        False,
    ),
    "Taint": (lambda api: api.patch("nodes", "a", TAINT), asking(), "team=x:NoSchedule", False),
    "NodeResources": (
        hold(TEN, cpu="60"),
        asking(cpu="8"),
        "not enough CPU (needs 8000m; 4000m is free)",
        True,
    ),
    "Cordoned": (lambda api: api.gpu("cordon", "a"), asking(), "2 GPUs: cordoned", False),
    "Unhealthy": (withdraw, asking(), "withdrawn, as it raised Xid 79", False),
    "ScopeConflict": (other_team, asking(make.mps(10)), "sharing.scope: Cluster", True),
    "UserMismatch": (
        hold(TEN, TEN),
        asking(make.mps(10), securityContext={"runAsUser": 7}),
        "another runAsUser",
        True,
    ),
    "NotTranslated": (
        nothing,
        lambda api: api.create(make.pod("it", limits={"nvidia.com/gpu": 1})),
        "translate=true",
        False,
    ),
    "Scheduler": (
        nothing,
        lambda api: api.create(make.pod("it", cpu="999")),
        "not held up by a GPU",
        None,
    ),
}


def waits_at_last(api):
    """The controller may see a pod before a change to the node, and then places it."""
    name = f"probe-{next(PROBES)}"
    api.start(name)
    status = eventually(lambda: api.condition(name).get("status"))
    api.delete("pods", name, grace=0)
    return status == "False"


@pytest.mark.parametrize("reason", WHY)
def test_why(api, reason):
    arrange, ask, words, can_help = WHY[reason]
    add_node(api, "a", "t4:2")
    arrange(api)
    if reason in ("Taint", "Cordoned", "Unhealthy"):
        eventually(lambda: waits_at_last(api))
        api.start("vast", make.mps(memory="500Gi"))
        api.waiting("vast", "TooLarge")
    ask(api)
    if reason not in ("NotTranslated", "Scheduler"):
        api.waiting("it", reason)
    api.delete("events")  # the reason must outlive them
    text = " ".join(lines(api.gpu("why", "it", "-n", api.namespace)))
    assert f"({reason})" in text
    assert words in text
    assert ("Waiting can help" in text, "will not help" in text) == (
        can_help is True,
        can_help is False,
    )


def test_why_tells_of_a_failed_prepare(api):
    add_node(api, "a")
    place(api, "it")
    failure = {
        "claimUid": api.list("resourceclaims")[0]["metadata"]["uid"],
        "message": "no \x1b[2J node",
        "since": "2020-01-01T00:00:00Z",
    }
    api.patch("gpunodes", "a/status", {"status": {"prepareFailures": [failure]}})
    assert "nothing would recreate it" in api.event("it", "CannotStart")
    answer = json.loads(api.gpu("why", "it", "-n", api.namespace, "-o", "json"))
    assert (answer["reason"], answer["details"]) == ("PrepareFailed", [r"no \x1b[2J node"])


def test_doctor_gives_each_failure_its_fix(api):
    add_node(api, "a")
    assert "FAIL" not in api.gpu("doctor")
    broken = {
        "problem": "no GPU driver",
        "mps": {"problem": "no supervisor"},
        "cgpu": {"version": "1", "restartRequired": True},
    }
    add_node(api, "b", found=Inventory.model_validate(broken))
    api.patch(
        "nodes",
        "a/status",
        {
            "status": {
                "allocatable": {"nvidia.com/gpu": "1"},
                "nodeInfo": {
                    "containerRuntimeVersion": "containerd://1.6.20",
                    "kubeletVersion": "v1.33.1",
                },
            }
        },
    )
    done = api.attempt("kubectl", "gpu", "doctor")
    failures = {line.partition(":")[0] for line in lines(done.stdout) if line.startswith("FAIL")}
    assert failures == {
        f"FAIL {check}"
        for check in ("Kubernetes version", "CDI", "rival drivers", "driver root", "MPS", "cGPU")
    }
    assert (done.returncode, done.stdout.count("fix: ")) == (1, 6)


def test_doctor_before_the_install_finds_a_rival_dra_driver(api):
    add_node(api, "a")
    api.sandbox.stop("controller")
    api.delete("gpunodes")
    answer = json.loads(api.attempt("kubectl", "gpu", "doctor", "-o", "json").stdout)
    assert (answer["installed"], [f["problem"] for f in answer["findings"]]) == (
        False,
        ["another DRA driver publishes gpu.nvidia.com"],
    )


def test_inspect_cgpu_has_acks_layout(api):
    add_node(api, "node-a", found=hardware.inventory("t4:2", cgpu_policy=5))
    api.patch(
        "nodes",
        "node-a/status",
        {"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.9"}]}},
    )
    place(api, "web-0", make.cgpu("8Gi"))
    assert api.run("kubectl", "inspect", "cgpu").splitlines() == [
        "NAME    IPADDRESS  GPU0(Allocated/Total)  GPU1(Allocated/Total)  GPU Memory(GiB)",
        "node-a  192.0.2.9  8/15                   0/15                   8/30",
        "-" * 52,
        "Allocated/Total GPU Memory In Cluster:",
        "8/30 (26%)",
    ]
    detailed = lines(api.run("kubectl", "inspect", "cgpu", "-d", "node-a"))
    assert detailed[1:8] == [
        "NAME: node-a",
        "IPADDRESS: 192.0.2.9",
        "",
        "NAME NAMESPACE GPU0(Allocated) GPU1(Allocated)",
        f"web-0 {api.namespace} 8 0",
        "Allocated : 8 (26%)",
        "Total : 30",
    ]


@pytest.mark.nightly
def test_1000_nodes_with_long_names_read_well(api):
    for number in range(1000):
        add_node(api, f"gke-production-europe-west4-gpu-pool-1f2e3d4c-{number:04}", "l4:2")
        if number == 0:
            report_of_one = api.gpu("doctor")
    assert len(lines(api.gpu("list"))) == 1 + 3 * 1000 + 4  # the last four are the totals
    api.start("it", make.mps(memory="30Gi"))
    api.waiting("it", "TooLarge")
    assert len(lines(api.gpu("why", "it", "-n", api.namespace))) < 6
    assert api.gpu("doctor") == report_of_one
    top = api.attempt("kubectl", "gpu", "top")
    assert len((top.stdout + top.stderr).splitlines()) < 5


def test_completion_goes_through_kubectl(api):
    assert api.run("kubectl", "__complete", "gpu", "d").split()[:3] == [
        "describe",
        "drain",
        "doctor",
    ]
    assert api.run("kubectl", "__complete", "gpu", "list", "-o", "").split()[:3] == [
        "wide",
        "json",
        "yaml",
    ]


def test_help_imports_nothing_heavy():
    code = "import sys, kubectl_gpu.cli as c; c.flag_parsing.commands()[0].format_help(); print(*sys.modules)"
    assert {"pydantic", "kubernetes", "aiohttp", "asyncio"}.isdisjoint(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
