"""What a pod or a workload is told at apply: of its keys, its gang, its topology and its runtime."""

import copy
import json
import re

import pytest

from controller.admission import keys, manifests, outside, owners
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError
from tests.support import make
from tests.support.cluster import ROOT, eventually
from tests.support.hardware import add_node
from tests.support.rest import ApiError

OURS = f"{make.GROUP}/"
KAI = "kai.scheduler/topology-required-placement"
SHM = {"name": "shm", "mountPath": "/dev/shm"}
VISIBLE = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}


def template(size=None, gpu="1", labels=None, notes=None, **spec):
    own = {f"{OURS}gang-size": size and str(size), f"{OURS}gpu": gpu}
    annotations = {key: text for key, text in own.items() if text} | (notes or {})
    metadata = {"labels": {"app": "w", **(labels or {})}, "annotations": annotations}
    return {"metadata": metadata, "spec": make.pod("w", **spec)["spec"]}


def workload(version, kind, **spec):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "w"}, "spec": spec}


def app(kind, pods, **spec):
    return workload("apps/v1", kind, selector={"matchLabels": {"app": "w"}}, template=pods, **spec)


def job(pods, **spec):
    pods = pods | {"spec": pods["spec"] | {"restartPolicy": "Never"}}
    return workload("batch/v1", "Job", template=pods, **spec)


def cron_job(pods, **spec):
    inner = {"spec": job(pods, **spec)["spec"]}
    return workload("batch/v1", "CronJob", schedule="@yearly", jobTemplate=inner)


def job_set(*parts):
    """Each part is a template, its replicas and its parallelism."""
    jobs = [
        {
            "name": f"j{n}",
            "replicas": copies,
            "template": {"spec": job(pods, parallelism=each)["spec"]},
        }
        for n, (pods, copies, each) in enumerate(parts)
    ]
    return workload("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=jobs)


def groups(size, workers, leader=None, **spec):
    group = {"size": size, "workerTemplate": workers} | (
        {"leaderTemplate": leader} if leader else {}
    )
    kind = ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet")
    return workload(*kind, leaderWorkerTemplate=group, **spec)


def with_own(item, **metadata):
    return item | {"metadata": item["metadata"] | metadata}


def rolling(**update):
    return {"type": "RollingUpdate", "rollingUpdate": update}


def apply(api, item, *flags):
    """Whether it was taken, and what was said."""
    words = ("kubectl", "apply", "-n", api.namespace, *flags, "-f-")
    done = api.attempt(*words, stdin=json.dumps(item))
    return done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (f"{OURS}gpus", f"did you mean {OURS}gpu?"),
        (f"{OURS}GPU", f"did you mean {OURS}gpu?"),
        (f"{OURS}gpu-memory", f"did you mean {OURS}gpu?"),
        ("gpu.nvidia.com/gpu", f"did you mean {OURS}gpu?"),
        ("gpu.resources.nvidia.com/gang-size", f"did you mean {OURS}gang-size?"),
        (f"{OURS}gangsize", f"did you mean {OURS}gang-size?"),
        (f"{OURS}gang_size", f"did you mean {OURS}gang-size?"),
        (f"{OURS}moveable", f"did you mean {OURS}movable?"),
        (f"{OURS}neighbors", f"did you mean {OURS}neighbours?"),
        (f"{OURS}gpuType", f"did you mean {OURS}gpu-type?"),
        (f"{OURS}prefered-topology", f"did you mean {OURS}preferred-topology?"),
        (f"{OURS}required-topology", f"did you mean {OURS}topology?"),
        (f"{OURS}topology-preferred", f"did you mean {OURS}preferred-topology?"),
        ("nvidia.com/gang-size", f"did you mean {OURS}gang-size?"),
        ("resource.nvidia.com/gang-size", f"did you mean {OURS}gang-size?"),
        (f"{OURS}movable", '\'2\' is not valid; write "true" or "false"'),
        (f"{OURS}gangs", f"did you mean the label {OURS}gang?"),
        (f"{OURS}gang", "move it to the labels"),
        (f"{OURS}max-runtime", "'2' is not a duration; give it a unit"),
        (f"{OURS}time-limit", f"did you mean {OURS}max-runtime?"),
        (f"{OURS}cost-centre", "there is no such key; remove it (valid annotations: gpu, "),
        (f"{OURS}suspend", '\'2\' is not valid; write "true" or "false"'),
        (f"{OURS}suspended", f"did you mean {OURS}suspend?"),
    ],
)
@pytest.mark.parametrize("gpu", ["1", None])
def test_an_unknown_key_is_refused_with_the_nearest(key, message, gpu):
    pods = template(gpu=gpu, notes={key: "2"})
    items = [make.noted(make.pod("p"), pods["metadata"]["annotations"]), job(pods), cron_job(pods)]
    for item in (*items, job_set((template(), 1, 1), (pods, 1, 1)), groups(2, template(), pods)):
        with pytest.raises(InputError) as refusal:
            manifests.check_keys(item, None, "It")
        assert key in str(refusal.value)
        assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (job(template(labels={f"{OURS}gang-size": "2"})), "move it to the annotations"),
        (job(template(labels={f"{OURS}gangsize": "2"})), "did you mean the annotation"),
        (with_own(job(template()), annotations={f"{OURS}gang-size": "2"}), "on a Job itself"),
        (with_own(job(template()), labels={f"{OURS}gang": "g"}), "template, among the labels"),
        (with_own(groups(2, template()), annotations={f"{OURS}toplogy": "r"}), "/topology?"),
        (job(template(gpu=None, notes={f"{OURS}container": "main"})), "needs .*/gpu beside it"),
    ],
)
def test_a_misplaced_key_is_refused(item, message):
    with pytest.raises(InputError, match=message):
        manifests.check_keys(item, None, "It")


