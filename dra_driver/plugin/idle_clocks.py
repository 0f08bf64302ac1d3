"""Since when each pod has been idle, and when that is published. It does no I/O."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime

from pydantic import Field

from gpu_core.k8s.model import Record

LONGEST_GAP_SECONDS = 180
"""A restart or an upgrade of the plugin fits into this. A longer absence proves nothing."""


class Reading(Record):
    """All that the clocks know, which is stored for the plugin's next start."""

    at: float = 0
    since: dict[str, dict[str, float | None]] = Field(default_factory=dict)
    """By pod UID and GPU UUID. None where the pod is not idle."""


class IdleClocks:
    """A clock for each pod on each GPU. Any measurement that is not certainly quiet resets it."""

    def __init__(self) -> None:
        self.reading = Reading()

    def observe(self, quiet: Mapping[str, Mapping[str, bool]], now: float) -> None:
        """`quiet` has every pod with each of its GPUs, by the UID of the one and UUID of the other."""
        is_continuous = 0 <= now - self.reading.at <= LONGEST_GAP_SECONDS
        before = self.reading.since if is_continuous else {}

        def since(pod_uid: str, gpu_uuid: str) -> float | None:
            if not quiet[pod_uid][gpu_uuid]:
                return None
            known = before.get(pod_uid, {}).get(gpu_uuid)
            return now if known is None else known

        clocks = {uid: {gpu: since(uid, gpu) for gpu in gpus} for uid, gpus in quiet.items()}
        self.reading = Reading(at=now, since=clocks)

    def reset(self, pod_uid: str) -> None:
        stopped = dict.fromkeys(self.reading.since.get(pod_uid, ()))
        self.reading = Reading(at=self.reading.at, since=self.reading.since | {pod_uid: stopped})

    def is_idle_on(self, pod_uid: str, gpu_uuid: str) -> bool:
        return self.reading.since.get(pod_uid, {}).get(gpu_uuid) is not None

    def seconds_on(self, pod_uid: str, gpu_uuid: str) -> int:
        since = self.reading.since.get(pod_uid, {}).get(gpu_uuid)
        return 0 if since is None else int(self.reading.at - since)

    def since(self, pod_uid: str) -> float | None:
        """Since when it has been idle on all of its GPUs."""
        clocks = self.reading.since.get(pod_uid, {})
        running = [since for since in clocks.values() if since is not None]
        return max(running) if running and len(running) == len(clocks) else None

    def seconds(self, pod_uid: str) -> int:
        since = self.since(pod_uid)
        return 0 if since is None else int(self.reading.at - since)

    def published(self, report_after_seconds: float) -> dict[str, datetime]:
        """By UID. It changes only when a pod has been idle for so long, or no longer is."""
        return {
            uid: datetime.fromtimestamp(math.floor(since), UTC)
            for uid in self.reading.since
            if (since := self.since(uid)) is not None
            and self.reading.at - since >= report_after_seconds
        }
