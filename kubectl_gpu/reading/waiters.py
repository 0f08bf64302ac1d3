"""Reads the pods that wait, and only those other objects that their answers turn on."""

from collections.abc import Iterable, Mapping

from gpu_core.api import gangs
from gpu_core.api.budget import Standing
from gpu_core.client import resources
from gpu_core.client.informer import Store
from gpu_core.client.resources import PENDING_PODS, UNFINISHED_PODS
from gpu_core.k8s.objects import DeviceClass, KubeObject, Unparsed
from gpu_core.k8s.pod import Pod
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views import answers, standings, waiting
from kubectl_gpu.views.waiting import Around, Waiting


class _Reader:
    """Fills a `Waiting`. What the user may not read is left out."""

    def __init__(self, session: Session, classes: Mapping[str, DeviceClass]) -> None:
        self._session = session
        self._pods = Store[Pod]()
        self._namespaces: dict[str, KubeObject] = {}
        self._deployments: dict[str, Unparsed] = {}
        self._missing_claims: set[str] = set()
        around = Around(
            classes, self._namespaces, self._deployments, self._missing_claims.__contains__
        )
        self.waiting = Waiting(self._pods, around)

    def put(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            self._pods.put(pod)

    async def _read_pods(self, namespace: str, fields: str, labels: str = "") -> None:
        with unless_forbidden():
            scope = {"namespace": namespace, "fields": fields, "labels": labels}
            self.put((await self._session.client.list(resources.PODS, **scope))[0])

    async def _read_namespace(self, name: str) -> None:
        with unless_forbidden():
            if found := await self._session.client.get(resources.NAMESPACES, name):
                self._namespaces[name] = found

    async def _read_claims(self, namespace: str, pods: Iterable[Pod]) -> None:
        with unless_forbidden():
            claims, _ = await self._session.client.list(resources.CLAIM_NAMES, namespace=namespace)
            named = {key for pod in pods for key in pod.claim_keys().values() if key}
            self._missing_claims.update(named - {claim.key for claim in claims})

    async def _read_rollouts(self, namespace: str, keys: set[str | None]) -> None:
        for found in await self._session.visible(resources.DEPLOYMENTS, namespace):
            if found.key in keys:
                self._deployments[found.key] = found
                await self._read_pods(namespace, UNFINISHED_PODS, selector_of(found))

    async def read_around(self, namespace: str, pods: list[Pod]) -> None:
        found = [(pod, self.waiting.own_answer(pod)) for pod in pods]
        if any(answer.reason == answers.UNSEEN and gangs.key_of(pod) for pod, answer in found):
            await self._read_pods(namespace, PENDING_PODS)
        if any(answer.reason == answers.NOT_TRANSLATED for _, answer in found):
            await self._read_namespace(namespace)
        if any(answer.reason == answers.SCHEDULER for _, answer in found):
            await self._read_claims(namespace, pods)
        if keys := {waiting.deployment_key(p) for p, answer in found if answer.lacks_room} - {None}:
            await self._read_rollouts(namespace, keys)


def selector_of(workload: Unparsed) -> str:
    labels = (workload.spec.get("selector") or {}).get("matchLabels") or {}
    return ",".join(f"{key}={value}" for key, value in labels.items())


async def answering(session: Session, pods: Iterable[Pod]) -> Waiting:
    """What answers for these pods."""
    classes = {found.key: found for found in await session.visible(resources.CLASSES)}
    reader, by_namespace = _Reader(session, classes), dict[str, list[Pod]]()
    reader.put(pods)
    for pod in reader.waiting.pods():
        by_namespace.setdefault(pod.metadata.namespace, []).append(pod)
    for namespace, found in by_namespace.items():
        await reader.read_around(namespace, found)
    return reader.waiting


async def in_queue(
    session: Session, namespace: str, published: Mapping[str, Standing]
) -> Waiting | None:
    """For all that wait in a namespace, or with none in the cluster. None without the right to."""
    with unless_forbidden():
        pods, _ = await session.client.list(
            resources.PODS, namespace=namespace, fields=PENDING_PODS
        )
        # A suspended pod that waits is Running, like most pods of the cluster.
        for entry in standings.line_of(published):
            if entry.workload.suspended:
                pods += filter(None, [await session.client.get(resources.PODS, entry.pod_keys[0])])
        return await answering(session, pods)
    return None
