"""Reads the budgets that a timed replay tries, and checks them against the trace."""

from collections.abc import Collection, Sequence
from pathlib import Path

from controller.engine import NodeState, Team, faults
from gpu_core.api import budget, node_labels
from gpu_core.k8s.model import InputError, printable, some
from kubectl_gpu.commands.convert import budget_files, documents
from kubectl_gpu.commands.simulate.sheets import Note

_MAX_NAMES = 5


def read(
    path: Path, nodes: Sequence[NodeState], namespaces: Collection[str], note: Note
) -> list[Team]:
    """Namespace objects in the file give the labels by which budgets select the trace's namespaces."""
    files, file = documents.files_named([str(path)]), printable(str(path))
    parts = (document for name, data in files for document in documents.read(data, name))
    objects = [entry for document in parts for entry in document.objects()]
    labels = budget_files.namespace_labels(objects, namespaces)
    if not (teams := budget_files.teams_in(objects, labels)):
        raise InputError(
            f"{file} holds no {budget.KIND}; `kubectl gpu convert` makes them of KAI's, Kueue's and "
            "nos's queues"
        )
    types = {node_labels.type_key(gpu.settings.gpu_type) for node in nodes for gpu in node.gpus}
    has_labels = any(item["kind"] == "Namespace" for item, _ in objects)
    for team in teams:
        where = f"{file}: {budget.KIND} {printable(team.name)}"
        # A namespace that has no pod in the trace is no mistake.
        if fault := faults.of_names(team, types, team.namespaces):
            if fault.reason == "UnknownType":
                raise InputError(
                    f"{where}: {fault.message}, by the nodes' column `model`; write the budget's "
                    "type in that column, or correct the budget"
                )
            if team.has_selector and not has_labels:
                raise InputError(
                    f"{where}: spec.namespaceSelector: the file gives no namespace's labels; add "
                    "what `kubectl get namespaces -o yaml` prints"
                )
            note(f"{where}: {fault.message}")
    if left := set(namespaces).difference(*(team.namespaces for team in teams)):
        note(f"{file}: no budget has the namespace {some(sorted(left), _MAX_NAMES)} of the trace")
    return teams
