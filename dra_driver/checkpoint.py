"""What this node has prepared, and what it has changed on each GPU.

A change is recorded before it is made, so that whatever a crash interrupts can be undone.
"""

import hashlib
import json
import time
from collections.abc import Collection, Iterable
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import Field

from dra_driver.errors import NodeError
from dra_driver.gpu.health import XidFault, gpu_of
from gpu_core.api.grant import Grant
from gpu_core.api.share import MigPlacement
from gpu_core.k8s.model import Record
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.files import write_atomically

VERSION = 5
FILE_NAME = "checkpoint.json"
_MAX_PODS = 256  # as many as Kubernetes lets a claim be reserved for


class PreparedClaim(Record):
    """A claim as this node has set it up, or has begun to."""

    namespace: str
    name: str
    grants: tuple[Grant, ...]
    pod_uids: tuple[str, ...] = ()
    clients_per_container: dict[str, int] = Field(default_factory=dict)
    """By request, where it is more than one."""
    ready: bool = False

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def used_by(self, pod_uids: Iterable[str]) -> "PreparedClaim":
        """The same claim with these pods on record too. Those that came first are forgotten first."""
        known = tuple(dict.fromkeys([*self.pod_uids, *pod_uids]))
        return self.model_copy(update={"pod_uids": known[-_MAX_PODS:]})

    def container_mib(self, grant: Grant) -> int:
        """The memory that is booked for one container, with all its clients."""
        return (grant.share.memory_mib or 0) * self.clients_per_container.get(grant.request, 1)

    def pod_mib(self, pod: Pod, grant: Grant) -> int:
        """The same for all of one pod's containers that run at once."""
        return self.container_mib(grant) * max(1, pod.clients_of(self.key, grant.request))

    def groups(self) -> dict[str, list[Grant]]:
        groups: dict[str, list[Grant]] = {}
        for grant in self.grants:
            groups.setdefault(grant.group, []).append(grant)
        return groups


class Phase(StrEnum):
    """How far this node has got with a pod's suspension. The words are stored."""

    SUSPENDING = "Suspending"
    ROLLING_BACK = "RollingBack"
    """It was not suspended after all. Its share has never been free for others."""
    SUSPENDED = "Suspended"
    WAITING = "Waiting"
    """Its share is booked again, and others may still be on the GPU."""
    RESTORING = "Restoring"
    RUNNING = "Running"


_OFF_THE_GPU = (Phase.SUSPENDED, Phase.WAITING)


class StoppedProcess(Record):
    """A process that has been locked, or is about to be."""

    pid: int
    started: str
    """The kernel's count of when it began, which tells it from a later one with the same pid."""
    memory_mib: int | None = None
    """What it had on the GPU."""


class Sleep(Record):
    """A suspended pod's CPU time when it was last seen asleep, and what it uses while it is idle."""

    seen_at: float
    cpu_seconds: float
    usual_cores: float
    usual_burst_seconds: float


class PodSuspension(Record):
    """What this node has done about one suspension of a pod, or is about to."""

    claim_uid: str
    serial: int
    phase: Phase
    processes: tuple[StoppedProcess, ...] = ()
    is_listed: bool = True
    """False if a checkpoint was lost, so that `processes` may lack some."""
    spare_mib: int | None = None
    """What was free on the GPU beside its memory. No larger margin can be expected for a restore."""
    failure: str | None = None
    is_lost: bool = False
    """The pod cannot go on, so nothing more is done."""
    woke: bool = False
    sleep: Sleep | None = None


class Changes(Record):
    """What is to be undone on one GPU: each field that is set."""

    compute_mode_before: int | None = None
    time_slice_set: bool = False
    mig_mode_before: bool | None = None
    instances: tuple[MigPlacement, ...] = ()
    daemons: tuple[str, ...] = ()


