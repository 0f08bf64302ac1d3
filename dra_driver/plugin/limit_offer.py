"""Decides whether the node offers hard limits: only once a trial has shown that they can be set."""

import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import structlog

from dra_driver.errors import NodeError
from dra_driver.gpu.facts import GpuFacts
from dra_driver.plugin import limit_trial
from dra_driver.plugin.cdi import limit_hook
from dra_driver.sharing import hard_limit
from dra_driver.sharing.setup import Host

log = structlog.get_logger()

FIRST_PAUSE_SECONDS = 4
_LONGEST_PAUSE_SECONDS = 600
_PASSING_FAILURES_BORNE = 2


Judge = Callable[[str | None, Sequence[GpuFacts], bool], Awaitable[str | None]]
"""Like `LimitOffer.judge`. It is asked only of a node with the calls, and with no obstacle."""


async def untried(*_: object) -> str | None:
    """For `probe`, which may change nothing."""
    return "they have not been tried, which the plugin does when it starts"


async def left_to_selftest(*_: object) -> str | None:
    """The selftest's own cases are its trial."""
    return None


@dataclass(frozen=True)
class _Failure:
    problem: str
    count: int
    """How many trials in a row have failed."""
    may_pass: bool
    at: float

    def is_due(self, now: float) -> bool:
        pause = FIRST_PAUSE_SECONDS * 2 ** min(self.count - 1, 10)
        return now - self.at >= min(pause, _LONGEST_PAUSE_SECONDS)

    def withdraws(self, *, was_offering: bool) -> bool:
        """A hiccup must not make new shares cooperative. Each container is still checked."""
        return not (was_offering and self.may_pass and self.count <= _PASSING_FAILURES_BORNE)


class LimitOffer:
    """Runs the trial when due. A success outlasts a restart, and a failure is tried again."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._failure: _Failure | None = None
        self._failed_under: tuple[str, str] | None = None
        """The set-up, and the last clearing of faults. If either changes, the failure is void."""

    def _set_up(self, driver_version: str | None) -> str:
        """Names all that a trial's result depends on, and that can change without a reboot."""
        script = zlib.crc32(limit_hook.SCRIPT.encode())
        return f"{driver_version} {self._host.cgroups.gpu_controller()} {script:08x}"

    async def judge(
        self, driver_version: str | None, gpus: Sequence[GpuFacts], was_offering: bool
    ) -> str | None:
        """Why the node may not offer hard limits, or None if it may."""
        faults, set_up = self._host.checkpoint.state.faults, self._set_up(driver_version)
        if faults.hard_limits_proved_on == set_up:
            return None
        if self._failed_under != (set_up, faults.cleared_by):
            self._failure, self._failed_under = None, (set_up, faults.cleared_by)
        usable = [g.uuid for g in gpus if not (g.recovery_action or (g.mig and g.mig.enabled))]
        if not usable:
            return "they cannot be tried until a healthy GPU is out of MIG mode"
        if self._failure is None or self._failure.is_due(time.monotonic()):
            await self._try(usable, set_up)
        if self._failure and self._failure.withdraws(was_offering=was_offering):
            return self._failure.problem
        return None

    async def _try(self, gpu_uuids: Sequence[str], set_up: str) -> None:
        self._host.checkpoint.note_faults(hard_limits_proved_on=None)
        try:
            await limit_trial.run(self._host, gpu_uuids)
        except NodeError as error:
            log.warning("the trial of a hard limit failed", error=str(error))
            self._failure = _Failure(
                problem=f"the trial of a limit failed: {error}",
                count=1 + (self._failure.count if self._failure else 0),
                may_pass=hard_limit.may_pass(error),
                at=time.monotonic(),
            )
        else:
            log.info("the trial of a hard limit passed", set_up=set_up)
            self._failure = None
            self._host.checkpoint.note_faults(hard_limits_proved_on=set_up)
