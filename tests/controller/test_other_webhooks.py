"""A pod's GPUs stay with the containers that asked, whatever other mutating webhooks do."""

import copy
import itertools
import json
import re

import pytest

from controller.admission import serving
from controller.admission.translation import own_claims, templates
from controller.admission.translation.context import Context
from gpu_core.k8s.model import InputError
from tests.support import make, other_webhooks
from tests.support.cluster import Cluster
from tests.support.hardware import add_node
from tests.support.other_webhooks import (
    AFTER_ALL,
    BEFORE_ALL,
    EARLY,
    LABEL,
    LATE,
    annotating,
    limiting,
    putting_a_proxy_first,
    replacing,
    replacing_annotations,
    replacing_resources,
)
from tests.support.pods import bound
from tests.support.rest import ApiError
from tests.support.translating import translated

GPU, MEM = "nvidia.com/gpu", "nvidia.com/gpumem"
KEY, CONTAINER = f"{make.GROUP}/gpu", f"{make.GROUP}/container"
DEFAULT = "kubectl.kubernetes.io/default-container"
GATE = {"name": f"{make.GROUP}/allocation"}
BARE = [make.limited("main", {}), make.limited("helper", {})]
NIC = [{"name": "gpu-0", "resourceClaimTemplateName": "nic"}]


def pod(notes=None, limits=None, names=("main", "helper"), **fields):
    containers = [make.limited(name, limits if name == "main" and limits else {}) for name in names]
    item = make.pod("p", labels={LABEL: "true"}, containers=containers, **fields)
    return make.noted(item, notes or {})


def gets(item):
    """By container, the names of its templates. The name stands for all that was asked."""
    entries = item["spec"].get("resourceClaims", ())
    ours = {e["name"]: own_claims.template_of(e) for e in entries if templates.is_ours(e)}
    return {
        container["name"]: sorted(found)
        for container in item["spec"]["containers"]
        if (uses := container.get("resources", {}).get("claims"))
        and (found := [ours[use["name"]] for use in uses if use["name"] in ours])
    }


def admitted(api, item):
    return api.call("POST", f"{api.path('pods')}?dryRun=All", item)


ASKS = {
    "line": pod({KEY: "2"}),
    "named": pod({KEY: "2", CONTAINER: "helper"}),
    "kai": pod({"gpu-memory": "2048"}),
    "resource": pod(limits={GPU: 2}),
}
HARMLESS = {
    "proxy": [putting_a_proxy_first],
    "resources": [replacing_resources({"cpu": "1"})],
    "annotations": [replacing_annotations({"team": "a"})],
    "containers": [replacing(containers=BARE)],
    "claims": [replacing(resourceClaims=[])],
    "a claim of the same name": [replacing(resourceClaims=NIC)],
    "gates": [replacing(schedulingGates=[{"name": "example.test/other"}])],
    "proxy and annotations": [putting_a_proxy_first, replacing_annotations({})],
    "the whole spec": [
        replacing(containers=BARE, resourceClaims=[], schedulingGates=[], tolerations=[]),
        putting_a_proxy_first,
    ],
}
# What is written, what a webhook does to it, and the pod that would have asked for the same.
ASKING = {
    "adds a resource": (pod(), [replacing_resources({GPU: "1"})], pod(limits={GPU: 1})),
    "repeats a resource": (pod(limits={GPU: 1}), [limiting({GPU: "1"})], pod(limits={GPU: 1})),
    "raises a resource": (ASKS["resource"], [limiting({GPU: "3"})], pod(limits={GPU: 3})),
    "adds a limit": (
        pod(limits={GPU: 1}),
        [limiting({MEM: "4000"})],
        pod(limits={GPU: 1, MEM: 4000}),
    ),
    "replaces a share": (
        pod(limits={GPU: 1, MEM: 4000}),
        [replacing_resources({GPU: "1"})],
        pod(limits={GPU: 1}),
    ),
    "names a model": (
        ASKS["resource"],
        [annotating({"nvidia.com/use-gputype": "H100"})],
        pod({"nvidia.com/use-gputype": "H100"}, {GPU: 2}),
    ),
    "adds the annotation": (pod(), [replacing_annotations({KEY: "1"})], pod({KEY: "1"})),
    "adds it behind a proxy": (
        pod(),
        [putting_a_proxy_first, annotating({KEY: "1"})],
        pod({KEY: "1"}),
    ),
    "adds KAI's behind a proxy": (
        pod(),
        [putting_a_proxy_first, annotating({"gpu-memory": "2048"})],
        ASKS["kai"],
    ),
    "changes the annotation": (ASKS["line"], [annotating({KEY: "1"})], pod({KEY: "1"})),
    "replaces the annotation": (
        ASKS["line"],
        [putting_a_proxy_first, replacing_annotations({KEY: "1"})],
        pod({KEY: "1"}),
    ),
    "names the container": (ASKS["line"], [annotating({CONTAINER: "helper"})], ASKS["named"]),
    "names the default": (ASKS["line"], [annotating({DEFAULT: "helper"})], ASKS["named"]),
    "adds the named container": (
        pod({KEY: "1", CONTAINER: "proxy"}),
        [putting_a_proxy_first],
        pod({KEY: "1"}, names=["proxy"]),
    ),
}


