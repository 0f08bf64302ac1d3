"""KAI's and Kueue's queues, as budgets."""

import json
import random
import re

import pytest
from ruamel.yaml import YAML

from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.convert import convert
from kubectl_gpu.commands.convert.drafts import Hardware

H100, L4, GPU = "nvidia-h100-80gb", "nvidia-l4", "nvidia.com/gpu"
BY_TYPE, BY_MEMORY = Hardware.read([H100], None), Hardware.read([], "80Gi")


def converted(*objects, hardware=None, **options):
    notes, text = [], "\n---\n".join(map(json.dumps, objects))
    output = convert([("in", text.encode())], notes.append, hardware=hardware, **options)
    return list(YAML(typ="safe").load_all(output)), "\n".join(notes)


def specs(*objects, hardware=None):
    """The budgets' specs by name, in the order printed, and the notes."""
    output, notes = converted(*objects, hardware=hardware)
    return {o["metadata"]["name"]: o["spec"] for o in output if o["kind"] == "GpuBudget"}, notes


def gpus(found, field):
    return {name: spec.get(field, {}).get("gpus", {}).get(H100) for name, spec in found.items()}


def kai(name, quota=0, limit=-1, weight=1, **spec):
    gpu = {"quota": quota, "limit": limit, "overQuotaWeight": weight}
    return {
        "apiVersion": "scheduling.run.ai/v2",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": {"resources": {"gpu": gpu}} | spec,
    }


def kueue(kind, name, version="v1beta2", namespace=None, **spec):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {
        "apiVersion": f"kueue.x-k8s.io/{version}",
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
    }


def groups(resource=GPU, **by_flavor):
    quotas = {f: q if isinstance(q, dict) else {"nominalQuota": q} for f, q in by_flavor.items()}
    flavors = [{"name": f, "resources": [{"name": resource} | q]} for f, q in quotas.items()]
    return [{"coveredResources": [resource], "flavors": flavors}]


def queue(name, quotas, **spec):
    spec = {"resourceGroups": quotas, "namespaceSelector": {"matchLabels": {"team": name}}} | spec
    return kueue("ClusterQueue", name, **spec)


def flavor(name, labels):
    return kueue("ResourceFlavor", name, nodeLabels=labels)


def local(namespace, cluster_queue, **spec):
    return kueue("LocalQueue", "q", namespace=namespace, clusterQueue=cluster_queue, **spec)


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def job(namespace, queue):
    template = {"metadata": {"labels": {"kai.scheduler/queue": queue}}, "spec": {"containers": []}}
    metadata = {"name": queue, "namespace": namespace}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {"template": template},
    }


FLAVORS = (
    flavor("h", {"nvidia.com/gpu.product": "NVIDIA-H100-PCIe"}),
    flavor("l", {"cloud.google.com/gke-accelerator": L4}),
)


def test_kai_queues_become_a_tree_with_parents_first_and_say_what_is_lost():
    child = kai("a", 0.5, 2, 3, parentQueue="top", priority=200, displayName="A")
    child["spec"] |= {"reclaimMinRuntime": "1h30m0s", "preemptMinRuntime": "5m0s"}
    child["spec"]["resources"]["cpu"] = {"quota": 0, "limit": 4000}
    found, notes = specs(child, kai("top", 4), job("a-dev", "a"), hardware=BY_MEMORY)
    assert list(found.items()) == [
        ("top", {"guaranteed": {"memory": "320Gi"}}),
        (
            "a",
            {
                "parent": "top",
                "namespaces": ["a-dev"],
                "namespaceSelector": {"matchLabels": {"kai.scheduler/queue": "a"}},
                "guaranteed": {"memory": "40Gi"},
                "limit": {"memory": "160Gi"},
                "weight": 3,
                "minRuntime": "1h30m",
            },
        ),
    ]
    for lost in ("cpu", "priority", "displayName", "preemptMinRuntime"):
        assert f"{lost} is dropped" in notes
    assert "kubectl label namespace" in notes


