"""The real kube-scheduler and our placement judge the same requests on the same slices."""

import itertools
import json

import pytest

from dra_driver.plugin.scheduler_allocator import ForScheduler
from gpu_core.api import devices
from gpu_core.k8s.model import InputError
from gpu_core.scheduler_mode import requests
from tests.controller.placement.world import World
from tests.support import hardware, make, release
from tests.support.cluster import Cluster, eventually
from tests.support.rest import ApiError
from tests.support.translating import claims_of

pytestmark = pytest.mark.each_release

A = "device.attributes['gpu.nvidia.com']"
C = "device.capacity['gpu.nvidia.com']"
SELECTORS = [
    f"{A}.productName.lowerAscii().matches('^.*a100.*$')",
    f"{A}.productName.startsWith('Tesla') || {A}.index in [1, 3]",
    f"{A}.index % 2 == 0 && {A}.index < 2.5",
    f"{C}.memory.compareTo(quantity('20Gi')) >= 0",
    f"{C}.memory == quantity('40960Mi')",
    f"{C}.memory.isLessThan(quantity('16G').add(quantity('200M')))",
    f"{C}.memory.sub(1).asInteger() > 16106127359",
    f"{C}.memory.asApproximateFloat() / 1e9 > 24.0 && {C}.memory.isInteger()",
    f"sign({C}.memory) == 1 && isQuantity('1Ki') && !isQuantity('1K')",
    f"{A}.cudaComputeCapability.isGreaterThan(semver('7.5.0'))",
    f"{A}.cudaComputeCapability == semver('v8.9', true)",
    f"{A}.cudaComputeCapability.major() == 8 && {A}.cudaComputeCapability.minor() == 0",
    f"{A}.driverVersion.isGreaterThan(semver('570.86.15-rc.1')) && !isSemver('1.2')",
    f"cel.bind(gpu, {A}, gpu.type == 'gpu' && gpu.productName.split(' ').exists(word, word == 'L4'))",
    f"{A}.?profile.orValue('none') == 'none' && {A}.?index.hasValue()",
    f"has({A}.profile) || 'index' in {A} && {A}.index == 1",
    "device.attributes['other.example.com'].size() == 0",
    "device.attributes['resource.kubernetes.io'].numaNode == 1",
    "device.attributes['gpu.' + 'nvidia.com']['in' + 'dex'] == 2",
    f"{A}.profile == '1g.5gb'",
    f"{A}.index == 0 || {A}.missing == 1",
    f"{A}.productName",
    f"{A}.driverVersion.isGreaterThan(quantity('1'))",
    "device.driver == 'other'",
]


def mig(profile, **fields):
    return make.exactly("mig.nvidia.com", f"{A}.profile == '{profile}'", **fields)


def constrained(attribute, *requests, only=None):
    rule = {"matchAttribute": attribute} | ({"requests": only} if only else {})
    return {
        "requests": [{"name": f"r{n}", "exactly": r} for n, r in enumerate(requests)],
        "constraints": [rule],
    }


CONSTRAINTS = [
    constrained("gpu.nvidia.com/productName", make.exactly(count=2)),
    constrained("gpu.nvidia.com/productName", make.exactly(count=3)),
    constrained(
        "gpu.nvidia.com/cudaComputeCapability", make.exactly(cel=f"{A}.index == 0"), make.exactly()
    ),
    constrained(
        "resource.kubernetes.io/numaNode", make.exactly(cel=f"{A}.index == 4"), make.exactly()
    ),
    constrained(
        "gpu.nvidia.com/index",
        make.exactly(cel=f"{A}.index == 0"),
        make.exactly(cel=f"{A}.index == 2"),
        only=["r0"],
    ),
    constrained("gpu.nvidia.com/parentUUID", make.exactly()),
    constrained("gpu.nvidia.com/profile", mig("1g.5gb")),
    {
        "requests": [
            {
                "name": "r",
                "firstAvailable": [
                    {"name": "a", **make.exactly(count=6)},
                    {"name": "b", **make.exactly(cel=f"{A}.index == 2")},
                ],
            }
        ]
    },
]
CASES = [make.devices(cel=selector, allocationMode="All") for selector in SELECTORS] + CONSTRAINTS
INVENTORY = hardware.inventory("t4,a100-40gb,l4,a100-40gb,v100", "node-0")
FIRST = {"cel": f"{A}.index == 0"}
TOLERATIONS = [
    FIRST,
    FIRST | make.tolerating(),
    FIRST | make.tolerating(effect="NoExecute"),
    FIRST | make.tolerating(effect="NoSchedule"),
    FIRST | make.tolerating(operator="Equal", value="fan"),
    FIRST | make.tolerating(operator="Equal", value="psu"),
    FIRST | make.tolerating(key="example.com/other"),
    {"cel": f"{A}.index < 2", "allocationMode": "All"},
    {"count": 4},
    {"count": 5},
]


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with Cluster.up(tmp_path_factory.mktemp("scheduler"), nodes=0, stand_in=True) as cluster:
        cluster.sandbox.stop("controller")
        cluster.run(
            "kubectl",
            "delete",
            "validatingadmissionpolicybindings,mutatingwebhookconfigurations,validatingwebhookconfigurations",
            "--all",
        )
        hardware.add_node(cluster, "node-0", found=INVENTORY, how=ForScheduler())
        cluster.namespace = cluster.new_namespace()
        yield cluster


