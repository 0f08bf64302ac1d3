"""Lets GKE's and ACK's node labels have their say over pods translated from those systems."""

import dataclasses
from collections.abc import Mapping

from dra_driver.api import names
from dra_driver.api.booking import Refusal
from dra_driver.api.settings import Settings
from dra_driver.api.share import Strategy


def settings_on(settings: Settings, labels: Mapping[str, str]) -> Settings | Refusal:
    if settings.node_labels == "GKE":
        return _gke(
            dataclasses.replace(settings, mig_profile=labels.get(names.GKE_PARTITION)), labels
        )
    if settings.node_labels == "ACK":
        return _ack(settings, labels.get(names.ACK_SCHEDULE))
    return settings


def _gke(settings: Settings, labels: Mapping[str, str]) -> Settings | Refusal:
    strategy, limit = labels.get(names.GKE_STRATEGY), labels.get(names.GKE_MAX_CLIENTS, "")
    if strategy is None:
        return settings
    if strategy not in ("time-sharing", "mps") or not limit.isdigit() or not 0 < int(limit) <= 100:
        text = (
            f"the node needs {names.GKE_STRATEGY}=time-sharing or mps, and {names.GKE_MAX_CLIENTS}"
        )
        return Refusal("StrategyUnavailable", text)
    if settings.count != 1:
        return Refusal(
            "StrategyUnavailable", "the node shares its GPUs, and gives a container only one"
        )
    if strategy == "mps":
        return dataclasses.replace(
            settings, strategy=Strategy.MPS, compute_percent=100 // int(limit)
        )
    return dataclasses.replace(settings, strategy=Strategy.TIME_SLICING, max_clients=int(limit))


def _ack(settings: Settings, schedule: str | None) -> Settings | Refusal:
    # `share` means no isolation on ACK. Here the quota is enforced, or the node is not chosen.
    memory_only = schedule in ("cgpu", "share") and settings.compute_percent is None
    if schedule in (None, "core_mem") or memory_only:
        return settings
    if schedule == "mps":
        return dataclasses.replace(settings, strategy=Strategy.MPS)
    return Refusal("StrategyUnavailable", f"the node has {names.ACK_SCHEDULE}={schedule}")
