"""When pods leave a dead GPU, a faulted MPS server or others' memory, and when they stay."""

import pytest

from controller.leader import Timing
from gpu_core.client.errors import DisruptionBudgetError
from tests.controller.staged.test_held_time import scraped
from tests.support import make

DEAD = "it raised Xid 79"


def publish(life, node, change):
    """Does what the node's plugin would. `change` edits its status."""
    item = life.api.objects["gpunodes"][node]
    status = item["status"] | {"gpus": [dict(gpu) for gpu in item["status"]["gpus"]]}
    change(status)
    life.api.put("gpunodes", item | {"status": status})


def set_gpus(life, node, indexes, **fields):
    publish(life, node, lambda status: [status["gpus"][index].update(fields) for index in indexes])


def kill(life, node, *indexes):
    set_gpus(life, node, indexes, problem=DEAD, deadSince=life.time())


def repair(life, node, *indexes):
    set_gpus(life, node, indexes, problem=None, deadSince=None)


def accuse(life, app, reason):
    (pod,) = life.pods(app).values()
    fault = {"podUid": pod["metadata"]["uid"], "reason": reason, "message": "the plugin's words"}
    publish(life, "a", lambda status: status.update(podFaults=[fault | {"since": life.time()}]))


def condition_of(item, kind):
    return next((c for c in item["status"].get("conditions", ()) if c["type"] == kind), {})


def health(life, app):
    return condition_of(next(iter(life.pods(app).values())), f"{make.GROUP}/Healthy")


def of_node(life, name):
    return condition_of(life.api.objects["nodes"][name], "GpuUnhealthy")


def start(life, nodes="a", gpus="h100:2"):
    for name in nodes:
        life.stage.node(name, gpus)
    life.stage.lead()


def test_owned_pods_leave_a_dead_gpu_after_two_minutes_even_across_a_failover(life):
    start(life)
    life.add("api", replicas=2, spec=make.mps(25))
    life.add("notebook", spec=make.mps(25), owned=False)
    life.add("elsewhere", spec=make.on_index(1) | make.mps(25))
    life.run()
    kill(life, "a", 0)
    life.run(60)
    assert "GPU 0 is dead: it raised Xid 79" in health(life, "api")["message"]
    assert (of_node(life, "a")["status"], of_node(life, "a")["reason"]) == ("True", "GpuDead")
    life.stage.lead()
    life.run(57)
    assert life.evicted == []
    life.run(10)
    assert life.evicted == ["api", "api"]
    assert life.running() == {"api": 2, "notebook": 1, "elsewhere": 1}
    assert (health(life, "api"), health(life, "elsewhere")) == ({}, {})
    assert "nothing would recreate it" in life.events("notebook")["GpuDead"]
    repair(life, "a", 0)
    life.run()
    assert (health(life, "notebook")["status"], of_node(life, "a")["status"]) == ("True", "False")


def test_a_pod_that_is_owned_just_for_garbage_collection_stays_on_a_dead_gpu(life):
    start(life)
    life.add("worker", owned=False)
    (pod,) = life.pods("worker").values()
    owners = {"ownerReferences": [make.owner(controller=False)]}
    life.api.patch("pods", f"team/{pod['metadata']['name']}", {"metadata": owners})
    life.run()
    kill(life, "a", 0)
    life.run(300)
    assert life.evicted == []
    assert "nothing would recreate it" in life.events("worker")["GpuDead"]


def test_nobody_leaves_a_gpu_that_is_only_withdrawn_or_that_returns_in_time(life):
    start(life)
    life.add("work", replicas=2)
    life.run()
    set_gpus(life, "a", [0], problem="it raised Xid 63")
    life.run()
    assert of_node(life, "a") == {}
    kill(life, "a", 1)
    life.run(110)
    repair(life, "a", 1)
    life.run(600, tick=10)
    assert life.evicted == []


def test_with_no_time_set_pods_are_only_told(life):
    life.stage.timing = Timing(heal_after_seconds=None)
    start(life)
    life.add("work")
    life.run()
    kill(life, "a", 0, 1)
    life.run(3600, tick=60)
    assert (life.evicted, "is not evicted" in health(life, "work")["message"]) == ([], True)


def test_only_the_pod_on_a_dead_mig_instance_leaves(life):
    start(life, gpus="h100:1")
    for app in ("first", "second"):
        life.add(app, spec=make.mig("3g.40gb"))
        life.run()
    (pod,) = life.pods("second").values()
    place = life.allocation(pod)["devices"]["config"][0]["opaque"]["parameters"]["share"]["mig"]
    fault = {"profile": "3g.40gb", "start": place["start"], "xid": 95, "since": life.time()}
    set_gpus(life, "a", [0], instanceFaults=[fault | {"deadSince": life.time()}])
    life.run(125)
    assert life.evicted[:1] == ["second"]
    assert "first" not in life.evicted


def test_a_whole_node_may_die_but_half_of_several_is_not_believed(life):
    def is_paused():
        text = life.stage.loop.run_until_complete(life.stage.leader.scrape()).decode()
        (line,) = (line for line in text.splitlines() if line.startswith("gpu_dra_healing_paused"))
        return float(line.split()[-1]) == 1

    start(life, "abc")
    life.add("work", replicas=6)
    life.run()
    for name in "abc":
        kill(life, name, 0)
    life.run(600, tick=10)
    assert (life.evicted, is_paused()) == ([], True)
    assert [of_node(life, name)["status"] for name in "abc"] == ["Unknown"] * 3
    for name in "bc":
        repair(life, name, 0)
    kill(life, "a", 1)
    life.run(115)
    assert (life.evicted, is_paused(), of_node(life, "a")["status"]) == ([], False, "True")
    life.run(10)
    assert life.evicted == ["work"] * 2


def test_a_disruption_budget_delays_the_eviction_and_is_named(life):
    async def refuse(write):
        if write.subresource == "eviction":
            raise DisruptionBudgetError(429, "it would violate the budget")

    start(life)
    life.add("work", spec=make.mps(25))
    life.run()
    life.api.before_write = refuse
    kill(life, "a", 0)
    life.run(130)
    assert "a disruption budget keeps it" in life.events("work")["EvictionBlocked"]
    life.api.before_write = None
    life.run(15)
    assert life.evicted == ["work"]


@pytest.mark.parametrize(
    ("reason", "owned", "leaves"),
    [("MpsFault", True, True), ("MpsFault", False, False), ("MemoryOverrun", False, True)],
)
def test_a_pod_with_no_owner_leaves_only_if_it_harms_others(life, reason, owned, leaves):
    start(life)
    life.add("accused", spec=make.mps(25), owned=owned)
    life.add("neighbour", spec=make.mps(25))
    life.run()
    accuse(life, "accused", reason)
    life.run(115)
    assert (life.evicted, "the plugin's words" in life.events("accused")[reason]) == ([], True)
    life.run(10)
    assert life.evicted == ["accused"] * leaves


def test_time_on_a_dead_gpu_is_counted_as_lost_and_not_as_held(life):
    start(life)
    life.add("notebook", spec=make.mps(50), owned=False)
    life.run(100, tick=1)
    kill(life, "a", 0)
    life.run(1000, tick=10)
    repair(life, "a", 0)
    life.run(100, tick=10)
    held, lost = (scraped(life.stage, f"gpu_dra_{k}_gpu_seconds_total") for k in ("held", "lost"))
    assert held == pytest.approx({("", "team"): 100}, abs=2)
    assert lost == pytest.approx({("", "team"): 500}, abs=2)
