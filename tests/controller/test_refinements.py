"""The annotations gpu-type, placement and neighbours, beside each way of asking."""

import json

import pytest

from controller.admission.translation.context import Context
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.scheduler_mode import results
from tests.controller.placement.world import World
from tests.controller.test_one_line import size
from tests.support import hardware, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, bound_pods, end
from tests.support.rest import ApiError
from tests.support.translating import granted, translated

GPU, MEM, CORES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
BY_CLASS = "deviceclass.resource.kubernetes.io/"
L4, T4, H100 = "nvidia-l4", "nvidia-tesla-t4", "nvidia-h100-80gb"
CLASSES = {
    "small": size("small", make.mps(20, "4Gi")),
    "on-l4": size("on-l4", make.mps(20, "4Gi") | {"gpuType": L4, "placement": "Pack"}),
    "loose": size("loose", make.mps(memory="4Gi")),
}
PARAMETERS = {"half": make.mps(50, "4Gi"), "seat": make.seats(4)}
CONTEXT = Context(parameters=PARAMETERS, classes=CLASSES)
WITH_A_PERCENTAGE = [
    "25%,4Gi",
    "small",
    "half",
    {GPU: 1, MEM: 4096, CORES: 25},
    {f"{BY_CLASS}small": 1},
]


def noted(item, **notes):
    return make.noted(item, {f"{make.GROUP}/{k.replace('_', '-')}": v for k, v in notes.items()})


def pod(ask, name="p", **notes):
    """`ask` is the annotation's value, or else the container's limits."""
    if isinstance(ask, dict):
        return noted(make.pod(name, limits=ask), **notes)
    return noted(make.pod(name), gpu=ask, **notes)


def world(gpus):
    found = World(gpus)
    found.classes |= CLASSES
    found.parameters |= PARAMETERS
    return found


def gpu_for(found, item):
    return granted(found, item, CONTEXT).partition(":")[0]


@pytest.mark.parametrize("ask", [*WITH_A_PERCENTAGE, "4Gi", "1", "seat", {GPU: 1}])
def test_a_type_narrows_every_way_of_asking(ask):
    for types, gpu in ((H100, "2"), (" NVIDIA-L4 , nvidia-b200", "1"), ("a,b", "UnknownType")):
        assert gpu_for(world("t4,l4,h100"), pod(ask, gpu_type=types)) == gpu


def test_each_of_several_types_is_used_and_no_other():
    found, item = world("t4,h100,l4"), pod("1", gpu_type=f"{L4},{T4}")
    assert sorted(gpu_for(found, item) for _ in range(3)) == ["0", "2", "NoRoom"]
    assert gpu_for(world("a100-40gb,h100,h100"), pod("1g.10gb", gpu_type=H100)) == "1"


def test_a_type_keeps_within_the_sizes_own():
    assert gpu_for(world("t4,l4"), pod("on-l4", gpu_type=f"{T4},{L4}")) == "1"


@pytest.mark.parametrize("ask", [*WITH_A_PERCENTAGE, "4Gi", "1g.10gb"])
@pytest.mark.parametrize(("placement", "gpus"), [("Pack", 1), ("Spread", 2)])
def test_placement_is_as_the_parameter(ask, placement, gpus):
    found = world("h100:2")
    assert len({gpu_for(found, pod(ask, placement=placement)) for _ in range(2)}) == gpus


@pytest.mark.parametrize("ask", WITH_A_PERCENTAGE)
def test_capped_neighbours_keep_it_from_a_share_of_memory_alone(ask):
    found, guarded = world("h100:2"), pod(ask, neighbours="capped")
    assert [gpu_for(found, item) for item in (pod("4Gi"), guarded, pod("70Gi"))] == ["0", "1", "0"]
    assert gpu_for(found, pod("20Gi")) == "NoRoom"
    assert gpu_for(found, pod("10%,20Gi")) == "1"


