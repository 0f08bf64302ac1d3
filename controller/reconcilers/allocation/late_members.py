"""Reads a gang's owner, to learn which members it will make only once the first have started."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterator

import anyio
import structlog

from controller.engine import LiveEngine
from controller.reconcilers.allocation.foretelling import Foreteller
from controller.scheduler import awaited, kept_room
from controller.scheduler.workload import Awaited, NodeHistory, Workload
from gpu_core.api import gangs, stages
from gpu_core.api.policy import Policy
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.api.stages import LatePods
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError, RefusedError
from gpu_core.client.resources import Resource, T
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import KubeObject, Metadata
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

_FRESH_SECONDS = 30
_MAX_READINGS = 64
_MAX_SEATS = 64
# Only the label `gang` gives a gang more than one.
_MAX_OWNERS = 4
_RESTORE_SECONDS = 2


class _Reading:
    """What one gang's owner has said. The gang's pods share it, so that each thing is read once."""

    def __init__(self, client: Client, foreteller: Foreteller, at: float) -> None:
        self._client = client
        self._foreteller = foreteller
        self.at = at
        self._lock = anyio.Lock()
        self._owners: dict[tuple[str, str], KubeObject | None] = {}
        self._models: dict[int, Workload | InputError | None] = {}
        """By the identity of a template in one of the owners."""
        self._shared: dict[tuple[str, int], Awaited] = {}

    async def _owner(self, resource: Resource[T], meta: Metadata, label: str) -> T | None:
        """None also where we may not read it, as under a role from an older chart."""
        name = meta.labels[label]
        if name and (resource.plural, name) not in self._owners and len(self._owners) < _MAX_OWNERS:
            found = None
            with contextlib.suppress(RefusedError):
                found = await self._client.get(resource, f"{meta.namespace}/{name}")
            self._owners[resource.plural, name] = found
        known = self._owners.get((resource.plural, name))
        return known if isinstance(known, resource.model) else None

    async def _late_pods(self, meta: Metadata, size: int) -> Iterator[LatePods]:
        if stages.LWS_NAME in meta.labels:
            groups = await self._owner(resources.LEADER_WORKER_SETS, meta, stages.LWS_NAME)
            return stages.late_workers(meta, groups, size)
        jobs = await self._owner(resources.JOB_SETS, meta, gangs.JOBSET_NAME)
        return stages.late_job_pods(meta, jobs, size)

    async def _model(self, late: LatePods, first: Workload) -> Workload | None:
        if late.template is None:
            return first
        if (key := id(late.template)) not in self._models:
            try:
                self._models[key] = await self._foreteller.workload_of(
                    late.template, late.name, first
                )
            except InputError as error:
                self._models[key] = error
        if isinstance(model := self._models[key], InputError):
            raise model.with_traceback(None)
        return model

    async def awaited_by(self, first: Workload, pod: Pod, size: int) -> tuple[Awaited, ...]:
        async with self._lock:
            each = list(itertools.islice(await self._late_pods(pod.metadata, size), _MAX_SEATS + 1))
            if len(each) > _MAX_SEATS:
                text = (
                    f"pod {pod.key}: over {_MAX_SEATS} groups of its gang's pods are made after it"
                )
                raise ReasonError(
                    Reason.TOO_COSTLY, f"{text}; split the gang, or make them at once"
                )
            found = []
            for late in each:
                if late.pods > 0 and (model := await self._model(late, first)):
                    new = awaited.like(model, late)
                    found.append(self._shared.setdefault((new.seat, new.pods), new))
            return tuple(found)


class LateMembers:
    """Gives a gang's first pods the awaited members that have to fit beside them."""

    def __init__(self, client: Client, engine: LiveEngine, policy: Policy) -> None:
        self._client = client
        self._cache = engine.cache
        self._foreteller = Foreteller(client, engine.cache, policy)
        self._pacer = Pacer(engine.cache.clock.cpu)
        self._readings: OrderedDict[str, _Reading] = OrderedDict()

    async def awaited_by(self, first: Workload) -> tuple[Awaited, ...]:
        """Raises InputError if those could never start, since then neither should this one."""
        if not (first.pod and first.membership and stages.is_of_a_set(first.pod.metadata)):
            return ()
        if stages.LWS_NAME in first.labels and first.seat:
            return ()  # nobody comes after a worker
        reading = self._reading_of(first.membership.gang)
        return await reading.awaited_by(first, first.pod, first.membership.size)

    def _reading_of(self, gang: str) -> _Reading:
        now, readings = self._cache.clock.now(), self._readings
        while readings and next(iter(readings.values())).at + _FRESH_SECONDS <= now:
            readings.popitem(last=False)
        if gang not in readings:
            if len(readings) >= _MAX_READINGS:
                readings.popitem(last=False)
            readings[gang] = _Reading(self._client, self._foreteller, now)
        return readings[gang]

    async def restore(self) -> None:
        """Keeps room again for the gangs that an earlier leader started, and that still lack pods."""
        earliest = self._cache.clock.seconds() - awaited.KEEP_SECONDS
        started = self._cache.gangs.started_in_part(earliest)
        reservations, with_room = self._cache.state.reservations, dict[str | None, list[Pod]]()
        for pod in (place.pod for found in reservations.all() for place in found.places):
            if pod:
                with_room.setdefault(gangs.key_of(pod), []).append(pod)
        # Those against starvation may lie on top of that room, as they do on running pods.
        starving = list(reservations.starving.values()) if started else []
        for reservation in starving:
            reservations.release(reservation.owner)
        with anyio.move_on_after(_RESTORE_SECONDS):
            for gang, since in started:
                try:
                    await self._restore(gang, since, with_room.get(gang, []))
                except (InputError, KubeError) as error:
                    log.warning("no room is kept for a gang", gang=gang, error=str(error))
        for reservation in starving:
            reservations.put(reservation)

    async def _restore(self, gang: str, since: float, with_room: list[Pod]) -> None:
        """`with_room` are its pods that wait, and have reservations of their own."""
        cache, late, running = self._cache, list[Awaited](), self._cache.gangs.running(gang)
        if not running or (lacking := await cache.gangs.lacking(gang, running[0])) <= 0:
            return
        seats = [stages.seat_of(pod.metadata) for pod in running]
        for pod in dict(zip(seats, running, strict=True)).values():
            claims, membership = await cache.resolver.claims_of(pod), cache.gangs.membership(pod)
            if claims and membership:
                first = await cache.resolver.workload_of(pod, claims, NodeHistory(), membership)
                late += await self.awaited_by(first)
        # A pod that has its GPUs asks for none, and so is no model for others.
        late = [found for found in late if found.model.demand.requests]
        seats += [stages.seat_of(pod.metadata) for pod in with_room]
        if missing := awaited.still_missing(late, seats, lacking - len(with_room)):
            workloads = awaited.workloads_of(missing)
            await self._pacer.run(kept_room.find_again(cache.state, workloads, since))
