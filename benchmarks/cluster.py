"""Against a real API server and kube-scheduler, with nodes that have no kubelet."""

import asyncio
import statistics
from collections.abc import AsyncIterator

from benchmarks.rig import Json, Rig, control_plane, mps, pod, resident_mib
from dra_driver.kube import resources

_NODES = 1000


async def _median_ms(rig: Rig, name: str, template: str | None, count: int = 40) -> float:
    seconds = []
    for number in range(count):
        seconds.append(await rig.bind([pod(f"{name}-{number}", template)]))
        await asyncio.sleep(0.37)  # out of step with anything that happens each second
    return 1000 * statistics.median(seconds)


async def throughput() -> AsyncIterator[str]:
    found = {}
    for allocator in ("controller", "scheduler"):
        async with control_plane(_NODES, allocator) as rig:
            rig.add_template("share", mps(25, "8Gi"))
            alone = await _median_ms(rig, "alone", "share")
            rate = 2000 / await rig.bind(
                [pod(f"burst-{number}", "share") for number in range(2000)]
            )
        found[allocator] = (rate, alone)
        yield f"{allocator}: {rate:.1f} pods/s in a burst; one at a time, median {alone:.0f} ms"
    ours, theirs = found.values()
    yield (
        f"burst {ours[0] / theirs[0]:.2f} times the rate; one at a time {ours[1] / theirs[1]:.2f} "
        "times as long"
    )


async def full_cluster() -> AsyncIterator[str]:
    async with control_plane(_NODES) as rig:
        rig.add_template("eight", {}, 8)
        await rig.bind([pod(f"holder-{number}", "eight") for number in range(_NODES)])
        await asyncio.sleep(10)
        idle = await _median_ms(rig, "idle", None)
        await rig.create([pod(f"waiting-{number}", "eight") for number in range(500)])
        while await rig.metric("gpu_dra_waiting_pods") < 500:
            await asyncio.sleep(2)
        await asyncio.sleep(10)
        decisions, freed = await rig.metric("gpu_dra_decision_seconds_count"), 0
        measuring = asyncio.create_task(_median_ms(rig, "busy", None))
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


async def _writes(rig: Rig) -> float:
    lines = (await rig.client.transport.request("GET", "/metrics")).decode().splitlines()
    counts = (
        line
        for line in lines
        if line.startswith("apiserver_request_total") and 'resource="leases"' not in line
    )
    return sum(
        float(c.split()[-1])
        for c in counts
        if any(f'verb="{v}"' in c for v in ("POST", "PUT", "PATCH", "DELETE"))
    )


async def memory() -> AsyncIterator[str]:
    async with control_plane(_NODES) as rig:
        rig.add_template("share", mps(25, "8Gi"))
        for batch in range(4):
            yield f"{2500 * batch} pods: {resident_mib(rig.sandbox.pids()['controller']):.0f} MiB"
            await rig.bind([pod(f"p{batch}-{number}", "share") for number in range(2500)])
        yield f"10000 pods: {resident_mib(rig.sandbox.pids()['controller']):.0f} MiB"
        await asyncio.sleep(45)
        before = await _writes(rig)
        await asyncio.sleep(30)
        yield f"{await _writes(rig) - before:.0f} API writes by anyone in 30 idle seconds, leases apart"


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
            rig.add_template("share", mps(25, "8Gi"))
            seconds = await rig.bind(
                [pod(f"{name}-{number}", "share", **rules[name]) for number in range(200)]
            )
            each = await rig.metric("gpu_dra_allocations_total") / 200
            yield f"{name}: 200 bound in {seconds:.1f} s, with {each:.2f} allocations for each pod"
