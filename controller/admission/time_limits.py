"""What a pod or a workload is told of its time limit as it is applied, as pure functions."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from controller.admission import manifests, owners
from controller.admission.translation import annotations_of
from controller.admission.translation.context import Json
from controller.scheduler.quota import ceilings
from controller.scheduler.quota.organisation import limits_on
from gpu_core import names
from gpu_core.api import time_limits
from gpu_core.api.time_limits import Ceiling
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Unparsed

_DEADLINE = "activeDeadlineSeconds"
# Our hooks have judged these themselves. After a budget is lowered, their pods wait and say why.
_JUDGED_OWNERS = ("Job", "ReplicaSet", "StatefulSet", "DaemonSet", "CronJob", "JobSet")
_MAX_TEMPLATES = 16


def _asked(pod: Json) -> int | None:
    """`keys` objects to a value that is not valid."""
    with contextlib.suppress(InputError):
        return time_limits.asked(annotations_of(pod))
    return None


def _of_kueue(part: Json) -> int | None:
    with contextlib.suppress(InputError):
        return time_limits.of_kueue((part.get("metadata") or {}).get("labels") or {})
    return None


def _deadline(pod: Json) -> int | None:
    seconds = pod["spec"].get(_DEADLINE)
    return seconds if isinstance(seconds, int) else None


def _own_limit(item: Json, pod: Json) -> float | None:
    jobs = (found.job or item for found in owners.templates_in(item) if found.pod == pod)
    return time_limits.least(_asked(pod), _deadline(pod), _of_kueue(pod), *map(_of_kueue, jobs))


def ceiling_in(
    namespace: str,
    stored: Sequence[Unparsed],
    labels: Mapping[str, Mapping[str, str]],
    had: Mapping[str, str],
) -> Ceiling | None:
    """The most time that these budgets allow the namespace's pods. The rest is as for `teams_of`."""
    if not any(isinstance(item.spec, dict) and "maxRuntime" in item.spec for item in stored):
        return None
    return ceilings.of_team(limits_on(namespace, stored, labels, had))


def to_judge(item: Json, old: Json | None = None) -> list[Json]:
    """Its pods that may have GPUs, and give a limit that a budget could have something to say about."""
    if old is None and owners.made_by(item) in _JUDGED_OWNERS:
        return []
    if old and owners.is_a_pod(item) and item["spec"].get("nodeName"):
        return []  # a budget binds a pod only until it starts
    pods = filter(owners.may_have_gpus, owners.pods_in(item)[:_MAX_TEMPLATES])
    return [pod for pod in pods if _own_limit(item, pod) is not None]


def check(item: Json, pod: Json, old: Json | None, ceiling: Ceiling, where: str) -> Iterator[str]:
    """Raises InputError if one of its pods asks for more than the budget allows. Yields warnings.

    Only the annotation asks. The other limits are bounds, which manifests set generously.
    """
    try:
        time_limits.asked(annotations_of(pod), ceiling)
    except InputError as error:
        if _asked(pod) not in map(_asked, owners.pods_in(old or {})):
            raise InputError(f"{where}: {error}") from error
        yield f"{where}: {error} (it was stored so, and its new pods will wait)"
        return
    if (own := _own_limit(item, pod)) and own > ceiling.seconds:
        yield f"{where}: its time limit of {duration.exact(own)} is cut short, as {ceiling}"


def check_edit(pod: Json, old: Json, where: str) -> list[str]:
    """Raises InputError for a new value that is none, or more than the pod will get. Returns warnings."""
    stored, asked, before = _deadline(old), _asked(pod), _asked(old)
    if asked is None and names.MAX_RUNTIME in annotations_of(pod):
        manifests.check_keys(pod, old, where)
    if stored is None or asked == before:
        return []
    fixed = (
        f"its time limit is {duration.exact(stored)} (spec.{_DEADLINE}), and can only be lowered"
    )
    if asked and asked > stored:
        raise InputError(
            f"{where}: annotation {names.MAX_RUNTIME}: {fixed}; for more, create the pod again"
        )
    return [] if asked else [f"{where}: {fixed}"]


def bound_on(pod: Json, job_labels: Mapping[str, str], ceiling: Ceiling | None) -> float | None:
    """The least of the limits that bind it only because it has GPUs."""
    of_job = _of_kueue({"metadata": {"labels": job_labels}})
    return time_limits.least(_of_kueue(pod), of_job, ceiling.seconds if ceiling else None)


def limited(pod: Json, bound: float | None) -> Json:
    """With its limit written, for a pod that may start with no word from the controller."""
    seconds = time_limits.least(_asked(pod), _deadline(pod), bound)
    return pod if seconds is None else pod | {"spec": pod["spec"] | {_DEADLINE: int(seconds)}}


def kept(spec: Json, old: Json, where: str) -> tuple[Json, list[str]]:
    """An updated pod's spec with the limit that is stored, which its manifest lacks. Also warnings."""
    stored, given = _deadline(old), spec.get(_DEADLINE)
    if stored is None or (given is not None and given <= stored):
        return spec, []
    told = f"{where}: spec.{_DEADLINE} stays {stored}, as a time limit can only be lowered"
    return spec | {_DEADLINE: stored}, [told] if given else []
