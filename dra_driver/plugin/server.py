"""The gRPC services that the kubelet calls. The only module that imports grpc."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import grpc
import structlog

from dra_driver.errors import NodeError
from dra_driver.plugin.prepare_retrier import PrepareRetrier
from dra_driver.plugin.preparer import cdi_ids
from dra_driver.plugin.stubs import (
    dra_pb2,
    dra_pb2_grpc,
    health_pb2,
    health_pb2_grpc,
    health_v1_pb2_grpc,
    registration_pb2,
    registration_pb2_grpc,
)
from gpu_core import names
from gpu_core.api import devices
from gpu_core.api.inventory import Inventory
from gpu_core.runtime.tasks import gather

log = structlog.get_logger()

_HEALTH_RESEND_SECONDS = 10


def plugin_folder(kubelet_root: Path) -> Path:
    return kubelet_root / "plugins" / names.DRIVER


@dataclass(eq=False)
class KubeletServices(
    registration_pb2_grpc.RegistrationServicer,
    dra_pb2_grpc.DRAPluginServicer,
    health_pb2_grpc.DRAResourceHealthServicer,
    health_v1_pb2_grpc.DRAResourceHealthServicer,
):
    """Answers the kubelet: registration, prepare and unprepare, and the devices' health."""

    _node_name: str
    _kubelet_root: Path
    _retrier: PrepareRetrier
    _inventory: Callable[[], Inventory]
    _on_registration: Callable[[], None]

    def __post_init__(self) -> None:
        self.endpoint = plugin_folder(self._kubelet_root) / "dra.sock"
        self.registration = self._kubelet_root / "plugins_registry" / f"{names.DRIVER}-reg.sock"
        self.registered = False

    async def GetInfo(self, request: Any, context: Any) -> registration_pb2.PluginInfo:
        return registration_pb2.PluginInfo(
            type="DRAPlugin",
            name=names.DRIVER,
            endpoint=str(self.endpoint),
            supported_versions=[
                "v1.DRAPlugin",
                "v1.DRAResourceHealth",
                "v1alpha1.DRAResourceHealth",
            ],
        )

    async def NotifyRegistrationStatus(
        self, request: registration_pb2.RegistrationStatus, context: Any
    ) -> registration_pb2.RegistrationStatusResponse:
        self.registered = request.plugin_registered
        log.info("kubelet registration", registered=self.registered, error=request.error)
        self._on_registration()
        return registration_pb2.RegistrationStatusResponse()

    async def NodePrepareResources(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: Any
    ) -> dra_pb2.NodePrepareResourcesResponse:
        answers = await gather(*map(self._prepare, request.claims))
        uids = (claim.uid for claim in request.claims)
        return dra_pb2.NodePrepareResourcesResponse(claims=dict(zip(uids, answers, strict=True)))

    async def _prepare(self, asked: dra_pb2.Claim) -> dra_pb2.NodePrepareResourceResponse:
        try:
            prepared = await self._retrier.prepare(asked.uid, f"{asked.namespace}/{asked.name}")
        except NodeError as error:
            return dra_pb2.NodePrepareResourceResponse(error=str(error))
        ids = cdi_ids(asked.uid, prepared.claim)
        return dra_pb2.NodePrepareResourceResponse(
            devices=[
                dra_pb2.Device(
                    request_names=[grant.request.partition("/")[0]],
                    pool_name=grant.node,
                    device_name=grant.device,
                    cdi_device_ids=ids[grant.group],
                    share_id=prepared.share_ids[grant.request, grant.device],
                )
                for grant in prepared.claim.grants
            ]
        )

    async def NodeUnprepareResources(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: Any
    ) -> dra_pb2.NodeUnprepareResourcesResponse:
        answers = await gather(*map(self._unprepare, request.claims))
        uids = (claim.uid for claim in request.claims)
        return dra_pb2.NodeUnprepareResourcesResponse(claims=dict(zip(uids, answers, strict=True)))

    async def _unprepare(self, asked: dra_pb2.Claim) -> dra_pb2.NodeUnprepareResourceResponse:
        try:
            await self._retrier.unprepare(asked.uid, f"{asked.namespace}/{asked.name}")
        except NodeError as error:
            return dra_pb2.NodeUnprepareResourceResponse(error=str(error))
        return dra_pb2.NodeUnprepareResourceResponse()

    async def NodeWatchResources(
        self, request: Any, context: Any
    ) -> AsyncIterator[health_pb2.NodeWatchResourcesResponse]:
        while True:
            inventory = self._inventory()
            yield self._health(inventory)
            for _ in range(_HEALTH_RESEND_SECONDS):
                await anyio.sleep(1)
                if self._inventory() != inventory:
                    break

    def _health(self, inventory: Inventory) -> health_pb2.NodeWatchResourcesResponse:
        return health_pb2.NodeWatchResourcesResponse(
            devices=[
                health_pb2.DeviceHealth(
                    device=health_pb2.DeviceIdentifier(
                        pool_name=self._node_name, device_name=devices.device_name(gpu, placement)
                    ),
                    health=health_pb2.UNHEALTHY if gpu.problem else health_pb2.HEALTHY,
                    last_updated_time=int(time.time()),
                    message=gpu.problem or "",
                )
                for gpu in inventory.gpus
                for placement in (None, *devices.placements(gpu))
            ]
        )


@contextlib.asynccontextmanager
async def serving(services: KubeletServices) -> AsyncIterator[None]:
    server = grpc.aio.server()
    registration_pb2_grpc.add_RegistrationServicer_to_server(services, server)
    dra_pb2_grpc.add_DRAPluginServicer_to_server(services, server)
    health_pb2_grpc.add_DRAResourceHealthServicer_to_server(services, server)
    health_v1_pb2_grpc.add_DRAResourceHealthServicer_to_server(services, server)
    for socket in (services.endpoint, services.registration):
        socket.parent.mkdir(parents=True, exist_ok=True)
        socket.unlink(missing_ok=True)
        server.add_insecure_port(f"unix:{socket}")
    await server.start()
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await server.stop(grace=0.5)
