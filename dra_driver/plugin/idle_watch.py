"""Judges which pods were certainly idle in a measurement, and keeps their clocks across restarts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import structlog

from dra_driver.checkpoint import Checkpoint
from dra_driver.gpu.facts import Process
from dra_driver.plugin.idle_clocks import IdleClocks, Reading
from dra_driver.plugin.node_pods import Holding, NodePods
from dra_driver.plugin.usage_history import Sample
from gpu_core.api.share import Role
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.files import read_or_none, write_atomically

log = structlog.get_logger()

FILE_NAME = "idle.json"
_STORE_SECONDS = 30

Key = tuple[str, str]
"""A pod's UID and a GPU's UUID."""


def _is_under_way(pod: Pod) -> bool:
    """A pod that still pulls an image or runs an init container has had no chance to compute."""
    statuses = pod.status.container_statuses
    return all(status.container_id for status in statuses) and any(
        status.state.running is not None for status in statuses
    )


def _footprint(processes: Sequence[Process]) -> dict[int, int | None]:
    return {process.pid: process.memory_mib for process in processes}


class IdleWatch:
    """Winds the idle clocks with each measurement."""

    def __init__(self, checkpoint: Checkpoint, node_pods: NodePods) -> None:
        self._checkpoint = checkpoint
        self._node_pods = node_pods
        self._file = checkpoint.folder / FILE_NAME
        self._footprints: dict[Key, dict[int, int | None]] = {}
        self._stored = Reading()
        self.clocks = IdleClocks()
        try:
            self.clocks.reading = Reading.model_validate_json(read_or_none(self._file) or "{}")
        except ValueError:
            log.warning("idle times begin anew, as their file is damaged", file=str(self._file))

    def observe(self, samples: Mapping[Key, Sample], now: float) -> None:
        holdings = list(self._node_pods.holdings())
        # To take a GPU back from one of a claim's pods frees nothing while another works there.
        in_use = {
            (held.claim.key, held.grant.gpu_uuid)
            for held in holdings
            if held.grant.share.role is not Role.MIG_PARENT and not self._is_quiet(held, samples)
        }
        quiet: defaultdict[str, dict[str, bool]] = defaultdict(dict)
        for pod, claim, grant in holdings:
            if grant.share.role is not Role.MIG_PARENT:
                gpus, uuid = quiet[pod.metadata.uid], grant.gpu_uuid
                gpus[uuid] = gpus.get(uuid, True) and (claim.key, uuid) not in in_use
        self._footprints = {
            key: _footprint(sample.processes)
            for key, sample in samples.items()
            if not self._checkpoint.state.is_interrupted(key[0])
        }
        self.clocks.observe(quiet, now)
        self._store()

    def _is_quiet(self, held: Holding, samples: Mapping[Key, Sample]) -> bool:
        uid, state = held.pod.metadata.uid, self._checkpoint.state
        key = (uid, held.grant.gpu_uuid)
        if state.is_suspended(uid):
            return False
        if state.is_interrupted(uid):
            # The copy is not its work. If that fails, it is to be evicted as the idle pod it was.
            return self.clocks.is_idle_on(*key)
        sample = samples.get(key)
        # Admin access is for watching a GPU, and takes no room on it.
        if sample is None or held.grant.share.role is Role.ADMIN or not _is_under_way(held.pod):
            return False
        # Work that is too brief for the driver's samples may still start a process, or take memory.
        footprint = _footprint(sample.processes)
        return sample.is_quiet and self._footprints.get(key, footprint) == footprint

    def _store(self) -> None:
        """A clock that is reset is stored at once, or a restart would bring its old time back."""
        reading, stored = self.clocks.reading, self._stored
        is_due = bool(reading.since) and abs(reading.at - stored.at) >= _STORE_SECONDS
        if is_due or reading.since != stored.since:
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._file, reading.model_dump_json())
            except OSError as error:
                log.debug("idle times were not stored", error=str(error))
            else:
                self._stored = reading
