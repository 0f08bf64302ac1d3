import pytest

from controller.admission.translation import templates
from gpu_core.k8s.model import InputError
from tests.controller.placement.world import World, device_class
from tests.support import hardware, make
from tests.support.make import config, exactly, mig, mps, seats

GPU = "device.attributes['gpu.nvidia.com']"
MIG = "mig.nvidia.com"


def claim(*requests, **fields):
    return {
        "gpu": {
            "requests": [{"name": f"r{n}", "exactly": r} for n, r in enumerate(requests)],
            **fields,
        }
    }


@pytest.mark.parametrize(
    ("selector", "indexes"),
    [
        ({"productName": "*a100*"}, [1]),
        ({"productName": "TESLA"}, [0]),
        ({"memory": {"value": "16Gi", "operator": "GreaterThan"}}, [1, 2]),
        ({"cudaComputeCapability": {"value": 7.5, "operator": "Equals"}}, [0]),
        ({"driverVersion": {"value": "570.100", "operator": "LessThan"}}, [0, 1, 2]),
        (
            {
                "orExpression": [
                    {"index": 0},
                    {"andExpression": [{"index": 2}, {"migEnabled": False}]},
                ]
            },
            [0, 2],
        ),
    ],
)
def test_the_classic_selector_tree(selector, indexes):
    world = World("t4,a100-40gb,l4")
    assert (
        sorted(world.indexes(world.ask({"selector": selector}, {"allocationMode": "All"})))
        == indexes
    )


def test_gpu_type_is_the_nodes_label_or_else_the_models():
    world = World("t4,a100-80gb,l4")
    assert world.indexes(world.ask({"gpuType": "nvidia-a100-80gb"})) == [1]
    assert world.ask({"gpuType": "nvidia-b200"}).message == (
        "no GPU has gpuType nvidia-b200; the types here are nvidia-a100-80gb, nvidia-l4, nvidia-tesla-t4"
    )
    labelled = World("t4", labels={"cloud.google.com/gke-accelerator": "Tesla-T4"})
    assert labelled.ask({"gpuType": "nvidia-tesla-t4"}).reason == "UnknownType"
    assert labelled.share({"gpuType": "Tesla-T4"})


@pytest.mark.parametrize(("placement", "gpus"), [("Pack", 1), ("Spread", 4)])
def test_pack_and_spread(placement, gpus):
    world = World("t4:2", "t4:2")
    assert (
        len({world.ask(mps(10) | {"placement": placement})[0].gpu_uuid for _ in range(4)}) == gpus
    )


@pytest.mark.parametrize("spec", [None, mps(memory="4Gi"), seats(4)])
def test_the_smallest_adequate_gpu_is_preferred(spec):
    world = World("h100,t4,a100-40gb")
    assert world.indexes(world.ask(spec)) == [1]


@pytest.mark.parametrize("field", ["nvlink_group", "numa_node"])
def test_several_gpus_stay_close_together(field):
    groups = {"nvlink_group": "aabb", "numa_node": (0, 0, 1, 1)}[field]
    world = World(
        [
            hardware.gpu("v100", index=i, **{"numa_node": None, field: group})
            for i, group in enumerate(groups)
        ]
    )
    world.ask(make.on_index(0))
    assert sorted(world.indexes(world.ask(request={"count": 2}))) == [2, 3]


def test_all_needs_every_matching_device():
    world = World("t4:2")
    world.ask()
    assert world.ask(request={"allocationMode": "All"}).reason == "NoRoom"


def test_first_available_falls_back_in_order_with_its_own_config():
    options = [
        {"name": "big", **exactly(cel=f"{GPU}.productName.contains('A100')")},
        {"name": "any", **exactly()},
    ]
    devices = {
        "requests": [{"name": "gpu", "firstAvailable": options}],
        "config": [config(mps(10), ["gpu/any"])],
    }
    world = World("t4,a100-40gb")
    (first,), (second,) = (world.place_claims({"gpu": devices}) for _ in range(2))
    assert (first.request, first.share.strategy, second.request, second.share.strategy) == (
        "gpu/big",
        "Exclusive",
        "gpu/any",
        "MPS",
    )


