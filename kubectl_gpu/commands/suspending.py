"""`kubectl gpu suspend` and `resume`. They only annotate the pod, under the user's own rights."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import anyio

from gpu_core import names
from gpu_core.api import suspension
from gpu_core.api.grant import has_grants
from gpu_core.api.reasons import SEPARATOR, Reason
from gpu_core.api.suspension import Cause, Step, Wish
from gpu_core.client import resources
from gpu_core.client.errors import ConflictError, RefusedError
from gpu_core.k8s.model import InputError, quoted
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.scheduler_mode.results import allocated_claim_of
from kubectl_gpu import text
from kubectl_gpu.session import FORBIDDEN, Session

_POLL_SECONDS = 0.5
# When a node refuses, the controller ends the suspension first, and then writes the cause.
_CAUSE_LAG_SECONDS = 5
_POD_KINDS = ("", "po", "pod", "pods")
_FAILED, _NOT_YET = 1, 3
"""Exit codes. 2 is for a mistake in the flags."""

State = Literal["Suspended", "Running", "Asked", "Waiting", "Pending", "Failed"]
Action = Literal["suspend", "resume"]


@dataclass(frozen=True)
class Outcome:
    """What has come of asking for one pod."""

    state: State
    words: str
    """They follow the pod's name."""
    is_final: bool = True
    """Whether the command stops waiting for this pod."""


def _refused(cause: str) -> Outcome:
    return Outcome("Failed", f"cannot be suspended: {cause}")


def _refusal_of(pod: Pod) -> Outcome | None:
    told = pod.condition(names.SUSPENDABLE_CONDITION)
    return _refused(told.message) if told and told.status == "False" else None


def _obstacle(claims: Sequence[Claim]) -> str | None:
    ours = [(claim, found) for claim in claims if (found := allocated_claim_of(claim, {}))]
    if not ours:
        return "it has no GPU of this driver's"
    if not all(has_grants(claim) for claim, _ in ours):
        return (
            "kube-scheduler gave it its GPU, and this needs the chart value allocator: controller"
        )
    return suspension.obstacle_in([grant for _, found in ours for grant in found.grants])


def known_at_once(pod: Pod, claims: Sequence[Claim], action: Action) -> Outcome | None:
    """The outcome, if there is nothing to ask the controller for."""
    found = suspension.current(pod)
    # After a reboot, a suspended pod is Pending while its init containers run again.
    lives = pod.status.phase == "Running" or (found is not None and not pod.finished)
    if pod.metadata.deletion_timestamp or not lives:
        phase = "terminating" if pod.metadata.deletion_timestamp else pod.status.phase
        verb = "suspended" if action == "suspend" else "resumed"
        return Outcome("Failed", f"cannot be {verb}: it is {phase}, and not Running")
    is_asked_to_suspend = suspension.wish_of(pod) == suspension.wish_for(pod, "suspend")
    if action == "resume":
        return None if found or is_asked_to_suspend else Outcome("Running", "is not suspended")
    if found is None:
        return _refused(cause) if (cause := _obstacle(claims)) else _refusal_of(pod)
    if found.step is Step.SUSPENDED and found.cause is Cause.ASKED and is_asked_to_suspend:
        return Outcome("Suspended", "is already suspended")
    return None


def _of_suspending(pod: Pod, serial: int) -> Outcome:
    found = suspension.read(pod)
    if found is None or found.serial < serial:
        unseen = "has not been taken up yet; if this lasts, run `kubectl gpu doctor`"
        return _refusal_of(pod) or Outcome("Pending", unseen, is_final=False)
    if found.step is Step.SUSPENDED and found.waits_since is None:
        return Outcome("Suspended", "suspended")
    if found.keeps_off_the_gpu:
        return Outcome("Pending", "is still being suspended", is_final=False)
    events = f"`kubectl describe pod -n {pod.metadata.namespace} {pod.metadata.name}` says why"
    return _refusal_of(pod) or Outcome("Failed", f"goes on running; {events}", is_final=False)


def _of_resuming(pod: Pod, serial: int) -> Outcome:
    found = suspension.current(pod)
    if found is None or found.serial > serial:
        return Outcome("Running", "resumed")
    if found.step is Step.RESUMING:
        return Outcome("Pending", "has its GPU back, and is still resuming", is_final=False)
    told = pod.condition(names.POD_CONDITION)
    if not found.is_waiting or told is None or told.status != "False":
        return Outcome("Pending", "is still suspended, and resumes when it can", is_final=False)
    why = told.message.replace(SEPARATOR, "; ")
    # Room that is being made comes within moments, and other room may take hours.
    is_final = told.reason != Reason.MAKING_ROOM
    return Outcome("Waiting", f"waits in the queue for its GPU ({told.reason}): {why}", is_final)


