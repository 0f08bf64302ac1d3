"""Device taints, the rules that set them, and the tolerations of requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from gpu_core import names
from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import DeviceSelector, DeviceToleration, KubeObject, Taint

NO_EXECUTE = "NoExecute"
BARRING_EFFECTS = ("NoSchedule", NO_EXECUTE)


class RuleTaint(Taint):
    """A rule's taint, and when it was set."""

    time_added: datetime | None = None


class RuleSelector(Record):
    """The devices that a DeviceTaintRule falls on."""

    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    # Only Kubernetes 1.34 has these two.
    device_class_name: str | None = None
    selectors: tuple[DeviceSelector, ...] = ()


class RuleSpec(Record):
    """What a DeviceTaintRule does."""

    device_selector: RuleSelector | None = None
    taint: RuleTaint


class DeviceTaintRule(KubeObject):
    """An administrator's taint on the devices that it selects."""

    spec: RuleSpec

    @property
    def barring_selector(self) -> RuleSelector | None:
        """None if the rule can bar no device of this driver. No selector selects nothing."""
        selector = self.spec.device_selector
        ours = selector is not None and selector.driver in (None, names.DRIVER)
        return selector if ours and self.spec.taint.effect in BARRING_EFFECTS else None

    @property
    def taint(self) -> "DeviceTaint":
        return DeviceTaint(self.key, self.spec.taint)


@dataclass(frozen=True)
class DeviceTaint:
    """A taint, with the name of the rule that sets it."""

    rule: str
    taint: RuleTaint

    @property
    def evicts(self) -> bool:
        return self.taint.effect == NO_EXECUTE

    def describe(self) -> str:
        taint = self.taint
        pair = f"{taint.key}={taint.value}" if taint.value else taint.key
        return f"{pair}:{taint.effect} (DeviceTaintRule {self.rule})"

    def age_seconds(self, now: datetime) -> float:
        return (now - (self.taint.time_added or now)).total_seconds()

    def tolerated_by(self, tolerations: Sequence[DeviceToleration], now: datetime) -> bool:
        """Whether a pod may start on the device now.

        A toleration's seconds count from when the taint was added. A pod placed after they have
        run out would be evicted at once, and so would each replacement.
        """
        seconds = [t.toleration_seconds for t in tolerations if t.tolerates(self.taint)]
        if not self.evicts or None in seconds:
            return bool(seconds)
        age = self.age_seconds(now)
        return bool(seconds) and all(age < limit for limit in seconds if limit is not None)


def for_result(tolerations: Sequence[DeviceToleration]) -> list[dict[str, Any]]:
    """A request's tolerations as its allocation result must hold them, for Kubernetes' evictor.

    No effect means every effect, but the evictor heeds only tolerations that name NoExecute.
    """
    return [
        {name: value for name, value in t.to_json().items() if value != ""}
        | {"effect": t.effect or NO_EXECUTE}
        for t in tolerations
    ]
