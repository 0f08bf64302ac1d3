"""A guarantee by GPU type is reclaimed, on the real kubelet."""

import pytest

from tests.support import make, organisation
from tests.support.cluster import eventually
from tests.support.tree_judge import H100, L4


def wanting(name, gpu_type):
    return make.asking(make.annotated(make.pod(name), gpu_type=gpu_type), "1")


@pytest.mark.slow
def test_the_team_that_paid_for_the_h100_gets_it_from_one_that_paid_for_l4s(cluster):
    cluster.use_gpus("h100:1,l4:4")
    paid, other = cluster.namespace, cluster.new_namespace()
    cluster.add_for_test(
        organisation.budget("paid", namespaces=[paid], guaranteed=organisation.h100s(1)),
        organisation.budget("other", namespaces=[other], guaranteed={"gpus": {L4: 4}}),
    )
    eventually(lambda: cluster.budget_status("other"))
    for name, gpu_type in (("borrower", H100), ("owned", L4)):
        cluster.create(wanting(name, gpu_type), namespace=other)
    for name in ("borrower", "owned"):
        cluster.running(name, other)
    (lent,) = cluster.grants("borrower", other)
    eventually(lambda: cluster.budget_status("other")["borrowed"].get("gpus"))

    cluster.create(wanting("owner", H100))
    cluster.running("owner")
    assert [grant["gpuUUID"] for grant in cluster.grants("owner")] == [lent["gpuUUID"]]
    eventually(lambda: cluster.pod_names(other) == {"owned"})
    assert cluster.get("pods", "owned", other)["status"]["phase"] == "Running"
    events = cluster.list("events", other, "fieldSelector=reason=Reclaimed")
    assert [event["involvedObject"]["name"] for event in events] == ["borrower"]
