"""A CUDA client that tries its limits and reports what it saw. It runs where a workload would."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dra_driver.selftest import cuda

MODULE = "dra_driver.selftest.client"
_MIB = 2**20
_SECONDS = 120
_MPS_LIMITS = ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")


@dataclass(frozen=True)
class Attempt:
    """What one CUDA process was able to do."""

    error: str | None = None
    computes_rightly: bool = False
    multiprocessors: int = 0
    allocates_within: bool = False
    allocates_past: bool = False


@dataclass(frozen=True)
class Observation:
    """What the client saw in one case."""

    as_given: Attempt
    without_variables: Attempt
    """By a process that has dropped MPS's limit variables, as any workload can."""

    def to_text(self) -> str:
        return json.dumps([dataclasses.asdict(a) for a in (self.as_given, self.without_variables)])

    @classmethod
    def from_text(cls, text: str) -> "Observation":
        try:
            return cls(*(Attempt(**attempt) for attempt in json.loads(text)))
        except (ValueError, TypeError):
            return cls.failure(f"the client failed: {text.strip()[-200:] or 'it said nothing'}")

    @classmethod
    def failure(cls, error: str) -> "Observation":
        return cls(Attempt(error), Attempt(error))


def _attempt(limit_mib: int) -> Attempt:
    try:
        context = cuda.Context()
        return Attempt(
            computes_rightly=context.computes_rightly(),
            multiprocessors=context.multiprocessors(),
            # A quarter leaves room for the context. The two together are past the limit.
            allocates_within=limit_mib > 0 and context.can_allocate(limit_mib * _MIB // 4),
            allocates_past=limit_mib > 0 and context.can_allocate(limit_mib * _MIB),
        )
    except cuda.CudaError as error:
        return Attempt(str(error))


def _in_new_process(limit_mib: int, environment: Mapping[str, str], cgroup: Path | None) -> Attempt:
    """CUDA reads its variables once, and a fault in it must not end the selftest."""
    command = [sys.executable, "-m", MODULE, str(limit_mib), "--once"]
    command += [f"--cgroup={cgroup}"] if cgroup else []
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Attempt(f"the client did not finish within {_SECONDS} s")
    if done.returncode:
        return Attempt(f"the client ended with {done.returncode}: {done.stderr.strip()[-200:]}")
    return Attempt(**json.loads(done.stdout.splitlines()[-1]))


def observe(
    limit_mib: int, environment: Mapping[str, str], cgroup: Path | None = None
) -> Observation:
    first = _in_new_process(limit_mib, environment, cgroup)
    bare = {name: value for name, value in environment.items() if name not in _MPS_LIMITS}
    is_same = first.error or bare == environment
    return Observation(first, first if is_same else _in_new_process(limit_mib, bare, cgroup))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limit_mib", type=int)
    parser.add_argument("--once", action="store_true", help="make one attempt, in this process")
    parser.add_argument("--cgroup", type=Path, help="join this cgroup first")
    parser.add_argument("--output", type=Path, default="/dev/stdout")
    flags = parser.parse_args()
    if flags.cgroup:
        (flags.cgroup / "cgroup.procs").write_text(f"{os.getpid()}\n")
    if flags.once:
        print(json.dumps(dataclasses.asdict(_attempt(flags.limit_mib))))
    else:
        flags.output.write_text(observe(flags.limit_mib, os.environ).to_text())


if __name__ == "__main__":
    main()
