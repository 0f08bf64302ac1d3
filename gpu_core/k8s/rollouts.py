"""How far a Deployment's rolling update gets while none of its new pods runs."""

import math
from collections.abc import Mapping
from typing import Any

REMEDY = "set strategy.rollingUpdate.maxUnavailable: 1, or strategy.type: Recreate"


def _pods(value: object, replicas: int) -> float:
    return int(str(value)[:-1]) * replicas / 100 if str(value).endswith("%") else int(str(value))


def _leeway(spec: Mapping[str, Any], replicas: int) -> tuple[int, int]:
    """How many pods there may be above the replicas, and how many fewer may be available."""
    update = (spec.get("strategy") or {}).get("rollingUpdate") or {}
    surge = math.ceil(_pods(update.get("maxSurge", "25%"), replicas))
    unavailable = math.floor(_pods(update.get("maxUnavailable", "25%"), replicas))
    # Kubernetes allows one if both come to zero.
    return surge, unavailable if surge or unavailable else 1


def _recreates(spec: Mapping[str, Any]) -> bool:
    return (spec.get("strategy") or {}).get("type") == "Recreate"


def must_surge(spec: Mapping[str, Any], running: int) -> bool:
    """Whether it ends no pod of these until a new one runs."""
    if _recreates(spec) or not running:
        return False
    replicas = spec.get("replicas", 1)
    return bool(running <= replicas - _leeway(spec, replicas)[1])


def new_pods(spec: Mapping[str, Any], replicas: int) -> int:
    """How many new pods an update makes before it waits for one of them to be ready."""
    return replicas if _recreates(spec) else min(replicas, sum(_leeway(spec, replicas)))
