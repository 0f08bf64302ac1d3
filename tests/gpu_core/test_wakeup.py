import anyio

from gpu_core.runtime.wakeup import Wakeup


def test_it_is_made_outside_a_loop_and_keeps_an_early_signal():
    wakeup = Wakeup()
    wakeup.set()
    anyio.run(wakeup.wait)
    assert wakeup.is_set()


async def test_each_signal_wakes_all_who_wait_though_it_is_cleared_at_once():
    wakeup, woken = Wakeup(), []

    async def sleeper():
        while True:
            await wakeup.wait()
            woken.append(1)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sleeper)
        tasks.start_soon(sleeper)
        for expected in (0, 2, 4):
            await anyio.wait_all_tasks_blocked()
            assert len(woken) == expected
            wakeup.set()
            wakeup.clear()
        tasks.cancel_scope.cancel()
