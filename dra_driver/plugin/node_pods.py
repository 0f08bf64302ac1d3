"""The pods on this node, and which prepared claims and GPU processes are theirs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dra_driver.checkpoint import Checkpoint, PreparedClaim
from dra_driver.sharing import mps
from gpu_core.api.grant import Grant
from gpu_core.api.share import MigPlacement, Strategy
from gpu_core.client.events import Recorder
from gpu_core.client.informer import Store
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.files import read_or_none

_POD_IN_CGROUP = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


class Holding(NamedTuple):
    """A pod with one grant of one of its claims. It need not have a process on the GPU."""

    pod: Pod
    claim: PreparedClaim
    grant: Grant

    @property
    def daemon_key(self) -> str:
        return mps.daemon_key(self.claim.groups()[self.grant.group])


def by_pod(holdings: Iterable[Holding]) -> dict[str, list[Holding]]:
    found: dict[str, list[Holding]] = {}
    for holding in holdings:
        found.setdefault(holding.pod.metadata.uid, []).append(holding)
    return found


@dataclass(eq=False)
class NodePods:
    """Answers which pod holds a grant or owns a process, and sends pods their events."""

    pods: Store[Pod]
    _checkpoint: Checkpoint
    events: Recorder
    _proc_root: Path
    _remembered: Sequence[Pod] = field(init=False, default=())

    def remember(self, pods: Sequence[Pod]) -> None:
        """These pods' processes stay traceable after they have gone from the API."""
        self._remembered = pods

    def pods_of(self, claim_key: str) -> list[Pod]:
        """From the pods, since a claim that is reserved for a PodGroup does not list them."""
        pods = self.pods.items.values()
        return [pod for pod in pods if not pod.finished and claim_key in pod.used_claim_keys()]

    def holdings(self) -> Iterator[Holding]:
        claims = {claim.key: claim for claim in self._checkpoint.state.claims.values()}
        for pod in self.pods.items.values():
            if pod.finished:
                continue
            for key in pod.used_claim_keys():
                if claim := claims.get(key):
                    yield from (Holding(pod, claim, grant) for grant in claim.grants)

    def on_their_gpus(self) -> list[Holding]:
        """Without the pods that are suspended."""
        state = self._checkpoint.state
        return [held for held in self.holdings() if not state.is_suspended(held.pod.metadata.uid)]

    def mps_users(self) -> list[Holding]:
        return [held for held in self.holdings() if held.grant.share.strategy is Strategy.MPS]

    def warn_on(
        self, gpu_uuid: str, reason: str, message: str, instance: MigPlacement | None = None
    ) -> None:
        """Warns the pods on a GPU, or only those on one of its MIG instances."""
        for pod, _, grant in self.holdings():
            elsewhere = instance and grant.share.mig and not grant.share.mig.overlaps(instance)
            if grant.gpu_uuid == gpu_uuid and not elsewhere:
                self.events.warn(pod, reason, message)

    def pod_uid_of(self, pid: int) -> str | None:
        return self.pod_uid_in(read_or_none(self._proc_root / str(pid) / "cgroup") or "")

    def pod_uid_in(self, cgroups: str) -> str | None:
        """From the text of a process's cgroup file."""
        if found := _POD_IN_CGROUP.search(cgroups):
            return found[1].replace("_", "-")
        # Without a cgroup for each pod, only the container's id is in the path.
        for pod in (*self.pods.items.values(), *self._remembered):
            ids = [status.container_id.rpartition("/")[2] for status in pod.status.all_containers()]
            if any(container_id and container_id in cgroups for container_id in ids):
                return pod.metadata.uid
        return None

    def can_trace(self, pid: int) -> bool:
        return bool(read_or_none(self._proc_root / str(pid) / "cgroup"))

    def is_mps_server(self, pid: int) -> bool:
        return (read_or_none(self._proc_root / str(pid) / "comm") or "").startswith(
            "nvidia-cuda-mps"
        )
