"""Counts the GPU time that is held during one term.

A term knows nothing of the one before. It tells for how long it has counted, and what was held when
it began, and from these two a reader fills the gap that a failover leaves. Time on a faulty GPU is
counted apart, as lost. So is that of suspended pods, with the part of it that others have booked.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from controller.reconcilers.status.series import Family
from controller.scheduler.events import BookingsChanged
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Occupancy
from controller.scheduler.quota import costs, users
from controller.scheduler.state import ClusterState
from gpu_core.api import healing
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.api.reasons import Reason
from gpu_core.api.share import Share
from gpu_core.booking import parts, won_back
from gpu_core.runtime import gpu_seconds
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.gpu_seconds import BORROWED, GUARANTEED, GpuSeconds, Labels
from gpu_core.runtime.pacing import Pacer
from gpu_core.runtime.steps import Steps, finish

_COUNT_SECONDS = 1.0
# A process that has been frozen for longer has lost its lease, and the next leader counts that time.
_LONGEST_STEP_SECONDS = 15
_LABELS = ("team", "namespace", "user", "model", "terms", "since")
MAX_USERS = 1000
"""In one namespace within an hour. Tenants write the label, and each value costs Prometheus a series."""
OTHER_USERS = "(others)"
_USER_SECONDS = 3600


class _Holding(NamedTuple):
    """Whose some GPU time is, and of what."""

    namespace: str
    user: str
    model: str
    gpu_type: str


@dataclass(eq=False)
class _Tally:
    """One kind of GPU time."""

    name: str
    text: str
    inherited_name: str | None = None
    """That of the gauge from which a failover's gap is filled."""
    parts: Counter[_Holding] = field(default_factory=Counter)
    """What there is now, in millionths of a GPU."""
    seconds: GpuSeconds = field(default_factory=GpuSeconds)
    inherited: Mapping[Labels, float] = field(default_factory=dict)

    def begin(self, gpus: Mapping[Labels, float], since: str) -> None:
        self.inherited = {(*labels, since): amount for labels, amount in gpus.items()}

    def change(self, holding: _Holding, parts: int) -> None:
        self.parts[holding] += parts
        if not self.parts[holding]:
            del self.parts[holding]

    def families(self) -> Iterator[Family]:
        yield Family(f"{self.name}_gpu_seconds_total", self.text, _LABELS, self.seconds.totals())
        if self.inherited_name:
            text = f"What was {self.name.replace('_', ' ')} when this leader began."
            yield Family(self.inherited_name, text, _LABELS, self.inherited)


_Amounts = Counter[tuple[_Tally, _Holding]]


class _UserNames:
    """Keeps the number of users that have series of their own within a bound."""

    def __init__(self) -> None:
        self._seen_at: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def label_for(self, namespace: str, user: str, now: float) -> str:
        seen_at = self._seen_at[namespace]
        if user not in seen_at and len(seen_at) >= MAX_USERS:
            return OTHER_USERS
        seen_at[user] = now
        return user

    def forget_old(self, now: float) -> None:
        for namespace, seen_at in list(self._seen_at.items()):
            for user in [user for user, moment in seen_at.items() if now - moment > _USER_SECONDS]:
                del seen_at[user]
            if not seen_at:
                del self._seen_at[namespace]


