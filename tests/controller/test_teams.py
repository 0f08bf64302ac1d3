"""The ways in which other systems' quotas have failed, on a real API server and scheduler."""

import json
import re
import time

import pytest

from tests.support import checker, hardware, make
from tests.support.cluster import ROOT, eventually
from tests.support.hardware import add_node
from tests.support.kubelets import Kubelets
from tests.support.rest import ApiError

pytestmark = [pytest.mark.minutes(2), pytest.mark.slow]
T4_GIB = 15


def waiting_pods(api, budget):
    return api.budget_status(budget).get("waitingPods", 0)


class Teams:
    """Budgets are in T4s unless they are text."""

    def __init__(self, api, kubelets):
        self.api, self.running = api, kubelets.running
        self._evicted_before = api.metric("gpu_dra_evictions_total")

    def set_controller(self, *settings):
        """The new process counts its evictions from 0."""
        self.api.set_controller(*settings)
        self._evicted_before = 0

    def team(self, name, guaranteed=None, limit=None, **spec):
        namespace = self.api.new_namespace()
        amounts = [f"{n * T4_GIB}Gi" if isinstance(n, int) else n for n in (guaranteed, limit)]
        self.api.add_for_test(make.budget(name, [namespace], *amounts, **spec))
        eventually(lambda: self.api.metric(f'gpu_dra_team_budget_valid{{team="{name}"}}'))
        return namespace

    def deploy(
        self, namespace, name, replicas=1, spec=None, count=1, kind=make.deployment, **fields
    ):
        template = make.template(name, make.devices(spec, count=count))
        self.api.create(
            template, kind(name, replicas, templates=[name], **fields), namespace=namespace
        )

    def evicted(self):
        return self.api.metric("gpu_dra_evictions_total") - self._evicted_before

    def pods(self, namespace, app):
        return self.api.list("pods", namespace, f"labelSelector=app={app}")

    def reach(self, evicted=0, **running):
        def check():
            assert (self.running(), self.evicted()) == (running, evicted)
            return True

        eventually(check)

    def waiting(self, namespace, app, reason):
        """The message of one of the app's pods that waits."""

        def check():
            pending = (p for p in self.pods(namespace, app) if p["status"]["phase"] == "Pending")
            found = [self.api.condition(pod["metadata"]["name"], namespace) for pod in pending]
            assert reason in [condition.get("reason") for condition in found], found
            return next(c["message"] for c in found if c.get("reason") == reason)

        return eventually(check)

    def holding(self, namespace):
        return sum(
            "allocation" in claim["status"] for claim in self.api.list("resourceclaims", namespace)
        )


@pytest.fixture
def teams(api):
    with Kubelets(api) as kubelets:
        yield Teams(api, kubelets)


def test_shares_that_add_up_to_the_limit_all_run_and_one_more_waits(api, teams):
    add_node(api, "n", "l4:1")
    a = teams.team("a", limit={"gpus": {"nvidia-l4": 0.3}})
    teams.deploy(a, "ten", 1, make.mps(10))
    teams.deploy(a, "twenty", 1, make.mps(20))
    teams.reach(ten=1, twenty=1)
    teams.deploy(a, "one", 1, make.mps(1))
    assert "limit.gpus.nvidia-l4: needs 0.01; 0.3 of 0.3" in teams.waiting(a, "one", "BudgetLimit")


def test_a_burst_of_every_strategy_never_passes_the_limit(api, teams):
    add_node(
        api,
        "n",
        "h100:7",
        found=hardware.inventory(
            "h100:7", "n", cgpu_policy=2, cgpu={"version": "1", "mixStrategies": True}
        ),
    )
    a = teams.team("a", limit="200Gi")
    specs = [None, make.mps(25), make.seats(8), make.mig("1g.10gb"), make.cgpu("4Gi", 30)]
    with checker.Watcher(api, {a: 200}) as watcher:
        for number, spec in enumerate(specs):
            api.create(make.template(f"t{number}", make.devices(spec)), namespace=a)
        api.create(*(make.pod(f"p{n}", [f"t{n % 5}"]) for n in range(50)), namespace=a)
        eventually(lambda: len(teams.running()) + waiting_pods(api, "a") == 50)
    assert (watcher.faults, watcher.allocations >= 5) == ([], True)
    assert 190 < api.metric('gpu_dra_team_used_bytes{team="a"}') / 2**30 <= 200


