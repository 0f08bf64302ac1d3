"""Random inventories and requests, judged by a checker and a brute force of their own."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.controller.placement.world import World
from tests.support import checker, hardware, make

MODELS = st.sampled_from(["t4", "a30+mig", "a100-40gb", "a100-40gb+mig", "h100"])
NODES = st.lists(st.lists(MODELS, min_size=1, max_size=2).map(",".join), min_size=1, max_size=2)
PROFILES = st.sampled_from(
    [
        "1g.5gb",
        "2g.10gb",
        "3g.20gb",
        "4g.20gb",
        "1g.6gb",
        "2g.12gb",
        "1g.10gb",
        "1g.10gb+me",
        "3g.40gb",
    ]
)
SHARING = st.one_of(
    st.none(),
    st.tuples(st.just("MPS"), st.sampled_from([20, 50, 70]), st.sampled_from([1, 4, 12])),
    st.tuples(st.just("TimeSlicing"), st.integers(1, 3), st.none()),
)
ASK = st.one_of(
    st.tuples(st.none() | PROFILES, SHARING),
    st.tuples(
        st.none(), st.tuples(st.just("CGPU"), st.sampled_from([25, 60]), st.sampled_from([4, 8]))
    ),
)
PODS = st.lists(
    st.tuples(st.sampled_from("ab"), st.lists(ASK, min_size=1, max_size=3)), max_size=10
)


def spec_of(profile, sharing):
    strategy, amount, gib = sharing or (None, None, None)
    specs = {"MPS": lambda: make.mps(amount, f"{gib}Gi"), "TimeSlicing": lambda: make.seats(amount)}
    specs |= {"CGPU": lambda: make.cgpu(f"{gib}Gi", amount), None: dict}
    return specs[strategy]() | (make.mig(profile) if profile else {})


def ways(gpu, namespace, profile, sharing):
    """Every share of this GPU that would serve the ask."""
    strategy, amount, gib = sharing or ("Exclusive", None, None)
    share = {
        "role": "Use",
        "strategy": strategy,
        "whole": not sharing,
        "clients": 1,
        "namespace": namespace,
    }
    share["scope"] = "Namespace" if strategy == "MPS" else "Cluster"
    if strategy == "MPS":
        share |= {"computePercent": amount, "memoryMib": gib * 1024}
    elif strategy == "CGPU":
        share |= {
            "memoryMib": -(-gpu["memoryMib"] * gib // (gpu["memoryMib"] // 1024)),
            "cgpuWeight": amount // 5,
        }
    elif sharing:
        share["maxClients"] = amount
    mig = gpu.get("mig", {"enabled": False, "switchable": False})
    if not profile:
        return [] if mig["enabled"] else [share]
    starts = [s for p in mig.get("profiles", ()) if p["name"] == profile for s in p["starts"]]
    return [
        share | {"mig": {"profile": profile, "start": s}}
        for s in starts
        if mig["enabled"] or mig["switchable"]
    ]


def brute_force_fits(world, gpus, held, namespace, asks):
    held = [
        grant
        | {"share": {k: v for k, v in grant["share"].items() if k not in ("user", "timeSlice")}}
        for grant in held
    ]
    for node in world.snapshot.nodes():
        uuids = [card.gpu.uuid for card in node.gpus]
        choices = [
            [{"gpuUUID": u, "share": s} for u in uuids for s in ways(gpus[u], namespace, *ask)]
            for ask in asks
        ]
        if any(not checker.faults(gpus, [*held, *picks]) for picks in itertools.product(*choices)):
            return True
    return False


@settings(max_examples=300)
@given(NODES, PODS)
def test_nothing_is_overbooked_and_what_can_fit_is_never_refused(nodes, pods):
    world, held = World(*nodes, cgpu_policy=2), []
    gpus = {uuid: gpu.to_json() for uuid, gpu in world.gpus.items()}
    for namespace, asks in pods:
        claims = {f"c{n}": make.devices(spec_of(*ask)) for n, ask in enumerate(asks)}
        outcome = world.place_claims(
            claims, namespace=namespace, containers=[make.container(n, [n]) for n in claims]
        )
        assert isinstance(outcome, list) == brute_force_fits(world, gpus, held, namespace, asks), (
            outcome
        )
        if isinstance(outcome, list):
            assert len({grant.node for grant in outcome}) == 1
            held += [grant.to_json() for grant in outcome]
            assert checker.faults(gpus, held) == []


L4_MIB = 22566
MEMORY_ASK = st.tuples(st.sampled_from(["MPS", "Hard", "TimeSlicing"]), st.sampled_from([1, 6, 11]))


@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from([0, 512, 12000])), min_size=1, max_size=3),
    st.lists(MEMORY_ASK, max_size=12),
)
def test_hard_limits_and_unowned_memory_are_kept_to_and_cost_no_more_than_that(cards, asks):
    gpus = [
        hardware.gpu("l4", index=index, hard_limits=hard, unowned_mib=unowned)
        for index, (hard, unowned) in enumerate(cards)
    ]
    world = World(hardware.inventory(gpus))
    free, strategies = [L4_MIB - unowned for _, unowned in cards], {}
    for kind, gib in asks:
        strategy = "TimeSlicing" if kind == "TimeSlicing" else "MPS"
        spec = make.mps(memory=f"{gib}Gi") if strategy == "MPS" else make.sliced(f"{gib}Gi")
        able = [
            index
            for index, (hard, _) in enumerate(cards)
            if (hard or kind == "MPS")
            and free[index] >= gib * 1024
            and strategies.get(index, strategy) == strategy
        ]
        outcome = world.ask(make.hard(spec) if kind == "Hard" else spec)
        assert isinstance(outcome, list) == bool(able)
        for index in world.indexes(outcome) if able else ():
            assert index in able
            assert bool(outcome[0].share.hard_limit) == cards[index][0]
            free[index] -= gib * 1024
            strategies[index] = strategy
