"""`kubectl gpu fit` foretells what test_real_controllers.py sees of exclusive placement."""

import pytest

from tests.kubectl_gpu.test_fit import as_text, fit, run
from tests.support import make
from tests.support.hardware import add_node
from tests.support.pods import bound
from tests.workloads import gangs


@pytest.mark.slow
def test_it_counts_only_the_racks_that_an_exclusive_group_could_have(api):
    def would_start(*items):
        return sum(found["wouldStart"] for found in fit(api, *items))

    halves = gangs.jobset(gangs.jobs("half", 2, replicas=2), annotations=gangs.JOB_IN_A_RACK)
    group, job = gangs.ALL["lws-exclusive"], gangs.ALL["jobset-exclusive"]
    add_node(api, "a-1", "t4:2", {gangs.RACK: "a"})
    add_node(api, "b-1", "t4:2", {gangs.RACK: "b"})
    assert [would_start(item) for item in (group, job, halves, gangs.ALL["lws"])] == [0, 0, 4, 4]

    add_node(api, "a-2", "t4:8", {gangs.RACK: "a"})
    two_groups = group | {"spec": group["spec"] | {"replicas": 2}}
    three_jobs = gangs.jobset(gangs.jobs("third", 2, replicas=3), annotations=gangs.JOB_IN_A_RACK)
    assert [would_start(item) for item in (group, job, two_groups, three_jobs)] == [4] * 4


@pytest.mark.slow
def test_it_names_a_field_of_the_wrong_type(api):
    (of_job,), (of_group,) = gangs.JOB_IN_A_RACK, gangs.GROUP_IN_A_RACK
    for item, field in (
        (gangs.jobset(gangs.jobs("all", 4), annotations={of_job: True}), of_job),
        (gangs.jobset(gangs.jobs("all", 4), annotations=[of_job]), "metadata.annotations"),
        (gangs.leader_worker_set({of_group: None}), of_group),
        (gangs.leader_worker_set(subGroupPolicy=2), "subGroupPolicy"),
        (gangs.leader_worker_set(size=0), "size"),
    ):
        done = run(api, as_text([item]))
        assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
        assert field in "".join((done.stdout + done.stderr).split())


@pytest.mark.slow
def test_each_template_has_its_own_cost_and_a_sets_present_pods_count_as_free(api):
    add_node(api, "a", "t4:4")
    for item, label in (
        (gangs.ALL["lws"], "leaderworkerset.sigs.k8s.io/name"),
        (gangs.ALL["jobset"], "jobset.sigs.k8s.io/jobset-name"),
    ):
        api.create(make.asking(make.pod("old", labels={label: gangs.NAME}), "1"))
        bound(api, "old")
        found = fit(api, item)
        assert [each["wouldStart"] for each in found] == [1, 3]
        assert [float(*each["cost"]["gpus"].values()) for each in found] == [1, 3]
        api.attempt("kubectl", "delete", "pod", "old", "--force", "-n", api.namespace)
