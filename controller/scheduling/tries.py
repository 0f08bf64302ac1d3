"""One try for the head of a line, and the reason why it failed. Both can be paused at any step."""

from collections.abc import Collection

import structlog

from controller.placement import explain, pod_filters
from controller.placement.demand import Demand
from controller.placement.placer import Plan
from controller.placement.pod_filters import Veto
from controller.placement.snapshot import Snapshot
from controller.scheduling import gains, shared_claims
from controller.scheduling.line import Hit, Line, Miss, Until
from controller.scheduling.queue import PendingQueue
from controller.scheduling.quotas import Quotas
from controller.scheduling.workload import Ask, NodeHistory, Workload
from dra_driver.api.booking import Refusal
from dra_driver.api.model import InputError
from dra_driver.api.reasons import NoFit, Reason
from dra_driver.steps import Steps

log = structlog.get_logger()

_REFUSED = Refusal(Reason.SCHEDULER_REFUSED, "kube-scheduler would not put the pod there")


def _avoiding(nodes: Collection[str]) -> list[Veto]:
    return [dict.fromkeys(nodes, _REFUSED).get] if nodes else []


def _own_vetoes(ask: Ask, snapshot: Snapshot) -> Steps[list[Veto]]:
    by_rules = yield from pod_filters.own_vetoes(ask.rules, snapshot.neighbours)
    return by_rules + _avoiding(ask.history.refused)


def _others_vetoes(workload: Workload, snapshot: Snapshot) -> Steps[list[Veto]]:
    return pod_filters.others_vetoes(workload.ask.namespace, workload.labels, snapshot.neighbours)


def _likeliest(
    demand: Demand,
    history: NodeHistory,
    trial: Snapshot,
    vetoes: list[Veto],
    among: Collection[str] | None,
) -> Steps[Plan | None]:
    """Tries the nodes that the pod's scheduler is likeliest to accept before the others."""
    plan = None
    if history.likely:
        plan = yield from trial.place(demand, vetoes, [history.likely])
    if plan is None and history.timed_out:
        plan = yield from trial.place(demand, vetoes + _avoiding(history.timed_out), among)
    return plan or (yield from trial.place(demand, vetoes, among))


def _place(workload: Workload, trial: Snapshot, among: Collection[str] | None) -> Steps[Hit | Miss]:
    ask, demand = workload.ask, workload.ask.demand
    if demand is None:
        return Hit(None)
    if no_fit := shared_claims.join_all(ask.joins, trial):
        return Miss(no_fit=no_fit)
    # Without the vetoes first. If that fails, no pod's coming or going elsewhere can help.
    plan = yield from trial.place(demand, (), among)
    if plan is None or demand.node.bound:
        return Hit(plan) if plan else Miss()
    own = yield from _own_vetoes(ask, trial)
    others = yield from _others_vetoes(workload, trial)
    has_say = own or others or ask.history != NodeHistory()
    if has_say or trial.node(plan.node.name) is not plan.node:
        plan = yield from _likeliest(demand, ask.history, trial, own + others, among)
    if plan:
        return Hit(plan)
    by_labels = bool(others and (yield from trial.place(demand, own, among)))
    return Miss(vetoed=True, by_labels=by_labels)


def _failure(line: Line, error: Exception) -> NoFit:
    if isinstance(error, InputError):
        return NoFit.of(error)
    log.error("placement failed", key=line.head.key, exc_info=error)
    text = "the controller failed to place this pod; its log says why"
    return NoFit(Reason.INTERNAL_ERROR, (text,))


def try_head(line: Line, snapshot: Snapshot, quotas: Quotas) -> Steps[Hit | Miss]:
    """The outcome holds for the line's head, and for the snapshot, at the moment that it comes."""
    try:
        while True:
            if no_fit := quotas.refusal(line.ask.charge):
                return Miss(Until.QUOTA, no_fit)
            workload, trial = line.head, snapshot.fork()
            outcome = yield from _place(workload, trial, line.trying_on)
            still_holds = trial.is_current() and line.head.labels == workload.labels
            if still_holds and not quotas.refusal(line.ask.charge):
                return outcome
    except Exception as error:  # whatever it is, the other lines must go on
        return Miss(Until.HARDWARE, _failure(line, error))


def explain_miss(line: Line, queue: PendingQueue, snapshot: Snapshot) -> Steps[NoFit | None]:
    """Why the line waits, or None if it need not. It also works out the line's footprint."""
    ask, demand = line.ask, line.ask.demand
    if line.miss.no_fit or demand is None:
        return line.miss.no_fit
    try:
        queue.set_footprint(line, (yield from gains.footprint(demand, snapshot.models())))
        trial, vetoes = snapshot.fork(), []
        if no_fit := shared_claims.join_all(ask.joins, trial):
            return no_fit
        if not demand.node.bound:
            vetoes += yield from _own_vetoes(ask, trial)
        if ask.labels is not None:
            vetoes += yield from _others_vetoes(line.head, trial)
        return (yield from explain.explain(demand, trial.nodes(), vetoes))
    except Exception as error:
        return _failure(line, error)