def test_match_attribute_backtracks_to_a_gpu_that_holds_all():
    world = World("h100:2")
    world.ask(mig("4g.40gb"))
    two = exactly(MIG, f"{GPU}.profile == '2g.20gb'", count=2)
    grants = world.place_claims(
        claim(two, constraints=[{"matchAttribute": "gpu.nvidia.com/parentUUID"}])
    )
    assert world.indexes(grants) == [1, 1]
    assert not isinstance(
        world.place_claims(
            claim(exactly(MIG), constraints=[{"matchAttribute": "gpu.nvidia.com/nope"}])
        ),
        list,
    )


def test_admin_access_ignores_holders_and_books_nothing():
    world = World("t4:2")
    world.ask()
    assert len(world.ask(request={"adminAccess": True, "allocationMode": "All"})) == 2
    assert world.share().whole


def test_claim_configs_beat_class_configs_and_the_later_wins_whole():
    world = World("t4:3")
    world.classes["shared"] = device_class("shared", "gpu", [config(seats(4))])
    assert world.place_claims(claim(exactly("shared")))[0].share.max_clients == 4
    (grant,) = world.place_claims(
        claim(exactly("shared"), config=[config(mps(10, "1Gi")), config(mps(20))])
    )
    assert (grant.share.compute_percent, grant.share.memory_mib) == (20, 2982)


@pytest.mark.parametrize("choice", [{"gpuType": "nvidia-l4"}, make.on_index(1)])
def test_a_classs_choice_of_gpu_holds_unless_the_claim_makes_its_own(choice):
    def chosen(own):
        world = World("t4:1,l4:1,h100:1")
        world.classes["chosen"] = device_class("chosen", "gpu", [config(choice | seats(4))])
        (grant,) = world.place_claims(claim(exactly("chosen"), config=[config(own)]))
        return grant.share.memory_mib

    halves = [World(model).share(mps(50)).memory_mib for model in ("l4", "h100")]
    other = {"gpuType": "nvidia-h100-80gb"} if "gpuType" in choice else make.on_index(2)
    assert [chosen(mps(50)), chosen(other | mps(50))] == halves


