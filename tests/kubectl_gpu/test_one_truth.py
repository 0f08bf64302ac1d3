"""On random clusters, the commands and the console agree, and what they say fits does start."""

import json
import random
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.support import console, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.seeds import team_seeds

pytestmark = [pytest.mark.slow, pytest.mark.minutes(2)]

SIZES = ["1", "2", "6Gi", "20Gi", "25%", "60%,10Gi", "1g.10gb", "3g.40gb", "500Gi"]
# The rows of a page, each as its id and the texts of these parts.
ROWS = """([rows, ...parts]) => [...document.querySelectorAll(rows)].map((row) => [
  row.id, ...parts.map((part) => row.querySelector(part)?.innerText.trim() ?? "")
])"""


@pytest.fixture(scope="module")
def browser(control_plane):
    program = Path(sys.executable).with_name("kubectl-gpu")
    with (
        console.serving(
            program, "ui", f"--kubeconfig={control_plane.sandbox.kubeconfig}"
        ) as address,
        console.chromium() as chromium,
        console.opened(chromium, address) as page,
    ):

        def rows(*selectors, **query):
            page.goto(f"{address}?{urlencode(query)}")
            return page.evaluate(ROWS, list(selectors))

        yield rows


class Random:
    """Two namespaces of one team, which has a limit, and one with no budget."""

    def __init__(self, api, seed):
        self.api, self.rng = api, random.Random(seed)
        self.namespaces = [api.namespace, api.new_namespace(), api.new_namespace()]
        self.probes = 0

    def data(self, *words, stdin=""):
        return json.loads(self.api.attempt("kubectl", "gpu", *words, "-ojson", stdin=stdin).stdout)

    def build(self, *, has_holds):
        api, rng = self.api, self.rng
        if has_holds:
            api.set_controller("scheduling.holdAfterSeconds=1")
        for name in "abc":
            add_node(api, name, rng.choice(["h100:2", "h100,t4", "a100-40gb:2", "l4,h100"]))
        scope = rng.choice(["Namespace", "Team"])
        api.add_for_test(make.budget("lab", self.namespaces[:2], limit="120Gi", mpsScope=scope))
        for number in range(rng.randint(5, 10)):
            namespace, name = rng.choice(self.namespaces), f"p{number}"
            if rng.random() < 0.15:
                api.start(name, make.seats(4), namespace)
            else:
                api.create(make.asking(make.pod(name), rng.choice(SIZES)), namespace=namespace)
            self.outcome(name, namespace)
        gated = make.pod("gated", schedulingGates=[{"name": "example.com/other"}])
        api.create(make.asking(gated, "500Gi"), make.pod("old", limits={"nvidia.com/gpu": 1}))
        rng.choice(
            [
                lambda: api.gpu("cordon", "c/1"),
                lambda: api.run("kubectl", "cordon", "c"),
                lambda: api.call(
                    "DELETE", f"{api.path('resourceslices')}?fieldSelector=spec.nodeName=c"
                ),
            ]
        )()

    def outcome(self, name, namespace):
        """Its node, or None once it has been told to wait."""

        def decided():
            node = self.api.get("pods", name, namespace)["spec"].get("nodeName")
            return (node or self.api.condition(name, namespace).get("status") == "False") and [node]

        return eventually(decided)[0]

    def remove(self, name, namespace):
        self.api.delete("pods", name, namespace, grace=0)
        claims = lambda: self.api.list("resourceclaims", namespace)  # noqa: E731
        eventually(lambda: name not in json.dumps([c["metadata"] for c in claims()]))


def same_waiters(cluster, browser):
    told = {
        pod: (group["reason"], group["advice"])
        for group in cluster.data("why", "-A")["waiting"]
        for pod in group["pods"]
    }
    queue = cluster.data("queue")["waiting"]
    assert {f"{w['namespace']}/{w['pod']}": (w["reason"], w["advice"]) for w in queue} == told
    rows = browser("tbody tr", ".answer b", ".advice", view="queue")
    assert {key: (reason, advice) for key, reason, advice in rows} == {
        key: (reason, advice.replace("`", "")) for key, (reason, advice) in told.items()
    }
    of_team = sum(key.partition("/")[0] in cluster.namespaces[:2] for key in told)
    assert cluster.data("budget")["budgets"][0]["waitingPods"] == of_team
    assert browser("tbody tr", "[data-key=queue]", view="teams") == [["team-lab", str(of_team)]]
    assert {"NotTranslated", "OtherGate"} <= {reason for reason, _ in told.values()}
    return True


