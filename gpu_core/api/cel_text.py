"""Writes the CEL selectors that say a claim's parameters to kube-scheduler."""

import json

from gpu_core import names

ATTRIBUTES = f"device.attributes['{names.DRIVER}']"
MEMORY = f"device.capacity['{names.DRIVER}'].memory"


def where(value: str, test: str) -> str:
    """False, and not an error, for a device that lacks it. The server finds optionals too costly."""
    return f"(has({value}) && {value}{test})"


def equals(value: object) -> str:
    return f" == {json.dumps(value)}"


def attribute_is(name: str, value: object) -> str:
    return where(f"{ATTRIBUTES}.{name}", equals(value))