def test_a_key_on_the_job_of_a_cron_job_is_refused():
    item = cron_job(template())
    item["spec"]["jobTemplate"]["metadata"] = {"annotations": {f"{OURS}gang-size": "2"}}
    with pytest.raises(InputError, match="does nothing on a Job's template"):
        manifests.check_keys(item, None, "It")


def test_a_stored_replica_set_with_its_deployments_mistake_can_be_orphaned():
    orphan = with_own(app("ReplicaSet", template()), annotations={f"{OURS}gang-size": "2"})
    owned = with_own(orphan, ownerReferences=[make.owner()])
    assert manifests.check_keys(owned, None, "It") == []
    assert "stored so" in manifests.check_keys(orphan, owned, "It")[0]


def test_known_keys_other_projects_keys_and_a_charts_common_ones_pass():
    others = ["nvidia.com/gpu", "gpu.example.com/gpu", "gpu.nvidia.com/class"]
    notes = dict.fromkeys([*keys.ANNOTATIONS, *keys.UNCHECKED, *others], "1")
    notes |= {f"{OURS}movable": "True", f"{OURS}suspend": "false", f"{OURS}max-runtime": "1d"}
    labels = dict.fromkeys([*keys.LABELS, *keys.UNCHECKED, "gpu.nvidia.com/gpu-type"], "1")
    item = with_own(job(template(labels=labels, notes=notes)), annotations=notes, labels=labels)
    assert manifests.check_keys(item, None, "It") == []


def test_the_reference_lists_every_key_that_users_write():
    section = (ROOT / "docs/reference.md").read_text().partition("## On pods")[2]
    written = (key.removeprefix(OURS) for key in (*keys.ANNOTATIONS, *keys.LABELS))
    assert [name for name in written if f"`{name}`" not in section] == []


FOUR, CPU_ONLY = template(4), template(4, gpu=None)
LABELLED = template(4, labels={f"{OURS}gang": "g"})
NEVER = {
    "parallelism is 2; set parallelism to at least 4": job(FOUR, parallelism=2, completions=8),
    "completions is 3; set completions": job(FOUR, parallelism=4, completions=3),
    "parallelism is 1": cron_job(FOUR),
    "replicas is 3": app("Deployment", FOUR, replicas=3),
    "replicas is 2": app("ReplicaSet", FOUR, replicas=2),
    "set podManagementPolicy: Parallel": app("StatefulSet", FOUR, replicas=4),
    "it has only 3 pods": job_set((FOUR, 1, 3), (CPU_ONLY, 1, 1)),
    "it has only 2 pods": job_set((FOUR, 2, 1), (template(), 1, 2)),
    "as 3 and as 4": job_set((FOUR, 1, 3), (template(3), 1, 1)),
    "each group has only 2 pods": groups(2, FOUR, replicas=2),
    "each group has only 3 pods": groups(4, FOUR, template(gpu=None)),
    "'four' is not a whole number": app("DaemonSet", template("four")),
}
WARNED = {
    "its autoscaler's minimum": app("Deployment", FOUR),
    "only 2 of the 4 new pods.*Recreate.*maxSurge: 100%": app("Deployment", FOUR, replicas=4),
    "only 3 of the 4": app("Deployment", FOUR, replicas=8, strategy=rolling(maxSurge=1)),
    "would stall": app("Deployment", FOUR, replicas=0),
}
WHOLE = [
    job(FOUR, parallelism=4, completions=6),
    job(FOUR, parallelism=0),
    job(LABELLED, parallelism=1),
    job(template(1)),
    job(template(4, labels={"jobset.sigs.k8s.io/jobset-name": "restored"})),
    with_own(job(FOUR, parallelism=2), ownerReferences=[make.owner() | {"kind": "JobSet"}]),
    with_own(
        app("StatefulSet", FOUR, replicas=3, podManagementPolicy="Parallel"),
        labels={"leaderworkerset.sigs.k8s.io/name": "w"},
        ownerReferences=[make.owner() | {"kind": "Pod"}],
    ),
    app("Deployment", FOUR, replicas=4, strategy={"type": "Recreate"}),
    app("Deployment", FOUR, replicas=4, strategy=rolling(maxSurge="100%")),
    app("Deployment", FOUR, replicas=4, strategy=rolling(maxSurge=2, maxUnavailable=2)),
    app("Deployment", FOUR, replicas=8),
    app("StatefulSet", FOUR, replicas=4, podManagementPolicy="Parallel"),
    app("DaemonSet", FOUR),
    job_set((FOUR, 2, 2), (template(gpu=None), 1, 1)),
    job_set((CPU_ONLY, 1, 4)),
    groups(4, FOUR, FOUR, startupPolicy="LeaderReady"),
    groups(5, FOUR, template(gpu=None)),
    workload("batch.volcano.sh/v1alpha1", "Job", tasks=[{"replicas": 4, "template": FOUR}]),
]