def same_gpus(cluster, browser, kubeconfig):
    listed = cluster.data("list")
    expected = []
    for item in listed["items"]:
        whose = item["fitsFor"] and (item["fitsFor"]["namespace"] or item["fitsFor"]["team"])
        fit = "nothing" if item["largestFit"] == "-" else item["largestFit"]
        expected.append((f"{item['node']}/{item['name']}", fit, whose or ""))
    rows = browser(".gpu", ".free", ".mark.room")
    named = [(gpu, fit, "".join(m.split(",")[0].split()[4:5])) for gpu, fit, m in rows]
    assert named == expected
    for state in ("in use", "held", "idle", "closed"):
        in_state = [f"{i['node']}/{i['name']}" for i in listed["items"] if i["state"] == state]
        assert [row[0] for row in browser(".gpu", state=state)] == in_state
    own = cluster.namespaces[0]
    open_to_it = sorted(
        item["largestFit"]
        for item in listed["items"]
        if item["fitsFor"] and item["fitsFor"]["namespace"] in (None, own)
    )
    types = cluster.data("list", f"--kubeconfig={kubeconfig}")["types"]
    rooms = [room for found in types for room in found["free"]]
    assert sorted(room["size"] for room in rooms for _ in range(room["gpus"])) == open_to_it
    return listed["items"]


def try_a_size(cluster, browser, kubeconfig, size, namespace):
    cluster.probes += 1
    pod = make.asking(make.pod(name := f"probe-{cluster.probes}"), size)

    def forecast():
        words = ["fit", "-f-", "-n", namespace]
        (found,) = cluster.data(*words, stdin=json.dumps(pod))["workloads"]
        gpus = [row[0] for row in browser(".gpu", fits=size, namespace=namespace)]
        assert bool(gpus) == found["wouldStart"], (size, found)
        if namespace == cluster.namespaces[0]:
            (own,) = cluster.data(*words, f"--kubeconfig={kubeconfig}", stdin=json.dumps(pod))[
                "workloads"
            ]
            assert [own[k] for k in ("wouldStart", "reason", "advice")] == [
                found[k] for k in ("wouldStart", "reason", "advice")
            ]
        return found, gpus

    found, gpus = eventually(forecast, 20)
    cluster.api.create(pod, namespace=namespace)
    node = cluster.outcome(name, namespace)
    if found["wouldStart"]:
        assert f"{node}/{cluster.api.grants(name, namespace)[0]['device']}".startswith(tuple(gpus))
    else:
        told = cluster.data("why", name, "-n", namespace)
        assert (node, told["reason"], told["advice"]) == (None, found["reason"], found["advice"])
    cluster.remove(name, namespace)


def spec_of(size):
    if size == "whole GPU":
        return {}
    if "seat" in size:
        return make.seats(4)
    if "%" not in size:
        return make.mig(size)
    percent, memory = size.split("% ")
    return make.mps(int(percent) or None, memory)


@pytest.mark.parametrize("seed", team_seeds(4))
def test_all_views_agree_and_what_still_fits_starts(api, browser, seed):
    cluster = Random(api, seed)
    cluster.build(has_holds=seed % 2)
    kubeconfig = api.tenant_kubeconfig()
    eventually(lambda: same_waiters(cluster, browser), 20)
    eventually(lambda: same_gpus(cluster, browser, kubeconfig), 20)
    for size in cluster.rng.sample(SIZES, 4):
        namespace = cluster.rng.choice([cluster.namespaces[0], *cluster.namespaces])
        try_a_size(cluster, browser, kubeconfig, size, namespace)
    # Free room is of the GPU, and says nothing of a team's limit.
    for waiter in cluster.data("queue")["waiting"]:
        if waiter["reason"] == "BudgetLimit":
            cluster.remove(waiter["pod"], waiter["namespace"])
    api.patch("gpubudgets", "lab", {"spec": {"limit": None}})
    offers = [
        i for i in eventually(lambda: same_gpus(cluster, browser, kubeconfig)) if i["fitsFor"]
    ]
    for number, item in enumerate(offers):
        whose = item["fitsFor"]
        namespace = whose["namespace"] or cluster.namespaces[1 if whose["team"] else 2]
        spec = spec_of(item["largestFit"]) | make.on_index(item["index"])
        on_node = {"kubernetes.io/hostname": item["node"]}
        api.start(f"offer-{number}", spec, namespace, nodeSelector=on_node)
        assert cluster.outcome(f"offer-{number}", namespace) == item["node"], item


def test_all_views_know_a_rollout_that_waits_for_its_own_old_pods(api, browser):
    add_node(api, "a", "t4:1")
    web = make.asking(make.deployment("web", 1), "1")
    api.create(web)
    eventually(lambda: any(pod["spec"].get("nodeName") for pod in api.list("pods", api.namespace)))
    api.run("kubectl", "rollout", "restart", "deploy/web", "-n", api.namespace)
    eventually(lambda: api.why("deploy/web")["reason"] == "RolloutBlocked")
    (told,) = api.why("deploy/web")["waiting"]
    assert told["waitingCanHelp"] is False
    (queued,) = json.loads(api.gpu("queue", "-o", "json"))["waiting"]
    assert (queued["reason"], queued["advice"]) == (told["reason"], told["advice"])
    shown = [[*told["pods"], told["reason"], told["advice"].replace("`", "")]]
    eventually(lambda: browser("tbody tr", ".answer b", ".advice", view="queue") == shown)
