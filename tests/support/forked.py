"""Runs `kubectl gpu` and the MPS supervisor in forks of a process that has imported them.

Starting Python and importing take a second of CPU, which is most of what either costs in a test.
The tests of installation start the real programs, and so does every sandbox for its nodes.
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
from dra_driver.mps_supervisor import cli as supervisor_cli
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


def _become(main, argv, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    main()


def start_supervisor(flags):
    """Returns a `multiprocessing.Process`."""
    arguments = (supervisor_cli.main, ["gpu-dra-mps", *flags], dict(os.environ))
    child = _context().Process(target=_become, args=arguments, daemon=True)
    child.start()
    return child


def _be_kubectl_gpu(words, environment, network, folder):
    for number, name in enumerate(_STREAMS):
        os.dup2(os.open(folder / name, os.O_RDWR | os.O_CREAT), number)
    sys.stdin = os.fdopen(0)
    if network:
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.setns(os.open(network, os.O_RDONLY), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {network}")
    _become(cli.main, ["kubectl-gpu", *words], environment)


def run_kubectl_gpu(words, environment, stdin="", network=None):
    """Answers as `subprocess.run` does. `network` is the file of a network namespace to enter."""
    words = list(map(str, words))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stdin").write_text(stdin)
        child = _context().Process(
            target=_be_kubectl_gpu, args=(words, environment, network, folder)
        )
        child.start()
        try:
            child.join()
        finally:
            child.kill()  # if the test's time has run out
        output = [(folder / stream).read_text() for stream in _STREAMS[1:]]
    return subprocess.CompletedProcess(words, child.exitcode, *output)
