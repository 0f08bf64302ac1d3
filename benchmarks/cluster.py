"""Against a real API server and kube-scheduler, with nodes that have no kubelet."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from benchmarks.rig import Json, Rig, control_plane, devices, mps, pod, resident_mib, template
from gpu_core.client import resources

_NODES = 1000
_BURST = 2000
_TEAMS = 50


async def _burst(rig: Rig, name: str, templates: Sequence[str | None]) -> float:
    """Pods a second."""
    pods = [pod(f"{name}-{n}", templates[n % len(templates)]) for n in range(_BURST)]
    rate = _BURST / await rig.bind(pods)
    await rig.until_quiet()
    return rate


async def throughput(kubernetes: str) -> AsyncIterator[str]:
    found: dict[str, dict[str, float]] = {}
    shapes = {f"shape-{n}": mps(10 + n % 20, f"{4096 + 32 * n}Mi") for n in range(200)}
    for allocator in ("controller", "scheduler"):
        async with control_plane(_NODES, allocator, kubernetes=kubernetes) as rig:
            for name, spec in {"share": mps(25, "8Gi"), **shapes}.items():
                await rig.add_template(name, devices(spec))
            rates = found[allocator] = {"one at a time": await rig.median_ms("alone", "share", 20)}
            yield f"{allocator}: one at a time, median {rates['one at a time']:.0f} ms"
            bursts: dict[str, Sequence[str | None]] = {"like": ["share"], "different": list(shapes)}
            if allocator == "controller":
                bursts["plain"] = [None]
            for name, templates in bursts.items():
                cpu = rig.cpu_seconds()
                rates[name] = await _burst(rig, name, templates)
                each_ms = 1000 * (rig.cpu_seconds() - cpu) / _BURST
                yield f"{allocator}: {name} pods, {rates[name]:.1f}/s; {each_ms:.1f} ms of ours each"
    ours, theirs = found.values()
    yield "; ".join(f"{name}: {ours[name] / theirs[name]:.2f} times" for name in theirs)
    yield f"like pods have {ours['like'] / ours['plain']:.0%} of the rate of those with no GPU"


def _in_team(item: Json, number: int) -> Json:
    return item | {"metadata": item["metadata"] | {"namespace": f"team-{number % _TEAMS}"}}


def _budget(number: int) -> Json:
    spec = {"namespaces": [f"team-{number}"], "guaranteed": {"memory": "600Gi"}}
    spec |= {"limit": {"memory": "100Ti"}}
    return {"kind": "GpuBudget", "metadata": {"name": f"team-{number}"}, "spec": spec}


async def with_budgets(kubernetes: str) -> AsyncIterator[str]:
    """Bursts in the order none, some, some, none, so that the filling cluster slows both alike."""
    async with control_plane(_NODES, kubernetes=kubernetes) as rig:
        client, rates = rig.client, {False: list[float](), True: list[float]()}
        for number in range(_TEAMS):
            await client.create(
                resources.NAMESPACES, {"kind": "Namespace", "metadata": {"name": f"team-{number}"}}
            )
            await client.create(
                resources.TEMPLATES, _in_team(template("share", devices(mps(25, "8Gi"))), number)
            )
        await asyncio.sleep(10)  # for the namespaces' service accounts
        await rig.bind([_in_team(pod(f"warm-{n}", "share"), n) for n in range(4 * _TEAMS)])
        for burst, has_budgets in enumerate((False, True, True, False)):
            stored, _ = await client.list(resources.BUDGETS)
            for item in () if has_budgets else stored:
                await client.delete(resources.BUDGETS, item)
            for number in range(_TEAMS) if has_budgets and not stored else ():
                await client.create(resources.BUDGETS, _budget(number))
            await asyncio.sleep(12)  # for their status
            await rig.until_quiet()
            cpu, pods = (
                rig.cpu_seconds(),
                [_in_team(pod(f"b{burst}-{n}", "share"), n) for n in range(_BURST)],
            )
            rates[has_budgets].append(rate := _BURST / await rig.bind(pods))
            each_ms = 1000 * (rig.cpu_seconds() - cpu) / _BURST
            yield f"{_TEAMS if has_budgets else 0} budgets: {rate:.1f} pods/s; {each_ms:.1f} ms of ours each"
        yield f"with budgets, {sum(rates[True]) / sum(rates[False]):.2f} times the rate with none"


async def full_cluster() -> AsyncIterator[str]:
    async with control_plane(_NODES) as rig:
        await rig.add_template("eight", devices({}, 8))
        await rig.bind([pod(f"holder-{number}", "eight") for number in range(_NODES)])
        await asyncio.sleep(10)
        idle = await rig.median_ms("idle", None)
        await rig.create([pod(f"waiting-{number}", "eight") for number in range(500)])
        while await rig.metric("gpu_dra_waiting_pods") < 500:
            await asyncio.sleep(2)
        await asyncio.sleep(10)
        decisions, freed = await rig.metric("gpu_dra_decision_seconds_count"), 0
        measuring = asyncio.create_task(rig.median_ms("busy", None))
        while not measuring.done():
            await rig.client.write(
                "DELETE", resources.PODS.path(f"default/holder-{freed}"), {"gracePeriodSeconds": 0}
            )
            freed += 1
            await asyncio.sleep(1)
        decisions, busy = (
            await rig.metric("gpu_dra_decision_seconds_count") - decisions,
            measuring.result(),
        )
        yield f"a CPU-only pod: {idle:.0f} ms idle, {busy:.0f} ms with 500 waiting ({busy / idle:.2f} times)"
        yield f"{decisions / freed:.1f} placement decisions for each claim freed"


async def memory() -> AsyncIterator[str]:
    async with control_plane(_NODES) as rig:
        await rig.add_template("share", devices(mps(25, "8Gi")))
        for batch in range(4):
            yield f"{2500 * batch} pods: {resident_mib(rig.controller_pid):.0f} MiB"
            await rig.bind([pod(f"p{batch}-{number}", "share") for number in range(2500)])
        yield f"10000 pods: {resident_mib(rig.controller_pid):.0f} MiB"
        await asyncio.sleep(45)
        before = await rig.request_counts()
        await asyncio.sleep(30)
        writes = (await rig.request_counts()).since(before).writes.total()
        yield f"{writes} API writes by anyone in 30 idle seconds, leases apart"


async def kept_apart() -> AsyncIterator[str]:
    for name in ("affinity", "spread"):
        where = {
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": {"app": name}},
        }
        rules: dict[str, Json] = {
            "affinity": {
                "affinity": {
                    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [where]}
                }
            },
            "spread": {
                "topologySpreadConstraints": [
                    where | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
                ]
            },
        }
        async with control_plane(200) as rig:
            await rig.add_template("share", devices(mps(25, "8Gi")))
            seconds = await rig.bind(
                [pod(f"{name}-{number}", "share", **rules[name]) for number in range(200)]
            )
            each = await rig.metric("gpu_dra_allocations_total") / 200
            yield f"{name}: 200 bound in {seconds:.1f} s, with {each:.2f} allocations for each pod"