def test_a_guarantee_is_reclaimed_with_one_eviction(api, teams):
    add_node(api, "n", "t4:5")
    a, b = teams.team("a", 4), teams.team("b", 1)
    teams.deploy(a, "lent", 5)
    teams.reach(lent=5)
    teams.deploy(b, "own")
    teams.reach(evicted=1, lent=4, own=1)
    teams.waiting(a, "lent", "NoRoom")

    def told(namespace, reason):
        return eventually(
            lambda: [e["message"] for e in api.list("events", namespace) if e["reason"] == reason]
        )

    assert told(a, "Reclaimed") == [
        "its team is borrowing, and another team is taking back what it is guaranteed"
    ]
    assert "1 from teams that borrow" in told(b, "MadeRoom")[0]


def test_the_victims_replacement_does_not_take_the_room_again(api, teams):
    add_node(api, "n", "t4:5")
    a, b = teams.team("a", 1), teams.team("b", 4)
    teams.deploy(a, "lent", count=4)
    teams.reach(lent=1)
    teams.deploy(b, "own", count=4)
    teams.reach(evicted=1, own=1)
    teams.waiting(a, "lent", "NoRoom")
    assert teams.evicted() == 1


def test_the_rules_hold_for_victims_of_two_teams_together(api, teams):
    add_node(api, "n", "t4:4")
    api.add_for_test(make.priority_class("high", 1000))
    a, b = teams.team("a", 3), teams.team("b", 1)
    teams.deploy(a, "low")
    teams.deploy(b, "lent", 3)
    teams.reach(low=1, lent=3)
    teams.deploy(a, "high", count=3, priorityClassName="high")
    teams.reach(evicted=3, high=1, lent=1)
    teams.waiting(a, "low", "NoRoom")
    teams.waiting(b, "lent", "NoRoom")
    assert teams.evicted() == 3


def test_one_of_eleven_small_borrowers_is_enough(api, teams):
    add_node(api, "n", "h100:1")
    a, b = teams.team("a"), teams.team("b", "8Gi")
    share = make.mps(9, scope="Cluster")
    teams.deploy(a, "lent", 11, share)
    teams.reach(lent=11)
    teams.deploy(b, "own", 1, share)
    teams.reach(evicted=1, lent=10, own=1)


def test_nobody_is_evicted_for_a_gang_that_still_could_not_start(api, teams):
    add_node(api, "n", "t4:4")
    a, b = teams.team("a", 1), teams.team("b", 4)
    teams.deploy(a, "lent", 4)
    teams.reach(lent=4)
    teams.deploy(b, "gang", 4, kind=make.job, gang_size=4)
    assert "its gang needs 4 pods at once" in teams.waiting(b, "gang", "NoRoom")
    eventually(lambda: api.metric('gpu_dra_team_guarantee_met{team="b"}') == 0)
    assert (teams.evicted(), teams.holding(b)) == (0, 0)
    api.patch("gpubudgets", "a", {"spec": {"guaranteed": None}})
    teams.reach(evicted=4, gang=4)