@pytest.mark.parametrize("gpu", [{"quota": 2}, {"quota": 2, "limit": 0}, None])
def test_a_limit_that_kai_reads_as_zero_stays_zero_for_every_type(gpu):
    found, notes = specs(kai("a", resources={"gpu": gpu}), hardware=BY_TYPE)
    assert (found["a"]["limit"], found["a"].get("guaranteed")) == ({"memory": "0"}, None)
    assert "write -1 for no limit" in notes


@pytest.mark.parametrize(
    ("top", "children", "expected", "said"),
    [
        ((6, -1), [(4, -1), (8, -1)], [6, 2, 4], "theirs are cut: a to 2, b to 4"),
        ((1, -1), [(1, -1), (2, -1)], [1, 0.3333, 0.6666], "theirs are cut"),
        ((0, -1), [(1, -1), (0, -1)], [None, None, None], "cut: a to 0; raise its quota"),
        ((-1, -1), [(4, -1), (-1, 3)], [7, 4, 3], "guaranteed its limit of 3"),
        ((-1, 2), [(4, -1), (-1, -1)], [2, 2, None], "it has none, and only borrows"),
        ((9, -1), [(4, 3), (1, 1)], [9, 3, 1], "is above its limit"),
    ],
)
def test_a_kai_guarantee_is_cut_to_what_can_be_promised(top, children, expected, said):
    below = (
        kai(name, *terms, parentQueue="top") for name, terms in zip("ab", children, strict=True)
    )
    found, notes = specs(kai("top", *top), *below, hardware=BY_TYPE)
    assert list(gpus(found, "guaranteed").values()) == expected
    assert said in notes


def test_in_random_kai_trees_every_limit_stays_and_no_guarantee_grows():
    chance = random.Random(1)
    for _ in range(25):
        terms = [[chance.choice([-1, 1 / 3, 0.07, 1, 8]) for _ in range(3)] for _ in range(5)]
        queues = [
            kai(f"q{n}", quota, limit, abs(weight), parentQueue=n and f"q{chance.randrange(n)}")
            for n, (quota, limit, weight) in enumerate(terms)
        ]
        found, _ = specs(*chance.sample(queues, 5), hardware=BY_TYPE)
        for n, (quota, limit, _) in enumerate(terms):
            assert quota == -1 or (gpus(found, "guaranteed")[f"q{n}"] or 0) <= quota
            assert limit == -1 or 0 <= limit - gpus(found, "limit")[f"q{n}"] < 0.0001


@pytest.mark.parametrize(
    ("weights", "expected"),
    [((0.5, 2), [1, 4]), ((0, 3), [1, 999]), ((0, 0), [1, 1]), ((5000, 10), [1000, 2])],
)
def test_weights_keep_their_proportions_among_siblings(weights, expected):
    found, _ = specs(*(kai(name, weight=w) for name, w in zip("ab", weights, strict=True)))
    assert [spec.get("weight", 1) for spec in found.values()] == expected


def test_a_cohort_has_its_members_quotas_and_they_borrow_only_what_they_list():
    found, notes = specs(
        *FLAVORS,
        queue("a", groups(h={"nominalQuota": 4, "borrowingLimit": 2}), cohortName="lab"),
        queue("b", groups(h="500m", l=8), version="v1beta1", cohort="lab"),
        queue("c", groups(l={"nominalQuota": 2, "lendingLimit": 1}), cohortName="all"),
        queue("alone", groups(l=3), fairSharing={"weight": "1500m"}),
        kueue(
            "Cohort",
            "lab",
            parentName="all",
            resourceGroups=groups(h={"nominalQuota": 1, "borrowingLimit": 0}),
        ),
    )
    assert {
        name: (spec.get("parent"), spec["guaranteed"]["gpus"], spec.get("limit", {}).get("gpus"))
        for name, spec in found.items()
    } == {
        "all": (None, {H100: 5.5, L4: 10}, {H100: 5.5, L4: 10}),
        "lab": ("all", {H100: 5.5, L4: 8}, {H100: 5.5}),
        "a": ("lab", {H100: 4}, {H100: 6, L4: 0}),
        "b": ("lab", {H100: 0.5, L4: 8}, None),
        "c": ("all", {L4: 2}, {H100: 0}),
        "alone": (None, {L4: 3}, {H100: 0, L4: 3}),
    }
    assert list(found) == ["all", "lab", "a", "b", "c", "alone"]
    assert (found["alone"]["weight"], found["all"]["weight"]) == (3, 2)
    assert "lendingLimit is dropped" in notes


