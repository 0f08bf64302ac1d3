"""All that the plugin does differently depending on who chooses the devices."""

from collections.abc import Sequence

from anyio.abc import TaskGroup

from dra_driver.plugin import slices
from gpu_core.api.grant import Grant, read_grants
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod


class AllocatorMode:
    """Whoever chooses the devices: our controller here, or kube-scheduler in the subclass."""

    async def start(self, tasks: TaskGroup) -> None:
        """Returns once it knows enough for the first inventory to be published."""

    async def grants(self, claim: Claim, pods: Sequence[Pod]) -> tuple[Grant, ...]:
        """What the claim may use. Raises UnreadableGrantError, InputError and NodeError."""
        return read_grants(claim)

    def claims_changed(self) -> None:
        """A claim has been prepared or unprepared."""

    def annotate(self, inventory: Inventory, published: Inventory) -> Inventory:
        return inventory

    def layout(self, inventory: Inventory, gpus: Sequence[Gpu]) -> list[slices.Json]:
        return slices.every_device(inventory, gpus)
