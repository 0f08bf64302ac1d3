"""Warns at apply time of a /dev/shm that MPS will replace. The plugin warns on the pod too."""

import contextlib
from collections.abc import AsyncIterator

import anyio
from pydantic import ValidationError

from controller.placement import resolve
from controller.webhook.review import Json
from dra_driver.api import containers, names, translation
from dra_driver.api.config import Reference, read_config, read_spec
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim, DeviceClass
from dra_driver.api.pod import Pod, PodClaim
from dra_driver.api.share import Strategy
from dra_driver.kube import resources
from dra_driver.kube.client import Client
from dra_driver.kube.errors import KubeError

# A warning is not worth holding a request up for, however many claims it names.
_PATIENCE_SECONDS = 2


def _pod_of(item: Json) -> Pod:
    """A pod itself, or the one that a workload stamps out."""
    spec = item.get("spec") or {}
    spec = (spec.get("jobTemplate") or {}).get("spec") or spec
    return Pod.model_validate(spec.get("template") or item)


async def _claim(client: Client, namespace: str, pod: Pod, entry: PodClaim) -> Claim | None:
    if entry.resource_claim_name:
        return await client.get(resources.CLAIMS, f"{namespace}/{entry.resource_claim_name}")
    if amounts := translation.read_annotation(pod.metadata.annotations, "").get(entry.name):
        return Claim.model_validate(translation.template_for(amounts)["spec"])
    key = f"{namespace}/{entry.resource_claim_template_name}"
    template = await client.get(resources.WHOLE_TEMPLATES, key)
    return Claim.model_validate(template.spec) if template else None


async def _mps_requests(client: Client, namespace: str, claim: Claim) -> AsyncIterator[str]:
    for request in claim.spec.devices.requests:
        for name, exact in request.options():
            device_class = await client.get(resources.CLASSES, exact.device_class_name)
            for where, config in resolve.applying(claim, name, device_class or DeviceClass())[-1:]:
                settings = read_config(config.parameters_for(names.DRIVER) or {}, where)
                if isinstance(settings, Reference):
                    kind, key = settings.kind, f"{namespace}/{settings.name}"
                    found = await client.get(resources.PARAMETERS[kind], key)
                    settings = read_spec(kind, found and found.spec, where)
                if settings.strategy is Strategy.MPS:
                    yield request.name


async def _warnings(client: Client, namespace: str, pod: Pod) -> AsyncIterator[str]:
    for entry in pod.spec.resource_claims:
        if (claim := await _claim(client, namespace, pod, entry)) is None:
            continue
        async for request in _mps_requests(client, namespace, claim):
            for container in pod.spec.all_containers():
                used = {c.request for c in container.resources.claims if c.name == entry.name}
                warning = containers.shm_warning(container, host_ipc=pod.spec.host_ipc)
                if warning and used & {"", request}:
                    yield warning


async def warnings(client: Client, item: Json) -> list[str]:
    found: dict[str, None] = {}
    namespace = item["metadata"].get("namespace", "")
    with (
        anyio.move_on_after(_PATIENCE_SECONDS),
        contextlib.suppress(InputError, KubeError, ValidationError),
    ):
        async for warning in _warnings(client, namespace, _pod_of(item)):
            found[warning] = None
    return list(found)
