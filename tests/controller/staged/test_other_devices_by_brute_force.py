"""A pod starts exactly when some choice of devices on some node would serve all its claims."""

import contextlib
import itertools
import random
from collections import Counter

from tests.support import hardware, make, nics
from tests.support.stage import Stage

ROOTS = ("pci0", "pci1", "pci2")
FAST = "device.attributes['dra.net'].fast"


def random_node(dice):
    """Each device as its name, its roots, whether it is fast, and whether it is taken."""
    gpus = [(n, {dice.choice(ROOTS)}, False, False) for n in range(dice.randint(1, 3))]
    cards = [
        (
            f"nic-{n}",
            set(dice.sample(ROOTS, dice.choice([0, 1, 1, 1, 2]))),
            dice.random() < 0.6,
            dice.random() < 0.2,
        )
        for n in range(dice.randint(0, 5))
    ]
    return {make.DRIVER: gpus, "nic": cards}


def random_option(dice):
    amount = {"allocationMode": "All"} if dice.random() < 0.1 else {"count": dice.choice([1, 1, 2])}
    return make.exactly("nic", dice.choice([None, FAST]), **amount)


def random_claim(dice, gpus, others):
    requests = [{"name": f"gpu{n}", "exactly": make.exactly(count=1)} for n in range(gpus)]
    for number in range(others):
        options = [random_option(dice) | {"name": f"way{n}"} for n in range(2)]
        body = (
            {"firstAvailable": options} if dice.random() < 0.2 else {"exactly": random_option(dice)}
        )
        requests.append({"name": f"nic{number}", **body})
    dice.shuffle(requests)
    named = [request["name"] for request in requests]
    constraints = [
        {
            dice.choice(["matchAttribute", "matchAttribute", "distinctAttribute"]): nics.ROOT,
            "requests": dice.sample(named, dice.choice([0, min(2, len(named))])),
        }
        for _ in range(dice.randint(0, 2))
    ]
    return {"requests": requests, "constraints": constraints}


def ways_to_serve(request, node):
    for option in request.get("firstAvailable") or [request["exactly"]]:
        selected = [d for d in node[option["deviceClassName"]] if d[2] or "selectors" not in option]
        for chosen in itertools.combinations(selected, option.get("count", len(selected) or 1)):
            if not any(device[3] for device in chosen):
                yield chosen


def keeps(rule, by_request):
    roots = [d[1] for name in rule["requests"] or by_request for d in by_request[name]]
    if "matchAttribute" in rule:
        return bool(set.intersection(*roots))
    return all(roots) and sum(map(len, roots)) == len(set.union(*roots))


def ways(claim, node):
    named = [request["name"] for request in claim["requests"]]
    for chosen in itertools.product(*(ways_to_serve(r, node) for r in claim["requests"])):
        by_request = dict(zip(named, chosen, strict=True))
        if all(keeps(rule, by_request) for rule in claim["constraints"]):
            yield {(name, device[0]) for name, devices in by_request.items() for device in devices}


def solutions(claims, node):
    """For each way to serve all the claims, what the first of them gets."""
    for each in itertools.product(*(list(ways(claim, node)) for claim in claims)):
        devices = [device for way in each for _, device in way]
        if len(devices) == len(set(devices)):
            yield each[0]


def put(stage, name, node):
    stage.bare_node(name, None, "64")
    gpus = [hardware.gpu("t4", False, n, name, pcie_root=min(r)) for n, r, *_ in node[make.DRIVER]]
    stage.serve(name, gpus)
    listed = [
        nics.device(nic, min(roots) if len(roots) == 1 else sorted(roots), fast=is_fast)
        for nic, roots, is_fast, _ in node["nic"]
    ]
    stage.api.put("resourceslices", nics.slice_of(name, listed))
    taken = [
        {"request": "nic", "driver": nics.DRIVER, "pool": name, "device": d[0]}
        for d in node["nic"]
        if d[3]
    ]
    status = {"allocation": {"devices": {"results": taken}}}
    stage.add("resourceclaims", make.claim(f"on-{name}", nics.alone()) | {"status": status})
    return {gpu.name: gpu.index for gpu in gpus}


def starts(seed):
    dice = random.Random(seed)
    nodes = {name: random_node(dice) for name in "abc"}
    claims = [random_claim(dice, dice.randint(1, 2), dice.randint(0, 2))]
    claims += [random_claim(dice, 0, dice.randint(1, 2))] if dice.random() < 0.5 else []
    with contextlib.closing(Stage()) as stage:
        stage.api.put("deviceclasses", nics.CLASS)
        indexes = {name: put(stage, name, node) for name, node in nodes.items()}
        for number, claim in enumerate(claims):
            stage.claim(f"c{number}", claim)
        stage.pod("p", [f"c{number}" for number in range(len(claims))])
        stage.lead(3)
        possible = {name: list(solutions(claims, node)) for name, node in nodes.items()}
        if (name := stage.node_of("c0")) is None:
            assert not any(possible.values()), (seed, stage.condition("p"))
            assert stage.reason("p") in ("NodeResources", "NoRoom", "TooLarge", "NoMatch"), seed
            return False
        results = stage.get("resourceclaims", "c0")["status"]["allocation"]["devices"]["results"]
        given = {
            (r["request"].partition("/")[0], indexes[name].get(r["device"], r["device"]))
            for r in results
        }
        assert given in possible[name], seed
        assert not stage.is_gated("p"), seed
        return True


def test_counting_and_matching_agree_with_brute_force():
    outcomes = Counter(map(starts, range(150)))
    assert min(outcomes[True], outcomes[False]) > 40