def test_parameters_that_have_since_lost_their_percentage_give_no_share():
    found = world("h100")
    found.parameters["half"] = make.mps(memory="4Gi")
    assert granted(found, pod("half", neighbours="capped"), CONTEXT) == "StrategyUnavailable"


def test_cgpu_shares_can_have_capped_neighbours():
    found = World("l4", cgpu_policy=2)
    assert found.share(make.capped(make.cgpu("4Gi", 25))).neighbours == "Capped"
    assert found.ask(make.cgpu("4Gi")).reason == "NeighbourConflict"


@pytest.mark.parametrize(
    ("ask", "notes", "text"),
    [
        ("8Gi", {"gpu_type": ""}, "gpu-type: '' is not valid; list from 1 to 16"),
        ("8Gi", {"gpu_type": f"{L4},"}, "with commas between"),
        ("8Gi", {"gpu_type": ",".join("abcdefghijklmnopq")}, "list from 1 to 16"),
        ("8Gi", {"gpu_type": "Tesla T4"}, "write it as nvidia-tesla-a100"),
        ("8Gi", {"gpu_type": 100}, "put it in quotes"),
        ("on-l4", {"gpu_type": T4}, f"gpu-type: .* have gpuType: {L4}, and not {T4}"),
        ("8Gi", {"placement": "spread"}, "placement: 'spread' is not valid; did you mean Spread"),
        ("on-l4", {"placement": "Spread"}, "size has placement: Pack"),
        ("25%", {"neighbours": "true"}, "neighbours: 'true' is not valid; valid values: capped"),
        ("8Gi", {"neighbours": "capped"}, 'no percentage to protect; give it one, as in "25%,8Gi"'),
        ("loose", {"neighbours": "capped"}, "no percentage"),
        ({GPU: 1, MEM: 4096}, {"neighbours": "capped"}, "container main: .* no percentage"),
        ("seat", {"neighbours": "capped"}, "a time-sliced share books no threads"),
        ("1", {"neighbours": "capped"}, "asks for no share with a percentage; remove it"),
        ("1g.10gb", {"neighbours": "capped"}, "asks for no share with a percentage"),
    ],
)
def test_a_value_that_is_bad_or_cannot_apply_is_refused_with_the_remedy(ask, notes, text):
    with pytest.raises(InputError, match=text):
        translated(pod(ask, **notes), CONTEXT)


def test_the_parameter_needs_a_percentage_too():
    with pytest.raises(InputError, match=r"sharing\.neighbours: the share has no percentage"):
        World("l4").ask(make.capped(make.mps(memory="4Gi")))


@pytest.mark.parametrize("notes", [{"placement": "Spread"}, {"neighbours": "capped"}])
@pytest.mark.parametrize("ask", ["25%,4Gi", "small", {GPU: 1, MEM: 4096, CORES: 25}])
def test_kube_scheduler_cannot_serve_two_of_them(ask, notes):
    context = Context(Policy(allocator="scheduler"), PARAMETERS, CLASSES)
    with pytest.raises(InputError, match=r"needs? allocator: controller"):
        translated(pod(ask, **notes), context)


def test_a_share_that_kube_scheduler_gave_behind_the_webhooks_back_is_not_prepared():
    inventory, devices = hardware.inventory("l4", "n"), make.devices(make.capped(make.mps(25)))
    result = {
        "request": "gpu",
        "driver": make.DRIVER,
        "pool": "n",
        "device": inventory.gpus[0].name,
    }
    result["consumedCapacity"] = {"memory": "4Gi", "compute": "25", "clients": "1"}
    allocation = {"devices": {"results": [result], "config": devices["config"]}}
    claim = Claim.model_validate(make.claim("c", devices) | {"status": {"allocation": allocation}})
    with pytest.raises(InputError, match="need allocator: controller"):
        results.grants_from(claim, inventory, Policy())


