"""`doctor --bundle`: the objects and logs that a bug report needs, in one archive.

No Secret or ConfigMap is read. Tenants' pods and claims pass through our own models, which have
only the fields that the driver reads. All of it is then cleaned by `redaction`.
"""

import io
import json
import tarfile
from collections.abc import Awaitable, Collection, Sequence
from pathlib import Path
from typing import Any

from gpu_core import names
from gpu_core.api import pod_trimming
from gpu_core.client import resources
from gpu_core.client.errors import KubeError
from gpu_core.client.resources import PENDING_PODS, Resource, T
from gpu_core.k8s.objects import KubeObject
from gpu_core.k8s.pod import Pod
from kubectl_gpu.commands.doctor.redaction import Redactor
from kubectl_gpu.session import Session

_MAX_NODES = 20
_LOG_LIMITS = {"tailLines": "5000", "limitBytes": str(4 * 2**20)}
_NAME, _COMPONENT = "app.kubernetes.io/name", "app.kubernetes.io/component"


class Bundle:
    """Collects files. What cannot be read is named in `missing.txt`, and the rest goes on."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._redactor = Redactor()
        self._files: dict[str, str] = {}
        self.missing: list[str] = []

    def add(self, name: str, data: object) -> None:
        self._files[f"{name}.json"] = json.dumps(self._redactor.tree(data), indent=1)

    async def _list(self, resource: Resource[T], **scope: str) -> list[T]:
        try:
            return (await self._session.client.list(resource, **scope))[0]
        except KubeError as error:
            self.missing.append(f"{resource.plural}: {error}")
            return []

    def _add_items(self, name: str, items: Sequence[KubeObject]) -> None:
        self.add(name, [item.to_json() for item in items])

    async def _add_text(self, name: str, reading: Awaitable[bytes]) -> None:
        try:
            self._files[name] = (await reading).decode(errors="replace")
        except KubeError as error:
            self.missing.append(f"{name}: {error}")

    async def _add_logs(self, pod: Pod) -> None:
        request, path = self._session.client.transport.request, resources.PODS.path(pod.key, "log")
        for status in pod.status.all_containers():
            name = f"logs/{pod.metadata.name}/{status.name}"
            query = _LOG_LIMITS | {"container": status.name}
            await self._add_text(f"{name}.log", request("GET", path, query=query, accept="*/*"))
            if status.last_state.terminated:
                earlier = request("GET", path, query=query | {"previous": "true"}, accept="*/*")
                await self._add_text(f"{name}.previous.log", earlier)

    async def _add_driver(self, name: str, nodes: Sequence[str]) -> None:
        """Its workloads' arguments are the chart's values, which Helm itself keeps in a Secret."""
        for resource in (resources.DEPLOYMENTS, resources.DAEMON_SETS):
            self._add_items(
                f"driver-{resource.plural}", await self._list(resource, labels=f"{_NAME}={name}")
            )
        pods = await self._list(resources.PODS, labels=f"{_NAME}={name}")
        self._add_items("driver-pods", pods)
        if len(nodes) > _MAX_NODES:
            self.missing.append(f"the logs of {len(nodes) - _MAX_NODES} nodes: choose some with -l")
        for pod in pods:
            is_controller = pod.metadata.labels.get(_COMPONENT) == "controller"
            if is_controller or pod.spec.node_name in nodes[:_MAX_NODES]:
                await self._add_logs(pod)

    async def _app_name(self, classes: Sequence[KubeObject]) -> str:
        """The label of the driver's own objects, which the chart value nameOverride changes."""
        notes = next(
            (item.metadata.annotations for item in classes if item.key == names.GPU_CLASS), {}
        )
        namespace, _, name = notes.get(names.TENANT_SERVICE, "").partition("/")
        scope = {"namespace": namespace, "fields": f"metadata.name={name}"}
        services = await self._list(resources.SERVICES, **scope) if name else []
        return next((s.metadata.labels.get(_NAME, "") for s in services), "gpu-dra-driver")

    async def collect(self, troubled: Collection[str]) -> None:
        """The logs of the `troubled` nodes come first."""
        session = self._session
        await self._add_text("kubernetes.json", session.client.transport.request("GET", "/version"))
        gpu_nodes = await self._list(resources.GPU_NODES)
        with_gpus = {node.key for node in gpu_nodes} | set(troubled)
        nodes = await self._list(resources.NODES, labels=session.flags.selector or "")
        nodes = [node for node in nodes if node.key in with_gpus or not with_gpus]
        self._add_items("gpunodes", gpu_nodes)
        self._add_items("nodes", nodes)
        kinds: list[Resource[Any]] = [resources.CLAIMS, resources.BUDGETS, resources.STANDINGS]
        for resource in (*kinds, *resources.PARAMETERS.values()):
            self._add_items(resource.plural, await self._list(resource))
        slices = await self._list(resources.WHOLE_SLICES, fields=f"spec.driver={names.DRIVER}")
        self._add_items("resourceslices", slices)
        pending = await self._list(resources.PODS, fields=PENDING_PODS)
        self._add_items("waiting-pods", [pod for pod in pending if pod_trimming.is_ours(pod)])
        chosen = sorted((node.key for node in nodes), key=lambda name: name not in troubled)
        classes = await self._list(resources.CLASSES)
        self._add_items("deviceclasses", classes)
        await self._add_driver(await self._app_name(classes), chosen)

    def write(self, file: Path) -> None:
        files = self._files | {"missing.txt": "".join(f"{line}\n" for line in self.missing)}
        file.touch(0o600)
        file.chmod(0o600)
        with tarfile.open(file, "w:gz") as archive:
            for name, text in files.items():
                body, member = self._redactor.text(text).encode(), tarfile.TarInfo(f"bundle/{name}")
                member.size = len(body)
                archive.addfile(member, io.BytesIO(body))
