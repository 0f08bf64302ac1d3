import dataclasses

import pytest

from gpu_core import booking
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError
from tests.controller.placement.world import World
from tests.support import hardware, make
from tests.support.make import cgpu, mig, mps, seats


def containers(count, **fields):
    return [make.container(f"c{n}", ["gpu"], **fields) for n in range(count)]


@pytest.mark.parametrize(
    ("spec", "whole", "percent", "mib"),
    [
        (None, True, None, None),
        (mps(), True, None, None),
        ({"sharing": {"strategy": "TimeSlicing"}}, True, None, None),
        (mps(50), False, 50, 20221),
        (mps(memory="10G"), False, None, 9536),
        (mps(50, "10Gi", clients=2), False, 50, 10240),
        (mps(50, "10Gi", clients=3), True, 50, 10240),
    ],
)
def test_what_a_request_books(spec, whole, percent, mib):
    share = World("a100-40gb").share(spec)
    assert (share.whole, share.compute_percent, share.memory_mib) == (whole, percent, mib)


def test_reserved_memory_cannot_be_booked():
    assert World("a100-40gb").ask(mps(memory="40Gi")).message == (
        "1 GPU: too little memory even when idle (needs 40Gi; at most 39.4Gi on one GPU)"
    )


def test_clients_are_the_containers_that_run_at_once():
    inits = [
        make.container("i1", ["gpu"]),
        make.container("i2", ["gpu"]),
        make.container("side", ["gpu"], restartPolicy="Always"),
    ]
    assert World("t4").share(mps(10), containers=containers(2), initContainers=inits).clients == 3


def test_a_daemon_takes_48_clients():
    world = World("h200")
    assert [world.share(mps(memory="1Gi", clients=24)).clients for _ in range(2)] == [24, 24]
    assert "MPS clients" in world.ask(mps(memory="1Gi")).message


def test_there_are_no_mps_limits_before_volta():
    world = World([hardware.gpu("t4", compute_capability="6.0")])
    assert "before Volta" in world.ask(mps(50)).message
    assert world.share(mps()).whole


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        (None, None, False),
        ("Cluster", None, False),
        (None, "Cluster", False),
        ("Cluster", "Cluster", True),
    ],
)
def test_namespaces_share_a_daemon_only_if_both_agree(first, second, together):
    world = World("t4")
    world.share(mps(10, scope=first), namespace="a")
    outcome = world.ask(mps(10, scope=second), namespace="b")
    assert isinstance(outcome, list) if together else outcome.reason == "ScopeConflict"


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        (("Team", "vision"), ("Team", "vision"), True),
        (("Team", "vision"), ("Team", "speech"), False),
        (("Team", "vision"), ("Cluster", None), False),
        (("Team", "vision"), ("Namespace", None), False),
        (("Team", None), ("Team", None), False),
    ],
)
def test_a_team_share_joins_only_team_shares_of_its_budget(first, second, together):
    world = World("t4")
    (gpu,), base = world.gpus.values(), world.share(mps(10))
    one, other = (
        dataclasses.replace(base, namespace=namespace, scope=scope, team=team)
        for namespace, (scope, team) in (("a", first), ("b", second))
    )
    for held, new in ((one, other), (other, one)):
        refusal = booking.conflict(gpu, [held], new)
        assert (refusal and refusal.reason) == (None if together else "ScopeConflict")
    assert booking.conflict(gpu, [one], dataclasses.replace(other, namespace="a")) is None


@pytest.mark.parametrize(
    ("policy", "spec", "granted"),
    [
        (Policy().for_team("vision", "Team"), mps(10), ("Team", "vision")),
        (Policy().for_team("vision", "Team"), mps(10, scope="Namespace"), ("Namespace", None)),
        (Policy().for_team("vision", "Team"), seats(2), ("Cluster", None)),
        (Policy("Team").for_team("vision", None), mps(10), ("Team", "vision")),
        (Policy("Team").for_team("vision", "Namespace"), mps(10), ("Namespace", None)),
        (Policy(allow_cluster_scope=False).for_team("vision", "Team"), mps(10), ("Team", "vision")),
        (Policy("Cluster", allow_cluster_scope=False), mps(10), ("Namespace", None)),
        (Policy("Team"), mps(10), ("Namespace", None)),
        (Policy(), mps(10, scope="Team"), ("Namespace", None)),
    ],
)
def test_a_share_has_a_team_only_by_its_scope_and_its_budget(policy, spec, granted):
    share = World("t4", policy=policy).share(spec)
    assert (share.scope, share.team) == granted


def test_an_administrator_can_change_the_default_scope_or_forbid_cluster():
    assert World("t4", policy=Policy(default_mps_scope="Cluster")).share(mps(10)).scope == "Cluster"
    strict = World("t4", policy=Policy(allow_cluster_scope=False))
    assert strict.share(seats(2)).scope == "Namespace"
    with pytest.raises(InputError, match="scope: Cluster is forbidden"):
        strict.ask(mps(10, scope="Cluster"))


