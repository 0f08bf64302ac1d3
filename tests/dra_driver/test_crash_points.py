"""The plugin dies, or the disk is full, at each step in turn. A retry must end in the right state."""

import errno
import inspect
import itertools

import pytest

from dra_driver import checkpoint
from dra_driver.gpu.nvml import Nvml, NvmlError
from dra_driver.mps_supervisor.client import SupervisorClient
from dra_driver.plugin.cdi import specs
from dra_driver.sharing import time_slicing
from tests.support import make

SPECS = {
    "whole": None,
    "mps": make.mps(50, "4Gi"),
    "time-slicing": make.seats(2, "Long"),
    "cgpu": make.cgpu("4Gi"),
    "mig": make.mig("2g.20gb"),
    "mps-in-mig": make.mig("2g.20gb") | make.mps(50),
}
WRITES = [(checkpoint, "write_atomically"), (specs, "write_atomically")]
CHANGES = [
    (Nvml, "change"),
    (SupervisorClient, "ensure"),
    (SupervisorClient, "stop"),
    (time_slicing, "run_program"),
    (specs.SpecFolder, "remove"),
]


class Killed(BaseException):
    pass


class Saboteur:
    def __init__(self, monkeypatch, fault, more_changes=()):
        self.steps_left = None
        self.struck = False
        self._fault = fault
        for owner, name in WRITES + [*CHANGES, *more_changes] * (fault == "kill"):
            monkeypatch.setattr(owner, name, self._wrapped(getattr(owner, name)))

    def _step(self, fault, error):
        if fault == self._fault and self.steps_left is not None:
            self.steps_left -= 1
            if self.steps_left < 0:
                self.struck = True
                raise error

    def _wrapped(self, step):
        def plain(*arguments, **options):
            self._step("full-disk", OSError(errno.ENOSPC, "No space left on device"))
            step(*arguments, **options)
            self._step("kill", Killed())

        async def awaited(*arguments, **options):
            result = await step(*arguments, **options)
            self._step("kill", Killed())
            return result

        return awaited if inspect.iscoroutinefunction(step) else plain

    async def interrupt(self, node, after_steps, work):
        self.steps_left, self.struck = after_steps, False
        try:
            await work
        except* (Killed, OSError):
            assert self.struck
        self.steps_left = None
        if self.struck and self._fault == "kill":
            await node.restart()
        return self.struck


@pytest.mark.parametrize("fault", ["kill", "full-disk"])
@pytest.mark.parametrize("strategy", SPECS)
async def test_a_retry_after_each_step_ends_in_the_right_state(node, monkeypatch, strategy, fault):
    await node.boot("h100", cgpu=True)
    idle, found, claim = node.reality(), node.inventory, node.claim(SPECS[strategy])
    await node.prepare("uid", claim)
    prepared = node.reality()
    await node.preparer.unprepare("uid")
    assert prepared != idle == node.reality()

    saboteur = Saboteur(monkeypatch, fault)
    for step in itertools.count():
        in_prepare = await saboteur.interrupt(node, step, node.prepare("uid", claim))
        await node.prepare("uid", claim)
        assert node.reality() == prepared
        assert await node.scan() == found
        in_unprepare = await saboteur.interrupt(node, step, node.preparer.unprepare("uid"))
        await node.preparer.unprepare("uid")
        await node.preparer.tidy()
        assert node.reality() == idle
        # The kubelet may also give up on a half-prepared claim.
        await saboteur.interrupt(node, step, node.prepare("uid", claim))
        await node.preparer.unprepare("uid")
        assert node.reality() == idle
        if not in_prepare and not in_unprepare:
            break
    assert step >= 3


async def test_a_compute_instance_that_fails_once_leaves_exactly_one_instance(node):
    await node.boot("a100-40gb+mig", mps=False)
    idle, claim = node.reality(), node.claim(make.mig("1g.5gb"))
    node.machine.fail_call(0, "nvmlGpuInstanceCreateComputeInstance", once=True)
    with pytest.raises(NvmlError):
        await node.prepare("uid", claim)
    assert await node.scan() == node.inventory
    await node.prepare("uid", claim)
    assert node.reality()["gpus"][0][3] == [(19, 6, True)]
    await node.preparer.unprepare("uid")
    assert node.reality() == idle