@pytest.mark.parametrize("message", NEVER)
def test_an_owner_that_could_never_make_its_gang_is_refused(message):
    with pytest.raises(InputError, match=message):
        owners.check(NEVER[message], None, "It")


@pytest.mark.parametrize("message", WARNED)
def test_one_whose_gang_depends_on_what_comes_later_is_warned(message):
    (finding,) = owners.check(WARNED[message], None, "It")
    assert re.search(message, finding.message)


@pytest.mark.parametrize("item", WHOLE, ids=lambda item: item["kind"])
def test_one_that_makes_a_whole_gang_is_told_nothing(item):
    assert owners.check(item, None, "It") == []


@pytest.mark.parametrize("message", NEVER)
def test_one_that_is_stored_so_can_be_edited(message):
    edited = copy.deepcopy(NEVER[message])
    edited["spec"]["suspend"] = True
    said = [finding.message for finding in owners.check(edited, NEVER[message], "It")]
    assert len(said) == ("four" not in message)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (job(template(2, notes={f"{OURS}topology": "rack=a"})), "not the key of a node label"),
        (
            job(template(notes={f"{OURS}topology": "rack"})),
            "keeps a gang together, and this is none",
        ),
        (job(template(2, notes={KAI: "rack"})), f"put {OURS}topology with the same"),
        (
            with_own(job(template(2)), annotations={KAI: "rack"}),
            f"put {OURS}topology with the same",
        ),
    ],
)
def test_a_topology_that_nothing_would_honour_is_refused_unless_it_was_stored(item, message):
    with pytest.raises(InputError, match=message):
        manifests.check_topology(item, None, Policy(), "It")
    assert message in manifests.check_topology(item, item, Policy(), "It")[0]


def running(*variables, gpu=None, **spec):
    return template(gpu=gpu, containers=[make.limited("main", {}, env=list(variables))], **spec)


@pytest.mark.parametrize(
    ("pods", "words"),
    [
        (running(VISIBLE), "container main sets NVIDIA_VISIBLE_DEVICES"),
        (running(runtimeClassName="nvidia-cdi"), "runtimeClassName: nvidia-cdi with no request"),
        (running(VISIBLE | {"value": "void"}, runtimeClassName="nvidia"), None),
        (running(VISIBLE, gpu="1", runtimeClassName="nvidia"), None),
        (template(gpu=None, limits={"nvidia.com/gpu": 1}, runtimeClassName="nvidia"), None),
        (running(runtimeClassName="gvisor"), None),
    ],
)
def test_gpus_outside_the_books_are_warned_of(pods, words):
    warning = outside.runtime_warning(pods)
    assert warning.startswith(words) if words else warning is None


def any_object(item):
    """A CRD for the item's kind that takes anything."""
    group, _, version = item["apiVersion"].partition("/")
    plural = f"{item['kind'].lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": item["kind"], "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    crd = workload("apiextensions.k8s.io/v1", "CustomResourceDefinition", **spec)
    return with_own(crd, name=f"{plural}.{group}")