class SuspendProof(Record):
    """What came of the last proof that one model of GPU can suspend a process."""

    set_up: str
    problem: str | None = None
    failures: int = 0
    """How many in a row."""
    again_at: float | None = None
    """From when it is to be repeated."""


class Faults(Record):
    """What has failed on this node, and stays withdrawn until a reboot or an administrator clears it."""

    xids: dict[str, XidFault] = Field(default_factory=dict)
    """By `health.fault_key`."""
    unswitchable: tuple[str, ...] = ()
    fixed_time_slice: tuple[str, ...] = ()
    cgpu: str | None = None
    hard_limits: str | None = None
    hard_limits_proved_on: str | None = None
    """The set-up on which their trial passed. It is here so that clearing faults repeats the trial."""
    suspend_proofs: dict[str, SuspendProof] = Field(default_factory=dict)
    """By the GPUs' product name."""
    cleared_by: str = ""
    """The last value seen of the annotation that clears faults."""

    def without(self, gpu_uuids: Collection[str]) -> "Faults":
        """Those of the node and of its other GPUs."""
        kept = {
            "xids": {key: f for key, f in self.xids.items() if gpu_of(key) not in gpu_uuids},
            "unswitchable": tuple(u for u in self.unswitchable if u not in gpu_uuids),
            "fixed_time_slice": tuple(u for u in self.fixed_time_slice if u not in gpu_uuids),
        }
        return self.model_copy(update=kept)


class State(Record):
    """All that the checkpoint stores."""

    boot_id: str = ""
    claims: dict[str, PreparedClaim] = Field(default_factory=dict)
    changes: dict[str, Changes] = Field(default_factory=dict)
    suspensions: dict[str, PodSuspension] = Field(default_factory=dict)
    """By pod UID."""
    faults: Faults = Faults()
    incomplete: bool = False
    """The last checkpoint was damaged, and its claims have yet to be found again."""

    def grants_on(self, gpu_uuid: str) -> list[tuple[str, Grant]]:
        return [
            (uid, grant)
            for uid, claim in self.claims.items()
            for grant in claim.grants
            if grant.gpu_uuid == gpu_uuid
        ]

    def is_interrupted(self, pod_uid: str) -> bool:
        """Whether any of the pod's processes may be locked or off the GPU."""
        found = self.suspensions.get(pod_uid)
        return found is not None and found.phase is not Phase.RUNNING

    def is_suspended(self, pod_uid: str) -> bool:
        """Whether the pod has given up its GPU, and does not run again yet."""
        found = self.suspensions.get(pod_uid)
        return found is not None and found.phase in (*_OFF_THE_GPU, Phase.RESTORING)

    def is_lent(self, claim_uid: str) -> bool:
        """Whether the claim's share is free for others."""
        return self._has_claim_in(claim_uid, [Phase.SUSPENDED])

    def is_off_the_gpu(self, claim_uid: str) -> bool:
        """Whether the GPU's settings are other claims' to choose."""
        return self._has_claim_in(claim_uid, _OFF_THE_GPU)

    def _has_claim_in(self, claim_uid: str, phases: Collection[Phase]) -> bool:
        found = self.suspensions.values()
        return any(one.claim_uid == claim_uid and one.phase in phases for one in found)


def checksum(state: object) -> str:
    # Over the JSON as stored, not as this release would write it: added fields must not matter.
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


def encode(state: State) -> str:
    body = state.to_json()
    # Versions 3 and 4 only add such grants, and 5 suspensions. Without any, a rollback must find a
    # file that it reads.
    grants = (grant for claim in state.claims.values() for grant in claim.grants)
    version = max([5 if state.suspensions else 2, *(grant.version for grant in grants)])
    return json.dumps({"version": version, "checksum": checksum(body), "state": body})


