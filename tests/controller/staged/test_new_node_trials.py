"""A new node has helped only once pods have started and stayed there."""

import itertools

import pytest

from tests.support import make
from tests.support.staged_cloud import ZONE, StagedCloud, shape

PAUSES = [60, 240, 960, 3840]
UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "another plugin of the scheduler objects",
}


class Cloud(StagedCloud):
    """It notes when each node is bought, and does `harm` to one on which a pod has run for 20 s."""

    def __init__(self, life, **settings):
        super().__init__(life, shape("t4x1"), **settings)
        self.bought_at = []
        self.harm = None
        self.unbindable = ()
        self.only_app = None
        self._running_since = {}
        life.stage.lead()

    def _tick(self):
        super()._tick()
        life, now = self.life, self.stage.loop.time()
        self.bought_at += [now] * (len(self.bought) - len(self.bought_at))
        for app in self.unbindable:
            for key, pod in life.pods(app).items():
                if key not in life.unschedulable and not pod["spec"].get("schedulingGates"):
                    life.unschedulable.add(key)
                    self.api.patch("pods", key, {"status": {"conditions": [UNSCHEDULABLE]}})
        for key, pod in life.pods(self.only_app, running=True).items():
            if self.harm and now >= self._running_since.setdefault(key, now) + 20:
                self.harm(self, pod["spec"]["nodeName"])
                self.life.delete(key)

    def assert_pauses(self, batch, slack):
        """`slack` is how long it takes from buying a node to seeing it fail."""
        times = self.bought_at[batch - 1 :]
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        assert len(gaps) == len(PAUSES), self.bought_at
        for gap, pause in zip(gaps, PAUSES, strict=True):
            assert pause <= gap <= pause + slack, gaps


def withdraw_gpu(cloud, node):
    gpus = cloud.api.objects["gpunodes"][node]["status"]["gpus"]
    withdrawn = [gpu | {"problem": "it had Xid 79"} for gpu in gpus]
    cloud.api.patch("gpunodes", node, {"status": {"gpus": withdrawn}})


def stop_plugin(cloud, node):
    cloud.api.delete("resourceslices", node)


def take_away(cloud, node):
    for plural in ("nodes", "gpunodes", "resourceslices"):
        cloud.api.delete(plural, node)


def taint(cloud, node):
    taints = [{"key": "example.com/broken", "effect": "NoSchedule"}]
    cloud.api.patch("nodes", node, {"spec": {"taints": taints}})


@pytest.mark.parametrize(
    ("harm", "kind", "replicas", "cause"),
    [
        (withdraw_gpu, "karpenter", 1, "lost GPU 0 soon after it was first used"),
        (withdraw_gpu, "cluster-autoscaler", 4, "lost GPU 0 soon after it was first used"),
        (stop_plugin, "karpenter", 1, "stopped serving"),
        (take_away, "karpenter", 1, "was taken away"),
        (taint, "karpenter", 1, "it does not fit there"),
    ],
)
def test_nodes_that_fail_at_first_use_are_bought_ever_more_rarely(
    life, harm, kind, replicas, cause
):
    cloud = Cloud(life, kind=kind)
    cloud.harm, cloud.removal_seconds = harm, 600
    life.add("app", replicas=replicas)
    life.run(5800, tick=10)
    cloud.assert_pauses(replicas, slack=120)
    assert cause in life.condition("app")["message"]


@pytest.mark.parametrize(
    ("replicas", "recipe"), [(1, {}), (3, {}), (1, {"owned": False})], ids=["one", "three", "bare"]
)
def test_a_pod_that_is_never_bound_buys_nodes_ever_more_rarely(life, replicas, recipe):
    cloud = Cloud(life)
    cloud.unbindable, cloud.removal_seconds = ["app"], 60
    life.add("app", replicas=replicas, **recipe)
    life.run(7200, tick=10)
    cloud.assert_pauses(replicas, slack=450)
    assert "no pod started on the new node" in life.condition("app")["message"]


