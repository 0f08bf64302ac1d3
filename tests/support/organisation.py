"""Budgets that make trees, and select their namespaces."""

from tests.support import make

H100 = "nvidia-h100-80gb"


def budget(name, **spec):
    """With no namespaces but those given."""
    return make.budget(name, []) | {"spec": spec}


def selecting(name, label="team", **spec):
    """It takes the namespaces whose label has its name."""
    return budget(name, namespaceSelector={"matchLabels": {label: name}}, **spec)


def memory(gib):
    return {"memory": f"{gib}Gi"}


def h100s(count):
    return {"gpus": {H100: count}}