def test_nvidias_configs_hold_the_device_whole_and_keep_to_their_type():
    sharing = {"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}}
    containers = [make.container(f"c{n}", [{"name": "gpu", "request": f"r{n}"}]) for n in range(2)]
    both = claim(exactly(), exactly(MIG), config=[config(kind="GpuConfig", sharing=sharing)])
    whole, instance = (g.share for g in World("h100:2").place_claims(both, containers=containers))
    assert (whole.whole, whole.compute_percent, whole.memory_mib, instance.strategy) == (
        True,
        50,
        None,
        "Exclusive",
    )
    with pytest.raises(InputError, match="a MigDeviceConfig names a request for the other type"):
        World("t4").place_claims(
            claim(exactly(), config=[config(kind="MigDeviceConfig", requests=["r0"])])
        )


def test_gpu_claim_name_keeps_a_pods_instances_on_its_own_gpu():
    world = World("a100-40gb+mig:2")
    world.parameters["child"] = {"profile": "1g.5gb", "gpuClaimName": "parent"}
    child = make.devices() | {"config": [config(kind="MigDeviceClaimParameters", name="child")]}
    grants = world.place_claims(
        {"child": child, "parent": make.devices({"selector": {"migEnabled": True}})}
    )
    assert [grant.share.role for grant in grants] == ["Use", "MigParent"]
    assert world.indexes(grants + world.ask(mig("1g.5gb"))) == [0, 0, 1]
    with pytest.raises(InputError, match="gpuClaimName: parent is not another GPU claim"):
        world.place_claims({"child": child})


@pytest.mark.parametrize(
    ("claims", "pod", "message"),
    [
        (
            claim(exactly(count=2), config=[config({"count": 1})]),
            {},
            "count: 1, but the request asks for 2",
        ),
        (
            claim(exactly(capacity={"requests": {"memory": "1Gi"}})),
            {},
            "capacity.requests is not supported",
        ),
        (
            claim(exactly(), config=[config(kind="VfioDeviceConfig")]),
            {},
            "'VfioDeviceConfig' is not supported",
        ),
        (
            claim(exactly(cel="sets.contains([1], [1])")),
            {},
            "uses sets, which this driver does not support",
        ),
        (claim(exactly(cel=f"{GPU}.nope == 1")), {}, "guard attributes that some devices lack"),
        (
            claim(exactly(), config=[config(mps(defaultPerDevicePinnedMemoryLimit={"1": "1Gi"}))]),
            {},
            "1 is not a position",
        ),
        ({"a": make.devices(mps(10)), "b": make.devices(mps(10))}, {}, "uses two MPS shares"),
        ({"a": make.devices(mps(10)), "b": make.devices()}, {}, "an MPS share and another GPU"),
        ({"a": make.devices(mig("1g.10gb")), "b": make.devices(mps(10))}, {}, "an MPS share and"),
        (
            {"a": make.devices(make.cgpu("1Gi")), "b": make.devices()},
            {},
            "a cGPU quota and another GPU",
        ),
        (
            {"gpu": make.devices(make.cgpu("1Gi"))},
            {
                "containers": [
                    make.container(claims=["gpu"], env=[{"name": "CGPU_DISABLE", "value": "true"}])
                ]
            },
            "sets CGPU_DISABLE",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(claims, pod, message):
    with pytest.raises(InputError, match=message):
        World("t4:2").place_claims(claims, **pod)


def test_a_hopeless_request_ends_within_the_bound_on_the_search():
    assert World("h100:4").place_claims({"gpu": make.hard_to_search()}).reason == "SearchLimit"


def test_one_request_too_many_is_found_by_counting():
    requests = [exactly(MIG, f"{GPU}.profile in ['1g.10gb', '2g.20gb']") for _ in range(29)]
    assert "needs 29; at most 28" in World("h100:4").place_claims(claim(*requests)).message
    assert len(World("h100:4").place_claims(claim(*requests[:28]))) == 28


@pytest.mark.parametrize("spec", [mps(memory="8Gi"), mps(40), make.sliced("8Gi")])
def test_two_shares_go_on_one_gpu_and_leave_the_other_whole(spec):
    gpus = [hardware.gpu("l4", index=index, hard_limits=True) for index in range(2)]
    assert (world := World(gpus)).indexes(world.ask(spec) + world.ask(spec)) == [0, 0]
    assert (world := World(gpus[:1], gpus[1:])).indexes(world.ask(spec) + world.ask(spec)) == [0, 0]


def translated(world, **amounts):
    names = {
        "gpu": "nvidia.com/gpu",
        "mem": "aliyun.com/gpu-mem",
        "core": "aliyun.com/gpu-core.percentage",
    }
    template = templates.template_for({names[key]: amount for key, amount in amounts.items()})
    return world.place_claims({"gpu": template["spec"]["spec"]["devices"]})


def test_a_translated_gpu_is_time_shared_only_under_gkes_labels():
    labels = {
        "cloud.google.com/gke-gpu-sharing-strategy": "time-sharing",
        "cloud.google.com/gke-max-shared-clients-per-gpu": "4",
    }
    assert translated(World("l4", labels=labels), gpu=1)[0].share.max_clients == 4
    assert translated(World("l4"), gpu=1)[0].share.whole


@pytest.mark.parametrize(
    ("schedule", "memory_only", "with_compute"),
    [
        (None, "CGPU", "CGPU"),
        ("core_mem", "CGPU", "CGPU"),
        ("cgpu", "CGPU", None),
        ("mps", "MPS", "MPS"),
        ("default", None, None),
    ],
)
def test_acks_schedule_label_is_honoured(schedule, memory_only, with_compute):
    world = World(
        "t4:2", cgpu_policy=2, labels={"ack.node.gpu.schedule": schedule} if schedule else {}
    )
    outcomes = (translated(world, mem=4), translated(world, mem=4, core=30))
    assert [o[0].share.strategy if isinstance(o, list) else None for o in outcomes] == [
        memory_only,
        with_compute,
    ]


@pytest.mark.parametrize(("placement", "indexes"), [("binpack", [0, 0]), ("spread", [0, 1])])
def test_acks_placement_label_is_honoured(placement, indexes):
    world = World("t4:2", cgpu_policy=5, labels={"ack.node.gpu.placement": placement})
    assert world.indexes(translated(world, mem=2) + translated(world, mem=2)) == indexes
