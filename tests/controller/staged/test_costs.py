"""No tenant's input holds up another's pod. Work is counted in steps here, and never timed."""

import cProfile
import gc
from collections import deque
from types import FunctionType, ModuleType

import pytest

from controller.reconcilers.pods import Pods
from tests.support import make
from tests.support.life import Life
from tests.support.stage import Stage

GPU = "device.attributes['gpu.nvidia.com']"
HUNDRED = str(list(range(100)))


def tenfold(levels):
    rule = f"size(s{levels}) < 0"
    for level in range(levels, 0, -1):
        rule = f"cel.bind(s{level}, '{'%s' * 10}'.format([{f's{level - 1},' * 10}]), {rule})"
    return f"cel.bind(s0, 'x', {rule})"


def spread_over(key, app):
    rule = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule"}
    return [rule | {"labelSelector": {"matchLabels": {"app": app}}}]


@pytest.mark.parametrize(
    "selector",
    [
        tenfold(7),
        f"{HUNDRED}.all(a, {HUNDRED}.all(b, a < 0 || quantity('1').isInteger())) && {GPU}.index < 0",
    ],
    ids=["memory", "time"],
)
def test_a_costly_selector_waits_with_its_cost_and_is_never_run(stage, selector):
    stage.node("a")
    stage.start("costly", request={"cel": selector})
    stage.start("bystander")
    stage.lead()
    assert (stage.reason("costly"), stage.node_of("bystander")) == ("TooCostly", "a")
    assert "would cost" in stage.condition("costly")["message"]


def test_another_drivers_selector_is_not_run_on_our_gpus(stage):
    for number in range(20):
        stage.node(f"n{number}", "h100:8")
    stage.api.put("deviceclasses", make.device_class("nic", "device.driver == 'dra.net'"))
    stage.lead()
    request = {"device_class": "nic", "cel": "device.attributes['dra.net'].numaNode == 0"}
    assert stage.work_for(lambda: stage.start("nic", request=request)) < 20 * 8
    assert (stage.is_gated("nic"), stage.reason("nic")) == (False, None)


@pytest.mark.parametrize("namespace", ["team", "other"])
def test_an_ordinary_pod_overtakes_a_long_search(stage, namespace):
    stage.node("a", "h100:4")
    stage.lead()
    stage.step_seconds = 0.001
    stage.start("slow", devices=make.hard_to_search(), priority=1000)
    stage.run(0.05)
    stage.start("bystander", make.mps(10), namespace)
    stage.run(0.1)
    assert (stage.node_of("bystander", namespace), stage.reason("slow")) == ("a", None)


def test_work_past_the_limit_stops_and_the_next_leader_does_not_repeat_it(stage):
    stage.node("a", "h100:4")
    stage.lead()
    stage.step_seconds = 0.01
    stage.start("slow", devices=make.hard_to_search())
    stage.run(30)
    assert stage.reason("slow") == "TooCostly"
    before = stage.cpu_seconds
    stage.lead(300)
    assert stage.cpu_seconds - before < 2
    stage.node("a", "h100:8")
    stage.step_seconds = 0.0001
    stage.run(320)
    assert stage.node_of("slow") == "a"


def test_many_different_pods_of_one_namespace_do_not_hold_up_another(stage):
    for number in range(20):
        stage.node(f"n{number}")
    stage.lead()
    stage.step_seconds = 0.001
    for number in range(300):
        stage.start(f"p{number}", make.mps(memory=f"{20000 + number}Mi"), priority=1000)
    stage.run(0.3)
    before = stage.decisions()
    stage.start("bystander", namespace="other")
    while not stage.node_of("bystander", "other"):
        stage.run(0.01)
    assert stage.decisions() - before < 20
    assert stage.reason("p299") is None


@pytest.mark.parametrize("kind", ["sizes", "spread", "anti-affinity", "quota"])
def test_an_unrelated_pod_has_no_waiting_pod_tried_again(stage, kind):
    stage.node("a", "t4:2")
    stage.node("b")
    stage.api.patch("nodes", "b", {"spec": {"unschedulable": True}})
    stage.add("resourcequotas", make.quota({"requests.nvidia.com/gpu": "0"}))
    stage.pod("web", nodeName="a", labels={"app": "web"})
    stage.lead()
    translated = make.config(kind="TranslatedResources", resources={"nvidia.com/gpu": 1})
    for number in range(20):
        fields = {
            "sizes": {"spec": make.mps(memory=f"{20 + number}Gi")},
            "spread": {"topologySpreadConstraints": spread_over("kubernetes.io/hostname", "web")},
            "anti-affinity": {"affinity": make.apart("web")},
            "quota": {"devices": make.devices() | {"config": [translated]}},
        }
        stage.start(f"p{number}", labels={"app": "web"}, cpu=f"{number + 1}m", **fields[kind])
    stage.run(5)
    assert all(stage.reason(f"p{number}") for number in range(20))
    before, writes = stage.decisions(), len(stage.api.writes)

    def come_and_go():
        stage.pod("unrelated", nodeName="a", cpu="1")
        stage.run()
        stage.end("unrelated")

    assert stage.work_for(come_and_go) < 60
    assert (stage.decisions(), len(stage.api.writes)) == (before, writes)


def test_a_freed_share_has_only_those_tried_that_it_could_hold(stage):
    stage.node("a")
    stage.lead()
    stage.running("large", make.mps(memory="10Gi"))
    stage.running("small", make.mps(memory="4Gi"))
    for gib in range(3, 14):
        stage.start(f"p{gib}", make.mps(memory=f"{gib}Gi"))
    stage.run(5)
    before = stage.decisions()
    stage.end("small")
    stage.run()
    assert (stage.node_of("p3"), stage.decisions() - before) == ("a", 1)


