"""From a pod's order to the node's next phase, and from that to its answer. It does no I/O.

    SUSPENDING -> SUSPENDED -> WAITING -> RESTORING -> RUNNING
         '-> ROLLING_BACK ------------------------------^

An order only begins work. The suspender moves on from a phase once that work is done.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime

from dra_driver.checkpoint import Phase, PodSuspension
from gpu_core.api.inventory import PodActivity
from gpu_core.api.suspension import Step, Suspension

_ANSWERS = {Phase.SUSPENDED: "Suspended", Phase.RUNNING: "Running"}
_FIRST_PHASES = {
    Step.SUSPENDING: Phase.SUSPENDING,
    Step.SUSPENDED: Phase.SUSPENDED,
    Step.RESUMING: Phase.RUNNING,
}


def follow(
    known: PodSuspension | None, order: Suspension | None, claim_uid: str
) -> PodSuspension | None:
    """What is to be on record under this order. No order means that the pod is to run."""
    if known is None:
        return _first(order, claim_uid) if order else None
    if order is None and known.phase is Phase.RUNNING and not known.is_lost:
        return None
    followed = known.model_copy(update={"serial": order.serial}) if order else known
    if known.is_lost:
        return followed
    if order and order.keeps_off_the_gpu:
        return _kept_off(known, order)
    way_back = {Phase.SUSPENDING: Phase.ROLLING_BACK, Phase.SUSPENDED: Phase.WAITING}
    return followed.model_copy(update={"phase": way_back.get(known.phase, known.phase)})


def _first(order: Suspension, claim_uid: str) -> PodSuspension:
    """Without a record nothing was stopped. A pod that is Suspended even so has seen a reboot."""
    phase = _FIRST_PHASES[order.step]
    woke = phase is Phase.SUSPENDED
    return PodSuspension(claim_uid=claim_uid, serial=order.serial, phase=phase, woke=woke)


def _kept_off(known: PodSuspension, order: Suspension) -> PodSuspension:
    is_same = known.serial == order.serial
    if known.phase in (Phase.ROLLING_BACK, Phase.RESTORING):
        return known
    if known.phase is not Phase.RUNNING:
        phase = Phase.SUSPENDED if known.phase is Phase.WAITING else known.phase
        return known.model_copy(update={"serial": order.serial, "phase": phase})
    if not (is_same and known.failure):
        return PodSuspension(claim_uid=known.claim_uid, serial=order.serial, phase=Phase.SUSPENDING)
    # It was refused. If its share has been freed even so, it runs on a GPU that is lent.
    return known.model_copy(update={"is_lost": order.step is Step.SUSPENDED})


def recover(
    order: Suspension | None, published: PodActivity | None, claim_uid: str
) -> PodSuspension | None:
    """The record that a lost checkpoint may have had. Any of the pod's processes may be stopped."""
    if order and published and published.serial != order.serial:
        published = None
    serial = order.serial if order else published and published.serial
    if serial is None:
        return None
    state, failure = (published.state, published.failure) if published else (None, None)
    if state == "Running":
        phase = Phase.RUNNING
    elif order and order.step is Step.SUSPENDING and state != "Suspended":
        phase = Phase.SUSPENDING
    else:
        phase = Phase.SUSPENDED
    return PodSuspension(
        claim_uid=claim_uid,
        serial=serial,
        phase=phase,
        is_listed=False,
        failure=failure,
        is_lost=state == "Failed",
        woke=True,  # it may have, unseen
    )


def answer(pod_uid: str, record: PodSuspension) -> PodActivity:
    state = "Failed" if record.is_lost else _ANSWERS.get(record.phase)
    return PodActivity.model_validate(
        {
            "pod_uid": pod_uid,
            "serial": record.serial,
            "state": state,
            "failure": record.failure if state else None,
            "woke": (record.woke and state == "Suspended") or None,
        }
    )


def answer_untouched(
    pod_uid: str, order: Suspension, obstacle: str, *, is_prepared: bool
) -> PodActivity:
    """For a pod on which the node never acts."""
    running = PodActivity(pod_uid=pod_uid, serial=order.serial, state="Running")
    if order.step is Step.RESUMING:
        return running
    if order.step is Step.SUSPENDING:
        return running.model_copy(update={"failure": obstacle})
    if is_prepared:
        return running.model_copy(update={"state": "Failed", "failure": obstacle})
    # After a reboot its claim has yet to be prepared again.
    return running.model_copy(update={"state": "Suspended", "woke": True})


def to_publish(
    answers: Mapping[str, PodActivity],
    idle_since: Mapping[str, datetime],
    published: Iterable[PodActivity],
) -> tuple[PodActivity, ...]:
    """The node's entries. That work is under way is not worth a write, so the last answer stands."""
    before, entries = {entry.pod_uid: entry for entry in published}, []
    for uid in sorted({*answers, *idle_since}):
        nothing = PodActivity(pod_uid=uid)
        entry = said = answers.get(uid, nothing)
        if said.serial and not said.state:
            entry = before.get(uid, nothing)
        news = {"idle_since": idle_since.get(uid), "suspend_problem": said.suspend_problem}
        if (entry := entry.model_copy(update=news)) != nothing:
            entries.append(entry)
    return tuple(entries)
