"""A staged test must not pass or fail by the speed of the machine."""

import contextlib
import time

from tests.support.life import Life
from tests.support.stage import Stage


def writes_when_each_takes(cpu_seconds):
    """Two pods arrive at once for one GPU, so the order of the controller's tasks decides."""
    with contextlib.closing(Stage()) as stage:
        life, put, writes = Life(stage), stage.api.put, []

        def slow_put(plural, item):
            until = time.thread_time() + cpu_seconds
            while time.thread_time() < until:
                pass
            writes.append((stage.loop.time(), plural))
            return put(plural, item)

        stage.api.put = slow_put
        stage.node("n")
        stage.lead()
        life.add("low", priority=-1)
        life.add("high")
        life.run()
        assert life.running() == {"high": 1}
        return writes


def test_the_controller_writes_the_same_on_a_slow_machine():
    assert writes_when_each_takes(0.025) == writes_when_each_takes(0)