@pytest.mark.parametrize("multi_user", [False, True])
def test_users_share_a_daemon_only_in_multi_user_mode(multi_user):
    world = World("t4", mps={"multi_user": multi_user})
    world.share(mps(10), securityContext={"runAsUser": 1000})
    assert world.share(
        mps(10), containers=containers(1, securityContext={"runAsUser": 1000}, image="other")
    )
    outcome = world.ask(mps(10))
    assert isinstance(outcome, list) if multi_user else outcome.reason == "UserMismatch"


def test_the_lowest_max_clients_and_one_time_slice_hold_for_the_gpu():
    world = World("l4")
    world.share(seats(2))
    assert world.ask(seats(8, "Long")).reason == "StrategyConflict"
    world.share(seats(8))
    assert world.ask(seats(8)).reason == "NoRoom"


@pytest.mark.parametrize("policy", range(6))
def test_cgpu_compute_is_booked_only_where_the_policy_enforces_it(policy):
    world = World("t4", cgpu_policy=policy)
    assert world.share(cgpu("4Gi")).memory_mib == 4096
    outcome = world.ask(cgpu("4Gi", 33))
    if policy in (2, 3):
        assert outcome[0].share.cgpu_weight == 7
    else:
        assert f"policy {policy} cannot enforce" in outcome.message


def test_cgpu_books_the_modules_real_cap_and_its_instances():
    world = World("l4", cgpu_policy=5)
    assert world.share(cgpu("2Gi"), containers=containers(2)).memory_mib == 2094
    world = World("h200", cgpu_policy=5)
    world.share(cgpu("1Gi"), containers=containers(20))
    assert "cGPU instances" in world.ask(cgpu("1Gi")).message
    assert World("t4").ask(cgpu("1Gi")).message == "1 GPU: no cGPU module"


@pytest.mark.parametrize(
    "order",
    [
        ("3g.40gb", "4g.40gb"),
        ("4g.40gb", "3g.40gb"),
        ("1g.10gb", "1g.10gb", "1g.10gb", "3g.40gb"),
        ("1g.10gb", "2g.20gb", "4g.40gb"),
    ],
)
def test_mig_placement_keeps_the_larger_profiles_possible(order):
    world = World("h100")
    assert [world.share(mig(profile)).mig.profile for profile in order] == list(order)


def test_a_small_instance_leaves_the_idle_gpu_whole():
    world = World("h100:2")
    assert world.indexes(world.ask(mig("3g.40gb")) + world.ask(mig("1g.10gb"))) == [0, 0]


@pytest.mark.parametrize(
    ("memory", "profile"), [("4Gi", "1g.5gb"), ("5Gi", "1g.10gb"), ("10Gi", "3g.20gb")]
)
def test_mig_memory_takes_the_smallest_profile_that_holds_it(memory, profile):
    assert World("a100-40gb+mig").share({"mig": {"memory": memory}}).mig.profile == profile


def test_an_amperes_mig_mode_is_left_alone_and_the_claim_says_so():
    assert "cannot be switched on demand" in World("a100-40gb").ask(mig("1g.5gb")).message
    assert "in MIG mode" in World("a100-40gb+mig").ask().message
    assert "only 1g.5gb, 1g.10gb" in World("a100-40gb+mig").ask(mig("1g.6gb")).message


def test_an_administrators_instance_is_offered_as_it_is_and_once():
    theirs = {"profile": "3g.20gb", "start": 0, "size": 4, "uuid": "MIG-1"}
    world = World([hardware.gpu("a100-40gb", mig=True, instances=[theirs])])
    assert [world.share(mig("3g.20gb")).mig.uuid for _ in range(2)] == ["MIG-1", None]
    assert world.ask(mig("1g.5gb")).reason == "NoRoom"


def test_allowed_strategies_and_cordons_are_honoured():
    world = World("t4", spec={"allowedStrategies": ["TimeSlicing"]})
    assert "leave out MPS" in world.ask(mps(10)).message
    assert world.share(seats(2))
    uuid = hardware.gpu("t4", node="node-0").uuid
    assert World("t4", spec={"cordonedGpus": [uuid]}).ask().reason == "Cordoned"


def test_scattered_room_is_told_apart_from_no_room():
    world = World("t4:3")
    for _ in range(3):
        world.share(mps(memory="10Gi"))
    no_fit = world.ask(mps(memory="8Gi"))
    assert no_fit.reason == "Fragmented"
    assert (
        no_fit.message
        == "3 GPUs: not enough memory (needs 8Gi; 13.6Gi is free, at most 4.5Gi on one GPU)"
    )
