"""Many mixed pod lifecycles of three teams, some in gangs, with processes killed along the way.

`make soak` runs a long one.
"""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import pytest

from tests.support import checker, hardware, make
from tests.support.cluster import Cluster, eventually
from tests.support.rest import ApiError

PODS = int(os.environ.get("SOAK_PODS", 200))
SEED = int(os.environ.get("SOAK_SEED", 1))
AT_ONCE = 30
STUCK_SECONDS = 120
SPLIT_SECONDS = 90
"""A gang may be half bound for as long as a leader or the API server is down."""
LIMIT_GIB = 240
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
    def __init__(self, cluster, namespaces):
        self.cluster, self.namespaces, self.chance = cluster, namespaces, random.Random(SEED)
        self.made = self.kills = self.gangs = 0
        self.progress_at = time.monotonic()
        self._unsent = []
        self._split_since = {}

    def pods(self):
        return self.cluster.list("pods", "", "labelSelector=app")

    def _plan_a_workload(self):
        chance, app = self.chance, f"w{self.made}"
        size, namespace = chance.choice([1, 1, 1, 1, 2, 3]), chance.choice(self.namespaces)
        count = chance.choice([1, 1, 1, 2]) if size == 1 else 1
        templates = [f"t{n}" for n in chance.sample(range(len(SPECS)), count)]
        fields = {"containers": [make.container(t, [t]) for t in templates]}
        fields |= {"priorityClassName": "high"} if chance.random() < 0.2 else {}
        for member in range(size):
            labels = {"app": app, f"{make.GROUP}/gang": app}
            pod = make.pod(f"{app}-{member}", templates, labels=labels, **fields)
            self._unsent.append((make.annotated(pod, gang_size=str(size)), namespace))
        self.made += size
        self.gangs += size > 1

    def _send(self):
        """A gang's pods are all made in the end, whatever was down meanwhile."""
        while self._unsent:
            pod, namespace = self._unsent[0]
            try:
                self.cluster.create(pod, namespace=namespace)
            except ApiError as error:
                if "already exists" not in str(error):
                    raise
            del self._unsent[0]

    def _check_gangs(self, pods):
        now = time.monotonic()
        split = checker.split_gangs(pods, lambda pod: "nodeName" in pod["spec"])
        self._split_since = {gang: self._split_since.get(gang, now) for gang in split}
        assert [
            gang for gang, since in self._split_since.items() if now - since > SPLIT_SECONDS
        ] == []

    def step(self, limit):
        """Ends the workloads that run whole, and tops the rest up. Returns how many pods there are."""
        self._send()
        pods = self.pods()
        self._check_gangs(pods)
        unready = {
            p["metadata"]["labels"]["app"] for p in pods if p["status"]["phase"] == "Pending"
        }
        for meta in (pod["metadata"] for pod in pods):
            if meta["labels"]["app"] not in unready and "deletionTimestamp" not in meta:
                grace = self.chance.choice([0, 1, 1, 1])
                self.cluster.delete("pods", meta["name"], meta["namespace"], grace)
                self.progress_at = time.monotonic()
        while len(pods) + len(self._unsent) < AT_ONCE and self.made < limit:
            self._plan_a_workload()
        return len(pods) + len(self._unsent)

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
                if not self.step(limit) and self.made >= limit:
                    return
            if kill_every and self.made // kill_every > self.kills:
                self.kill_something()
            time.sleep(0.1)


@pytest.mark.nightly
def test_nothing_is_overbooked_stuck_or_left(tmp_path):
    options = {
        "nodes": 3,
        "gpus": "h100:2,l4:1",
        "cgpu_policy": 2,
        "settings": ["cgpu.mixStrategies=true", "scheduling.holdAfterSeconds=20"],
    }
    with Cluster.up(tmp_path, stand_in=True, **options) as cluster:
        secure, borrower, _ = namespaces = [cluster.new_namespace() for _ in range(3)]
        cluster.create(
            make.priority_class("high", 1000),
            make.budget("secure", [secure], f"{LIMIT_GIB}Gi", f"{LIMIT_GIB}Gi"),
            make.budget("borrower", [borrower], "80Gi", weight=2),
        )
        eventually(lambda: cluster.metric('gpu_dra_team_limit_bytes{team="secure"}'))
        for namespace in namespaces:
            templates = (make.template(f"t{n}", make.devices(spec)) for n, spec in enumerate(SPECS))
            cluster.create(*templates, namespace=namespace)
        soak, processes = Soak(cluster, namespaces), ("controller", "plugin-node-1")
        with checker.Watcher(cluster, {secure: LIMIT_GIB}) as watcher:
            soak.run_to(PODS // 2, kill_every=max(18, PODS // 40))
            soak.run_to(PODS * 6 // 10)  # undisturbed from here on, so that a leak would show
            before = [eventually(lambda p=p: memory_mib(cluster, p)) for p in processes]
            soak.run_to(PODS)
            after = [memory_mib(cluster, p) for p in processes]
        evictions = Counter(
            (event["metadata"]["namespace"] == secure, event["reason"])
            for event in cluster.list("events", "")
            if event["reason"] in ("Reclaimed", "Rebalanced", "Preempted")
        )
        # A team that never borrows loses pods only to its own priorities.
        assert (evictions[True, "Reclaimed"], evictions[True, "Rebalanced"]) == (0, 0)
        assert (0 < evictions.total() < PODS, soak.gangs > 5) == (True, True)
        print(
            f"\n{PODS} pods, {soak.gangs} gangs, {evictions.total()} evictions, "
            f"{watcher.allocations} allocations, {soak.kills} kills; MiB of "
            f"{processes}: {before} to {after}"
        )
        assert (watcher.faults, watcher.allocations >= PODS, soak.kills >= 5) == ([], True, True)
        eventually(lambda: not cluster.list("resourceclaims", ""), 120)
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