class HeldTime:
    """Adds up GPU time. It follows the bookings, so a step costs nothing for unchanged nodes."""

    def __init__(self, state: ClusterState, clock: Clock) -> None:
        self._state = state
        self._clock = clock
        self._held = _Tally("held", "GPU time held by claims.", "inherited_gpus")
        self._lost = _Tally("lost", "The same on faulty GPUs.")
        self._suspended = _Tally(
            "suspended", "GPU time that suspended pods have given up.", "inherited_suspended_gpus"
        )
        self._won_back = _Tally(
            "won_back", "The part of that which others have booked.", "inherited_won_back_gpus"
        )
        self._tallies = (self._held, self._lost, self._suspended, self._won_back)
        self._by_node: dict[str, _Amounts] = {}
        self._stale_nodes: set[str] = set()
        self._user_labels: dict[str, str] = {}
        self._user_names = _UserNames()
        self._since = ""
        self._counted_until = self._counted_seconds = 0.0
        state.events.subscribe(BookingsChanged, self._on_bookings)

    def _on_bookings(self, change: BookingsChanged) -> None:
        self._stale_nodes.update(node.name for node in change if node)

    def _amounts_on(
        self, info: GpuInfo, occupancy: Occupancy, *, has_no_driver: bool
    ) -> Iterator[tuple[_Tally, Share, float]]:
        """What each share of one GPU adds to which tally, in millionths of a GPU."""
        gpu, shares = info.gpu, occupancy.shares
        taken = [sum(costs.taken_by(info.model, share).gpus.values()) for share in shares]
        scale = parts.scale_for(amount / PARTS_PER_GPU for amount in taken)
        for share, amount in zip(shares, taken, strict=True):
            is_faulty = has_no_driver or healing.death_of(gpu, share.mig)
            yield self._lost if is_faulty else self._held, share, amount * scale
        if not has_no_driver and not healing.death_of(gpu, None):
            for share, suspended, won in won_back.on_gpu(gpu, shares):
                yield self._suspended, share, float(suspended) * PARTS_PER_GPU
                yield self._won_back, share, float(won) * PARTS_PER_GPU

    def _amounts(self, node: NodeState) -> _Amounts:
        users_of: dict[Booked, list[str]] = {}
        for key, shares in node.claims.items():
            user = self._state.users.of_claim(key)
            for booked in shares:
                users_of.setdefault(booked, []).append(user)
        amounts: _Amounts = Counter()
        has_no_driver = node.closed is not None and node.closed.reason is Reason.UNHEALTHY
        for info, occupancy in zip(node.gpus, node.occupancies, strict=True):
            gpu, gpu_type = info.gpu, costs.kind_of(info)[0]
            on_gpu = self._amounts_on(info, occupancy, has_no_driver=has_no_driver)
            for tally, share, amount in on_gpu:
                # Equal shares on one GPU cost the same, so their users divide each of them.
                found = users_of.get(Booked(gpu.name, share)) or [
                    users.of_namespace(share.namespace)
                ]
                for user in found:
                    holding = _Holding(share.namespace, user, gpu.product_name, gpu_type)
                    amounts[tally, holding] += int(amount / len(found))
        return amounts

    def _note_new_user_labels(self) -> None:
        teams, before = self._state.teams, self._user_labels
        namespaces = {holding.namespace for tally in self._tallies for holding in tally.parts}
        self._user_labels = {name: users.label_of(teams.of(name)) for name in namespaces}
        if any(before.get(name, label) != label for name, label in self._user_labels.items()):
            self._stale_nodes.update(self._by_node)

    def _refresh(self) -> Steps[None]:
        self._note_new_user_labels()
        for _ in range(len(self._stale_nodes)):
            if not self._stale_nodes:
                break  # another caller has done the rest
            name = self._stale_nodes.pop()
            for (tally, holding), amount in self._by_node.pop(name, Counter()).items():
                tally.change(holding, -amount)
            if node := self._state.snapshot.booked(name):
                self._by_node[name] = self._amounts(node)
                for (tally, holding), amount in self._by_node[name].items():
                    tally.change(holding, amount)
            yield

    def _gpus(self, tally: _Tally, now: float) -> dict[Labels, float]:
        """Only held time has terms. Each of a team's holdings of one type is borrowed in equal part."""
        gpus: defaultdict[Labels, float] = defaultdict(float)
        borrowed_parts: dict[tuple[str, str], float] = {}
        for (namespace, user, model, gpu_type), amount in tally.parts.items():
            team, by_terms = self._state.teams.of(namespace), {"": 1.0}
            if tally is self._held:
                if (key := (team.name, gpu_type)) not in borrowed_parts:
                    own = self._state.quota.to_order(team)
                    borrowed_parts[key] = own.guarantee.borrowed_part(own.standing, gpu_type)
                by_terms = {GUARANTEED: 1 - borrowed_parts[key], BORROWED: borrowed_parts[key]}
            labels = (team.name, namespace, self._user_names.label_for(namespace, user, now), model)
            for terms, part in by_terms.items():
                if part:
                    gpus[*labels, terms] += part * amount / PARTS_PER_GPU
        return gpus

    async def run(self) -> None:
        pacer = Pacer(self._clock.cpu)
        while True:
            if self._stale_nodes:
                await pacer.run(self._refresh())
            finish(self.count())
            await anyio.sleep(_COUNT_SECONDS)

    def count(self) -> Steps[None]:
        """Takes what is held now to have been held since the last call. The first begins the term."""
        yield from self._refresh()
        now, moment = self._clock.now(), self._clock.seconds()
        if is_first := not self._since:
            self._since, self._counted_until = gpu_seconds.stamp(moment), now
        seconds = min(now - self._counted_until, _LONGEST_STEP_SECONDS)
        for tally in self._tallies:
            gpus = self._gpus(tally, now)
            if is_first:
                tally.begin(gpus, self._since)
            tally.seconds.add(gpus, seconds, moment)
        self._user_names.forget_old(now)
        self._counted_until = now
        self._counted_seconds += seconds

    def families(self) -> list[Family]:
        counted: dict[Labels, float] = {(self._since,): self._counted_seconds}
        return [
            *(family for tally in self._tallies for family in tally.families()),
            Family(
                "counted_seconds_total", "How long this leader has counted.", ("since",), counted
            ),
        ]
