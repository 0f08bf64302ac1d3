"""`kubectl inspect cgpu`: GPU memory by node and card, in the layout that ACK's users know."""

from collections.abc import Sequence

from gpu_core import booking
from gpu_core.api.share import Role
from gpu_core.booking import cgpu
from gpu_core.client import resources
from gpu_core.k8s.model import InputError
from kubectl_gpu import text
from kubectl_gpu.reading import fleet
from kubectl_gpu.session import Session
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder

_TOTAL = "Allocated/Total GPU Memory In Cluster:"


def _gib(view: GpuView, holder: Holder) -> int:
    share = holder.share
    if share.role is not Role.USE:
        return 0
    if share.cgpu_memory_gib and not share.whole:
        return share.cgpu_memory_gib * share.clients
    if share.whole and not share.mig:
        return cgpu.card_gib(view.gpu)
    return -(-booking.booked_mib(view.gpu, [share]) // 1024)


def _used(views: Sequence[GpuView]) -> int:
    return sum(_gib(view, holder) for view in views for holder in view.holders)


def _total(views: Sequence[GpuView]) -> int:
    return sum(cgpu.card_gib(view.gpu) for view in views)


def _percent(views: Sequence[GpuView]) -> str:
    return f"({_used(views) * 100 // max(1, _total(views))}%)"


def _overall(nodes: dict[str, list[GpuView]]) -> str:
    views = [view for on_node in nodes.values() for view in on_node]
    return f"{_used(views)}/{_total(views)} {_percent(views)}"


def _rule(rows: Sequence[Sequence[str]], extra: int) -> str:
    return "-" * (sum(len("\t".join(row)) + 1 for row in rows) + extra)


def summary(nodes: dict[str, list[GpuView]], addresses: dict[str, str]) -> list[str]:
    indexes, rows = range(max(map(len, nodes.values()))), []
    head = ["NAME", "IPADDRESS", *(f"GPU{i}(Allocated/Total)" for i in indexes), "GPU Memory(GiB)"]
    for name, views in nodes.items():
        parts = [*(views[i : i + 1] for i in indexes), views]
        amounts = (f"{_used(part)}/{_total(part)}" for part in parts)
        rows.append([name, addresses.get(name, "unknown"), *amounts])
    return [*text.columns([head, *rows]), _rule(rows[:1], 20), _TOTAL, _overall(nodes)]


def details(nodes: dict[str, list[GpuView]], addresses: dict[str, str]) -> list[str]:
    lines, rule = [], ""
    for name, views in nodes.items():
        pods: dict[tuple[str, str], list[int]] = {}
        for index, view in enumerate(views):
            for holder in view.holders:
                for pod in holder.pods:
                    amounts = pods.setdefault((pod, holder.share.namespace), [0] * len(views))
                    amounts[index] += _gib(view, holder) // len(holder.pods)
        rows = [[*pod, *map(str, amounts)] for pod, amounts in pods.items()]
        head = ["NAME", "NAMESPACE", *(f"GPU{i}(Allocated)" for i in range(len(views)))]
        sums = [
            ["Allocated :", f"{_used(views)} {_percent(views)}"],
            ["Total :", str(_total(views))],
        ]
        rule = rule or _rule(rows, 10)
        lines += ["", f"NAME:       {name}", f"IPADDRESS:  {addresses.get(name, 'unknown')}", ""]
        lines += [*text.columns([head, *rows, *sums]), rule]
    return [*lines, "", "", f"{_TOTAL}  {_overall(nodes)}"]


async def inspect(session: Session) -> int:
    nodes: dict[str, list[GpuView]] = {}
    for view in (await fleet.read(session))[1]:
        if view.node.status.cgpu and session.flags.node in (None, view.node.key):
            nodes.setdefault(view.node.key, []).append(view)
    if not nodes:
        raise InputError(
            f"found no cGPU module on {session.flags.node or 'any node'}; try `kubectl gpu list`"
        )
    addresses = {
        node.key: entry.address
        for node in (await session.client.list(resources.NODES))[0]
        for entry in node.status.addresses
        if entry.type == "InternalIP"
    }
    for line in (details if session.flags.details else summary)(nodes, addresses):
        text.say(line)
    return 0
