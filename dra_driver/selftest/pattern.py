"""A program that fills GPU memory with a pattern, waits for a line, and then checks every byte.

It takes the size in MiB and its parent's pid. After each half it prints a line with PREFIX.
"""

import os
import random
import sys

from dra_driver.lifeline import die_with
from dra_driver.selftest import cuda

MODULE = "dra_driver.selftest.pattern"
PREFIX, OK = "pattern: ", "ok"
_MIB = 2**20
# Odd, so that no two MiB are alike, and one that comes back in another's place is noticed.
_SHIFT_BYTES = 4099


def _part(noise: bytes, number: int) -> bytes:
    shift = number * _SHIFT_BYTES % len(noise)
    return noise[shift:] + noise[:shift]


def _say(text: str) -> None:
    print(f"\n{PREFIX}{text}", flush=True)  # on a line of its own, whatever the library has printed


def _fill_and_check(size_mib: int) -> str:
    context, noise = cuda.Context(), random.randbytes(_MIB)
    start = context.allocate(size_mib * _MIB)
    for number in range(size_mib):
        context.write(start + number * _MIB, _part(noise, number))
    context.synchronize()
    _say(OK)
    sys.stdin.readline()
    for number in range(size_mib):
        found, wanted = context.read(start + number * _MIB, _MIB), _part(noise, number)
        if found != wanted:
            offset = next(n for n in range(_MIB) if found[n] != wanted[n])
            return f"the memory came back changed, first at byte {number * _MIB + offset}"
    return OK if context.computes_rightly() else "a kernel's results are wrong after resuming"


def main() -> None:
    size_mib, parent = map(int, sys.argv[1:])
    die_with(parent)
    try:
        _say(_fill_and_check(size_mib))
    except cuda.CudaError as error:
        _say(str(error))
    os._exit(0)  # the library's own clean-up could hang


if __name__ == "__main__":
    main()
