"""What the commands and the console show of a GPU, worked out by the controller's own booking rules."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from functools import cached_property
from typing import Any, Literal

from controller.engine import Occupancy, free_room, gpu_infos_of, occupancy_of
from gpu_core import booking
from gpu_core.api import devices, node_labels
from gpu_core.api.inventory import Gpu, GpuNode
from gpu_core.api.share import MigPlacement, Role, Share
from gpu_core.booking import Target, mig, unowned, won_back
from gpu_core.cel.device_taints import GpuTaint, TaintRules
from gpu_core.k8s.quantity import format_mib
from gpu_core.k8s.taints import DeviceTaint
from kubectl_gpu.views.holders import Holder
from kubectl_gpu.views.holds import Hold
from kubectl_gpu.views.hosts import Host

State = Literal["in use", "held", "idle", "closed"]


def describe_unowned(gpu: Gpu) -> str:
    return f"{format_mib(gpu.unowned_mib)} is in use by processes that no claim owns"


def short_model(product_name: str) -> str:
    return re.sub(r"^(NVIDIA|Tesla) |-SXM[0-9]| HBM3e?", "", product_name)


@dataclass(frozen=True)
class GpuView:
    """One GPU with its holders, and all that follows from them."""

    node: GpuNode
    gpu: Gpu
    holders: Sequence[Holder]
    taints: Sequence[GpuTaint] = ()
    holds: Sequence[Hold] = ()
    host: Host = field(default_factory=Host)

    @property
    def name(self) -> str:
        return f"{self.node.key}/{self.gpu.index}"

    @property
    def gpu_type(self) -> str:
        return node_labels.gpu_type(self.gpu, self.host.labels)

    @property
    def node_closure(self) -> str | None:
        """A node with a problem of its own has no ResourceSlice either, which is then no news."""
        return None if self.node.status.problem and self.host.lacks_plugin else self.host.closure

    def is_called(self, word: str) -> bool:
        return word in (str(self.gpu.index), self.gpu.name, self.gpu.uuid)

    @cached_property
    def shares(self) -> list[Share]:
        """Those that book room."""
        return [holder.share for holder in self.holders if holder.share.role.books_room]

    @cached_property
    def suspended(self) -> list[Share]:
        return [holder.share for holder in self.holders if holder.share.role is Role.SUSPENDED]

    @cached_property
    def given_up(self) -> list[won_back.GivenUp]:
        return won_back.on_gpu(self.gpu, (*self.shares, *self.suspended))

    @cached_property
    def cordoned(self) -> bool:
        return self.gpu.uuid in self.node.spec.cordoned_gpus

    @property
    def cordon_reason(self) -> str | None:
        return (self.node.spec.cordon_reasons or {}).get(self.gpu.uuid) if self.cordoned else None

    @cached_property
    def barred(self) -> str | None:
        """In one word, why it takes no new claims."""
        if self.gpu.problem or self.cordoned:
            return "withdrawn" if self.gpu.problem else "cordoned"
        if self.node.status.problem:
            return "maintenance" if self.node.spec.maintenance else "withdrawn"
        if self.node_closure:
            return "closed"
        return "tainted" if any(taint.covers(None) for taint in self.taints) else None

    @cached_property
    def state(self) -> State:
        """It is in exactly one. One that takes no new claims is closed, even if it has some."""
        if self.barred:
            return "closed"
        if self.shares or self.strategy == "unowned":
            return "in use"
        return "held" if self.holds else "idle"

    @cached_property
    def is_faulty(self) -> bool:
        return self.barred == "withdrawn" or bool(self.gpu.instance_faults)

    def describe_faults(self) -> list[str]:
        """Its faults, each with the time at which it began, where the node's plugin tells that."""
        gpu = self.gpu
        faults = [(gpu.problem, gpu.problem_since)] if gpu.problem else []
        faults += [(fault.describe(), fault.since) for fault in gpu.instance_faults]
        return [
            f"{text} (since {since.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC)" if since else text
            for text, since in faults
        ]

    def describe_taints(self) -> list[str]:
        """Its device taints, in one line for each rule."""
        instances: dict[DeviceTaint, list[str]] = {}
        for found in self.taints:
            named = instances.setdefault(found.taint, [])
            if found.placement:
                named.append(f"{found.placement.profile} at {found.placement.start}")
        return [
            f"{taint.describe()} on MIG {', '.join(named)}" if named else taint.describe()
            for taint, named in instances.items()
        ]

    @property
    def strategy(self) -> str:
        if self.shares:
            return booking.mode_of(self.shares[0])
        if not devices.can_run_whole(self.gpu):
            return "MIG"
        if unowned.is_substantial(self.gpu):
            return "unowned"
        return "held" if self.holds else "idle"

    @cached_property
    def load(self) -> float:
        """The booked part of its scarcest resource."""
        return booking.load(self.gpu, self.shares)

    @cached_property
    def booked_mib(self) -> int:
        return booking.booked_mib(self.gpu, self.shares)

    @property
    def taken_mib(self) -> int:
        return min(self.gpu.bookable_mib, self.booked_mib + self.gpu.unowned_mib)

    @property
    def booked_compute(self) -> float:
        shares = self.shares
        if shares and all(share.mig for share in shares):
            return sum(p.size for p in mig.instances(shares)) / mig.slice_count(self.gpu)
        if shares and not any(share.whole for share in shares):
            return booking.RULES[shares[0].strategy].compute_load(Target(self.gpu), shares)
        return self.load

    @cached_property
    def occupancy(self) -> Occupancy:
        """The GPU as placement sees it, with the room that is held on it."""
        alone = self.node.status.model_copy(update={"gpus": (self.gpu,)})
        (info,) = gpu_infos_of(
            alone, self.node.spec, self.host.labels, lambda _: tuple(self.taints)
        )
        held = (share for found in self.holds for share in found.shares_on(self.gpu.name))
        return occupancy_of(info.model, (*self.shares, *self.suspended, *held))

    @cached_property
    def room(self) -> free_room.Room | None:
        """The largest request that it would take now, and whose."""
        if self.barred or (room := free_room.largest_fit(self.occupancy)) is None:
            return None
        tolerations = (f"a toleration for {key}" for key in self.host.taints)
        return room._replace(terms=(*room.terms, *tolerations))

    @property
    def largest_fit(self) -> str:
        if self.room:
            return self.room.size
        return self.barred or ("held" if self.state == "held" else "-")

    @property
    def room_terms(self) -> str:
        """For whom its room is, and with what. It is empty if anyone may have it."""
        if (room := self.room) is None:
            return ""
        whose = [f"for namespace {room.namespace}"] if room.namespace else []
        whose += [f"for team {room.team}"] if room.team else []
        terms = [f"with {' and '.join(room.terms)}"] if room.terms else []
        return f"only {', '.join([*whose, *terms])}" if whose or terms else ""

    def mig_layout(self) -> list[MigPlacement | None]:
        """Each MIG instance, and None for each free slice, in the order of the memory slices."""
        standing = mig.instances(self.shares) | set(self.gpu.mig.instances if self.gpu.mig else ())
        starts, layout, position = {p.start: p for p in standing}, [], 0
        while position < mig.slice_count(self.gpu):
            layout.append(placement := starts.get(position))
            position += placement.size if placement else 1
        return layout

    def mig_map(self) -> str:
        cells = (
            p.profile.partition("+")[0].center(8 * p.size - 1) if p else ".".center(7)
            for p in self.mig_layout()
        )
        return f"[{'|'.join(cells)}]"

    def to_json(self, shows: Callable[[str], bool]) -> dict[str, Any]:
        """It has the holders in the namespaces that `shows` takes."""
        room = self.room
        return {
            "node": self.node.key,
            "index": self.gpu.index,
            "name": self.gpu.name,
            "uuid": self.gpu.uuid,
            "model": self.gpu.product_name,
            "strategy": self.strategy,
            "problem": self.gpu.problem,
            "problemSince": since.isoformat() if (since := self.gpu.problem_since) else None,
            "dead": self.gpu.dead_since is not None,
            "cordoned": self.cordoned,
            "cordonReason": self.cordon_reason,
            "closed": self.node_closure,
            "pciBusId": self.gpu.pci_bus_id,
            "taints": [
                {"rule": found.taint.rule, "device": devices.device_name(self.gpu, found.placement)}
                | found.taint.taint.to_json()
                for found in self.taints
            ],
            "memoryMib": self.gpu.bookable_mib,
            "bookedMemoryMib": self.booked_mib,
            "unownedMemoryMib": self.gpu.unowned_mib,
            "hardLimits": self.gpu.hard_limits,
            "bookedComputePercent": round(self.booked_compute * 100),
            "state": self.state,
            "largestFit": self.largest_fit,
            "fitsFor": room
            and {"namespace": room.namespace, "team": room.team, "needs": room.terms},
            "heldFor": [found.label for found in self.holds],
            "holders": [h.to_json() for h in self.holders if shows(h.share.namespace)],
        }


def views_of(
    node: GpuNode, holders: Iterable[Holder], holds: Sequence[Hold], rules: TaintRules, host: Host
) -> list[GpuView]:
    """A view of each of the node's GPUs. `holders` and `holds` are those on this node."""
    by_gpu: dict[str, list[Holder]] = {}
    for holder in holders:
        by_gpu.setdefault(holder.gpu_name, []).append(holder)
    return [
        GpuView(
            node,
            gpu,
            by_gpu.get(gpu.name, ()),
            rules.on_gpu(node.key, node.status, gpu),
            sorted((found for found in holds if found.shares_on(gpu.name)), key=lambda h: h.label),
            host,
        )
        for gpu in node.status.gpus
    ]
