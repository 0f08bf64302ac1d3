"""What a pod or a size that asks for suspending is told as it is applied, as pure functions.

These are warnings, since such a pod runs all the same, and is evicted as any other.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from controller.admission import allocators
from controller.admission.translation import annotations_of
from controller.admission.translation.context import Json
from gpu_core import names
from gpu_core.api import precedence, suspension
from gpu_core.api.config import PARAMETER_KINDS, read_spec
from gpu_core.api.grant import Grant
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Role, Share
from gpu_core.k8s.objects import DeviceClass


class Wanted(NamedTuple):
    """One way in which a request could be served."""

    settings: Settings
    devices: int
    is_mig: bool


def _grants(wanted: Wanted) -> list[Grant]:
    """Stand-ins for those that it would get, as far as suspending depends on them."""
    role = Role.MIG_PARENT if wanted.is_mig or wanted.settings.wants_mig else Role.USE
    share = Share("", strategy=wanted.settings.strategy, role=role)
    grant = Grant(
        node="", request="", device="", gpu_uuid="", group="", share=share, enforcement=""
    )
    return [grant] * wanted.devices


def obstacle_of_size(settings: Settings) -> str | None:
    return suspension.obstacle_in(_grants(Wanted(settings, settings.count or 1, is_mig=False)))


def _obstacle_of_pod(pod: Json, requests: Iterable[Sequence[Wanted]]) -> str | None:
    if names.GANG_SIZE in annotations_of(pod):
        return "it is in a gang, whose pods give way together"
    # Of a request's options, the one that speaks least against it.
    options = ([_grants(wanted) for wanted in request] for request in requests)
    best = (min(each, key=lambda g: (len(g), bool(suspension.obstacle_in(g)))) for each in options)
    grants = [grant for chosen in best for grant in chosen]
    return suspension.obstacle_in(grants) if grants else None


def _warnings(obstacle: str | None, policy: Policy, where: str) -> list[str]:
    if not allocators.of(policy).suspends:
        return [
            f"{where}: the annotation {names.SUSPEND} does nothing here, as it needs allocator: controller"
        ]
    said = f"{where}: despite {names.SUSPEND}, its pod would be evicted and never suspended"
    return [f"{said}: {obstacle}"] if obstacle else []


def check_pod(
    pod: Json, requests: Iterable[Sequence[Wanted]], policy: Policy, where: str
) -> list[str]:
    """For a pod or a template that asks. `requests` has the options of those that are known."""
    return _warnings(_obstacle_of_pod(pod, requests), policy, where)


def check_size(item: Json, policy: Policy, where: str) -> list[str]:
    """For a valid object of any kind. It returns warnings."""
    kind = str(item.get("kind"))
    is_a_size = kind in ("DeviceClass", *PARAMETER_KINDS)
    if not is_a_size or not suspension.said_in(annotations_of(item)):
        return []
    if kind == "DeviceClass":
        configs = precedence.of_class(DeviceClass.model_validate(item))
        settings = precedence.winners(configs, "gpu").on_gpu
    else:
        settings = read_spec(kind, item.get("spec") or {}, where)
    return _warnings(obstacle_of_size(settings), policy, where)
