"""The process in which NVML lives. It runs each call in a thread of its own.

It reads pickled (number, function, arguments) from the plugin, and answers (number, result) with
the length in front. Nobody else can reach the two pipes.
"""

import contextlib
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from typing import BinaryIO

from dra_driver.gpu.calls import library
from dra_driver.gpu.facts import Failure

LENGTH = struct.Struct("!I")
_writing = threading.Lock()


def _answer(
    output: BinaryIO, number: int, call: Callable[..., object], arguments: tuple[object, ...]
) -> None:
    try:
        result = call(*arguments)
    except library.Error as error:
        result = Failure(str(error), error.value)
    except Exception as error:
        result = Failure(f"{type(error).__name__}: {error}")
    reply = pickle.dumps((number, result))
    with _writing:
        output.write(LENGTH.pack(len(reply)) + reply)
        output.flush()


def main() -> None:
    # Whatever the library prints must not land among the replies.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with contextlib.suppress(EOFError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            threading.Thread(target=_answer, args=(output, *request), daemon=True).start()
    os._exit(0)  # a thread may be stuck inside the driver


if __name__ == "__main__":
    main()
