"""Which shares get a hard limit, what they book, and who can read their grants."""

import pytest

from gpu_core.api.config import read_spec
from gpu_core.api.grant import Grant
from gpu_core.k8s.model import InputError
from gpu_core.scheduler_mode.requests import rewritten
from tests.controller.placement.world import World
from tests.support import hardware, make

HARD = "hard memory limit per container"


def r615(model="l4", node="new"):
    return hardware.inventory([hardware.gpu(model, node=node, hard_limits=True)])


def test_an_mps_share_is_hard_where_it_can_be_and_its_grant_says_so_in_a_field():
    (new,), (old,) = (World(node).ask(make.mps(50, "4Gi")) for node in (r615(), "l4:1"))
    assert (new.enforcement, old.enforcement) == (HARD, "per process, cooperative")
    stored = new.to_json()
    assert (stored["version"], stored["share"]) == (
        2,
        old.to_json()["share"] | {"hardLimit": "Preferred"},
    )
    assert Grant.model_validate(stored) == new
    assert Grant.model_validate(stored | {"enforcement": "other words"}).share == new.share


@pytest.mark.parametrize("spec", [make.hard(make.mps(50, "4Gi")), make.sliced("4Gi")])
def test_a_required_limit_goes_only_to_nodes_that_have_it(spec):
    (grant,) = World("l4:1", r615(), "l4:1").ask(spec)
    assert (grant.node, grant.version, grant.enforcement) == ("node-1", 2, HARD)
    assert Grant.model_validate(grant.to_json()) == grant
    refused = World("l4:1").ask(spec)
    assert (refused.reason, "R615" in refused.message) == ("StrategyUnavailable", True)


def test_cgpu_and_mig_serve_a_claim_that_insists_by_their_own_means():
    (quota,) = World("l4:1", cgpu_policy=2).ask(make.hard(make.cgpu("4Gi")))
    (instance,) = World("h100:1").ask(make.hard(make.mig("1g.10gb") | make.seats(4)))
    assert [(g.share.hard_limit, g.enforcement) for g in (quota, instance)] == [
        (None, "kernel"),
        (None, "hardware"),
    ]
    assert instance.share.whole


def test_insisting_on_no_limit_is_refused():
    assert "needs a memory limit" in World(r615()).ask(make.hard(make.seats(2))).message


def test_time_sliced_memory_is_booked():
    world = World(r615())
    assert [world.share(make.sliced("10Gi")).memory_mib for _ in range(2)] == [10240] * 2
    assert "not enough memory (needs 10Gi" in world.ask(make.sliced("10Gi")).message
    assert world.share(make.sliced("1Gi", maxClients=3)).max_clients == 3
    assert "not enough seats" in world.ask(make.sliced("1Mi")).message
    assert World(r615()).ask(make.sliced("30Gi")).reason == "TooLarge"


@pytest.mark.parametrize("order", [1, -1])
def test_time_slicing_with_and_without_memory_do_not_mix(order):
    world, (first, second) = World(r615()), [make.sliced("1Gi"), make.seats(4)][::order]
    world.share(first)
    assert world.ask(second).reason == "StrategyConflict"


def test_a_named_claim_that_books_several_clients_stays_cooperative_unless_it_insists():
    spec = make.mps(10, "1Gi", clients=4)
    assert World(r615()).share(spec).hard_limit is None
    assert World(r615()).share(make.hard(spec)).hard_limit == "Required"


def test_time_sliced_memory_is_refused_on_mig():
    with pytest.raises(InputError, match=r"timeSlicingConfig\.memory: cannot be set on a MIG"):
        read_spec("GpuClaimParameters", make.mig("1g.10gb") | make.sliced("1Gi"), "p")
    by_class = World(r615("h100")).ask(make.sliced("1Gi"), {"device_class": "mig.nvidia.com"})
    assert "inside a MIG instance" in by_class.message


def test_kube_scheduler_is_told_to_select_hard_limits_and_cannot_book_time_sliced_memory():
    changed = rewritten(make.devices(make.hard(make.mps(50, "4Gi"))), None, "claim")
    assert "hardLimits == true" in str(changed["requests"][0]["exactly"]["selectors"])
    with pytest.raises(InputError, match="memory needs allocator: controller"):
        rewritten(make.devices(make.sliced("4Gi")), None, "claim")
