"""What is wrong with a budget, in the words that its status, the webhook and `simulate` all use."""

from collections.abc import Collection

from controller.scheduler.quota.teams import Fault, Team
from gpu_core.api.budget import KIND
from gpu_core.k8s.model import some

_MAX_NAMES = 5


def _some(names: Collection[str]) -> str:
    return some(sorted(names), _MAX_NAMES)


def _overlap(team: Team, *, names_others: bool) -> str:
    others = f"{KIND} {_some(set(team.lost.values()))}" if names_others else "another budget"
    if not team.has_selector:
        return (
            f"spec.namespaces: {_some(team.lost)} belongs to {others}; take it out of one of them"
        )
    # A selector can match any team's namespace, whose name is not for this team's tenants.
    which = f"namespace {_some(team.lost)}" if names_others else "a namespace"
    return (
        f"spec.namespaceSelector: {which} is in {others} too, and stays where it was; "
        "change its labels, or narrow one of the budgets"
    )


def of(team: Team, *, names_others: bool = True) -> Fault | None:
    """Why it is not valid."""
    if team.fault and team.problem:
        text = f"{team.fault.message}. Its namespaces get no new GPUs until then."
        return Fault(team.fault.reason, text)
    if team.lost and not team.fault:
        return Fault("Overlap", _overlap(team, names_others=names_others))
    return team.fault


def of_types(team: Team, types: Collection[str]) -> Fault | None:
    for field, gpus in (("limit", team.gpu_limits), ("guaranteed", team.guaranteed_gpus)):
        if unknown := [name for name in gpus if name not in types]:
            # Of many types, those that are listed must include the one that was meant.
            near = [name for name in types if unknown[0] in name or name in unknown[0]]
            listed = some(sorted(types, key=lambda name: (name not in near, name)), _MAX_NAMES)
            text = f"no GPU has the type {_some(unknown)}; the types here are {listed}"
            return Fault("UnknownType", f"spec.{field}.gpus: {text}")
    return None


def of_names(team: Team, types: Collection[str], namespaces: Collection[str]) -> Fault | None:
    """A misspelt name would otherwise be a limit that silently holds nothing."""
    if fault := of_types(team, types):
        return fault
    if missing := [name for name in team.namespaces if name not in namespaces]:
        text = f"spec.namespaces: {_some(missing)} does not exist; create it, or correct the name"
        return Fault("UnknownNamespace", text)
    if team.namespaces or team.lost or team.problem:
        return None
    if team.has_selector:
        text = "spec.namespaceSelector: no namespace has these labels; label one, or correct them"
        return Fault("NoNamespace", text)
    if team.children:
        return None
    text = "it applies to nothing; give it spec.namespaces or spec.namespaceSelector, or name it as a parent"
    return Fault("NoNamespace", text)