def test_a_disruption_budget_is_kept_and_other_victims_are_found(api, teams):
    add_node(api, "n", "t4:4")
    api.add_for_test(make.priority_class("high", 1000))
    a, b = teams.team("a"), teams.team("b", 4)
    budget = make.disruption_budget("web", "web")
    api.create(budget | {"spec": budget["spec"] | {"minAvailable": 2}}, namespace=a)
    teams.deploy(a, "web", 3)
    teams.deploy(a, "other", priorityClassName="high")
    teams.reach(web=3, other=1)
    eventually(
        lambda: api.get("poddisruptionbudgets", "web", a)["status"]["disruptionsAllowed"] == 1
    )
    teams.deploy(b, "three", count=3)
    assert "a PodDisruptionBudget keeps pods" in teams.waiting(b, "three", "EvictionBlocked")
    assert teams.evicted() == 0
    teams.deploy(b, "two", count=2)
    teams.reach(evicted=2, web=2, two=1)
    teams.waiting(a, "other", "EvictionBlocked")


def test_a_large_pod_starts_amid_endless_small_ones_while_the_other_node_serves(api, teams):
    teams.set_controller("scheduling.holdAfterSeconds=2")
    for name in ("n1", "n2"):
        add_node(api, name, "t4:8")
    teams.deploy(api.namespace, "small", 20)
    eventually(lambda: teams.running() == {"small": 16})
    teams.deploy(api.namespace, "large", count=8)
    deadline, seen = time.monotonic() + 90, set()

    def end_the_oldest_on_each_node():
        pods = [pod for pod in teams.pods(None, "small") if pod["status"]["phase"] == "Running"]
        pods.sort(key=lambda pod: int(pod["metadata"]["resourceVersion"]), reverse=True)
        seen.update(pod["metadata"]["name"] for pod in pods)
        for pod in {pod["spec"]["nodeName"]: pod for pod in pods}.values():
            api.delete("pods", pod["metadata"]["name"], grace=0)

    while "large" not in teams.running():
        assert time.monotonic() < deadline
        end_the_oldest_on_each_node()
        time.sleep(0.5)
    assert len(seen) > 20
    eventually(lambda: teams.running() == {"small": 8, "large": 1})
    assert api.metric("gpu_dra_evictions_total") == 0


def test_groups_of_a_leader_and_a_worker_run_whole_or_hold_nothing(api, teams):
    add_node(api, "n", "t4:4")
    api.create(make.template("gpu", make.devices()))
    for role in ("leader", "worker"):
        for group in range(4):
            labels = {"leaderworkerset.sigs.k8s.io/group-key": f"g{group}", "app": f"g{group}"}
            api.create(
                make.annotated(make.pod(f"{role}-{group}", ["gpu"], labels=labels), gang_size="2")
            )
        if role == "leader":
            api.waiting("leader-3", "GangIncomplete")
    eventually(lambda: list(teams.running().values()) == [2, 2])
    eventually(lambda: api.metric('gpu_dra_waiting_gangs{reason="NoRoom"}') == 2)
    assert teams.holding(api.namespace) == 4


def succeed(api, pods):
    for pod in pods:
        meta = pod["metadata"]
        api.patch(
            "pods", f"{meta['name']}/status", {"status": {"phase": "Succeeded"}}, meta["namespace"]
        )


def test_two_jobs_that_do_not_fit_together_run_in_turn_and_a_last_wave_may_be_short(api, teams):
    add_node(api, "n", "t4:6")
    teams.deploy(None, "first", 4, kind=make.job, gang_size=4, completions=5)
    teams.reach(first=4)
    teams.deploy(None, "second", 4, kind=make.job, gang_size=4)
    teams.waiting(None, "second", "NoRoom")
    assert teams.holding(None) == 4
    wave = teams.pods(None, "first")
    api.sandbox.stop(
        "controller-manager"
    )  # so that the whole wave has ended before the next is made
    succeed(api, wave)
    api.sandbox.start("controller-manager")
    teams.reach(first=1, second=4)