def decode(text: bytes) -> State:
    """Raises ValueError for a damaged checkpoint, and NodeError for one of a later release."""
    stored = json.loads(text)
    if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
        raise ValueError("it has no version")
    newer = NodeError(
        f"the checkpoint (version {stored['version']}) is from a later release than this plugin, "
        "which leaves it alone; upgrade the driver again"
    )
    if stored["version"] > VERSION:
        raise newer
    if stored.get("checksum") != checksum(stored.get("state")):
        raise ValueError("its checksum is wrong")
    try:
        return State.model_validate(stored["state"])
    except ValueError as error:
        raise newer from error


class Checkpoint:
    """The state, and its file. A change is on disk before the call that makes it returns."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self._path = path
        self.folder = path.parent
        self.state = State(boot_id=boot_id, incomplete=True)
        self.refusal: str | None = None
        """Set if the file may not be touched."""
        self.damage: str | None = None
        try:
            stored = decode(self._path.read_bytes())
        except FileNotFoundError:
            pass
        except NodeError as error:
            self.state, self.refusal = State(boot_id=boot_id), str(error)
        except (ValueError, RecursionError) as error:
            aside = self._path.rename(self._path.with_suffix(f".damaged-{int(time.time())}"))
            self.damage = f"the checkpoint was damaged ({error}) and is kept as {aside}"
        else:
            # A reboot undoes every change, and the kubelet prepares each claim again.
            fresh = State(boot_id=boot_id, faults=Faults(cleared_by=stored.faults.cleared_by))
            self.state = stored if stored.boot_id == boot_id else fresh

    def update(self, **fields: Any) -> None:
        """Memory follows the disk: if the write fails, nothing has changed."""
        state = self.state.model_copy(update=fields)
        if self.refusal:
            raise NodeError(self.refusal)
        if state != self.state:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # No fsync: only a reboot could lose this write, and a reboot voids the checkpoint.
            write_atomically(self._path, encode(state))
            self.state = state

    def set_claim(self, uid: str, claim: PreparedClaim | None) -> None:
        claims = {key: value for key, value in self.state.claims.items() if key != uid}
        claims |= {uid: claim} if claim else {}
        kept = {key: s for key, s in self.state.suspensions.items() if s.claim_uid in claims}
        self.update(claims=claims, suspensions=kept)

    def set_suspension(self, pod_uid: str, suspension: PodSuspension | None) -> None:
        self.update(suspensions=self._suspensions_with(pod_uid, suspension))

    def put_suspension(self, pod_uid: str, suspension: PodSuspension | None) -> None:
        """For all but its processes. The order and the driver's states can make up for the rest, so
        a full disk keeps no pod from running again."""
        self._update_anyway(suspensions=self._suspensions_with(pod_uid, suspension))

    def note_suspension(self, pod_uid: str, **fields: Any) -> None:
        """Does nothing once the pod's claim has been unprepared."""
        if known := self.state.suspensions.get(pod_uid):
            self.put_suspension(pod_uid, known.model_copy(update=fields))

    def _suspensions_with(
        self, pod_uid: str, one: PodSuspension | None
    ) -> dict[str, PodSuspension]:
        others = {key: value for key, value in self.state.suspensions.items() if key != pod_uid}
        return others | ({pod_uid: one} if one else {})

    def changes(self, gpu_uuid: str) -> Changes:
        return self.state.changes.get(gpu_uuid, Changes())

    def note(self, gpu_uuid: str, **fields: Any) -> None:
        changes = {**self.state.changes, gpu_uuid: self.changes(gpu_uuid).model_copy(update=fields)}
        self.update(changes={uuid: entry for uuid, entry in changes.items() if entry != Changes()})

    def note_faults(self, **fields: Any) -> None:
        """A fault counts at once, even while a full disk keeps it from being stored."""
        self._update_anyway(faults=self.state.faults.model_copy(update=fields))

    def _update_anyway(self, **fields: Any) -> None:
        try:
            self.update(**fields)
        except (OSError, NodeError):
            self.state = self.state.model_copy(update=fields)
