"""The annotation, and named sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.admission.translation import one_line
from controller.admission.translation.context import Context
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass
from tests.controller.placement.world import World, device_class
from tests.support import hardware, make
from tests.support.translating import claims_of, granted, translated

KEY = f"{make.GROUP}/gpu"


def size(name, spec):
    found = device_class(name, "gpu", [make.config(spec)]).to_json()
    found["metadata"]["labels"] = {f"{make.GROUP}/size": "true"}
    return DeviceClass.model_validate(found)


CLASSES = {
    "small": size("small", make.mps(20, "4Gi")),
    "threads": size("threads", make.mps(20)),
    "pair": size("pair", {"count": 2}),
    "half": size("half", make.mps(5)),
    "nic": DeviceClass.model_validate(make.device_class("nic", "device.driver == 'nic.io'")),
}
PARAMETERS = {"half": make.mps(50, "10Gi"), "2-gpus": {"count": 2}}
CONTEXT = Context(parameters=PARAMETERS, classes=CLASSES)


def pod(value, **fields):
    return make.asking(make.pod("p", **fields), value)


def world(gpus="h100:2", **options):
    found = World(gpus, **options)
    found.classes |= CLASSES
    found.parameters |= PARAMETERS
    return found


@pytest.mark.parametrize(
    ("value", "gives"),
    [
        ("8Gi", "0: MPS 8Gi"),
        (" 8Gi\n", "0: MPS 8Gi"),
        ("1.5Gi", "0: MPS 1.5Gi"),
        ("8G", "0: MPS 7.4Gi"),
        ("512Mi", "0: MPS 512Mi"),
        ("25%", "0: MPS 25% 19.7Gi"),
        ("25%,8Gi", "0: MPS 25% 8Gi"),
        ("8Gi, 25%", "0: MPS 25% 8Gi"),
        ("1g.10gb", "0: MIG 1g.10gb"),
        ("2", "0: whole GPU; 1: whole GPU"),
        ("small", "0: MPS 20% 4Gi"),
        ("pair", "0: whole GPU; 1: whole GPU"),
        ("half", "0: MPS 50% 10Gi"),
        ("2-gpus", "0: whole GPU; 1: whole GPU"),
        ("200Gi", "TooLarge"),
    ],
)
def test_each_form_gives_what_it_says(value, gives):
    assert granted(world(), pod(value), CONTEXT) == gives


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        *((near, "8Gi") for near in ("8GB", "8gi", "8 Gi", "8GiB", "8g", "8gb", "'8Gi'", "8Gi,")),
        *((near, "50%") for near in ("0.5", ".5", "50", "50 %", "500m", "1/2", "50 percent")),
        *((near, "25%,8Gi") for near in ("25% 8Gi", "25%;8Gi", "25%/8GB", "25%8Gi", "0.25,8gi")),
        *((near, "1g.10gb") for near in ("1g10gb", "1G.10GB", "mig-1g.10gb", "1g.10", "1g-10gb")),
        *((near, "2") for near in ("2 GPUs", "2x", "2.0", "02")),
        *((near, "small") for near in ("Small", "smal", "samll")),
        ("nvidia.com/mig-1g.10gb", "1g.10gb"),
        ("8192", "8192Mi"),
        ("4096m", "4096Mi"),
        ("512mb", "512Mi"),
        ("12.4%", "12%"),
    ],
)
def test_a_value_that_is_nearly_right_gets_its_spelling(value, meant):
    with pytest.raises(InputError, match=f'annotation {KEY}: .* did you mean "{meant}"'):
        translated(pod(value), CONTEXT)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "asks for nothing"),
        ("0", "asks for nothing"),
        ("0%", "is not valid; write 8Gi"),
        ("150%", "is not valid"),
        ("0Gi", "is not valid"),
        ("-1", "is not valid"),
        ("8Gi,4Gi", "is not valid"),
        ("2x8Gi", "is not valid"),
        ("1g.10gb,25%", "is not valid"),
        ("nic", "another driver's"),
        ("small-2", "there is no GpuClaimParameters small-2"),
        (2, "put it in quotes"),
    ],
)
def test_a_wrong_value_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        translated(pod(value), CONTEXT)


@given(st.text("0123456789.,%gGiImMbBx /-e\n\u0663", max_size=12))
def test_any_value_is_served_or_refused_and_a_hint_is_always_valid(value):
    try:
        claims, message = len(claims_of(pod(value))), ""
    except InputError as error:
        claims, message = 0, str(error)
    assert (claims, message.isprintable()) == (0 if message else 1, True)
    if hint := message.partition('did you mean "')[2]:
        assert one_line.is_literal(hint.removesuffix('"?'))


@pytest.mark.parametrize(
    ("strategy", "value", "gives"),
    [
        ("CGPU", "25%,4Gi", "0: CGPU 25% 4Gi"),
        ("CGPU", "1.5Gi", "write 1Gi or 2Gi"),
        ("TimeSlicing", "4Gi", "0: TimeSlicing 4Gi"),
        ("TimeSlicing", "25%,4Gi", "0: TimeSlicing 4Gi 1 of 4 seats"),
        ("TimeSlicing", "25%", "add an amount"),
    ],
)
def test_shares_follow_the_default_strategy_or_are_refused(strategy, value, gives):
    context = Context(Policy(default_strategy=strategy))
    hard = [hardware.gpu("l4", hard_limits=True)]
    found = world("l4", cgpu_policy=2) if strategy == "CGPU" else world(hard)
    if gives.startswith("0:"):
        assert granted(found, pod(value), context) == gives
    else:
        with pytest.raises(InputError, match=gives):
            translated(pod(value), context)


@pytest.mark.parametrize(("strategy", "value"), [("TimeSlicing", "8Gi"), ("CGPU", "25%")])
def test_what_kube_scheduler_cannot_book_is_refused_with_the_reason(strategy, value):
    context = Context(Policy(allocator="scheduler", default_strategy=strategy))
    with pytest.raises(InputError, match=r"allocator: (controller|scheduler)"):
        translated(pod(value), context)


def test_only_the_chosen_container_gets_the_claim():
    both = pod("8Gi", containers=[make.limited("proxy", {}), make.limited("server", {})])

    def users(item):
        return [
            c["name"] for c in translated(item)["spec"]["containers"] if "claims" in c["resources"]
        ]

    assert users(both) == ["proxy"]
    assert users(make.noted(both, {f"{make.GROUP}/container": "server"})) == ["server"]
    with pytest.raises(InputError, match="no container 'sever'; did you mean server"):
        users(make.noted(both, {f"{make.GROUP}/container": "sever"}))


def test_a_copy_of_a_stored_pod_gets_what_its_annotation_says_now():
    stored = translated(pod("8Gi"))
    assert translated(stored) == stored
    assert translated(make.asking(stored, "4Gi")) == translated(pod("4Gi"))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (pod("8Gi", limits={"nvidia.com/gpu": 1}), "asks for a GPU twice, with nvidia.com/gpu"),
        (make.noted(pod("1"), {"nvidia.com/use-gputype": "H100"}), "with nvidia.com/use-gputype"),
        (make.noted(pod("1"), {"gpu-fraction": "0.5"}), "combined with gpu-fraction"),
    ],
)
def test_a_second_way_of_asking_is_not_dropped(item, message):
    with pytest.raises(InputError, match=message):
        translated(item)


@pytest.mark.parametrize(
    ("name", "own", "request_fields"),
    [
        ("small", make.mps(20, "8Gi"), {}),
        ("small", make.mps(50, "4Gi"), {}),
        ("small", make.mps(20), {}),
        ("small", make.mps(20, "4Gi", clients=4), {}),
        ("small", make.mps(20, "4Gi", scope="Cluster"), {}),
        ("small", make.mps(20, "4Gi", defaultPerDevicePinnedMemoryLimit={"0": "70Gi"}), {}),
        ("small", make.seats(2), {}),
        ("small", {"placement": "Pack"}, {}),
        ("threads", make.mps(20, "70Gi"), {}),
        ("small", None, {"count": 2}),
        ("small", None, {"allocationMode": "All"}),
        ("pair", {"count": 4}, {"count": 4}),
    ],
)
def test_a_claim_cannot_raise_a_sizes_limits(name, own, request_fields):
    with pytest.raises(InputError, match=r"named size|make the two agree"):
        world().ask(own, {"device_class": name, **request_fields})


def test_nvidias_config_cannot_replace_a_size_and_a_lower_limit_can():
    devices = make.devices(device_class="small") | {"config": [make.config(kind="GpuConfig")]}
    with pytest.raises(InputError, match="named size"):
        world().place_claims({"gpu": devices})
    share = world().share(make.mps(10, "2Gi"), {"device_class": "small"})
    assert (share.compute_percent, share.memory_mib) == (10, 2048)
