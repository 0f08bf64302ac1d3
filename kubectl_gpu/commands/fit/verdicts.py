"""What `fit` finds for each set of pods, and how it prints that."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

from controller.engine import FREE, Account, Cost, gpus_text
from gpu_core.api import hold
from gpu_core.api.budget import quantity_of
from gpu_core.api.reasons import NoFit
from gpu_core.k8s.model import some
from kubectl_gpu import text
from kubectl_gpu.commands.fit import team_use
from kubectl_gpu.commands.fit.admission import Admitted
from kubectl_gpu.commands.fit.manifest import PodSet
from kubectl_gpu.commands.fit.rehearsal import Place
from kubectl_gpu.commands.fit.traps import Trap
from kubectl_gpu.views import answers

_MAX_NAMES = 12


@dataclass(frozen=True, eq=False)
class Verdict:
    """What would become of one set of pods."""

    pod_set: PodSet
    admitted: Admitted | None = None
    error: str | None = None
    """Why its pods would be refused."""
    places: list[Place] | None = None
    """Of the pods that would start now. None if that cannot be told."""
    later: int = 0
    """The pods for which room would be made."""
    evicts: list[str] = field(default_factory=list)
    suspends: list[str] = field(default_factory=list)
    replaces: int = 0
    no_fit: NoFit | None = None
    starts: list[float] = field(default_factory=list)
    """The planned starts of those that would wait, the earliest first."""
    cost: Cost = FREE
    account: Account | None = None
    """Its team's, with this workload, and those before it."""
    traps: list[Trap] = field(default_factory=list)


def as_data(verdict: Verdict) -> dict[str, object]:
    pod_set, places, no_fit = verdict.pod_set, verdict.places, verdict.no_fit
    gpus = {name: gpus_text(parts) for name, parts in verdict.cost.gpus.items()}
    cost = {"memory": quantity_of(verdict.cost.memory), "gpus": gpus}
    return {
        "kind": pod_set.owner.kind,
        "namespace": pod_set.owner.namespace,
        "name": pod_set.owner.name,
        "role": pod_set.role or None,
        "replicas": pod_set.replicas,
        "wouldStart": 0 if verdict.error else None if places is None else len(places),
        "places": [{"node": place.node, "gpus": place.gpus} for place in places or ()],
        "wouldStartAfterEvictions": verdict.later,
        "evicts": verdict.evicts,
        "suspends": verdict.suspends,
        "replaces": verdict.replaces,
        "reason": no_fit and no_fit.reason.value,
        "details": no_fit.lines if no_fit else (),
        "advice": no_fit and answers.of_no_fit(no_fit).outlook,
        "startsBy": [datetime.fromtimestamp(moment, UTC).isoformat() for moment in verdict.starts],
        "error": verdict.error,
        "cost": None if places is None else cost,
        "team": team_use.as_data(verdict.account),
        "warnings": [trap._asdict() for trap in verdict.traps],
    }


def _headline(verdict: Verdict) -> str:
    pod_set, owner = verdict.pod_set, verdict.pod_set.owner
    title = f"{owner.kind} {owner.namespace}/{owner.name}"
    title += f" ({pod_set.role})" if pod_set.role else ""
    if verdict.error:
        return f"{title} would not run."
    if verdict.places is None:
        return f"{title} is valid."
    return f"{title}: {len(verdict.places)} of {pod_set.replicas} would start now."


def _details(verdict: Verdict) -> list[str]:
    lines = [verdict.error] if verdict.error else []
    if verdict.replaces:
        lines.append(f"it exists, and the GPUs of its {verdict.replaces} pods count as free")
    if verdict.places:
        spots = Counter("+".join(place.gpus) or place.node for place in verdict.places)
        places = [spot if count == 1 else f"{spot} ({count} pods)" for spot, count in spots.items()]
        lines.append(f"on {some(places, _MAX_NAMES)}")
        lines += team_use.lines(quantity_of(verdict.cost.memory), verdict.account)
    if verdict.later:
        ways = {"evicting": verdict.evicts, "suspending": verdict.suspends}
        how = " and ".join(f"{way} {some(keys, _MAX_NAMES)}" for way, keys in ways.items() if keys)
        lines.append(f"{verdict.later} more would start after {how or 'pods have left'}")
    if no_fit := verdict.no_fit:
        rest = verdict.pod_set.replicas - len(verdict.places or ()) - verdict.later
        lines.append(f"{rest} would wait ({no_fit.reason.value}): {'; '.join(no_fit.lines)}")
        if verdict.starts and verdict.starts != [no_fit.starts_by] * rest:
            last = hold.start_text(datetime.fromtimestamp(verdict.starts[-1], UTC))
            lines.append(f"{len(verdict.starts)} of those would have started by {last}")
    return lines


def show(verdict: Verdict) -> None:
    text.paragraph(_headline(verdict), colour="bold")
    for line in _details(verdict):
        text.paragraph(line, "  - ")
    if verdict.no_fit:
        text.paragraph(answers.of_no_fit(verdict.no_fit).outlook, "  ")
    for trap in verdict.traps:
        text.paragraph(f"{trap.reason}: {trap.message}", "  ! ", "yellow")