def cases():
    for ask, item in ASKS.items():
        for name, edits in HARMLESS.items():
            yield f"{ask}, {name}", item, edits, item
    for name, case in ASKING.items():
        yield name, *case


def outcome(api, item):
    try:
        return admitted(api, item)
    except ApiError as error:
        return str(error)


def check_every_case(api, webhooks):
    # The API server itself refuses a container whose claim the pod no longer lists.
    remedy = r"keep that webhook off the pod|resources\.claims\[.\]: Not found"
    api.translating()
    for (name, item, edits, like), place in itertools.product(cases(), (EARLY, LATE, AFTER_ALL)):
        webhooks.edits = {place: edits}
        if isinstance(stored := outcome(api, item), str):
            assert (place, bool(re.search(remedy, stored))) == (AFTER_ALL, True), (name, stored)
            continue
        assert gets(stored) == gets(translated(like)) != {}, (name, place)
        assert not re.search(rf'"{GPU}\w*": "[1-9]', json.dumps(stored["spec"])), (name, place)
        assert GATE in stored["spec"].get("schedulingGates", ()) or place == AFTER_ALL, name


@pytest.fixture
def webhooks(api):
    with other_webhooks.running(api) as running:
        yield running


def test_a_pod_is_served_or_else_refused_whatever_another_webhook_does(api, webhooks):
    check_every_case(api, webhooks)


@pytest.mark.slow
def test_so_it_is_when_kube_scheduler_allocates(tmp_path):
    options = {"nodes": 0, "stand_in": True, "settings": ["allocator=scheduler"]}
    with (
        Cluster.up(tmp_path, **options) as api,
        api.test(),
        other_webhooks.running(api) as webhooks,
    ):
        check_every_case(api, webhooks)
        webhooks.edits = {}
        gang = {f"{make.GROUP}/gang-size": "4", KEY: "1"}
        job = json.dumps(make.noted(make.job("j", 0), gang))
        done = api.attempt("kubectl", "apply", "--dry-run=server", "-f-", stdin=job)
        assert (done.returncode, "needs allocator: controller" in done.stderr) == (0, True)
        for key in ("topology", "preferred-topology"):
            for item in (pod(), make.job("j", 4)):
                with pytest.raises(ApiError, match=f"{key} needs the chart value allocator"):
                    api.create(make.noted(item, gang | {f"{make.GROUP}/{key}": "rack"}))


