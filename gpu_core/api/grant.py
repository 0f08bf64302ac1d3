"""The controller's word on what a claim may use. It is all that the plugin trusts."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from gpu_core import booking, names
from gpu_core.api.mixed_claims import Additions
from gpu_core.api.share import Role, Share
from gpu_core.k8s import taints
from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import Claim

KIND = "GpuGrant"
VERSIONS = (1, 2, 3, 4)
# Releases up to 0.2.0 stored a preferred hard limit as nothing but these words in `enforcement`.
_OLD_MARK_OF_A_HARD_LIMIT = "hard memory limit per container"


class UnreadableGrantError(Exception):
    """The grant is of a newer format, or damaged. Its limits are never guessed at."""


def _version_for(share: Share) -> Literal[2, 3, 4]:
    if share.neighbours:
        return 4
    return 3 if share.scope == "Team" else 2


class Grant(Record):
    """One device of a claim, and the share of it that the claim may use."""

    # An unknown field may be a limit that this release would fail to apply.
    model_config = ConfigDict(extra="forbid")

    version: Literal[1, 2, 3, 4] = 1
    """3 adds scope Team, and 4 neighbours. A share is written in the oldest that can say it."""
    node: str
    request: str
    """As in the allocation result: `main` or `main/sub`."""
    device: str
    gpu_uuid: str = Field(alias="gpuUUID")
    group: str
    """Grants of one group share one MPS daemon or cGPU environment, in their listed order."""
    share: Share
    enforcement: str
    """For people to read. What is enforced follows from `share`."""

    @classmethod
    def of(
        cls, share: Share, *, node: str, request: str, device: str, gpu_uuid: str, group: str
    ) -> Self:
        return cls(
            version=_version_for(share),
            node=node,
            request=request,
            device=device,
            gpu_uuid=gpu_uuid,
            group=group,
            share=share,
            enforcement=booking.enforcement(share),
        )

    @model_validator(mode="before")
    @classmethod
    def _read_old_preference(cls, data: Any) -> Any:
        """For version 1, and for any grant that an old plugin has copied into its checkpoint."""
        is_stored = isinstance(data, dict) and isinstance(data.get("share"), dict)
        if is_stored and data.get("enforcement") == _OLD_MARK_OF_A_HARD_LIMIT:
            return data | {"share": {"hardLimit": "Preferred", **data["share"]}}
        return data

    def describe(self, index: int | None = None) -> str:
        """With its GPU's index, it begins as `kubectl gpu list` names that GPU."""
        device = self.device if index is None else f"{index} ({self.device})"
        return f"{self.node}/{device}: {booking.describe(self.share)}"


def _stored_grants(claim: Claim) -> list[dict[str, Any]]:
    """Only FromClass entries count: tenants write the FromClaim ones."""
    allocation = claim.status.allocation
    configs = [
        c for c in (allocation.devices.config if allocation else ()) if c.source == "FromClass"
    ]
    return [
        p
        for config in configs
        if (p := config.parameters_for(names.DRIVER)) and p.get("kind") == KIND
    ]


def assumed_grants(claim: Claim) -> tuple[Grant, ...]:
    """For a claim whose grants cannot be read: each device counts as its whole GPU."""
    return tuple(
        Grant.of(
            Share(claim.metadata.namespace, role=Role.ADMIN if result.admin_access else Role.USE),
            node=result.pool,
            request=result.request,
            device=result.device,
            gpu_uuid="",
            group=result.request,
        )
        for result in claim.results_of(names.DRIVER)
    )


def has_grants(claim: Claim) -> bool:
    return bool(_stored_grants(claim))


def read_grants(claim: Claim) -> tuple[Grant, ...]:
    grants = []
    for parameters in _stored_grants(claim):
        if parameters.get("version") not in VERSIONS:
            raise UnreadableGrantError(
                f"claim {claim.key} has a grant of version {parameters.get('version')!r}, and this "
                f"release reads up to {VERSIONS[-1]}; upgrade the driver, or recreate the pod"
            )
        body = {k: v for k, v in parameters.items() if k not in ("apiVersion", "kind")}
        try:
            grants.append(Grant.model_validate(body))
        except ValidationError as error:
            raise UnreadableGrantError(
                f"claim {claim.key} has a grant that this release cannot read "
                f"({error.errors()[0]['loc']}); upgrade the driver, or recreate the pod"
            ) from error
    return tuple(grants)


def allocation_for(
    claim: Claim, grants: Iterable[Grant], timestamp: str, more: Additions | None = None
) -> dict[str, Any]:
    """The `status.allocation` of a claim whose grants are all on one node."""
    requests = claim.options()
    results, configs, node = [], [], ""
    for grant in grants:
        node = grant.node
        result: dict[str, Any] = {
            "request": grant.request,
            "driver": names.DRIVER,
            "pool": node,
            "device": grant.device,
        }
        if grant.share.role is Role.ADMIN:
            result["adminAccess"] = True
        if tolerations := requests[grant.request].tolerations:
            result["tolerations"] = taints.for_result(tolerations)
        results.append(result)
        parameters = {"apiVersion": names.API_VERSION, "kind": KIND, **grant.to_json()}
        opaque = {"driver": names.DRIVER, "parameters": parameters}
        configs.append({"source": "FromClass", "requests": [grant.request], "opaque": opaque})
    if more:
        results += more.results
        configs += more.config
    # 1.36 recognises a claim's node only in exactly this shape.
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {
        "devices": {"results": results, "config": configs},
        "nodeSelector": {"nodeSelectorTerms": [on_node]},
        # From 1.36 kube-scheduler adds this if it is missing, which the API server then refuses
        # as a change to the allocation. The pod would never be bound.
        "allocationTimestamp": timestamp,
    }
