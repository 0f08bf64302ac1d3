"""Many mixed pod lifecycles, with processes killed along the way. `make soak` runs a long one."""

import contextlib
import os
import random
import signal
import time

import pytest

from tests.support import checker, hardware, make
from tests.support.cluster import Cluster, eventually
from tests.support.rest import ApiError

PODS = int(os.environ.get("SOAK_PODS", 200))
SEED = int(os.environ.get("SOAK_SEED", 1))
AT_ONCE = 30
STUCK_SECONDS = 120
SPECS = [
    *(
        None,
        make.mps(50),
        make.mps(20, "4Gi"),
        make.mps(memory="6Gi"),
        make.seats(3),
        make.seats(4, "Long"),
    ),
    *(
        make.mig("1g.10gb"),
        make.mig("3g.40gb"),
        make.mig("2g.20gb") | make.mps(50),
        make.cgpu("4Gi"),
        make.cgpu("2Gi", 30),
    ),
]


def memory_mib(cluster, process):
    return cluster.metric("process_resident_memory_bytes", process) / 2**20


class Soak:
    def __init__(self, cluster):
        self.cluster, self.chance = cluster, random.Random(SEED)
        self.made = self.kills = 0
        self.progress_at = time.monotonic()

    def step(self, limit):
        """Ends pods that run, and tops the rest up. Returns how many there are."""
        pods = self.cluster.list("pods")
        for pod in pods:
            if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]:
                self.cluster.delete(
                    "pods", pod["metadata"]["name"], grace=self.chance.choice([0, 1, 1, 1])
                )
                self.progress_at = time.monotonic()
        for _ in range(min(AT_ONCE - len(pods), limit - self.made)):
            templates = [
                f"t{n}"
                for n in self.chance.sample(range(len(SPECS)), self.chance.choice([1, 1, 1, 2]))
            ]
            self.cluster.create(
                make.pod(
                    f"p{time.time_ns()}",
                    templates,
                    containers=[make.container(t, [t]) for t in templates],
                )
            )
            self.made += 1
        return len(pods)

    def kill_something(self):
        names = [
            "controller",
            "apiserver",
            *(f"plugin-{node}" for node in self.cluster.sandbox.nodes),
        ]
        self.cluster.sandbox.send(names[self.kills % len(names)], signal.SIGKILL)
        self.kills += 1

    def run_to(self, limit, kill_every=None):
        """Ends only when every pod has run: one that fits and is stuck fails it."""
        while True:
            assert time.monotonic() - self.progress_at < STUCK_SECONDS, self.cluster.run(
                "kubectl", "describe", "pods", "-A"
            )
            with contextlib.suppress(ApiError, OSError):
                if not self.step(limit) and self.made == limit and not self.cluster.list("pods"):
                    return
            if kill_every and self.made // kill_every > self.kills:
                self.kill_something()
            time.sleep(0.1)


@pytest.mark.slow
def test_nothing_is_overbooked_stuck_or_left(tmp_path):
    options = {
        "nodes": 3,
        "gpus": "h100:2,l4:1",
        "cgpu_policy": 2,
        "settings": ["cgpu.mixStrategies=true"],
    }
    with Cluster.up(tmp_path, stand_in=True, **options) as cluster:
        cluster.namespace = cluster.new_namespace()
        cluster.create(
            *(make.template(f"t{n}", make.devices(spec)) for n, spec in enumerate(SPECS))
        )
        soak, processes = Soak(cluster), ("controller", "plugin-node-1")
        with checker.Watcher(cluster) as watcher:
            soak.run_to(PODS // 2, kill_every=max(18, PODS // 40))
            soak.run_to(PODS * 6 // 10)  # undisturbed from here on, so that a leak would show
            before = [eventually(lambda p=p: memory_mib(cluster, p)) for p in processes]
            soak.run_to(PODS)
            after = [memory_mib(cluster, p) for p in processes]
        print(
            f"\n{PODS} pods, {watcher.allocations} allocations, {soak.kills} kills; MiB of "
            f"{processes}: {before} to {after}"
        )
        assert (watcher.faults, watcher.allocations >= PODS, soak.kills >= 5) == ([], True, True)
        eventually(lambda: not cluster.list("resourceclaims"), 120)
        cluster.assert_clean()
        # Over the default 80 pods this sees only a gross leak. `make soak` sees a small one.
        assert all(late < early * 1.15 for early, late in zip(before, after, strict=True))


def test_the_checker_catches_a_planted_fault(api):
    (gpu,) = hardware.add_node(api, "a", "t4:1").gpus
    with checker.Watcher(api) as watcher:
        api.start("honest", make.mps(60))
        eventually(lambda: watcher.allocations)
        (honest,) = api.list("resourceclaims")
        api.create(make.claim("planted", make.devices()))
        api.run(
            "kubectl", "delete", "validatingadmissionpolicybinding", "gpu-dra-driver-one-allocator"
        )
        status = {"status": {"allocation": honest["status"]["allocation"]}}
        eventually(lambda: api.patch("resourceclaims", "planted/status", status))
        assert eventually(lambda: watcher.faults) == [
            f"{gpu.uuid}: memory or compute is overbooked"
        ]
