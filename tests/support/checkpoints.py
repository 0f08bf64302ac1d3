"""For the tests of CUDA's checkpoint calls, and of the processes that make them."""

import contextlib
import inspect
from pathlib import Path

import anyio

R580 = "580.95.05"


def _state_and_parent(pid):
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
        return state.decode(), int(parent)
    return "Z", None


def is_running(pid):
    return _state_and_parent(pid)[0] != "Z"


def children_of(parent, naming=""):
    """The pids of those that run, and have this text in their command."""
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_child = _state_and_parent(folder.name)[1] == parent and is_running(folder.name)
            if is_child and naming.encode() in (folder / "cmdline").read_bytes():
                found.add(int(folder.name))
    return found


async def until(check, seconds=60):
    """Polls while other tasks go on. `check` may return an awaitable."""
    with anyio.fail_after(seconds):
        while True:
            found = check()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await anyio.sleep(0.05)
