"""Random clusters of two GPU models, and trees of budgets whose guarantees those can all meet."""

from collections import Counter

from tests.support import make, organisation
from tests.support.tree_judge import GIB, H100, L4, gib_of

_NODES = ["h100:2", "h100:3", "l4:2", "l4:3", "h100:1,l4:1", "h100:2,l4:2"]


def add_nodes(stage, chance):
    """Returns all their GPUs, by UUID. There are some of each model."""
    recipes = ["h100:2", "l4:2", *chance.choices(_NODES, k=chance.choice([1, 2]))]
    nodes = [stage.node(f"n{number}", recipe) for number, recipe in enumerate(recipes)]
    return {gpu.uuid: gpu.to_json() for node in nodes for gpu in node.gpus}


def _limit(chance, gib, gpus):
    limit = {}
    if chance.random() < 0.3:
        limit["memory"] = f"{gib + gib_of(gpus) + chance.choice([0, 0, 23, 80, 160])}Gi"
    if chance.random() < 0.3:
        kind = chance.choice(list(GIB))
        limit["gpus"] = {kind: gpus[kind] + chance.choice([0, 0, 1, 2])}
    return limit


def _branch(chance, name, parent, cards):
    """`cards` are the GPUs that it has paid for, each with whether that was by type."""
    gpus = Counter(kind for kind, by_type in cards if by_type)
    gib = sum(GIB[kind] for kind, by_type in cards if not by_type)
    spec = {"weight": chance.choice([1, 1, 3])} | ({"parent": parent} if parent else {})
    guaranteed = ({"memory": f"{gib}Gi"} if gib else {}) | ({"gpus": dict(gpus)} if gpus else {})
    spec |= {"limit": limit} if (limit := _limit(chance, gib, gpus)) else {}
    is_parent = chance.random() < (0.3 if parent else 0.7) and name.count("-") < 3
    if guaranteed and not (is_parent and chance.random() < 0.2):
        spec["guaranteed"] = guaranteed
    if not is_parent or chance.random() < 0.3:
        spec["namespaces"] = [name]
    yield organisation.budget(name, **spec)
    if is_parent:
        yield from _siblings(chance, name, cards)


def _siblings(chance, parent, cards):
    count = chance.choice([2, 2, 3])
    owners = chance.choices(range(count + 1), [3] * count + [1], k=len(cards))
    for number in range(count):
        own = [card for card, owner in zip(cards, owners, strict=True) if owner == number]
        name = f"{parent}-{number}" if parent else "abc"[number]
        yield from _branch(chance, name, parent, own)


def add_budgets(life, chance, gpus):
    """Returns the budgets' specs, by name. One with a namespace has that of its own name."""
    odds = chance.choice([0, 0.5, 0.5, 0.8, 1])
    kinds = (H100 if "H100" in gpu["productName"] else L4 for gpu in gpus.values())
    cards = [(kind, chance.random() < odds) for kind in kinds]
    specs = {}
    for budget in _siblings(chance, "", cards):
        name = budget["metadata"]["name"]
        life.api.put("namespaces", {"metadata": {"name": name}})
        life.api.put("gpubudgets", budget)
        specs[name] = budget["spec"]
    return specs


def of_type(kind, spec=None, **request):
    """The devices of a claim, as the annotation gpu-type makes them. None is for any type."""
    devices = make.devices(spec, **request)
    devices["config"] += [make.config(kind="PodAnnotations", gpuType=kind)] if kind else []
    return devices