def outcome_of(asked: Pod, now: Pod | None, wish: Wish) -> Outcome:
    """How far the wish has got. `asked` is the pod as it was, and `now` has its name."""
    if now is None or now.metadata.uid != asked.metadata.uid or now.metadata.deletion_timestamp:
        events = f"`kubectl events -n {asked.metadata.namespace} --for pod/{asked.metadata.name}`"
        return Outcome("Failed", f"has been evicted or deleted; {events} says why")
    if now.finished:
        return Outcome("Failed", f"has ended: it is {now.status.phase}")
    judge = _of_suspending if wish.action == "suspend" else _of_resuming
    return judge(now, wish.serial)


def _name_in(target: str) -> str:
    kind, _, name = target.rpartition("/")
    if kind.lower() not in _POD_KINDS or not name:
        raise InputError(
            f"{quoted(target)} does not name a pod; write NAME or pod/NAME, and give its "
            "namespace with -n"
        )
    return name


async def _claims_of(session: Session, pod: Pod) -> list[Claim]:
    found = [await session.client.get(resources.CLAIMS, key) for key in pod.used_claim_keys()]
    return list(filter(None, found))


async def _ask(session: Session, pod: Pod, action: Action) -> Outcome | Wish:
    """Writes the wish, unless the outcome is known without it."""
    claims = await _claims_of(session, pod) if action == "suspend" else []
    while (known := known_at_once(pod, claims, action)) is None:
        wish = suspension.wish_for(pod, action)
        # A wish names one suspension, so it must not be written over a later one.
        version = {"resourceVersion": pod.metadata.resource_version}
        body = {"metadata": version | {"annotations": {names.OWNER_ASKS: wish.text_for(pod)}}}
        try:
            if session.flags.dry_run:
                await session.client.try_patching(resources.PODS.path(pod.key), body)
                return Outcome("Asked", f"asked to {action} (dry run)")
            await session.client.patch(resources.PODS, pod.key, body)
            return Outcome("Asked", f"asked to {action}") if session.flags.no_wait else wish
        except ConflictError:
            again = await session.client.get(resources.PODS, pod.key)
            if again is None or again.metadata.uid != pod.metadata.uid:
                return outcome_of(pod, again, wish)
            pod = again
        except RefusedError as error:
            right = f"; to {action} a pod takes `patch` on it, as the role edit has"
            hint = right if error.status == FORBIDDEN else ""
            return Outcome("Failed", f"was not asked to {action}: {error}{hint}")
    return known


async def _awaited(session: Session, pod: Pod, wish: Wish, deadline: float) -> Outcome:
    while True:
        outcome = outcome_of(pod, await session.client.get(resources.PODS, pod.key), wish)
        if outcome.is_final or time.monotonic() > deadline:
            return outcome
        if outcome.state == "Failed":
            deadline = min(deadline, time.monotonic() + _CAUSE_LAG_SECONDS)
        await anyio.sleep(_POLL_SECONDS)


def _tell(key: str, outcome: Outcome) -> None:
    if outcome.state == "Failed":
        text.note(f"error: pod {key} {outcome.words}")
    else:
        text.paragraph(f"pod {key} {outcome.words}")


async def _run(session: Session, action: Action) -> int:
    flags, deadline = session.flags, time.monotonic() + session.flags.timeout
    if flags.selector:
        raise InputError("-l does not apply, as it selects nodes; name the pods")
    wanted = dict.fromkeys(map(_name_in, flags.pods))
    pods = [await session.find(resources.PODS, "Pod", name) for name in wanted]
    # All are asked before any is waited for, so that their nodes work at the same time.
    asked = [(pod, await _ask(session, pod, action)) for pod in pods]
    outcomes: dict[str, Outcome] = {}
    for pod, answer in asked:
        outcome = (
            await _awaited(session, pod, answer, deadline) if isinstance(answer, Wish) else answer
        )
        outcomes[pod.key] = outcome
        if flags.output not in ("json", "yaml"):
            _tell(pod.key, outcome)
    items = [{"pod": key, "state": o.state, "message": o.words} for key, o in outcomes.items()]
    text.structured({"items": items}, flags.output)
    states = {outcome.state for outcome in outcomes.values()}
    if "Failed" in states:
        return _FAILED
    return _NOT_YET if states & {"Waiting", "Pending"} else 0


async def suspend(session: Session) -> int:
    return await _run(session, "suspend")


async def resume(session: Session) -> int:
    return await _run(session, "resume")
