"""The teams that the budgets in a file make, as the controller would read them."""

from collections.abc import Iterable, Sequence
from typing import Any

from controller.engine import Team, faults, teams_of
from gpu_core.api import budget
from gpu_core.k8s.model import InputError, printable
from gpu_core.k8s.objects import Metadata, Unparsed
from kubectl_gpu.commands.convert.documents import plain, require_map

NAME_LABEL = "kubernetes.io/metadata.name"

Objects = Sequence[tuple[Any, str]]
"""Each with the words that name it in an error."""
Labels = dict[str, str]


def name_of(item: Any, where: str) -> str:
    if not (name := item.get("metadata", {}).get("name")):
        raise InputError(f"{where}: metadata.name: is required")
    return str(name)


def namespace_labels(objects: Objects, unlisted: Iterable[str] = ()) -> dict[str, Labels]:
    """Of the Namespaces among the objects, and of further ones that have only a name."""
    found = {name: {NAME_LABEL: name} for name in unlisted}
    for item, where in objects:
        if item["kind"] == "Namespace":
            name = name_of(item, where)
            labels = require_map(item["metadata"].get("labels") or {}, f"{where}: metadata.labels")
            found[name] = {str(k): str(v) for k, v in labels.items()} | {NAME_LABEL: name}
    return found


def teams_in(objects: Objects, labels: dict[str, Labels]) -> list[Team]:
    """Raises InputError for a budget that the controller would call not valid."""
    budgets, places = [], dict[str, str]()
    for item, where in (entry for entry in objects if entry[0]["kind"] == budget.KIND):
        if (name := name_of(item, where)) in places:
            raise InputError(f"{where}: the name is also in {places[name]}; rename one")
        places[name] = where
        budgets.append(Unparsed(metadata=Metadata(name=name), spec=plain(item.get("spec"))))
    teams = teams_of(budgets, labels)
    found = [(team, fault) for team in teams if (fault := team.fault or faults.of(team))]
    for team, fault in sorted(found, key=lambda pair: pair[1].reason == "InvalidParent"):
        text = fault.message.removeprefix(f"{budget.KIND} {team.name}: ")
        raise InputError(f"{places[team.name]}: {printable(text)}")
    return teams
