"""Where a size fits for one namespace, by placement's own rules and within its team's limits."""

import contextlib
from collections.abc import Iterable, Sequence

from controller.admission.translation import Context, one_line
from controller.engine import FREE, Cost, Occupancy, Team, costs, free_room, gpus_text
from gpu_core.api.budget import quantity_of
from gpu_core.api.config import read_spec
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError, quoted
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holds import Hold

_FORMS = "write a size as the annotation takes it, such as 20Gi, 25%, 25%,8Gi, 1g.10gb or 2"


def settings_of(size: str, policy: Policy) -> Settings:
    """What the annotation would ask for. Raises InputError."""
    with contextlib.suppress(ValueError):
        if one_line.is_literal(size):
            exactly, config = one_line.request_for(one_line.ask_of(size, Context(policy), "Fits"))
            spec = (config or {}).get("spec", {}) | {"count": exactly["count"]}
            return read_spec(one_line.PARAMETERS, spec, "Fits")
    raise InputError(f"{quoted(size)} is not a size here; {_FORMS}")


class Limits:
    """One namespace's team, and what is used or held against the limits that bind it."""

    def __init__(
        self,
        namespace: str,
        teams: Sequence[Team],
        views: Sequence[GpuView],
        holds: Iterable[Hold],
        problem: str | None = None,
    ) -> None:
        """`problem` is the controller's word on a budget that a tenant does not have as it is written."""
        team_of = {name: team for team in teams for name in team.namespaces}
        self.team = team_of.get(namespace)
        self._problem = problem or (self.team.problem if self.team else None)
        self._used = dict.fromkeys(self.team.limited if self.team else (), FREE)
        if not self._used:
            return
        charges = [item for view in views for item in costs.by_namespace(view.occupancy).items()]
        # Each part of a hold has the cost of the whole.
        of_budget = {found.record.owner: found for found in holds if not found.record.node}
        charges += [(h.namespace, Cost(h.record.memory, h.record.gpus)) for h in of_budget.values()]
        for name, cost in charges:
            for level in team_of[name].limited if name in team_of else ():
                if level in self._used:
                    self._used[level] += cost

    def refusal(self, cost: Cost) -> str | None:
        if self._problem:
            return self._problem
        refusals = (level.refusal(used, cost) for level, used in self._used.items())
        return next((found.message for found in refusals if found), None)

    def describe(self) -> list[str]:
        """How much each limit leaves."""
        found = [self._problem] if self._problem else []
        for level, used in self._used.items():
            left = [] if level.limit is None else [quantity_of(max(0, level.limit - used.memory))]
            for name, most in level.gpu_limits.items():
                left.append(f"{gpus_text(max(0, most - used.gpus.get(name, 0)))} {name}")
            found.append(f"the limit of GpuBudget {level.name} leaves {', '.join(left)}")
        return found


class Fitting:
    """Finds the GPUs that would take one size. With no namespace, it is for a newcomer."""

    def __init__(self, size: str, namespace: str, policy: Policy, limits: Limits) -> None:
        self._settings = settings_of(size, policy)
        self._namespace = namespace
        team = limits.team
        self._policy = policy.for_team(team.name, team.mps_scope) if team else policy
        self._limits = limits
        self._known: dict[Occupancy, bool] = {}
        self.refusal: str | None = None
        """A limit that has kept it off a GPU with room."""

    def _fits(self, occupancy: Occupancy) -> bool:
        share = free_room.share_for(self._settings, self._namespace, self._policy, occupancy)
        if share is None:
            return False
        cost = costs.of_share(occupancy.model, share) * (self._settings.count or 1)
        refusal = self._limits.refusal(cost)
        self.refusal = self.refusal or refusal
        return refusal is None

    def on_node(self, views: Sequence[GpuView]) -> list[GpuView]:
        """Those of one node's GPUs that would take it. A pod's GPUs are all on one node."""
        open_views = [view for view in views if not view.barred]
        for view in open_views:
            if view.occupancy not in self._known:
                self._known[view.occupancy] = self._fits(view.occupancy)
        found = [view for view in open_views if self._known[view.occupancy]]
        return found if len(found) >= (self._settings.count or 1) else []
