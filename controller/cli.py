"""gpu-dra-controller: allocates GPU claims, and serves the admission webhook."""

import argparse
import contextlib
import gc
import json
import os
import socket
import sys
import time
import uuid
from pathlib import Path

import anyio

from controller import chart_hooks, chart_secrets
from controller.admission import server
from controller.admission.mirror import Mirror
from controller.leader import Leader, Timing
from controller.reconcilers import metrics
from controller.reconcilers.provisioning.placeholders import Installation
from controller.scheduler.state import Tuning
from controller.tenants.server import Tenants, tenant_routes
from gpu_core import names
from gpu_core.api import autoscaler
from gpu_core.client.client import connect
from gpu_core.client.errors import KubeError
from gpu_core.client.leader import Elector
from gpu_core.runtime import http, service
from gpu_core.runtime.clock import Clock

_CERTIFICATE_SECONDS = 1
_SYNC_SECONDS = 300
# The caches are millions of long-lived objects, which the default would rescan all the time.
# The first two multiply to the objects that one pause scans, of which 100,000 take about 0.05 s.
GC_THRESHOLDS = (20_000, 2, 500)


def _autoscaler(text: str) -> autoscaler.Autoscaler:
    try:
        return autoscaler.read(json.loads(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _parse_flags() -> argparse.Namespace:
    parser = service.parser(__doc__)
    add = parser.add_argument
    add(
        "command",
        nargs="?",
        choices=sorted(chart_hooks.HOOKS),
        help="run one of the chart's checks",
    )
    add("--kubeconfig", help="needed only outside a pod")
    add(
        "--namespace",
        default=os.environ.get("POD_NAMESPACE", "default"),
        help="where the Lease and the placeholders are",
    )
    add("--release", default="", help="what the names of the chart's objects begin with")
    add("--rollback-to", default="RELEASE REVISION", help="check-unused: what to tell of Helm")
    add("--identity", default=f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}", help="in the Lease")
    add("--lease-seconds", type=int, default=15, help="how long a silent leader keeps the Lease")
    add("--webhook-address", type=service.address, help="serve the webhook here")
    add("--tls-dir", type=Path, default="/tls", help="holds tls.crt and tls.key for the webhook")
    add("--certificate-secret", default="", help="keep a certificate there, and in --tls-dir")
    service.add_policy_flags(parser)
    add(
        "--release-after-seconds",
        type=float,
        default=Timing.release_after_seconds,
        help="free a pod's GPUs if it is not bound by then",
    )
    add(
        "--evict-after-seconds",
        type=float,
        default=Timing.evict_after_seconds,
        help="replace a pod whose claim fails to prepare for this long",
    )
    add(
        "--heal-after-seconds",
        type=service.seconds_or_never,
        default=Timing.heal_after_seconds,
        help="evict a pod that is on a dead GPU, or in others' memory, for this long; or never",
    )
    add("--preemption", type=service.boolean, default=True, help="false leaves only moves")
    add("--movable-by-default", type=service.boolean, default=False, help="for pods with an owner")
    add(
        "--rebalance-after-seconds",
        type=float,
        default=Tuning.rebalance_after_seconds,
        help="how long a pod runs before another borrower may take its room",
    )
    add(
        "--hold-after-seconds",
        type=float,
        default=Tuning.hold_after_seconds,
        help="how long a workload waits before GPUs are held for it",
    )
    add(
        "--reclaim-deadline-seconds",
        type=float,
        default=Tuning.reclaim_deadline_seconds,
        help="how long a workload within its team's guarantee waits at the most",
    )
    add(
        "--fair-share-half-life-hours",
        type=float,
        default=Tuning.fair_share_half_life_hours,
        help="after how long past borrowing counts half; 0 keeps none",
    )
    add(
        "--suspend-limit-seconds",
        type=float,
        default=Tuning.suspend_limit_seconds,
        help="how long a preempted pod stays suspended before it is evicted",
    )
    add(
        "--keep-cpu-for-gpus",
        type=service.boolean,
        default=False,
        help="taint the nodes that have GPUs to fill",
    )
    add(
        "--autoscaler",
        type=_autoscaler,
        default="{}",
        help="the chart's values of that name, as JSON",
    )
    add(
        "--placeholder-class",
        default=Installation.priority_class,
        help="the PriorityClass that placeholders have, and are deleted with",
    )
    return parser.parse_args()


async def _spare_the_collector(leader: Leader) -> None:
    """A term's first lists are millions of objects, and one full collection would scan them all."""
    gc.collect()  # what the last term has left
    gc.disable()
    try:
        await leader.serving.wait()
        gc.freeze()
        gc.enable()
        await anyio.sleep_forever()
    finally:
        gc.unfreeze()
        gc.enable()


async def _serve(flags: argparse.Namespace) -> None:
    policy = service.policy_from(flags)
    timing = Timing(
        flags.release_after_seconds, flags.evict_after_seconds, flags.heal_after_seconds
    )
    tuning = Tuning(
        flags.preemption,
        flags.movable_by_default,
        flags.rebalance_after_seconds,
        flags.hold_after_seconds,
        flags.autoscaler,
        flags.reclaim_deadline_seconds,
        flags.fair_share_half_life_hours,
        flags.suspend_limit_seconds,
        flags.keep_cpu_for_gpus,
    )
    installation = Installation(flags.namespace, flags.placeholder_class, flags.release)
    leader: tuple[Leader, float] | None = None

    def stalled() -> str | None:
        late = (
            leader
            and not leader[0].serving.is_set()
            and time.monotonic() - leader[1] > _SYNC_SECONDS
        )
        return "this replica leads, but its caches do not fill" if late else None

    async def scrape() -> bytes:
        return await leader[0].scrape() if leader else b""

    def tenants() -> Tenants | None:
        return leader[0].tenants if leader and leader[0].serving.is_set() else None

    async with contextlib.AsyncExitStack() as stack:
        # The lease has its own connection, so that a burst of work cannot delay its renewal.
        lease_client = await stack.enter_async_context(connect(names.CONTROLLER, flags.kubeconfig))
        elector = Elector(
            lease_client,
            f"{flags.namespace}/{names.CONTROLLER}",
            flags.identity,
            flags.lease_seconds,
        )
        client = await stack.enter_async_context(
            connect(names.CONTROLLER, flags.kubeconfig, before_write=elector.check)
        )

        async def lead() -> None:
            nonlocal leader
            leader = Leader(client, policy, timing, tuning, Clock(), installation), time.monotonic()
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(_spare_the_collector, leader[0])
                    await leader[0].run()
            finally:
                leader = None

        tasks = await stack.enter_async_context(anyio.create_task_group())
        # This connection is for what a replica writes whether or not it leads.
        replica_client = await stack.enter_async_context(
            connect(names.CONTROLLER, flags.kubeconfig)
        )
        if flags.release:
            secrets = chart_secrets.ChartSecrets(
                replica_client,
                flags.namespace,
                flags.release,
                flags.certificate_secret,
                flags.tls_dir,
            )
            await secrets.fill()
            tasks.start_soon(service.Ticker(secrets.keep, chart_secrets.CHECK_SECONDS).run)
        if flags.webhook_address:
            certificate = server.Certificate(flags.tls_dir)
            tasks.start_soon((mirror := Mirror(replica_client)).run)
            webhook = http.serving(
                server.application(policy, mirror),
                flags.webhook_address,
                certificate.context,
            )
            await stack.enter_async_context(webhook)
            tasks.start_soon(service.Ticker(certificate.reload, _CERTIFICATE_SECONDS).run)
        status = http.status_app(
            alive=stalled,
            ready=lambda: elector.problem,
            registry=metrics.REGISTRY,
            more_metrics=scrape,
            token_file=flags.metrics_token_file,
        )
        status.add_routes(tenant_routes(tenants))
        await stack.enter_async_context(http.serving(status, flags.http_address))
        await elector.run(lead)


def main() -> None:
    flags = _parse_flags()
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        if flags.command:
            sys.exit(anyio.run(chart_hooks.run, flags))
        service.run(lambda: _serve(flags), flags.log_level)
    except KubeError as error:
        sys.exit(f"{names.CONTROLLER}: {error}")