def test_cpu_is_taken_from_a_pod_with_no_gpu_and_kept_from_its_replacement(api, teams):
    add_node(api, "n", "t4:1", cpu="8")
    api.add_for_test(make.priority_class("high", 1_000_000))
    api.create(make.deployment("batch", 1, cpu="6"))
    teams.reach(batch=1)
    teams.deploy(None, "train", cpu="4", priorityClassName="high")
    teams.reach(evicted=1, train=1)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (
            {"limit": {"memory": 160}},
            "spec.limit.memory: 160 is less than 1Mi; did you mean 160Gi?",
        ),
        (
            {"limit": {"memory": "160GB"}},
            "spec.limit.memory: '160GB' is not a quantity; did you mean 160Gi?",
        ),
        ({"limit": {"memory": None}}, "spec.limit.memory: has no value"),
        (
            {"limit": {"gpus": {"nvidia-l4": None}}},
            "spec.limit.gpus.nvidia-l4: None is not a number of GPUs",
        ),
        ({"limit": {"gpus": {"nvidia-l4": -1}}}, "-1 is not a number of GPUs"),
        ({"limits": {"memory": "1Gi"}}, "spec.limits: unknown field; did you mean limit?"),
        (
            {"guaranteed": {"memory": "2Gi"}, "limit": {"memory": "1Gi"}},
            "is below guaranteed.memory",
        ),
        ({"weight": "high"}, "spec.weight: 'high' is not a whole number"),
        (
            {"minRuntime": 10},
            "spec.minRuntime: 10 is not a duration; give it a unit, as in 10s, 10m, 10h or 10d",
        ),
        ({"namespaces": ["vision-*"]}, "'vision-*' is not a namespace's name"),
        ({"namespaces": ["taken"]}, "spec.namespaces: taken belongs to GpuBudget first already"),
    ],
)
def test_a_bad_budget_is_refused_with_its_field_and_the_remedy(control_plane, spec, text):
    control_plane.wait_for_leader()
    control_plane.create(make.budget("first", ["taken"]))
    bad = make.budget("bad", ["free"])
    try:
        with pytest.raises(ApiError) as refusal:
            control_plane.create(bad | {"spec": bad["spec"] | spec})
    finally:
        control_plane.delete("gpubudgets")
    assert "GpuBudget bad: " in str(refusal.value)
    assert text in str(refusal.value)


def test_a_gangs_pods_are_refused_if_it_is_unclear_or_nothing_could_hold_them_back(api):
    pod = make.pod("member", ["gpu"])
    with pytest.raises(ApiError, match="give all the gang's pods the same label"):
        api.create(make.annotated(pod, gang_size="2"))
    with pytest.raises(ApiError, match="'0' is not a whole number from 1 to 1024"):
        api.create(make.annotated(pod, gang_size="0"))
    api.sandbox.stop("controller")
    with pytest.raises(ApiError, match=r"served\.gpu\.resource\.nvidia\.com"):
        api.create(make.annotated(pod, gang_size="1"))


