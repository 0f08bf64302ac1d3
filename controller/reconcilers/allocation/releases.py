"""Takes allocations back. A claim is never freed under a pod that is expected to use it."""

from controller.reconcilers.handle import Handle
from controller.scheduler.workload import PodClaims
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod


def is_unused(handle: Handle, claim: Claim) -> bool:
    """No scheduler has reserved it, and no pod that names it is bound."""
    pods = handle.watches.pods_by_claim[claim.key]
    return not claim.status.reserved_for and not any(pod.spec.node_name for pod in pods)


async def take_back(handle: Handle, claim: Claim) -> None:
    for pod in handle.watches.pods_by_claim[claim.key]:
        # The claim's pods must not take this for a refusal by kube-scheduler.
        if attempts := handle.attempts.get(pod):
            attempts.start_again(handle.clock.now())
    try:
        with handle.ledger.releasing(claim):
            await handle.writes.deallocate(claim)
    finally:
        handle.requeue_pods_of(claim)


async def release_own(handle: Handle, pod: Pod, claims: PodClaims) -> bool:
    """Frees those of a pod's claims that no other pod expects. Returns whether there were any."""
    released = False
    for claim, _ in claims.allocated:
        others = (p for p in handle.watches.pods_by_claim[claim.key] if p.key != pod.key)
        if is_unused(handle, claim) and not any(map(handle.attempts.expects, others)):
            await take_back(handle, claim)
            released = True
    return released
