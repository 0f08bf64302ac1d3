"""The budgets' gauges.

A `team_` amount counts only a budget's own namespaces, so a sum over the teams counts nothing twice.
A `department_` amount is that of a budget with all those under it.
"""

from collections.abc import Sequence

from controller.reconcilers.status.series import Family
from controller.reconcilers.status.team_report import Report
from controller.scheduler.quota.accounts import Account, Quota
from gpu_core.api.budget import PARTS_PER_GPU


class _Amounts:
    """The gauges that teams and departments both have."""

    def __init__(self, kind: str, labels: Sequence[str]) -> None:
        self._used = Family(f"{kind}_used_bytes", f"What the {kind}'s claims cost.", labels)
        self._guaranteed = Family(f"{kind}_guaranteed_bytes", "Its whole guarantee.", labels)
        self._limit = Family(f"{kind}_limit_bytes", "Its limit on memory.", labels)
        self._borrowed = Family(f"{kind}_borrowed_bytes", "Its use beyond its guarantee.", labels)
        self._waiting = Family(f"{kind}_waiting_pods", "Its pods that wait.", labels)
        by_type = (*labels, "gpu_type")
        self._used_gpus = Family(f"{kind}_used_gpus", "Its use of one type.", by_type)
        self._guaranteed_gpus = Family(f"{kind}_guaranteed_gpus", "Its guarantee of one.", by_type)
        self._limit_gpus = Family(f"{kind}_limit_gpus", "Its limit on one.", by_type)

    def add(self, key: tuple[str, ...], account: Account, waiting_pods: int) -> None:
        self._used.add(key, account.standing.memory)
        self._guaranteed.add(key, account.guarantee.in_bytes)
        if account.team.limit is not None:
            self._limit.add(key, account.team.limit)
        self._borrowed.add(key, account.borrowed())
        self._waiting.add(key, waiting_pods)
        for family, gpus in (
            (self._used_gpus, account.standing.gpus),
            (self._guaranteed_gpus, account.guarantee.gpus),
            (self._limit_gpus, account.team.gpu_limits),
        ):
            for gpu_type, parts in gpus.items():
                family.add((*key, gpu_type), parts / PARTS_PER_GPU)

    def families(self) -> list[Family]:
        return list(vars(self).values())


def families(found: Report, quota: Quota) -> list[Family]:
    teams, departments = _Amounts("team", ["team"]), _Amounts("department", ["team", "parent"])
    met = Family("team_guarantee_met", "0 while it cannot have its guarantee.", ["team"])
    valid = Family("team_budget_valid", "0 for a budget that is wrong, or overlaps.", ["team"])
    for name, figures in found.figures.items():
        if name:
            team = figures.team
            teams.add((name,), quota.to_order(team), figures.own_waiting_pods)
            if team.children:
                departments.add((name, team.parent), figures.account, figures.waiting_pods)
            met.add((name,), figures.is_guarantee_met)
            valid.add((name,), figures.is_valid)
    return [*teams.families(), *departments.families(), met, valid]