def words(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def test_the_guides_examples_and_what_each_user_sees_of_them(api, teams):
    add_node(api, "n", "h100:4")
    examples = ROOT / "examples/teams"
    api.apply((examples / "budgets.yaml").read_text())
    eventually(lambda: api.get("serviceaccounts", "default", "speech"))
    api.apply((examples / "borrower.yaml").read_text())
    teams.reach(transcribe=4)
    api.apply((examples / "gang.yaml").read_text())
    teams.reach(evicted=2, transcribe=2, train=2)
    table = ["speech 80Gi 160Gi 80Gi 2 1 none", "vision 160Gi 160Gi 0 0 2 320Gi"]
    eventually(lambda: words(api.gpu("budget"))[1:] == table)

    def both_lack_room():
        # The standing, which names the nearest room, follows the pods by a second.
        (standing,) = api.list("gpustandings", "speech")
        assert [entry["reason"] for entry in standing["status"]["waiting"]] == ["NoRoom"] * 2
        queue = json.loads(api.gpu("queue", "-o", "json"))["waiting"]
        seen = [(entry["place"], entry["team"], entry["reason"]) for entry in queue]
        assert seen == [(1, "speech", "NoRoom"), (2, "speech", "NoRoom")]
        return queue

    queue = eventually(both_lack_room)
    assert (
        len(json.loads(api.gpu("why", queue[0]["pod"], "-n", "speech", "-o", "json"))["holders"])
        == 1
    )

    tenant = f"--kubeconfig={api.tenant_kubeconfig('speech')}"
    seen = [
        api.gpu(*command, tenant) for command in (["budget"], ["queue"], ["why", queue[1]["pod"]])
    ]
    assert words(seen[0])[1:] == table[:1]
    rows, _, unknown = seen[1].partition("No start is known for speech/")
    assert [line.split()[0] for line in rows.splitlines()[:3]] == ["PLACE", "1", "2"]
    advice = " ".join(" ".join(rows.splitlines()[3:]).split())
    assert advice == f"speech/{queue[0]['pod']} and 1 more: {queue[0]['advice']}"
    assert re.fullmatch(r"\S+ and 1 more: pod \S+ has no time limit\.", " ".join(unknown.split()))
    assert "its place is 2 in the cluster's line" in seen[2]
    assert "team speech uses 160Gi (guaranteed: 80Gi; limit: none)" in seen[2]
    everything = "".join(seen) + api.run(
        "kubectl", "get", "gpustandings,pods,events", "-oyaml", tenant
    )
    assert not {"vision", "train"} & set(re.findall(r"[a-z]+", everything))
    assert api.attempt("kubectl", "get", "gpubudgets", tenant).returncode


def test_a_scattered_share_is_moved_for_a_pod_that_needs_a_whole_gpu(api, teams):
    teams.set_controller("scheduling.movableByDefault=true")
    add_node(api, "n", "t4:2")
    teams.deploy(api.namespace, "half", 2, make.mps(50) | {"placement": "Spread"})
    teams.reach(half=2)
    teams.deploy(api.namespace, "whole")
    teams.reach(evicted=1, half=2, whole=1)
    assert api.metric('gpu_dra_evictions_total{reason="Moved"}') == 1


def test_two_borrowers_are_levelled(api, teams):
    teams.set_controller("scheduling.rebalanceAfterSeconds=1")
    add_node(api, "n", "t4:4")
    a, b = teams.team("a"), teams.team("b")
    teams.deploy(a, "first", 4)
    teams.reach(first=4)
    teams.deploy(b, "second", 4)
    teams.reach(evicted=2, first=2, second=2)
    teams.waiting(b, "second", "NoRoom")
    assert api.metric('gpu_dra_evictions_total{reason="Rebalanced"}') == 2


def test_a_colleague_does_not_stand_behind_one_users_whole_job(api, teams):
    teams.set_controller("scheduling.fairShareHalfLifeHours=0.001")
    add_node(api, "n", "t4:2")
    lab = teams.team("lab", userLabel="example.com/user")
    sweep = make.job("sweep", 10, templates=["gpu"])
    sweep["spec"]["template"]["metadata"]["labels"]["example.com/user"] = "ann"
    api.create(make.template("gpu", make.devices()), sweep, namespace=lab)
    teams.reach(sweep=2)
    eventually(lambda: waiting_pods(api, "lab") == 8)
    api.create(make.pod("notebook", ["gpu"], labels={"example.com/user": "bob"}), namespace=lab)

    def is_in_line():
        rows = [row.split() for row in api.gpu("queue", "-n", lab).splitlines()[:10]]
        assert [row[3:4] for row in rows] == [["USER"], ["bob"], *[["ann"]] * 8], rows
        return rows

    assert eventually(is_in_line)[1][:3] == ["1", f"{lab}/notebook", "lab"]
    succeed(api, [p for p in teams.pods(lab, "sweep") if p["status"]["phase"] == "Running"][:1])
    teams.reach(sweep=1, notebook=1)
    tenant = f"--kubeconfig={api.tenant_kubeconfig(lab)}"
    figures = [f"lab 0 30Gi 30Gi 8 1 none 30Gi {lab}"]
    eventually(lambda: words(api.gpu("budget", "-o", "wide", tenant))[1:] == figures)