def test_pods_run_on_what_other_webhooks_asked_for_and_the_event_names_the_container(api, webhooks):
    add_node(api, "a", "t4:8")
    api.translating()
    webhooks.edits = {BEFORE_ALL: [putting_a_proxy_first], LATE: [replacing_resources({GPU: "1"})]}
    api.create(pod() | {"metadata": {"name": "executor", "labels": {LABEL: "true"}}})
    webhooks.edits = {BEFORE_ALL: [putting_a_proxy_first]}
    api.create(pod({KEY: "1Gi"}))
    webhooks.edits = {LATE: [replacing_annotations({})]}
    stripped = pod({KEY: "2Gi"})
    api.create(stripped | {"metadata": stripped["metadata"] | {"name": "stripped"}})
    for name in ("executor", "p", "stripped"):
        bound(api, name)
        assert len(api.grants(name)) == 1
        assert api.event(name, "Granted").endswith(") for container main")
    assert api.warnings() == []


def test_a_pod_that_loses_both_its_ask_and_its_claim_or_a_gangs_gate_is_refused(api, webhooks):
    webhooks.edits = {EARLY: [replacing_annotations({}), replacing(containers=BARE)]}
    with pytest.raises(ApiError, match="no container has the claim gpu-0"):
        admitted(api, ASKS["line"])
    no_trace = [replacing_annotations({}), *HARMLESS["the whole spec"]]
    for edits in ({LATE: no_trace}, {BEFORE_ALL: [replacing_annotations({})]}):
        webhooks.edits = edits
        with pytest.raises(ApiError, match="which a mutating webhook has dropped"):
            admitted(api, ASKS["line"])
    member = make.annotated(make.pod("p", ["t"], labels={LABEL: "true"}), gang_size="1")
    webhooks.edits = {LATE: [replacing(schedulingGates=[])]}
    assert admitted(api, member)["spec"]["schedulingGates"] == [GATE]
    webhooks.edits = {AFTER_ALL: [replacing(schedulingGates=[])]}
    with pytest.raises(ApiError, match="it lacks the gate"):
        admitted(api, member)
    webhooks.edits = {EARLY: [replacing(nodeName="a")]}
    assert list(gets(admitted(api, ASKS["line"]))) == ["main"]
    webhooks.edits = {}
    with pytest.raises(ApiError, match="no container 'mian'; did you mean main"):
        admitted(api, pod({KEY: "1", CONTAINER: "mian"}))


def test_a_pod_that_loses_one_of_our_keys_is_refused_unless_its_claims_say_the_same(api, webhooks):
    api.translating()
    gang = {f"{make.GROUP}/gang-size": "1"}
    own_claim = make.noted(make.pod("p", ["t"], labels={LABEL: "true"}), gang)
    typed = pod({KEY: "1", f"{make.GROUP}/gpu-type": "nvidia-l4"})
    in_a_rack = pod(gang | {KEY: "1", f"{make.GROUP}/topology": "rack"})
    labelled = pod(gang | {KEY: "1"})
    labelled["metadata"]["labels"][f"{make.GROUP}/gang"] = "a"
    clearing, asking = replacing_annotations({}), replacing_annotations({KEY: "1"})
    for item, place, edit, lost in (
        (pod(gang | {KEY: "1"}), EARLY, clearing, "gang-size"),
        (pod(gang, {GPU: 1}), BEFORE_ALL, clearing, "gang-size"),
        (own_claim, LATE, clearing, "gang-size"),
        (in_a_rack, LATE, replacing_annotations(gang | {KEY: "1"}), "topology"),
        (typed, LATE, asking, "gpu-type"),
        (typed, AFTER_ALL, asking, "gpu-type"),
        (ASKS["named"], BEFORE_ALL, asking, "container"),
        (labelled, LATE, lambda item: item["metadata"].update(labels={LABEL: "true"}), "gang"),
    ):
        webhooks.edits = {place: [edit]}
        with pytest.raises(ApiError, match=f"/{lost}, which a mutating webhook has dropped"):
            admitted(api, item)
    webhooks.edits = {LATE: [clearing]}
    assert (
        gets(admitted(api, typed)) == gets(translated(typed)) != gets(translated(pod({KEY: "1"})))
    )


