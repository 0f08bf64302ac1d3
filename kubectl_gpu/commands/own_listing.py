"""`kubectl gpu list` for a tenant: the GPU types, the room that is open to them, and their own pods."""

from collections.abc import Iterator, Sequence

from kubectl_gpu import text
from kubectl_gpu.reading import fleet
from kubectl_gpu.reading.controller import Controller, UnansweredError
from kubectl_gpu.session import Session
from kubectl_gpu.views import tenants
from kubectl_gpu.views.holders import Holder
from kubectl_gpu.views.tenants import TypeRoom

_MAX_ROOMS = 3


def _rows(found: TypeRoom, *, is_wide: bool) -> Iterator[list[str]]:
    rooms = [f"{count} x {tenants.describe(room)}" for room, count in found.rooms]
    if not is_wide and len(rooms) > _MAX_ROOMS:
        rest = sum(count for _, count in found.rooms[_MAX_ROOMS:])
        rooms[_MAX_ROOMS:] = [f"less on {rest} more; -o wide lists it"]
    first, *others = rooms or ["nothing"]
    yield [found.gpu_type, f"{found.memory_mib // 1024}Gi", str(found.gpus), first]
    yield from (["", "", "", room] for room in others)


def _show_pods(holders: Sequence[Holder], namespace: str) -> None:
    rows = [[h.label.partition("/")[2], h.node, h.describe()] for h in holders]
    if rows:
        text.table([["POD", "NODE", "SHARE"], *rows])
    else:
        text.say(f"No claim in {namespace} holds a GPU.")


async def list_own(session: Session) -> int:
    namespace, types, limits = session.namespace, None, list[str]()
    try:
        found = await fleet.of_tenant(session, await (await Controller.of(session)).overview())
    except UnansweredError as error:
        text.warn(f"the GPU types and their free room are not known, as {error}")
        holders = await fleet.holders_in(session, namespace)
    else:
        holders, limits = found.own, found.limits.describe()
        types = tenants.by_type(found.views, namespace, found.limits.team)
    data = {
        "types": None if types is None else [entry.to_json() for entry in types],
        "limits": limits,
        "holders": [holder.to_json() for holder in holders],
    }
    if text.structured(data, session.flags.output):
        return 0
    if types is not None:
        is_wide = session.flags.output == "wide"
        rows = (row for entry in types for row in _rows(entry, is_wide=is_wide))
        heading = ["TYPE", "MEMORY", "GPUS", f"FREE FOR {namespace}"]
        text.table([heading, *rows, *(f"! {limit}" for limit in limits)])
        text.say()
    _show_pods(holders, namespace)
    return 0
