"""What the pages of one GPU and of one pod show, as the values for their templates."""

from collections.abc import Sequence

from gpu_core.api import suspension
from gpu_core.api.budget import Standing
from gpu_core.k8s.pod import Pod
from kubectl_gpu.commands import listing
from kubectl_gpu.console import bars
from kubectl_gpu.console.board import Board
from kubectl_gpu.console.entries import Entry
from kubectl_gpu.console.pages import Pages, Values
from kubectl_gpu.views import waste
from kubectl_gpu.views.holders import Holder


def gpu(pages: Pages) -> Values:
    node, _, wanted = pages.query.gpu.partition("/")
    entry = next((e for e in pages.board.by_node.get(node, ()) if e.view.is_called(wanted)), None)
    if entry is None or pages.board.sources.rights.tenant_of:
        return {"entry": None}
    pages.meter.look_at([node])
    view, measured = entry.view, pages.meter.of(node)
    return {
        "entry": entry,
        "segments": bars.segments_of(view, measured),
        "facts": listing.facts_of(view),
        "holders": [(holder, bars.use_of(view.gpu, holder, measured)) for holder in view.holders],
    }


def _holders(board: Board, pod: Pod | None, namespace: str, name: str) -> list[Holder]:
    """A pod's holders. Its claims still name it, if the user may not list pods."""
    claims = board.sources.claims
    if pod:
        keys = sorted(pod.used_claim_keys())
    else:
        in_namespace = (c for c in claims.items.values() if c.metadata.namespace == namespace)
        keys = [
            c.key for c in in_namespace if name in (user.name for user in c.status.reserved_for)
        ]
    return [holder for key in keys for holder in board.holders_of(claims.get(key))]


def _findings(entries: Sequence[Entry], measured: waste.Measured, key: str) -> list[waste.Finding]:
    found = waste.on_node([entry.view for entry in entries], measured)
    of_all = (*found.idle, *found.oversized)
    return [f for f in of_all if f"{f.usage.namespace}/{f.usage.name}" == key]


def pod(pages: Pages) -> Values:
    board, key = pages.board, pages.query.pod
    namespace, _, name = key.partition("/")
    found = board.pod_with_gpus(key)
    holders = _holders(board, found, namespace, name)
    node = holders[0].node if holders else ""
    pages.meter.look_at([node])
    entries, measured = board.by_node.get(node, []), pages.meter.of(node)
    uuids = (entry.view.gpu.uuid for entry in entries)
    return {
        "namespace": namespace,
        "pod": found,
        "answer": board.waiting.answer(found) if found else None,
        "suspension": suspension.current(found) if found else None,
        "workload": board.standings().get(namespace, Standing()).workload_of(name),
        "holders": holders,
        "bars": {entry.view.gpu.name: pages.bar(entry) for entry in entries},
        "usages": {uuid: measured.get((uuid, namespace, name)) for uuid in uuids},
        "findings": _findings(entries, measured, key),
    }
