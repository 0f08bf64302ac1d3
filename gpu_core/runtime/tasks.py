"""The two ways of running tasks that a plain task group does not offer."""

import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup, TaskStatus

T = TypeVar("T")


async def gather(*work: Awaitable[T]) -> list[T]:
    """Runs them side by side. A failure cancels no other, and is raised as it is once all end."""
    failures: list[Exception] = []

    async def finish(one: Awaitable[T]) -> Any:
        try:
            return await one
        except Exception as error:
            failures.append(error)

    results = await anyio.amap(finish, work)
    if failures:
        raise failures[0]
    return results


@contextlib.asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """Tasks that run until the block has ended, so that they still serve its clean-up."""

    async def hold(*, task_status: TaskStatus[TaskGroup]) -> None:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as shielded:
                task_status.started(shielded)
                await anyio.sleep_forever()

    async with anyio.create_task_group() as holder:
        with anyio.CancelScope(shield=True):
            tasks: TaskGroup = await holder.start(hold)
        try:
            yield tasks
        finally:
            tasks.cancel_scope.cancel()
