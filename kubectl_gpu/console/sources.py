"""The objects that the console follows, as far as the user's rights go."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_core import names
from gpu_core.api import pod_trimming
from gpu_core.api.foreign import known_names
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.informer import Informer, Store
from gpu_core.client.resources import UNFINISHED_PODS, Resource, T
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Metadata, Unparsed
from gpu_core.k8s.pod import Pod
from kubectl_gpu.session import NOT_INSTALLED, Session, unless_forbidden


class Readable(NamedTuple):
    """The version of a kind that is served, and the one namespace in which it may be listed, if any."""

    resource: Resource[Any]
    namespace: str


@dataclass(frozen=True)
class Rights:
    """What the user may list."""

    tenant_of: str
    """The one namespace of a user who may not see the whole cluster, as in `kubectl gpu list`."""
    readable: dict[str, Readable]
    """By plural."""


async def _readable(
    client: Client, versions: Sequence[Resource[Any]], namespaces: Sequence[str] = ("",)
) -> Readable | None:
    for namespace in namespaces:
        with unless_forbidden():
            served = await client.first_served(versions, namespace)
            if served is None and versions[0] is resources.GPU_NODES:
                raise InputError(NOT_INSTALLED)
            return Readable(served, namespace) if served else None
    return None


async def rights_of(session: Session) -> Rights:
    client, own = session.client, session.namespace
    gpu_nodes = await _readable(client, [resources.GPU_NODES])
    claims = await _readable(client, [resources.CLAIMS], ("", own) if gpu_nodes else (own,))
    if claims is None:
        raise InputError(f"you may not list ResourceClaims in {own}; choose a namespace with -n")
    tenant_of = claims.namespace
    found = [
        claims,
        await _readable(client, [resources.PODS], (tenant_of,)),
        await _readable(client, [resources.STANDINGS], ("", own)),
        await _readable(client, [resources.DEPLOYMENTS], (tenant_of,)),
        await _readable(client, [resources.CLASSES]),
        await _readable(client, [resources.BUDGETS]),
    ]
    if found[-1]:
        found.append(await _readable(client, [resources.NAMESPACES]))
    if not tenant_of:
        nodes = await _readable(client, [resources.NODES])
        if session.flags.selector and not nodes:
            raise InputError("-l needs the right to list nodes; leave it out")
        found += [gpu_nodes, nodes, await _readable(client, resources.TAINT_RULES)]
        found.append(await _readable(client, [resources.SLICE_NAMES]))
    return Rights(tenant_of, {entry.resource.plural: entry for entry in found if entry})


def _trimmed(pod: Pod) -> Pod:
    """Of a pod with no GPU, only what the watch itself needs is kept."""
    is_ours = pod_trimming.is_ours(pod)
    # Why a pod waits can turn on other projects' annotations.
    if not pod.spec.node_name and (is_ours or known_names.asking(pod.metadata.annotations)):
        return pod
    if is_ours:
        return pod_trimming.trim(pod)
    kept = pod.metadata.model_dump(include={"name", "namespace", "uid", "resource_version"})
    return Pod(metadata=Metadata(**kept))


def _without_template(deployment: Unparsed) -> Unparsed:
    spec = {name: value for name, value in deployment.spec.items() if name != "template"}
    metadata = deployment.metadata.model_copy(update={"annotations": {}})
    return deployment.model_copy(update={"metadata": metadata, "spec": spec})


class Sources:
    """A store for each kind that the console follows. That of a kind the user may not list stays empty."""

    def __init__(self, client: Client, rights: Rights, node_labels: str) -> None:
        self.rights = rights
        self.selects_nodes = bool(node_labels) and not rights.tenant_of
        self.informers: list[Informer[Any]] = []
        self._client = client
        self.gpu_nodes = self._store(resources.GPU_NODES)
        self.claims = self._store(resources.CLAIMS)
        self.pods = self._store(resources.PODS, fields=UNFINISHED_PODS, trim=_trimmed)
        self.nodes = self._store(resources.NODES, labels=node_labels)
        self.budgets = self._store(resources.BUDGETS)
        self.namespaces = self._store(resources.NAMESPACES)
        self.standings = self._store(resources.STANDINGS)
        self.taint_rules = self._store(resources.TAINT_RULES[0])
        self.classes = self._store(resources.CLASSES)
        self.slices = self._store(resources.SLICE_NAMES, fields=f"spec.driver={names.DRIVER}")
        self.deployments = self._store(resources.DEPLOYMENTS, trim=_without_template)

    def _store(self, resource: Resource[T], **options: Any) -> Store[T]:
        if resource.plural not in self.rights.readable:
            return Store()
        served, namespace = self.rights.readable[resource.plural]
        self.informers.append(Informer(self._client, served, namespace=namespace, **options))
        return self.informers[-1]

    async def read_own_namespace(self) -> None:
        """A tenant may get it, and may not watch it."""
        with unless_forbidden():
            if found := await self._client.get(resources.NAMESPACES, self.rights.tenant_of):
                self.namespaces.put(found)

    def gaps(self) -> list[str]:
        """What the pages leave out for lack of a right."""
        needs = {"pods": "Holds and the details of pods", "gpustandings": "Places in the queue"}
        if not self.rights.tenant_of:
            needs["nodes"] = "Drained nodes"
        return [
            f"{what} are not shown, as you may not list {plural}."
            for plural, what in needs.items()
            if plural not in self.rights.readable
        ]