def their_verdict(cluster, name, request):
    try:
        cluster.create(make.claim(name, request), make.pod(name, claims=[name]))
    except ApiError:
        return "error"

    def verdict():
        if allocation := cluster.get("resourceclaims", name)["status"].get("allocation"):
            return sorted(result["device"] for result in allocation["devices"]["results"])
        text = json.dumps(cluster.get("pods", name)["status"].get("conditions"))
        return (
            ("error" if "CEL" in text else "none")
            if "CEL" in text or "cannot allocate" in text
            else None
        )

    found = eventually(verdict)
    if isinstance(found, list):
        eventually(lambda: cluster.get("pods", name)["spec"].get("nodeName"))
    cluster.delete("pods", name, grace=0)
    eventually(lambda: not cluster.get("resourceclaims", name)["status"].get("allocation"))
    return found


def our_verdict(request, rules=()):
    try:
        outcome = World(INVENTORY, rules=rules).place_claims({"gpu": request})
    except InputError:
        return "error"
    return sorted(grant.device for grant in outcome) if isinstance(outcome, list) else "none"


@pytest.mark.parametrize("number", range(len(CASES)))
def test_we_accept_and_reject_the_same_devices(scheduler, number):
    assert our_verdict(CASES[number]) == their_verdict(scheduler, f"case-{number}", CASES[number])


def test_the_cases_cover_acceptance_rejection_and_errors():
    verdicts = [our_verdict(case) for case in CASES]
    assert min(verdicts.count("error"), verdicts.count("none")) >= 3
    assert len({tuple(v) for v in verdicts if isinstance(v, list)}) >= 8
    assert devices.device_name(INVENTORY.gpus[2], None) in verdicts[-1]


@pytest.mark.parametrize(
    ("spec", "index"),
    [
        ({"gpuType": "nvidia-l4"}, 2),
        ({"selector": {"productName": "tesla*16GB"}}, 4),
        (
            {
                "selector": {
                    "andExpression": [
                        {"index": 3},
                        {"memory": {"value": "39Gi", "operator": "GreaterThan"}},
                    ]
                }
            },
            3,
        ),
        ({"selector": {"cudaComputeCapability": {"value": "7.5", "operator": "Equals"}}}, 0),
        ({"mig": {"memory": "8Gi"}}, None),
    ],
)
def test_the_selectors_written_for_kube_scheduler_are_accepted_and_choose_the_right_gpu(
    scheduler, spec, index
):
    request = requests.rewritten(make.devices(spec), {}.get, "claim")
    expected = "none" if index is None else [INVENTORY.gpus[index].name]
    assert their_verdict(scheduler, f"rewritten-{str(index).lower()}", request) == expected


def test_the_most_types_that_a_pod_may_list_are_accepted_and_choose_the_right_gpu(scheduler):
    types = ", ".join([*(f"type-{n}-{'x' * 50}" for n in range(15)), "NVIDIA-L4"])
    pod = make.asking(make.annotated(make.pod("p"), gpu_type=types), "1")
    (asked,) = claims_of(pod).values()
    request = requests.rewritten(asked, {}.get, "claim")
    assert their_verdict(scheduler, "types", request) == [INVENTORY.gpus[2].name]


def test_we_bar_the_same_tainted_devices(scheduler):
    """The last test: its rules stay."""
    fields = {"api": release.taint_rule_api(), "effect": "NoSchedule"}
    rules = [
        make.taint_rule("other-driver", driver="nic.example.com", **fields),
        make.taint_rule("other-node", pool="node-1", **fields),
        make.taint_rule("first", device=INVENTORY.gpus[0].name, taint={"value": "fan"}, **fields),
    ]
    scheduler.add_for_test(*rules)
    probes = (f"probe-{number}" for number in itertools.count())
    eventually(lambda: their_verdict(scheduler, next(probes), make.devices(**FIRST)) == "none")
    cases = [make.devices(**request) for request in TOLERATIONS]
    theirs = [their_verdict(scheduler, f"taint-{n}", case) for n, case in enumerate(cases)]
    assert [our_verdict(case, rules) for case in cases] == theirs
    assert theirs.count("none") == 6