def test_the_api_server_sends_each_kind_to_the_webhook(api):
    slip = template(gpu=None, notes={f"{OURS}moveable": "true"})
    by_resource = template(gpu=None, limits={"nvidia.com/gpu": 1})
    workers = {"Worker": {"replicas": 2, "template": by_resource}}
    torch = workload("kubeflow.org/v1", "PyTorchJob", pytorchReplicaSpecs=workers)
    custom = (job_set((slip, 1, 1)), groups(2, template(gpu=None), slip), torch)
    api.add_for_test(*map(any_object, custom))
    api.create(make.template("own", make.devices()))
    by_claim = job(template(gpu=None, templates=["own"]))

    def refusal(item):
        group = item["apiVersion"]
        path = f"/apis/{group}/namespaces/{api.namespace}/{item['kind'].lower()}s?dryRun=All"
        try:
            api.call("POST", path, item)
        except ApiError as error:
            return str(error)
        return ""

    for item in (*custom[:2], cron_job(slip)):
        eventually(lambda item=item: f"did you mean {OURS}movable" in refusal(item))
    for message, item in NEVER.items():
        assert message in refusal(item)
    assert [refusal(item) for item in WHOLE[:-1]] == [""] * len(WHOLE[:-1])
    numbers = make.container(resources={"requests": {"cpu": 1}}, volumeMounts=[SHM])
    sharing = json.dumps(groups(2, template(gpu="8Gi", containers=[numbers])))
    done = api.attempt("kubectl", "create", "-n", api.namespace, "-f-", stdin=sharing)
    assert (done.returncode, "replaces its volume at /dev/shm" in done.stderr) == (0, True)
    assert "'8GB' is not valid" in refusal(groups(2, template(gpu="8GB")))
    assert "is not honoured" in refusal(with_own(by_claim, annotations={KAI: "rack"}))
    for_kai = [with_own(item, annotations={KAI: "rack"}) for item in (job(by_resource), torch)]
    eventually(lambda: [refusal(item) for item in for_kai] == ["", ""])
    api.translating()
    assert all("is not honoured" in refusal(item) for item in for_kai)
    for notes, message in (
        ({f"{OURS}moveable": "true"}, "did you mean"),
        ({f"{OURS}gpu": "1", f"{OURS}gang-size": "2"}, "and no owner"),
        ({f"{OURS}gpu": "1", f"{OURS}topology": "rack"}, "this is none"),
    ):
        with pytest.raises(ApiError, match=message):
            api.create(make.noted(make.pod("p"), notes))


def test_apply_shows_the_warnings_and_fit_says_the_same(api):
    add_node(api, "a", "t4:8")
    stalling, never = app("Deployment", FOUR, replicas=4), job(FOUR, parallelism=2)
    for item, words, is_taken in ((stalling, "maxSurge: 100%", True), (never, "is 2; set", False)):
        taken, said = apply(api, item, "--dry-run=server")
        assert (taken, words in said) == (is_taken, True)
        asked = ("kubectl", "gpu", "fit", "-n", api.namespace, "-f", "-", "-o", "json")
        (verdict,) = json.loads(api.attempt(*asked, stdin=json.dumps(item)).stdout)["workloads"]
        told = verdict["error"] or verdict["warnings"][0]["message"]
        assert told.rpartition(" w: ")[2] in said
        assert verdict["wouldStart"] == (4 if is_taken else 0)
    pod = workload("v1", "Pod", **running(VISIBLE)["spec"])
    for item in (pod, app("Deployment", running(runtimeClassName="nvidia"))):
        taken, said = apply(api, item, "--dry-run=server")
        assert (taken, "outside the GPU driver's books" in said) == (True, True)
    for_kai = app("Deployment", template(gpu=None, notes={"gpu-fraction": "0.5"}))
    assert "would start with no GPU" in apply(api, for_kai, "--dry-run=server")[1]
    api.translating()
    assert apply(api, for_kai, "--dry-run=server") == (True, "")


def test_what_was_stored_with_a_mistake_can_be_edited_scaled_and_deleted(api):
    slip = {f"{OURS}moveable": "true"}
    stored = app("Deployment", template(4, notes=slip), replicas=2)
    api.sandbox.stop("controller")
    api.create(stored, make.noted(make.pod("p"), slip))
    api.sandbox.start("controller")
    api.wait_for_leader()
    api.patch("pods", "p", {"metadata": {"annotations": {f"{OURS}movable": "true"}}})
    with pytest.raises(ApiError, match="did you mean"):
        api.patch("pods", "p", {"metadata": {"labels": {f"{OURS}gangs": "g"}}})
    edited = make.noted(stored, {"restarted": "now"})
    taken, said = apply(api, edited)
    assert (taken, "moveable" in said, "replicas is 2" in said) == (True, True, True)
    assert not apply(api, make.noted(edited, {f"{OURS}gangsize": "2"}))[0]
    assert not apply(api, make.noted(edited, {f"{OURS}gang-size": "3"}))[0]
    api.patch("deployments", "w", {"spec": {"replicas": 0}})
    api.run("kubectl", "delete", "deployment", "w", "--cascade=foreground", "-n", api.namespace)
    assert api.list("deployments") == []
