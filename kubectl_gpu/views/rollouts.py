"""When a Deployment's rolling update needs room for one pod more than it has."""

import math
from collections.abc import Mapping
from typing import Any

REMEDY = "set strategy.rollingUpdate.maxUnavailable: 1, or strategy.type: Recreate"


def _pods(value: object, replicas: int) -> float:
    return int(str(value)[:-1]) * replicas / 100 if str(value).endswith("%") else int(str(value))


def must_surge(spec: Mapping[str, Any], running: int) -> bool:
    """Whether it ends no pod of these until a new one runs."""
    strategy, replicas = spec.get("strategy") or {}, spec.get("replicas", 1)
    if strategy.get("type") == "Recreate" or not running:
        return False
    update = strategy.get("rollingUpdate") or {}
    unavailable = math.floor(_pods(update.get("maxUnavailable", "25%"), replicas))
    # Kubernetes allows one if both come to zero.
    if not unavailable and not math.ceil(_pods(update.get("maxSurge", "25%"), replicas)):
        unavailable = 1
    return bool(running <= replicas - unavailable)
