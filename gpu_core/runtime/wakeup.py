"""Lets tasks sleep until there is something to do."""

import anyio


class Wakeup:
    """An event that can be cleared and set again. It can be made before there is an event loop."""

    def __init__(self) -> None:
        self._is_set = False
        self._awaited: anyio.Event | None = None

    def set(self) -> None:
        """Wakes every task that waits now, even if `clear` is called before they run."""
        self._is_set = True
        if self._awaited:
            self._awaited.set()
            self._awaited = None

    def clear(self) -> None:
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    async def wait(self) -> None:
        """Returns once it is set. If it already is, no other task gets a turn."""
        if not self._is_set:
            self._awaited = self._awaited or anyio.Event()
            await self._awaited.wait()