def test_several_types_bring_their_tolerations_and_keep_to_the_budget(api):
    for name, gpus, gpu_type in (("a", "t4", T4), ("b", "l4", L4), ("c", "h100", H100)):
        add_node(api, name, gpus)
        taint = {"key": "accelerator", "value": gpu_type, "effect": "NoSchedule"}
        api.patch("nodes", name, {"spec": {"taints": [taint]}})
    api.add_for_test(make.budget("team", [api.namespace], limit={"gpus": {T4: 0}}))
    eventually(lambda: api.budget_status("team"))
    api.create(noted(make.deployment("web", 3), gpu="1", gpu_type=f"{T4}, {L4},{H100}"))
    eventually(lambda: sorted(p["spec"]["nodeName"] for p in bound_pods(api)) == ["b", "c"])
    (left,) = (p for p in api.list("pods") if "nodeName" not in p["spec"])
    api.waiting(left["metadata"]["name"], "BudgetLimit")


def test_why_explains_a_wait_for_capped_neighbours_and_the_annotation_cannot_change(api):
    add_node(api, "a", "l4")
    api.create(make.parameters("half", PARAMETERS["half"]), pod("4Gi", "loose"))
    bound(api, "loose")
    api.create(pod("half", neighbours="capped"))
    api.waiting("p", "NeighbourConflict")
    assert "books no threads" in " ".join(api.why("p")["details"])
    for value in (None, "capped "):
        with pytest.raises(ApiError, match="neighbours: a pod's GPUs cannot change"):
            api.patch("pods", "p", noted({"spec": {}}, neighbours=value))
    with pytest.raises(ApiError, match="placement: a pod's GPUs cannot change"):
        api.patch("pods", "p", noted({"spec": {}}, placement="Spread"))
    end(api, "loose")
    bound(api, "p")
    assert "MPS 50% 4Gi (capped neighbours)" in api.gpu("list")


@pytest.mark.parametrize(
    "notes", [{"gpu_type": L4}, {"placement": "Spread"}, {"neighbours": "capped"}]
)
def test_none_is_ignored_on_a_pod_for_which_no_claim_is_made(api, notes):
    api.create(make.template("own", make.devices(make.mps(25))))
    for fields in ({}, {"templates": ["own"]}, {"limits": {GPU: 1, MEM: 4096, CORES: 25}}):
        for item in (make.pod("p", **fields), make.deployment("web", 1, **fields)):
            with pytest.raises(ApiError, match=f"needs {make.GROUP}/gpu beside it"):
                api.create(noted(item, **notes))


def test_a_translated_workload_has_them_too(api):
    add_node(api, "a", "t4,l4,l4")
    api.translating()
    web = make.deployment("web", 2, limits={GPU: 1, MEM: 4096, CORES: 25})
    with pytest.raises(ApiError, match="did you mean Spread"):
        api.create(noted(web, placement="Sprad"))
    api.create(noted(web, gpu_type=L4, placement="Spread", neighbours="capped"))
    eventually(lambda: len(bound_pods(api)) == 2)
    grants = [api.grants(p["metadata"]["name"])[0] for p in bound_pods(api)]
    l4s = {gpu["uuid"] for gpu in api.inventory("a")["gpus"][1:]}
    assert {(g["gpuUUID"], g["share"]["neighbours"]) for g in grants} == {
        (u, "Capped") for u in l4s
    }


def test_convert_puts_them_into_the_claim(api):
    add_node(api, "a", "t4,l4")
    text = json.dumps(pod("25%", gpu_type=L4, neighbours="capped"))
    converted = api.run("kubectl", "gpu", "convert", "-f-", stdin=text)
    assert f"{make.GROUP}/neighbours" not in converted
    api.run("kubectl", "apply", "-n", api.namespace, "-f-", stdin=converted)
    bound(api, "p")
    (grant,) = api.grants("p")
    assert grant["gpuUUID"] == api.inventory("a")["gpus"][1]["uuid"]
    assert grant["share"]["neighbours"] == "Capped"
