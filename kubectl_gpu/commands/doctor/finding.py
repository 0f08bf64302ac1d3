"""What one of the doctor's checks has to say."""

from dataclasses import dataclass

from gpu_core.client.resources import Resource
from gpu_core.k8s.objects import Unparsed
from kubectl_gpu.session import Session, unless_forbidden


@dataclass(frozen=True)
class Finding:
    """A problem and its fix. Only a fatal one makes the command fail."""

    check: str
    problem: str
    fix: str
    node: str = ""
    fatal: bool = True


async def others_objects(
    session: Session, group: str, versions: str, plural: str
) -> list[Unparsed]:
    """Lists another project's kind. Empty if it is not installed, or the user may not list it."""
    served = [Resource(f"{group}/{version}", plural, Unparsed) for version in versions.split()]
    with unless_forbidden():
        if resource := await session.client.first_served(served):
            return await session.visible(resource)
    return []