@pytest.mark.parametrize(
    ("labels", "resource", "expected"),
    [
        ({"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}, "mig-3g.40gb", {"gpus": {H100: 4}}),
        (
            {"nvidia.com/gpu.product": "A100-SXM4-40GB-MIG-1g.5gb"},
            "gpu",
            {"gpus": {"nvidia-tesla-a100": 1}},
        ),
        (
            {"nvidia.com/gpu.product": "NVIDIA-L4-SHARED", "nvidia.com/gpu.replicas": "4"},
            "gpu",
            {"gpus": {L4: 2}},
        ),
        ({}, "mig-1g.10gb", {"memory": "80Gi"}),
    ],
)
def test_parts_of_gpus_do_not_become_whole_ones(labels, resource, expected):
    found, _ = specs(flavor("f", labels), queue("a", groups(f"nvidia.com/{resource}", f=8)))
    assert found["a"]["guaranteed"] == found["a"]["limit"] == expected


def test_flags_give_what_the_flavors_do_not():
    objects = flavor("x", {"pool": "x"}), queue("a", groups(x=1, y=2))
    found, notes = specs(*objects, hardware=BY_MEMORY)
    assert found["a"]["limit"] == {"memory": "240Gi"}
    assert "nodeLabels.pool is dropped" in notes
    assert "the flavors x, y are added up" in notes
    found, _ = specs(*objects, hardware=Hardware.read([f"x={L4}", H100], None))
    assert found["a"]["limit"] == {"gpus": {H100: 2, L4: 1}}


def test_a_namespace_needs_a_local_queue_and_must_pass_the_selector():
    found, notes = specs(
        *FLAVORS,
        queue("a", groups(h=1)),
        queue("b", groups(h=1), namespaceSelector={}),
        queue("c", groups(h=1)),
        queue("d", groups(h=1), namespaceSelector=None),
        queue("cpus", groups("cpu", h=9)),
        *(local(name, name[0]) for name in ("a1", "a2", "a3", "b1", "d1")),
        local("a1", "cpus"),
        namespace("a1", team="a"),
        namespace("a2", team="z"),
    )
    assert {
        name: spec.get("namespaces") or spec["namespaceSelector"] for name, spec in found.items()
    } == {
        "a": ["a1", "a3"],
        "b": ["b1"],
        "c": {"matchLabels": {"team": "c"}},
        "d": {"matchLabels": {"kueue.x-k8s.io/cluster-queue-name": "d"}},
    }
    for text in ("rules out a2", "taken to admit a3", "admits no namespace", "cpus has no GPUs"):
        assert text in notes


def test_what_kubectl_lists_converts_and_only_settings_that_were_changed_are_named():
    defaults = {
        "queueingStrategy": "BestEffortFIFO",
        "stopPolicy": "None",
        "flavorFungibility": {"whenCanBorrow": "MayStopSearch", "whenCanPreempt": "TryNextFlavor"},
        "preemption": {"borrowWithinCohort": {"policy": "Never"}, "withinClusterQueue": "Never"},
    }
    changed = {
        "queueingStrategy": "StrictFIFO",
        "stopPolicy": "Hold",
        "flavorFungibility": {"whenCanBorrow": "TryNextFlavor"},
        "preemption": {"withinClusterQueue": "LowerPriority"},
    }
    for settings, named in ((defaults, []), (changed, changed)):
        item = queue("a", groups(h=1), cohortName="a", **settings) | {"status": {}}
        item["metadata"] |= {"uid": "1", "resourceVersion": "4", "finalizers": ["kueue.x-k8s.io/x"]}
        output, notes = converted({"apiVersion": "v1", "kind": "List", "items": [item, *FLAVORS]})
        assert [o["metadata"] for o in output] == [{"name": "a-cohort"}, {"name": "a"}]
        assert set(re.findall(r"spec\.(\w+) is dropped", notes)) == set(named)


def test_a_schedulers_other_objects_stay_and_are_named():
    others = [kueue("AdmissionCheck", "check"), kai("typo") | {"kind": "QUEUE"}]
    output, notes = converted(*FLAVORS, queue("a", groups(h=1)), kai("b"), *others)
    assert output[2:] == others
    assert re.findall(r"(\w+) is left as it is", notes) == ["typo", "check"]


def test_queues_stay_if_they_have_no_gpus_or_are_to_be_kept():
    cpus = [flavor("f", {}), queue("a", groups("cpu", f=1)), local("a", "a")]
    assert converted(*cpus) == (cpus, "")
    both = [kai("a", 1), queue("b", groups(f=1))]
    assert converted(*both, keep_queues=True) == (both, "")


@pytest.mark.parametrize(
    ("objects", "text"),
    [
        ([kai("a", 1)], "Queue a: spec.resources.gpu: counts GPUs of no particular type; say"),
        ([kai("a", parentQueue="b")], "there is no GpuBudget b"),
        ([kai("a", parentQueue="b"), kai("b", parentQueue="a")], "makes a loop"),
        ([kai("q0"), *(kai(f"q{n + 1}", parentQueue=f"q{n}") for n in range(5))], "on level 6"),
        ([kai("a"), kai("a")], "the name is also in in:1"),
        ([kai("Team A")], "is not an object's name"),
        ([kai("a", limit=-2)], "gpu.limit: -2 is not a number from 0 up"),
        ([kai("a", resources={"gpu": {"limits": 1}})], "gpu.limits: unknown field; did you mean"),
        ([kai("a", reclaimMinRuntime="10")], "reclaimMinRuntime: '10' is not a duration"),
        ([kai("a"), kai("b"), job("n", "a"), job("n", "b")], "namespace n also uses a"),
        ([queue("a", groups(f=1))], "its flavor f, which is not in the input: counts GPUs of no"),
        ([*FLAVORS, queue("a", groups(h=1, f=1))], "add --gpu-type f=TYPE"),
        ([*FLAVORS, queue("a", groups(h=1), cohort="x")], "spec.cohort: unknown field; did you"),
        ([*FLAVORS, queue("a", groups("nvidia.com/gpumem", h=1))], "gpumem cannot be converted"),
        ([*FLAVORS, queue("a", groups(h={"borrowingLimit": 1}))], "nominalQuota: is required"),
        ([*FLAVORS, queue("a", 7)], "a field has the wrong type"),
        (
            [flavor("f", {"nvidia.com/gpu.product": "Tesla-T4-SHARED"}), queue("a", groups(f=8))],
            "count seats on shared GPUs",
        ),
        (
            [*FLAVORS, *(queue(n, groups(h=1)) for n in "ab"), local("n", "a"), local("n", "b")],
            "namespace n also uses a",
        ),
        (
            [
                *FLAVORS,
                queue("a", groups(h=1)),
                queue("b", groups(h=1), namespaceSelector={"matchLabels": {"x": "y"}}),
                namespace("n", team="a", x="y"),
            ],
            "namespace n is in GpuBudget a too",
        ),
    ],
)
def test_what_cannot_be_converted_is_named(objects, text):
    with pytest.raises(InputError) as refusal:
        converted(*objects)
    assert text in str(refusal.value)
    assert converted(*objects, keep_queues=True)[0] == objects
    assert str(refusal.value).endswith("add --keep-queues)")


def test_they_are_refused_where_kube_scheduler_allocates():
    with pytest.raises(InputError, match="budgets need the chart value allocator: controller"):
        converted(kai("a"), allocator="scheduler")
