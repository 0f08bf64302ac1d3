"""`kubectl gpu fit` foretells what test_real_controllers.py sees of exclusive placement."""

import pytest

from tests.kubectl_gpu.test_fit import fit
from tests.support.hardware import add_node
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
