import os
import signal

import anyio
import pytest

from gpu_core.client.queue import WorkQueue
from gpu_core.runtime import service
from gpu_core.runtime.tasks import background, gather


async def test_a_failure_in_gather_lets_the_others_finish_and_keeps_its_type():
    finished = []

    async def fail():
        raise KeyError

    async def finish():
        await anyio.sleep(0.01)
        finished.append(True)

    with pytest.raises(KeyError):
        await gather(fail(), finish())
    assert finished


async def test_background_tasks_serve_the_clean_up_of_a_cancelled_block_and_then_end():
    asked, answered = anyio.Event(), anyio.Event()

    async def serve():
        await asked.wait()
        answered.set()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        async with background() as tasks:
            tasks.start_soon(serve)
            scope.cancel()
            with anyio.fail_after(30, shield=True):
                await anyio.sleep(0.01)
                asked.set()
                await answered.wait()


def test_a_service_ends_on_a_signal_and_passes_its_own_errors_on(monkeypatch):
    monkeypatch.setattr(service.logs, "configure", lambda level: None)

    async def signalled():
        os.kill(os.getpid(), signal.SIGTERM)
        await anyio.sleep_forever()

    async def failing():
        raise KeyError

    service.run(signalled, "error")
    with pytest.raises(KeyError):
        service.run(failing, "error")


async def test_a_key_returns_at_the_time_that_its_last_reconcile_asked_for():
    delays = {"late": [3600], "soon": [3600, 0.01, None], "cancelled": [0.2, None]}
    queue = WorkQueue()

    async def reconcile(key):
        return delays[key].pop(0) if delays[key] else unwanted.append(key)

    unwanted = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(queue.run, reconcile, 1)
        for key in delays:
            queue.add(key)
        while not queue.idle:
            await anyio.sleep(0)
        for key in ("soon", "cancelled"):
            queue.add(key)
        await anyio.sleep(0.3)
        with anyio.fail_after(30):
            while any(delays.values()):
                await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    assert not unwanted
