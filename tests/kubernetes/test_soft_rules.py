"""A pod with a GPU goes where the real kube-scheduler puts the same pod without one."""

import random

import pytest

from tests.support import make
from tests.support.cluster import ROOT, eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, bound_pods, end

HOST = "kubernetes.io/hostname"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
NODES = [f"n{number}" for number in range(6)]
APPS = ("web", "db", "cache")
# With nothing asked of any node, kube-scheduler's scores for CPU and RAM are the same for all.
NOTHING = {"requests": {"cpu": "0", "memory": "0"}}
# It draws lots among equal nodes. One of six is missed this often once in two million times.
DRAWS = 80


def pod(name, templates=(), **fields):
    container = make.container(claims=templates, resources=NOTHING)
    return make.pod(name, templates, containers=[container], **fields)


def add_nodes(api, rng):
    for name in NODES:
        labels = {"zone": rng.choice("abc"), "size": str(rng.randrange(4))}
        labels |= {"rack": rng.choice("xy")} if rng.random() < 0.7 else {}
        add_node(api, name, "t4:1", labels)
        keys = rng.sample(["spot", "old"], rng.choice([0, 0, 0, 1, 1, 2]))
        taints = [{"key": key, "effect": "PreferNoSchedule"} for key in keys]
        api.patch("nodes", name, {"spec": {"taints": taints}})
    for name in NODES:  # until the controller knows each
        api.create(pod(name, ["share"], nodeSelector={HOST: name}))
        bound(api, name)
    end(api, *NODES)


def some(rng, make_one, most):
    return [make_one(rng) for _ in range(rng.randint(0, most))]


def selector(rng):
    return rng.choice(
        [
            {"matchLabels": {"app": rng.choice(APPS)}},
            {"matchExpressions": [{"key": "app", "operator": "In", "values": rng.sample(APPS, 2)}]},
            {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": [APPS[0]]}]},
            {},
        ]
    )


def term(rng):
    scope = {"namespaceSelector": {}} if rng.random() < 0.3 else {}
    key = rng.choice([HOST, HOST, "zone", "rack"])
    return {"labelSelector": selector(rng), "topologyKey": key, **scope}


def on_pods(rng):
    return {"weight": rng.choice([1, 2, 30, 100]), "podAffinityTerm": term(rng)}


def on_nodes(rng):
    rule = rng.choice(
        [
            {"key": "zone", "operator": "In", "values": [rng.choice("abc")]},
            {"key": "size", "operator": "Gt", "values": [str(rng.randrange(3))]},
            {"key": "rack", "operator": "DoesNotExist"},
        ]
    )
    return {"weight": rng.randint(1, 100), "preference": {"matchExpressions": [rule]}}


def pod_affinity(rng, most):
    return {
        kind: {PREFERRED: some(rng, on_pods, most)} for kind in ("podAffinity", "podAntiAffinity")
    }


def resident(rng, name):
    affinity = pod_affinity(rng, rng.choice([0, 0, 1]))
    affinity["podAffinity"][REQUIRED] = [term(rng)] if rng.random() < 0.2 else []
    labels = {"app": rng.choice(APPS)}
    return pod(name, labels=labels, nodeName=rng.choice(NODES), affinity=affinity)


def newcomer(rng):
    spreads = [
        {
            "topologyKey": key,
            "maxSkew": rng.choice([1, 1, 3]),
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": selector(rng),
            "nodeAffinityPolicy": rng.choice(["Honor", "Ignore"]),
        }
        for key in rng.sample([HOST, "zone", "rack"], rng.randint(0, 2))
    ]
    allowed = {"key": HOST, "operator": "In", "values": rng.sample(NODES, rng.randint(4, 6))}
    nodes = {
        PREFERRED: some(rng, on_nodes, 2),
        REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [allowed]}]},
    }
    tolerated = rng.sample(["spot", "old"], rng.randint(0, 2))
    return {
        "labels": {"app": rng.choice(APPS)},
        "affinity": pod_affinity(rng, 1) | {"nodeAffinity": nodes},
        "topologySpreadConstraints": spreads,
        "tolerations": [{"key": key, "operator": "Exists"} for key in tolerated],
    }


def node_for(api, name, templates, fields):
    api.create(pod(name, templates, **fields))
    node = bound(api, name)
    end(api, name)
    return node


@pytest.mark.each_release
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_we_choose_a_node_that_kube_scheduler_would(api, seed):
    rng, namespaces = random.Random(seed), [api.namespace, api.namespace, api.new_namespace()]
    api.create(make.template("share", make.devices(make.mps(1))))
    add_nodes(api, rng)
    residents, agreed_at_once, chosen = [], 0, set()
    for scenario in range(25):
        for number in range(2 if residents else 10):
            residents.append((f"resident-{scenario}-{number}", rng.choice(namespaces)))
            api.create(resident(rng, residents[-1][0]), namespace=residents[-1][1])
        while len(residents) > 10:
            api.delete("pods", *residents.pop(0), grace=0)
        fields, theirs = newcomer(rng), []
        ours = node_for(api, f"gpu-{scenario}", ["share"], fields)
        while ours not in theirs and len(theirs) < DRAWS:
            theirs.append(node_for(api, f"plain-{scenario}-{len(theirs)}", [], fields))
        assert ours in theirs, (scenario, fields)
        agreed_at_once += len(theirs) == 1
        chosen.add(ours)
    # Few scenarios are ties, in which any node would pass.
    assert agreed_at_once >= 15
    assert len(chosen) >= 4


@pytest.mark.parametrize(("rules", "nodes"), [({}, 1), (make.rather_apart("api"), 3)])
def test_replicas_are_packed_unless_they_ask_to_be_apart(api, rules, nodes):
    """kube-scheduler's built-in spread constraints would part them either way."""
    for name in NODES[:4]:
        add_node(api, name, "l4:2")
    api.start("last", nodeSelector={HOST: NODES[3]})
    bound(api, "last")
    api.create(make.asking(make.deployment("api", 3, affinity=rules), "4Gi"))
    eventually(lambda: len(bound_pods(api)) == 4)
    replicas = [pod for pod in bound_pods(api) if pod["metadata"]["name"] != "last"]
    assert len({pod["spec"]["nodeName"] for pod in replicas}) == nodes


def test_the_recipe_with_a_latency_target_takes_a_node_for_each_replica(api):
    """The emptiest GPUs are all on one node."""
    for name in NODES[1:3]:
        add_node(api, name, "l4:1")
        # Of the recipe's image, since the MPS daemon here serves one user.
        same = [make.container(claims=[name], image="registry.example.com/ranker:0.9")]
        api.start(name, make.mps(10), nodeSelector={HOST: name}, containers=same)
        bound(api, name)
    add_node(api, NODES[0], "l4:4")
    api.start("probe", nodeSelector={HOST: NODES[0]})
    bound(api, "probe")
    api.run("kubectl", "apply", "-n", api.namespace, "-f", ROOT / "examples/recipes/latency.yaml")
    eventually(lambda: len(bound_pods(api)) == 6)
    replicas = [pod for pod in bound_pods(api) if pod["metadata"]["name"].startswith("ranker")]
    assert sorted(pod["spec"]["nodeName"] for pod in replicas) == NODES[:3]
