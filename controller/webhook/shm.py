"""Warns at apply time of a /dev/shm that MPS will replace. The plugin warns on the pod too."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import anyio
from pydantic import ValidationError

from controller.webhook.review import Json
from dra_driver.api import containers, names, precedence, translation
from dra_driver.api.config import Reference, read_spec
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim, DeviceConfig
from dra_driver.api.pod import Pod, PodClaim
from dra_driver.api.settings import Settings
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


async def _read(
    client: Client, namespace: str, configs: Sequence[DeviceConfig]
) -> list[precedence.Config]:
    named: dict[Reference, Settings] = {}
    for reference in precedence.references(configs, ""):
        resource, key = resources.PARAMETERS[reference.kind], f"{namespace}/{reference.name}"
        found = await client.get(resource, key)
        named[reference] = read_spec(reference.kind, found and found.spec, "")
    return list(precedence.read(configs, "", named.__getitem__))


async def _mps_requests(client: Client, namespace: str, claim: Claim) -> AsyncIterator[str]:
    own = await _read(client, namespace, claim.spec.devices.config)
    for request in claim.spec.devices.requests:
        for name, exact in request.options():
            found = await client.get(resources.CLASSES, exact.device_class_name)
            defaults = await _read(client, namespace, found.spec.config if found else ())
            winners = precedence.winners([*defaults, *own], name)
            if winners.on(mig=exact.device_class_name == names.MIG_CLASS).strategy is Strategy.MPS:
                yield request.name


async def _warnings(client: Client, namespace: str, pod: Pod) -> AsyncIterator[str]:
    for entry in pod.spec.resource_claims[: containers.MAX_USERS]:
        if (claim := await _claim(client, namespace, pod, entry)) is None:
            continue
        async for request in _mps_requests(client, namespace, claim):
            for container in pod.spec.all_containers():
                used = {c.request for c in container.resources.claims if c.name == entry.name}
                if used & {"", request} and (
                    warning := containers.shm_warning(container, host_ipc=pod.spec.host_ipc)
                ):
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