def test_a_gang_that_is_never_bound_buys_nodes_ever_more_rarely(life):
    cloud = Cloud(life)
    cloud.unbindable, cloud.removal_seconds = ["gang"], 60
    life.add("gang", replicas=2, notes={"gang-size": "2"})
    life.run(3600, tick=10)
    assert len(cloud.bought) == 2 * 4


@pytest.mark.parametrize("is_owned", [True, False], ids=["same owner", "same request"])
def test_a_pods_replacement_inherits_its_pauses(life, is_owned):
    cloud = Cloud(life)
    cloud.unbindable, cloud.removal_seconds = ["app"], 60
    for number in range(20):
        life.add("app", owned=is_owned, cpu=f"{1 + number * is_owned}m")
        life.run(180, tick=10)
        life.end(*life.pods("app"))
    assert len(cloud.bought) == 4


def test_once_a_pod_has_stayed_the_rest_come_at_once_and_pauses_start_anew(life):
    cloud = Cloud(life)
    cloud.harm = withdraw_gpu
    life.add("app", replicas=4)
    life.run(200, tick=5)
    assert len(cloud.bought) == 5
    cloud.harm = None
    life.run(400, tick=5)
    assert (life.running(), len(cloud.bought)) == ({"app": 1}, 6)
    assert "only one node is asked for at first" in life.condition("app")["message"]
    life.run(200, tick=5)
    assert (life.running(), len(set(cloud.bought_at[6:]))) == ({"app": 4}, 1)


def test_a_workload_that_breaks_gpus_keeps_nodes_from_no_other_team_nor_for_ever_from_its_own(life):
    cloud = Cloud(life)
    cloud.harm, cloud.only_app = withdraw_gpu, "poison"
    life.add("poison", nodeSelector={ZONE: "b"})
    life.run(200, tick=5)
    # At equal priority the two namespaces would take turns on the stranger's nodes.
    life.add("stranger", "elsewhere", replicas=3, nodeSelector={ZONE: "a"}, priority=1)
    life.add("colleague", replicas=3, spec=make.mps(60), nodeSelector={ZONE: "a"})
    life.run(50, tick=5)
    assert life.running() == {"stranger": 3}
    life.run(700, tick=10)
    assert life.running() == {"stranger": 3, "colleague": 3}


def test_a_workload_that_breaks_the_nodes_that_others_ask_for_buys_no_more_that_way(life):
    cloud = Cloud(life)
    cloud.harm, cloud.only_app = withdraw_gpu, "poison"
    life.add("poison", priority=10)
    life.run(100, tick=5)
    life.add("stranger", "elsewhere")
    life.run(3600, tick=10)
    # Four each, and one for the stranger's first pod, which is preempted before its node fails.
    assert (len(cloud.bought), cloud.bought_at[-1] < 2000) == (9, True)


def test_short_jobs_cause_no_pause(life):
    cloud = Cloud(life)
    for _ in range(4):
        life.add("job", replicas=2)
        life.run(40, tick=2)
        assert life.running() == {"job": 2}
        for key in life.pods():
            life.end(key)
        life.run(50, tick=2)
        assert cloud.nodes() == {}


def test_a_pod_that_ends_before_it_is_seen_running_causes_no_pause(life, monkeypatch):
    def run_for_a_moment(key, pod):
        if life.allocation(pod) and not pod["spec"].get("schedulingGates"):
            life.stage.bind(pod["metadata"]["name"], pod["metadata"]["namespace"])
            life.stage.run(1)
            life.finish(key)

    cloud = Cloud(life)
    monkeypatch.setattr(life, "start", run_for_a_moment)
    for number in range(4):
        life.add(f"check-{number}", owned=False)
        life.run(90, tick=2)
        assert (len(cloud.bought), cloud.nodes()) == (number + 1, {})


def test_a_gpu_that_fails_after_long_use_causes_no_pause(life):
    cloud = Cloud(life)
    life.add("app")
    life.run(400, tick=10)
    withdraw_gpu(cloud, "new-0")
    life.delete(*life.pods())
    life.run(40, tick=2)
    assert (life.running(), len(cloud.bought)) == ({"app": 1}, 2)