def test_a_plain_pod_brings_no_call_one_with_the_annotation_two_and_a_translated_one_three(api):
    def calls():
        lines = api.call("GET", "/metrics").splitlines()
        ours = (
            line for line in lines if line.startswith("apiserver_admission_webhook_request_total")
        )
        return sum(float(line.split()[-1]) for line in ours if make.GROUP in line)

    api.translating()
    gang = make.noted(ASKS["line"], {f"{make.GROUP}/gang-size": "1"})
    counts, items = [calls()], [pod(), make.pod("p", ["t"]), gang, *ASKS.values()]
    for item in items:
        admitted(api, item)
        counts.append(calls())
    assert [after - before for before, after in itertools.pairwise(counts)] == [0, 1, 2, 2, 2, 3, 3]


@pytest.mark.parametrize("notes", [{KEY: "8Gi"}, {"gpu-memory": "2048"}])
@pytest.mark.parametrize(
    ("names", "more", "chosen"),
    [
        (["wait", "main"], {}, "wait"),
        (["wait", "main"], {DEFAULT: "main"}, "main"),
        (["wait", "main"], {DEFAULT: "gone"}, "wait"),
        (["linkerd-proxy", "main"], {}, "main"),
        (["linkerd-proxy"], {}, "linkerd-proxy"),
    ],
)
def test_the_gpu_goes_to_the_default_container_and_a_copy_chooses_the_same(
    notes, names, more, chosen
):
    stored = translated(pod(notes | more, names=names))
    assert list(gets(stored)) == [chosen]
    assert translated(stored) == stored
    restored = copy.deepcopy(stored)
    putting_a_proxy_first(restored)
    assert gets(translated(restored)) == gets(stored)
    del restored["metadata"]["annotations"][f"{make.GROUP}/served"]  # as earlier releases wrote it
    assert gets(translated(restored)) == gets(stored)


def test_a_named_container_wins_over_the_default_one():
    assert list(gets(translated(pod({KEY: "1", DEFAULT: "main", CONTAINER: "helper"})))) == [
        "helper"
    ]


def test_translating_a_copy_keeps_its_claims_and_follows_a_renamed_container():
    init = [make.limited("init", {GPU: 1})]
    stored = translated(pod({KEY: "1", CONTAINER: "helper"}, {GPU: 3}, initContainers=init))
    assert translated(stored) == stored
    stored["spec"]["containers"][0]["name"] = "renamed"
    assert gets(translated(stored)) == gets(stored)
    del stored["spec"]["containers"][0]
    with pytest.raises(InputError, match="'main' asked for a GPU, and has been taken out"):
        translated(stored)


def test_the_record_as_it_was_first_written_still_opens_and_a_damaged_one_is_refused():
    note = '{"version": 1, "container": "helper", "resources": {"main": {"%s": 2}}, "digest": "0"}'
    item = pod({KEY: "1", f"{make.GROUP}/served": note % GPU})
    served, _ = serving.served(item, Context(), "Pod p", translating=False)
    assert gets(served) == gets(translated(pod({KEY: "1", CONTAINER: "helper"}, {GPU: 2})))
    with pytest.raises(InputError, match="served is damaged; remove it"):
        translated(pod({KEY: "1", f"{make.GROUP}/served": "[]"}))


def test_a_pod_that_a_queue_holds_gets_a_template_for_that_to_read(api, webhooks):
    def queueing(item):
        item["metadata"]["labels"]["kueue.x-k8s.io/managed"] = "true"
        if (gate := {"name": "kueue.x-k8s.io/admission"}) not in item["spec"]["schedulingGates"]:
            item["spec"]["schedulingGates"].append(gate)

    def source(item):
        (entry,) = admitted(api, item)["spec"]["resourceClaims"]
        return entry.keys() - {"name"}

    labelled = pod({KEY: "1"})
    labelled["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "gpus"
    assert source(labelled) == {"resourceClaimTemplateName"}
    assert source(pod({KEY: "1"})) == {"resourceClaimName"}
    webhooks.edits = {LATE: [queueing]}
    assert source(pod({KEY: "1"})) == {"resourceClaimTemplateName"}
