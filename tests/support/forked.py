"""Runs `kubectl gpu` in a fork of a process that has already imported it.

Starting Python and importing take a second of CPU, which is most of what a command costs. The
tests of installation, of sign-in and of errors start the real program.
"""

import ctypes
import functools
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import kubectl_gpu
from gpu_core.client import sign_in
from kubectl_gpu import cli

_CLONE_NEWNET = 0x40000000
_STREAMS = ("stdin", "stdout", "stderr")


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    found = pkgutil.walk_packages(kubectl_gpu.__path__, f"{kubectl_gpu.__name__}.")
    context.set_forkserver_preload([__name__, sign_in.__name__, *(each.name for each in found)])
    return context


def _main(words, environment, network, folder):
    for number, name in enumerate(_STREAMS):
        os.dup2(os.open(folder / name, os.O_RDWR | os.O_CREAT), number)
    sys.stdin = os.fdopen(0)
    if network:
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.setns(os.open(network, os.O_RDONLY), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {network}")
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["kubectl-gpu", *words]
    cli.main()


def run(words, environment, stdin="", network=None):
    """Answers as `subprocess.run` does. `network` is the file of a network namespace to enter."""
    words = list(map(str, words))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stdin").write_text(stdin)
        child = _context().Process(target=_main, args=(words, environment, network, folder))
        child.start()
        try:
            child.join()
        finally:
            child.kill()  # if the test's time has run out
        output = [(folder / stream).read_text() for stream in _STREAMS[1:]]
    return subprocess.CompletedProcess(words, child.exitcode, *output)
