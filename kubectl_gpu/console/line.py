"""Who waits: the controller's order, brought up to date from the pods themselves.

The order is published a second or so late, only for the first workloads of each namespace, and not
at all while the controller is down.
"""

from collections.abc import Sequence

from gpu_core.api.budget import WaitingWorkload
from gpu_core.k8s.pod import Pod
from kubectl_gpu.commands.why import answers
from kubectl_gpu.console.board import Board
from kubectl_gpu.views import standings
from kubectl_gpu.views.standings import InLine


def _without_place(board: Board, pod: Pod) -> InLine:
    meta = pod.metadata
    workload = WaitingWorkload(
        pod=meta.name,
        place=0,
        place_in_team=0,
        priority=pod.spec.priority,
        since=meta.creation_timestamp.isoformat() if meta.creation_timestamp else "",
        reason=answers.answer_for(pod, {}).reason,
    )
    return InLine(meta.namespace, board.team_of(meta.namespace), workload)


def _keys(entry: InLine) -> list[str]:
    return [f"{entry.namespace}/{pod}" for pod in entry.workload.pods]


def of(board: Board) -> Sequence[InLine]:
    published = standings.line_of(board.standings())
    if "pods" not in board.sources.rights.readable:
        return published
    waiting = {pod.key: pod for pod in board.waiting_pods()}
    current = [entry for entry in published if any(key in waiting for key in _keys(entry))]
    listed = {key for entry in current for key in _keys(entry)}
    rest = (pod for key, pod in waiting.items() if key not in listed)
    oldest_first = sorted(rest, key=lambda pod: (pod.metadata.created_at, pod.key))
    return [*current, *(_without_place(board, pod) for pod in oldest_first)]
