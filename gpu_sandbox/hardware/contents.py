"""The bytes in a client's GPU memory, and their copy in its RAM.

Each is a sparse file with no name, in which an address is an offset. So only what was written takes
room, and all goes when the client does. Another process reaches the files through /proc.
"""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_CHUNK_BYTES = 2**22


def new_file(folder: Path) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def write(file: int, address: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(file, view, address)
        view, address = view[count:], address + count


def read(file: int, address: int, size: int) -> bytes:
    return os.pread(file, size, address).ljust(size, b"\0")


@contextlib.contextmanager
def _opened(pid: int, file: int) -> Iterator[int]:
    with Path(f"/proc/{pid}/fd/{file}").open("r+b", buffering=0) as opened:
        yield opened.fileno()


def _written_parts(file: int) -> Iterator[tuple[int, int]]:
    """The address and size of each."""
    end = 0
    while True:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(file, start, os.SEEK_HOLE)
        for address in range(start, end, _CHUNK_BYTES):
            yield address, min(_CHUNK_BYTES, end - address)


def clear(pid: int, file: int) -> None:
    with _opened(pid, file) as opened:
        os.ftruncate(opened, 0)


def copy(pid: int, source: int, target: int, *, corrupts: bool = False) -> None:
    """From one of that process's files to the other. `corrupts` flips a bit near the middle."""
    with _opened(pid, source) as reading, _opened(pid, target) as writing:
        os.ftruncate(writing, 0)
        parts = list(_written_parts(reading))
        for address, size in parts:
            write(writing, address, read(reading, address, size))
        if corrupts and parts:
            address, _ = parts[len(parts) // 2]
            write(writing, address, bytes([read(writing, address, 1)[0] ^ 1]))
