"""All that admission does differently under `allocator: scheduler`. It does no I/O of its own."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from controller.admission import kueue, owners
from controller.admission.translation import annotations_of, templates, trees
from controller.admission.translation.context import Ask, Context, Json
from gpu_core import names
from gpu_core.api.config import Reference
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.k8s.model import InputError
from gpu_core.scheduler_mode import offer, requests

ReadSettings = Callable[[], Awaitable[Iterable[Settings]]]


@dataclass(frozen=True)
class Allocator:
    """What admission asks of whoever allocates, with the controller's own answers."""

    policy: Policy
    starts_pods = True
    """Whether the controller decides when a pod with our claims starts."""
    suspends = True

    def makes_claim_for(self, pod: Json) -> bool:
        """Whether the controller makes the claim for its annotation, so that it needs no template.

        No gate holds a pod that has a node. Kueue, which adds a gate of its own, reads the template.
        """
        gates = pod["spec"].get("schedulingGates") or ()
        is_queued = kueue.is_queued(pod) or any(gate != trees.GATE for gate in gates)
        return not pod["spec"].get("nodeName") and not is_queued

    async def needs_gate(self, read_settings: ReadSettings) -> bool:
        """Whether a pod with claims waits behind our gate, given a way to read its requests."""
        return True

    def trial_template(self, ask: Ask, context: Context, where: str) -> Json | None:
        """What to try on the server before a template is made, if anything. Raises InputError."""
        return None

    def capacity_patch(self, item: Json, where: str) -> list[Json]:
        """Patches or refuses a claim or a template that has capacity requests."""
        raise InputError(
            f"{where}: capacity.requests is not supported with allocator: controller; use "
            f"GpuClaimParameters, or give the pod the annotation {names.GPU}: 4Gi or the like"
        )

    def check_budget(self, where: str) -> None:
        """Raises InputError if GpuBudgets would not be kept to."""

    def check_topology(self, annotations: Mapping[str, Any], where: str) -> None:
        """Raises InputError if a gang would not be kept within a domain."""

    def check_gang(self, item: Json, old: Json | None, where: str) -> list[owners.Finding]:
        """For a pod or a workload with a gang's size. Raises InputError, and returns warnings."""
        return owners.check(item, old, where)

    def gate_holds(self, pod: Json) -> bool:
        """Whether this pod would get past its gang or its quota without the gate."""
        return names.GANG_SIZE in annotations_of(pod)


class _KubeScheduler(Allocator):
    starts_pods = False
    suspends = False

    def makes_claim_for(self, pod: Json) -> bool:
        return False

    async def needs_gate(self, read_settings: ReadSettings) -> bool:
        # Namespaces take turns for these, so that no two get the same idle GPU.
        shares = (s for s in await read_settings() if s.strategy is not Strategy.EXCLUSIVE)
        return "Namespace" in map(self.policy.scope_for, shares)

    def trial_template(self, ask: Ask, context: Context, where: str) -> Json:
        # As its claims will be rewritten. Only a try shows whether their capacity requests are kept.
        template, around = templates.template_for(ask), requests.ClaimContext(context.classes)
        claim = template["spec"]["spec"]
        claim["devices"] = requests.rewritten(
            claim["devices"], lambda found: context.parameters[found.name], where, around
        )
        return template

    def capacity_patch(self, item: Json, where: str) -> list[Json]:
        # A server with the gate off drops the requests silently, just after this step. The mark shows it.
        marked = {**annotations_of(item), names.ASKS_CAPACITY: "true"}
        return [{"op": "add", "path": "/metadata/annotations", "value": marked}]

    def check_budget(self, where: str) -> None:
        raise InputError(f"{where}: budgets need the chart value allocator: controller")

    def check_topology(self, annotations: Mapping[str, Any], where: str) -> None:
        for key in filter(annotations.__contains__, (names.TOPOLOGY, names.PREFERRED_TOPOLOGY)):
            raise InputError(
                f"{where}: annotation {key} needs the chart value allocator: controller, as "
                "kube-scheduler places each pod by itself; remove it, and use podAffinity"
            )

    def check_gang(self, item: Json, old: Json | None, where: str) -> list[owners.Finding]:
        text = (
            f"the annotation {names.GANG_SIZE} does nothing here, as it needs allocator: controller"
        )
        return [owners.Finding("NeedsController", text)]

    def gate_holds(self, pod: Json) -> bool:
        return names.TRANSLATED in annotations_of(pod)


def of(policy: Policy) -> Allocator:
    return _KubeScheduler(policy) if policy.allocator == "scheduler" else Allocator(policy)


def check_capacity_is_kept(item: Json, devices: Json, where: str) -> None:
    """Refuses an object that `capacity_patch` has marked, if its capacity requests have gone."""
    if names.ASKS_CAPACITY in annotations_of(item) and not requests.asks_capacity(devices):
        raise InputError(
            f"{where}: a share of a GPU needs the feature gate {offer.GATES['MPS']} for its "
            "capacity.requests, and that is off; turn it on, or install the driver with allocator: "
            "controller"
        )


def claim_patch(
    devices: Json, specs: Mapping[Reference, Any], around: requests.ClaimContext, where: str
) -> list[Json]:
    """Rewrites a new claim for kube-scheduler. Its spec is immutable, so this is the only chance."""

    def spec_of(reference: Reference) -> Any:
        if reference not in specs:
            raise InputError(
                f"{where}: {reference.kind} {reference.name} does not exist; with "
                "allocator: scheduler, create it before the claim or put its spec in place"
            )
        return specs[reference]

    changed = requests.rewritten(devices, spec_of, where, around)
    # Entry by entry, so that another driver's config is never written back.
    return [
        {"op": "replace", "path": f"/spec/devices/{field}/{index}", "value": entry}
        for field in ("requests", "config")
        for index, entry in enumerate(changed.get(field) or ())
        if entry != devices[field][index]
    ]
