"""The nvidia-uvm kernel module. CUDA needs it, and on some hosts nothing loads it at boot."""

import os
import time

import structlog

from dra_driver.errors import NodeError
from dra_driver.gpu import device_numbers
from dra_driver.programs import run_program
from dra_driver.sharing.setup import Host

log = structlog.get_logger()

PROBLEM = "the nvidia-uvm module is not loaded"
FIX = "run `nvidia-modprobe -u -c 0` on the node, and have that done at each boot"
_RETRY_SECONDS = 60


def is_loaded(host: Host) -> bool:
    return bool(device_numbers.of_uvm(host.proc_root))


class Loader:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._tried_at = float("-inf")

    async def ensure_loaded(self) -> bool:
        host = self._host
        if not is_loaded(host) and time.monotonic() - self._tried_at > _RETRY_SECONDS:
            self._tried_at = time.monotonic()
            try:
                program = host.driver_root.host_path(host.driver_root.require("nvidia-modprobe"))
                # In the host's root, where modprobe and the kernel's modules are.
                command = [program, "-u", "-c", "0"]
                await run_program(command, {"PATH": os.defpath}, root=host.root.path)
            except NodeError as error:
                log.warning("nvidia-modprobe did not succeed", error=str(error))
        return is_loaded(host)
