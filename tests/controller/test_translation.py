"""Other systems' words: each is honoured, or refused by name."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.admission import translation
from controller.admission.translation import templates, trees
from controller.admission.translation.context import Context
from gpu_core.api.foreign import known_names
from gpu_core.api.foreign.known_names import ROWS, Kind, Treatment
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Unparsed
from tests.controller.test_one_line import CONTEXT, world
from tests.support import hardware, make
from tests.support.cluster import ROOT
from tests.support.translating import claims_of, granted, translated

GPU, MEM, CORES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
ONE, SHARE = {GPU: 1}, {GPU: 1, MEM: 8192}
PRODUCT, STRATEGY = "nvidia.com/gpu.product", "nvidia.com/gpu.sharing-strategy"
GKE = {
    "cloud.google.com/gke-gpu-sharing-strategy": "time-sharing",
    "cloud.google.com/gke-max-shared-clients-per-gpu": "3",
}
SLICED = {PRODUCT: "Tesla-T4-SHARED", STRATEGY: "time-slicing", "nvidia.com/gpu.replicas": "8"}
UUIDS = [gpu.uuid for gpu in hardware.inventory("t4,h100", "node-0").gpus]


def pod(limits=None, notes=None, **fields):
    return make.noted(make.pod("p", limits=limits, **fields), notes or {})


def selecting(labels, limits=None):
    """The pod, and the labels of the node."""
    return pod(limits or ONE, nodeSelector=labels), labels


# On a node with a T4 and an H100.
HONOURED = [
    (pod(ONE), "0: whole GPU"),
    (pod({"nvidia.com/gpu.shared": 1}), "0: TimeSlicing 1 of 4 seats"),
    (pod({"nvidia.com/mig-1g.10gb": 1}), "1: MIG 1g.10gb"),
    (pod({"nvidia.com/mig-1g.10gb.shared": 1}), "1: MIG 1g.10gb TimeSlicing 1 of 4 seats"),
    (pod({"nvidia.com/gpu-10gb": 1}), "1: MPS 10Gi"),
    (pod({MEM: "3k", CORES: 30, "nvidia.com/gpumem-percentage": 50}), "0: MPS 30% 3000Mi"),
    (pod({MEM: 2048, CORES: 100}), "0: whole GPU MPS 100% 2Gi"),
    (pod({"volcano.sh/vgpu-number": 2}), "0: whole GPU; 1: whole GPU"),
    (pod({"volcano.sh/vgpu-memory": 2048, "volcano.sh/vgpu-cores": 30}), "0: MPS 30% 2Gi"),
    (pod({"volcano.sh/vgpu-memory": 1, "volcano.sh/vgpu-memory-percentage": 50}), "0: MPS 7.2Gi"),
    (pod({"volcano.sh/gpu-number": 1}), "0: whole GPU"),
    (pod({"volcano.sh/gpu-memory": 1024}), "0: MPS 1Gi"),
    (pod({"aliyun.com/gpu": 1}), "0: whole GPU"),
    (pod({"aliyun.com/gpu-count": 1}), "0: whole GPU"),
    (pod({"deviceclass.resource.kubernetes.io/gpu.nvidia.com": 1}), "0: whole GPU"),
    (pod({"deviceclass.resource.kubernetes.io/small": 1}), "0: MPS 20% 4Gi"),
    (pod(ONE, {"nvidia.com/use-gputype": "A100, h100"}), "1: whole GPU"),
    (pod(ONE, {"nvidia.com/use-gputype": "NVIDIA-Tesla T4"}), "0: whole GPU"),
    (pod(ONE, {"nvidia.com/use-gputype": "V100"}), "NoMatch"),
    (pod(ONE, {"nvidia.com/use-gputype": ",".join(["x" * 60] * 15 + ["H100"])}), "1: whole GPU"),
    (pod(SHARE, {"nvidia.com/nouse-gputype": "T4"}), "1: MPS 8Gi"),
    (pod(ONE, {"nvidia.com/use-gputype": "T4", "nvidia.com/nouse-gputype": "Tesla"}), "NoMatch"),
    (pod(SHARE, {"nvidia.com/use-gpuuuid": ",".join([UUIDS[1]] * 200)}), "1: MPS 8Gi"),
    (pod(SHARE, {"nvidia.com/nouse-gpuuuid": UUIDS[0]}), "1: MPS 8Gi"),
    (pod(SHARE, {"volcano.sh/vgpu-use-gpuuuid": UUIDS[1]}), "1: MPS 8Gi"),
    (pod(SHARE, {"volcano.sh/vgpu-nouse-gpuuuid": f"{UUIDS[0]}, {UUIDS[1]}"}), "NoMatch"),
    (pod({GPU: 1, MEM: 8000}, {"nvidia.com/vgpu-mode": "mig"}), "1: MIG 1g.10gb"),
    (pod({"volcano.sh/vgpu-memory": 15000}, {"volcano.sh/vgpu-mode": "mig"}), "1: MIG 1g.20gb"),
    (pod(SHARE, {"nvidia.com/vgpu-mode": "hami-core"}), "1: MPS 8Gi"),
    (pod(SHARE, {"hami.io/gpu-scheduler-policy": "mutex"}), "0: whole GPU MPS 8Gi"),
    (pod(SHARE, {"hami.io/node-scheduler-policy": "binpack"}), "1: MPS 8Gi"),
    (pod(notes={"gpu-fraction": "0.125", "mps": "true"}), "0: MPS 1864Mi"),
    (pod(notes={"gpu-memory": "2048", "gpu-fraction-container-name": "main"}), "0: MPS 2Gi"),
    (
        pod(notes={"gpu-memory": "2048", "gpu-fraction-num-devices": "2"}),
        "0: whole GPU MPS 2Gi; 1: whole GPU MPS 2Gi",
    ),
    (pod(notes={"nvidia.com/container.main.gpu-memory.request": "3Gi"}), "0: MPS 3Gi"),
    (pod(notes={"nvidia.com/container.main.gpu-memory.limit": "3Gi"}), "0: MPS 3Gi"),
]
BY_NODE_LABELS = [
    (*selecting({PRODUCT: "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"}), "1: MIG 1g.10gb"),
    (*selecting({"nvidia.com/mig.config": "all-2g.20gb"}), "1: MIG 2g.20gb"),
    (*selecting({"nvidia.com/mig.strategy": "single", PRODUCT: "Tesla-T4"}), "0: whole GPU"),
    (*selecting({"cloud.google.com/gke-gpu-partition-size": "1g.10gb"}), "1: MIG 1g.10gb"),
    (*selecting(GKE), "0: TimeSlicing 1 of 3 seats"),
    (*selecting(SLICED), "0: TimeSlicing 1 of 8 seats"),
    (*selecting(SLICED | {STRATEGY: "mps"}), "0: MPS 12% 1789Mi"),
    (*selecting({"ack.node.gpu.schedule": "mps"}, {"aliyun.com/gpu-mem": 2}), "0: MPS 2Gi"),
]


def test_the_table_in_the_docs_is_the_codes():
    text = (ROOT / "docs/migration.md").read_text().partition("### Every name")[2]
    rows = [line.split(" | ") for line in text.partition("###")[0].splitlines() if "| `" in line]
    documented = [
        (kind, name, treatment.strip(" |"))
        for _, kind, cell, treatment, *_ in rows
        for name in re.findall("`([^`]+)`", cell)
    ]
    assert sorted(documented) == sorted((r.kind.value, r.name, r.treatment.value) for r in ROWS)


@pytest.mark.parametrize(("item", "gives"), HONOURED)
def test_a_pod_gets_what_it_asked_for(item, gives):
    assert granted(world("t4,h100"), item, CONTEXT) == gives


@pytest.mark.parametrize(("item", "labels", "gives"), BY_NODE_LABELS)
def test_node_labels_say_what_a_gpu_is_under_either_allocator(item, labels, gives):
    assert granted(world("t4,h100", labels=labels), item) == gives
    # kube-scheduler cannot follow a node's labels, so the claim must say it all by itself.
    assert granted(world("t4,h100"), item, Context(Policy(allocator="scheduler"))) == gives


def test_a_nodes_labels_make_a_seat_but_never_a_mig_instance_of_a_pod_that_selects_nothing():
    assert granted(world("t4", labels=SLICED), pod(ONE)) == "0: TimeSlicing 1 of 8 seats"
    renamed = SLICED | {PRODUCT: "Tesla-T4"}
    assert granted(world("t4", labels=renamed), pod(ONE)) == "0: whole GPU"
    seat = pod({"nvidia.com/gpu.shared": 1})
    assert granted(world("t4", labels=renamed), seat) == "0: TimeSlicing 1 of 8 seats"
    single = {PRODUCT: "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "nvidia.com/mig.strategy": "single"}
    assert granted(world("h100", labels=single), pod(ONE)) == "0: whole GPU"


def test_acks_count_label_splits_the_memory():
    item = pod({"aliyun.com/gpu-mem": 8}, labels={"aliyun.com/gpu-count": "2"})
    assert granted(world("t4:2", cgpu_policy=2), item) == "0: CGPU 4Gi; 1: CGPU 4Gi"


def test_numa_bind_keeps_a_containers_gpus_on_one_numa_node():
    gpus = [hardware.gpu("t4", index=i, numa_node=node) for i, node in enumerate([0, 1, 1])]
    item = pod({GPU: 2}, {"nvidia.com/numa-bind": "true"})
    assert granted(world(gpus), item) == "1: whole GPU; 2: whole GPU"


@pytest.mark.parametrize(("policy", "second"), [("binpack", "0"), ("spread", "1")])
def test_hamis_gpu_policy_chooses_the_gpu(policy, second):
    found, item = world("t4:2"), pod({MEM: 1024}, {"hami.io/gpu-scheduler-policy": policy})
    assert [granted(found, item)[0] for _ in range(2)] == ["0", second]


def test_every_honoured_name_is_tried():
    tried = {"nvidia.com/numa-bind", "aliyun.com/gpu-count"}  # in the tests above
    tried |= {"aliyun.com/gpu-core.percentage", "ack.node.gpu.placement"}  # in test_requests.py
    for item, *_ in HONOURED + BY_NODE_LABELS:
        tried |= {*item["metadata"]["annotations"], *item["spec"].get("nodeSelector", ())}
        tried |= trees.resources_of(item["spec"]["containers"][0]).keys()
    reached = {known_names.row_for(kind, name) for kind in Kind for name in tried}
    assert [row for row in ROWS if row.treatment is Treatment.HONOURED and row not in reached] == []


def with_name(row, **fields):
    name = row.name.replace("*", "x")
    env = [{"name": name, "value": "1"}] if row.kind is Kind.VARIABLE else []
    limits = SHARE | ({name: 0} if row.kind is Kind.RESOURCE else {})
    notes = {name: "1"} if row.kind is Kind.ANNOTATION else {}
    labels = {name: "1"} if row.kind is Kind.LABEL else {}
    return name, pod(
        None, notes, labels=labels, containers=[make.limited("c", limits, env=env)], **fields
    )


@pytest.mark.parametrize(
    "row", [r for r in ROWS if r.treatment is not Treatment.HONOURED], ids=lambda row: row.name
)
def test_each_other_name_is_treated_as_its_row_says(row):
    name, item = with_name(row)
    elsewhere = with_name(row, schedulerName="volcano")[1]
    for given_pod, is_refused in (
        (item, row.treatment is not Treatment.RECORD),
        (elsewhere, row.treatment is Treatment.REFUSED),
    ):
        if is_refused:
            with pytest.raises(
                InputError, match=re.escape(f"{name} is not supported: {row.remedy}")
            ):
                translated(given_pod)
        else:
            assert claims_of(given_pod) == claims_of(pod(SHARE))


def affinity(*terms):
    rules = [{"matchExpressions": [{"key": PRODUCT, "operator": "In", "values": t}]} for t in terms]
    required = {"nodeSelectorTerms": rules}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (pod({MEM: "4Gi"}), "a number of MiB, with no unit; did you mean 4096"),
        (pod({"aliyun.com/gpu-mem": "4Gi"}), "did you mean 4\\?"),
        (pod({"nvidia.com/gpu.shared": 2}), "ask for 1"),
        (pod({"volcano.sh/vgpu-cores": 101}), "write 1 to 100"),
        (pod({"deviceclass.resource.kubernetes.io/small": 2}), "the size small is of 1"),
        (pod(ONE, {"nvidia.com/vgpu-mode": "mig"}), "vgpu-mode: mig needs an amount of memory"),
        (pod({MEM: 1, CORES: 5}, {"nvidia.com/vgpu-mode": "mig"}), "vgpu-mode"),
        (pod(SHARE, {"nvidia.com/vgpu-mode": "MIG "}), "write hami-core, mps or mig"),
        (pod({"nvidia.com/mig-1g.10gb": 1}, {"nvidia.com/vgpu-mode": "mps"}), "rules out the MIG"),
        (pod(SHARE, {"hami.io/gpu-scheduler-policy": "topology-aware"}), "'topology-aware' is not"),
        (pod(SHARE, {"nvidia.com/numa-bind": "yes"}), "numa-bind"),
        (pod(SHARE, {"nvidia.com/use-gputype": '") || true || ("'}), "use-gputype: .* is not like"),
        (pod(SHARE, {"nvidia.com/use-gputype": ","}), "use-gputype: list from 1"),
        (pod(SHARE, {"nvidia.com/nouse-gpuuuid": "0"}), "nouse-gpuuuid"),
        (pod(notes={"gpu-fraction": "1"}), "gpu-fraction: '1' is not between 0 and 1"),
        (pod(notes={"gpu-memory": "4Gi"}), "gpu-memory: '4Gi' is not a number of MiB"),
        (pod(notes={"gpu-memory": "1", "gpu-fraction": ".5"}), "exactly one"),
        (pod(notes={"gpu-fraction-num-devices": "2"}), "needs gpu-fraction or gpu-memory"),
        (pod(ONE, {"gpu-fraction": "0.5"}), "asks for a GPU twice"),
        (
            pod(notes={"gpu-fraction": "0.5"}, schedulerName="kai-scheduler"),
            "remove the schedulerName",
        ),
        (pod(notes={"nvidia.com/mig-1g.5gb": "1"}), "nvidia.com/mig-1g.5gb is not supported"),
        (
            pod(
                notes={
                    f"nvidia.com/container.main.gpu-memory.{k}": v
                    for k, v in [("request", "1Gi"), ("limit", "2Gi")]
                }
            ),
            "the same request and limit",
        ),
        (pod(ONE, {f"a{n}": "" for n in range(10_000)}), "the limit is 10,000"),
        (pod(containers=[make.limited(f"c{n}", ONE) for n in range(129)]), "more than 128"),
        (pod(ONE, labels={"aliyun.com/gpu-count": "2"}), "remove the label"),
        (selecting({"nvidia.com/mig.strategy": "single"})[0], "does not say which MIG profile"),
        (pod(ONE, affinity=affinity(["A-MIG-1g.5gb"], ["Tesla-T4"])), "different MIG profiles"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_remedy(item, message):
    with pytest.raises(InputError, match=message):
        translated(item, CONTEXT)


def test_an_affinity_names_a_profile_as_a_selector_does():
    item = pod(ONE, affinity=affinity(["A-MIG-1g.10gb", "B-MIG-1g.10gb"]))
    assert granted(world("h100"), item) == "0: MIG 1g.10gb"


@pytest.mark.parametrize(
    "limits", [{GPU: 0}, {"nvidia.com/hostdev": 1}, {"deviceclass.resource.kubernetes.io/nic": 1}]
)
def test_a_pod_that_asks_for_no_gpu_is_left_alone(limits):
    item = pod(limits, {"hami.io/node-scheduler-policy": "spread"})
    assert translated(item, CONTEXT) == item


def test_a_template_of_an_earlier_release_keeps_its_name():
    assert templates.template_name({GPU: 1}) == "gpu-translated-ddd562ead5bf"


COUNTS = st.lists(st.integers(0, 4), max_size=3)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=4), COUNTS)
def test_a_pod_takes_as_many_gpus_as_kubernetes_counts_and_none_is_in_two_hands(inits, mains):
    first = [
        make.limited(f"i{n}", {GPU: count}, **({"restartPolicy": "Always"} if stays else {}))
        for n, (count, stays) in enumerate(inits)
    ]
    rest = [make.limited(f"m{n}", {GPU: count}) for n, count in enumerate(mains)]
    item = pod(initContainers=first, containers=rest)
    sizes = {a: d["requests"][0]["exactly"]["count"] for a, d in claims_of(item).items()}
    held, most = [], 0
    for container, runs_alone in translation.containers_of(translated(item)["spec"]):
        own = [use["name"] for use in container["resources"].get("claims", ())]
        asked = next(c for c in first + rest if c["name"] == container["name"])
        assert sum(map(sizes.get, own)) == asked["resources"]["limits"][GPU]
        assert not set(own) & set(held)
        most = max(most, sum(map(sizes.get, held + own)))
        held += [] if runs_alone else own
    assert sum(sizes.values()) == most


@pytest.mark.parametrize(
    ("init", "fields", "claims"),
    [
        (SHARE, {}, 1),
        ({GPU: 1, MEM: 1024}, {}, 1),
        ({GPU: 1, MEM: 9000}, {}, 2),
        (SHARE, {"image": "other"}, 2),
        (SHARE, {"restartPolicy": "Always"}, 2),
        (ONE, {}, 2),
    ],
)
def test_an_init_container_borrows_a_share_that_is_large_enough(init, fields, claims):
    assert len(claims_of(pod(SHARE, initContainers=[make.limited("i", init, **fields)]))) == claims


def test_two_gpus_never_become_two_seats_because_an_init_container_borrows_one():
    item = pod({GPU: 2}, initContainers=[make.limited("i", ONE)])
    assert granted(world("t4:2", labels=GKE), item) == "StrategyUnavailable"
    assert granted(world("t4:2", labels=SLICED), item) == "0: whole GPU; 1: whole GPU"


TWO = [make.limited(name, ONE) for name in "ab"]


@pytest.mark.parametrize(
    ("limit", "item", "message"),
    [
        (
            {"max": {MEM: "4096"}},
            pod(SHARE),
            "maximum nvidia.com/gpumem usage per Container is 4096",
        ),
        ({"max": {MEM: "4096"}}, make.asking(pod(), "8Gi"), "but it asks for 8192"),
        ({"max": {GPU: "1"}}, make.asking(pod(), "2"), "but it asks for 2"),
        ({"max": {GPU: "0"}}, pod({MEM: 1}), "but it asks for 1"),
        (
            {"type": "Pod", "max": {GPU: "1"}},
            pod(containers=TWO),
            "per Pod is 1, but it asks for 2",
        ),
        ({"type": "Pod", "max": {GPU: "1"}}, pod(ONE, initContainers=TWO), None),
        ({"max": {GPU: "1"}}, pod(containers=TWO), None),
        ({"min": {GPU: "1"}}, pod(ONE), "has to remove that min"),
        ({"min": {GPU: "0", "cpu": "1"}}, pod(ONE), None),
    ],
)
def test_a_limit_range_is_checked_before_the_resources_go(limit, item, message):
    context = Context(limit_ranges=[Unparsed.model_validate(make.limit_range(**limit))])
    if message:
        with pytest.raises(InputError, match=message):
            translated(item, context)
    else:
        stored = translated(item, context)["spec"]["containers"][0]["resources"]
        assert (stored["limits"], len(stored["claims"])) == ({GPU: "0"}, 1)