def test_other_namespaces_anti_affinity_costs_a_pod_nothing(stage):
    stage.node("a", "t4:3")
    stage.lead()
    stage.running("first")
    alone = stage.work_for(lambda: stage.start("second"))
    for number in range(1000):
        stage.pod(f"p{number}", namespace="other", nodeName="far", affinity=make.apart("web"))
    stage.run()
    assert stage.work_for(lambda: stage.start("third", labels={"app": "web"})) < alone + 20
    assert stage.node_of("third") == "a"


def test_a_pod_with_no_gpu_keeps_only_what_placement_reads(stage):
    bulk = {"env": [{"name": f"V{number}", "value": "x"} for number in range(50)]}
    requests = {"resources": {"requests": {"cpu": "30", "memory": "1Gi"}}}
    containers = [make.container(name, **bulk, **requests) for name in "ab"]
    stage.node("a")
    stage.pod("plain", nodeName="a", containers=containers)
    stage.start("next", cpu="5")
    stage.lead()
    assert "V1" not in stage.leader.cache.watches.pods.get("team/plain").model_dump_json()
    assert "needs 5000m; 4000m is free" in stage.condition("next")["message"]


@pytest.fixture
def reconciled(monkeypatch):
    """The key of each pod that is reconciled, as often as it is."""
    keys, reconcile = [], Pods.reconcile

    async def counting(self, key):
        keys.append(key)
        return await reconcile(self, key)

    monkeypatch.setattr(Pods, "reconcile", counting)
    return keys


SWEEP = {"notes": {"gang-size": "2"}}


@pytest.mark.parametrize("gpus", [2, 4])
def test_a_pod_that_ends_in_a_large_gang_costs_the_others_nothing(stage, life, reconciled, gpus):
    stage.node("n", f"t4:{gpus}")
    life.add("sweep", replicas=100, **SWEEP)
    stage.lead()
    life.run()
    reconciled.clear()
    life.end(min(life.pods(running=True)))
    life.run()
    assert life.running() == {"sweep": gpus}
    assert len(reconciled) < 15


def calls_for(event, pods):
    """The function calls that it takes, which also shows work that is not done in steps."""
    stage, profile = Stage(), cProfile.Profile()
    life = Life(stage)
    stage.node("n", "t4:2")
    life.add("sweep", replicas=0 if event == "it is created" else pods, **SWEEP)
    stage.lead()
    life.run()
    with profile:
        if event == "it is created":
            life.add("sweep", replicas=pods, **SWEEP)
        elif event == "it is evicted":
            life.add("high", priority=1, request={"count": 2})
        else:
            for key in life.pods(running=True):
                life.end(key)
        life.run(6, tick=1)
    stage.close()
    assert life.running() == ({"high": 1} if event == "it is evicted" else {"sweep": 2})
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("event", ["it is created", "it is evicted", "its running pods end"])
def test_a_large_gangs_costs_grow_no_faster_than_it_does(logs, event):
    assert calls_for(event, 400) < 4.4 * calls_for(event, 100)


def test_a_waiting_gang_is_not_tried_again_for_each_pod_beyond_its_size(stage, life):
    stage.node("n")
    life.add("sweep", replicas=2, **SWEEP)
    stage.lead(5)
    before = stage.decisions()
    for _ in range(50):
        life.add("sweep", **SWEEP)
        stage.run(0.1)
    for key in list(life.pods())[10:20]:
        stage.end(key.partition("/")[2])
        stage.run(0.1)
    assert stage.decisions() == before
    assert {stage.reason(key.partition("/")[2]) for key in life.pods()} == {"TooLarge"}


def entries_held_by(root, besides):
    """The lengths of all the collections that it refers to, however indirectly."""
    seen, unseen, total = {id(item) for item in besides}, [root], 0
    while unseen:
        item = unseen.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen.add(id(item))
            total += len(item) if isinstance(item, dict | list | set | deque) else 0
            unseen += gc.get_referents(item)
    return total


def test_pods_that_have_come_and_gone_leave_nothing_behind(stage):
    def objects_after(first, last):
        for number in range(first, last):
            names = [f"runs-{number}", f"waits-{number}"]
            stage.running(names[0], make.mps(60), labels={"n": str(number)})
            stage.start(names[1], make.mps(70), affinity=make.apart("web"))
            stage.run()
            for name in reversed(names):
                stage.end(name)
        stage.run(60)
        return entries_held_by(stage.leader, besides=(stage, stage.api, stage.loop))

    stage.node("a")
    stage.lead()
    before = objects_after(0, 100)
    # Only the recorder's bounded memory of events grows, by one number for each of a round's two.
    assert objects_after(100, 200) - before < 2 * 100 + 50


def test_a_pod_whose_first_try_was_slow_still_gets_freed_room_by_its_priority(stage):
    for number in range(20):
        stage.node(f"n{number}", labels={"pool": str(number)})
    stage.lead()
    here = {"nodeSelector": {"pool": "0"}}
    stage.running("holder", **here)
    stage.step_seconds = 0.003
    stage.start("urgent", priority=1000, **here)
    stage.start("idle", make.mps(90), nodeSelector={"kubernetes.io/hostname": "n0"})
    stage.run(5)
    stage.step_seconds = 0.0001
    stage.end("holder")
    stage.run()
    assert (stage.node_of("urgent"), stage.node_of("idle")) == ("n0", None)
