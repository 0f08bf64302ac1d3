"""The late pods that are foretold from a pod's labels alone, when its owner cannot be read."""

import pytest

from gpu_core.api import stages, topology
from gpu_core.k8s.objects import Metadata


@pytest.mark.parametrize(
    ("counts", "followers"),
    [
        ({}, 5),
        ({"replicatedjob-replicas": "2"}, 2),
        ({"replicatedjob-replicas": "2", "global-replicas": "3"}, 1),
    ],
)
def test_an_exclusive_job_has_its_part_of_the_gang(counts, followers):
    labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in counts.items()}
    first = Metadata(labels=labels, annotations={topology.JOBSET_EXCLUSIVE: "rack"})
    assert [late.pods for late in stages.late_job_pods(first, None, 6)] == [followers]
