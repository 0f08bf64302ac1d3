"""`kubectl gpu list` and `describe`."""

from collections.abc import Sequence

from gpu_core import booking, names
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import format_mib
from kubectl_gpu import text
from kubectl_gpu.commands import own_listing
from kubectl_gpu.reading import fleet
from kubectl_gpu.session import Session
from kubectl_gpu.views import totals
from kubectl_gpu.views.gpus import GpuView, describe_unowned, short_model
from kubectl_gpu.views.holders import Holder

_NODE_COLUMN = 8
_MODEL_COLUMN = 14


def _holder_line(holder: Holder, wide: bool) -> str:
    extra = " (hard limit)" if holder.share.hard_limit else ""
    if wide:
        extra = f"  claim {holder.claim}, enforcement: {booking.enforcement(holder.share)}"
    return f"  - {holder.label}  {holder.describe()}{extra}"


def _rows(session: Session, views: Sequence[GpuView]) -> list[text.Row]:
    wide = session.flags.output == "wide"
    # Cloud nodes have long names, which would push the figures off an 80-column screen.
    longest = max(len(view.node.key) for view in views)
    headings = not wide and longest > _NODE_COLUMN + text.width() - 80
    heading = ["GPU", "MODEL", "STRATEGY", "MEMORY", "COMPUTE", "FREE"]
    rows: list[text.Row] = [[*heading, "NAME", "UUID"] if wide else heading]
    for index, view in enumerate(views):
        gpu = view.gpu
        is_first = index == 0 or views[index - 1].node is not view.node
        if headings and is_first:
            rows.append(f"{view.node.key}:")
        taken, total = -(-view.taken_mib // 1024), gpu.bookable_mib // 1024
        rows.append(
            [
                f"  {gpu.index}" if headings else view.name,
                short_model(gpu.product_name)[:_MODEL_COLUMN],
                view.strategy,
                f"{text.bar(view.taken_mib / max(1, gpu.bookable_mib))} {min(taken, total)}/{total}Gi",
                f"{text.bar(view.booked_compute)} {view.booked_compute:.0%}",
                view.largest_fit,
                *([gpu.name, gpu.uuid] if wide else []),
            ]
        )
        rows += [f"  ! {view.node_closure}"] if is_first and view.node_closure else []
        rows += [f"  ! {gpu.problem}"] if gpu.problem else []
        rows += [f"  ! {fault.describe()}" for fault in gpu.instance_faults]
        rows += [f"  ! cordoned: {view.cordon_reason}"] if view.cordon_reason else []
        rows += [f"  ! {describe_unowned(gpu)}"] if gpu.unowned_mib else []
        rows += [f"  ! tainted with {taint}" for taint in view.describe_taints()]
        rows += [f"  ! held for {found.label}{found.terms}" for found in view.holds]
        rows += [f"  + free {view.room_terms}"] if view.room_terms else []
        rows += [_holder_line(h, wide) for h in view.holders if session.shows(h.share.namespace)]
    return rows


def _total_row(name: str, sums: totals.Totals) -> list[str]:
    counts = map(str, (sums.gpus, sums.in_use, sums.held, sums.idle, sums.closed))
    memory = f"{sums.booked_gib}/{sums.memory_gib}Gi"
    return [name, *counts, f"{sums.booked_gpus:.2f} ({sums.booked_gpus / sums.gpus:.0%})", memory]


def _show(session: Session, views: Sequence[GpuView]) -> None:
    by_model, overall = totals.add_up(views)
    if session.flags.output in ("json", "yaml"):
        data: dict[str, object] = {"items": [view.to_json(session.shows) for view in views]}
        if views:
            models = [{"model": model, **sums.to_json()} for model, sums in by_model.items()]
            data["totals"] = overall.to_json() | {"models": models}
        text.structured(data, session.flags.output)
    elif views:
        text.table(_rows(session, views))
        text.say()
        rows = [_total_row(short_model(model), sums) for model, sums in by_model.items()]
        heading = ["MODEL", "GPUS", "IN USE", "HELD", "IDLE", "CLOSED", "BOOKED", "MEMORY"]
        text.table([heading, *rows, _total_row("Total", overall)])
        if overall.suspended_pods:
            text.paragraph(overall.describe_suspended())
    else:
        text.warn("no GPUs found; try `kubectl gpu doctor`")


async def list_gpus(session: Session) -> int:
    try:
        nodes, views = await fleet.read(session, with_room=True)
    except fleet.NoOverviewError:
        return await own_listing.list_own(session)
    _show(session, views)
    for node in nodes:
        if node.status.problem:
            text.warn(f"{node.key}: {node.status.problem}")
    return 0


def _limits(view: GpuView) -> str:
    if view.gpu.hard_limits:
        return "hard, on each container's memory"
    report = view.node.status.hard_limits
    cause = (report and report.problem) or "they need driver R615 or later"
    return f"no hard limits for MPS or time slicing: {cause}"


def _health(view: GpuView) -> str:
    faults = "; ".join(view.describe_faults())
    health = f"withdrawn: {faults}" if view.gpu.problem else faults or "healthy"
    return f"{health}, cordoned" if view.cordoned else health


def facts_of(view: GpuView) -> dict[str, str | None]:
    gpu, status = view.gpu, view.node.status
    # Its node's label decides the type, and not everyone may read that.
    doubt = "" if view.host.labels else f" unless the node has the label {names.GKE_ACCELERATOR}"
    facts = {
        "GPU": f"{view.name} ({gpu.name})",
        "UUID": gpu.uuid,
        "Model": f"{gpu.product_name}, type {view.gpu_type}{doubt}",
        "Driver": status.driver_version,
        "PCI": gpu.pci_bus_id or "unknown",
        "Health": _health(view),
        "Cordoned": view.cordon_reason,
        "Closed": view.node_closure or status.problem,
        "Taints": "; ".join(view.describe_taints()),
        "State": view.state,
        "Held for": "; ".join(f"{found.label}{found.terms}" for found in view.holds),
        "Strategy": view.strategy,
        "Memory": f"{text.bar(view.taken_mib / max(1, gpu.bookable_mib))} "
        f"{format_mib(view.booked_mib)} of {format_mib(gpu.bookable_mib)} booked",
        "Unowned": describe_unowned(gpu) if gpu.unowned_mib else None,
        "Compute": f"{text.bar(view.booked_compute)} {view.booked_compute:.0%} booked",
        "Fits": ", ".join(filter(None, (view.largest_fit, view.room_terms))),
        "Limits": _limits(view),
        "MPS": status.mps.problem or gpu.mps_problem,
    }
    if gpu.cgpu and status.cgpu:
        notes = [
            status.cgpu.problem,
            "a restart is needed to change the policy" if status.cgpu.restart_required else None,
        ]
        facts["cGPU"] = "; ".join(
            filter(None, [f"policy {gpu.cgpu.policy}, {gpu.cgpu.max_instances} instances", *notes])
        )
    if gpu.mig:
        mode = "on demand" if gpu.mig.switchable else "on" if gpu.mig.enabled else "off"
        profiles = ", ".join(profile.name for profile in gpu.mig.profiles)
        pending = " (a change waits for a reset)" if gpu.mig.pending else ""
        facts["MIG"] = f"{mode}{pending}; {profiles}"
        facts["MIG map"] = view.mig_map() if view.strategy == "MIG" else None
    return facts


async def describe(session: Session) -> int:
    try:
        views = await fleet.targets(session, with_room=True)
    except fleet.NoOverviewError as error:
        raise InputError(f"{error}; `kubectl gpu list` shows what you may see") from error
    if text.structured(
        {"items": [view.to_json(session.shows) for view in views]}, session.flags.output
    ):
        return 0
    for number, view in enumerate(views):
        if number:
            text.say()
        for name, value in facts_of(view).items():
            if value:
                text.paragraph(value, f"{name}:".ljust(11))
        text.say("Holders:" if view.holders else "Holders:   none")
        for holder in (h for h in view.holders if session.shows(h.share.namespace)):
            text.say(f"  {holder.label}")
            enforcement = booking.enforcement(holder.share)
            text.paragraph(f"{holder.describe()}; enforcement: {enforcement}", "    ")
    return 0
