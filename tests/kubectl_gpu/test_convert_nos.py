import json

import pytest
from ruamel.yaml import YAML

from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.convert import convert
from tests.support import make

QUOTAS = """\
apiVersion: nos.nebuly.com/v1alpha1
kind: CompositeElasticQuota
metadata: {name: vision, namespace: admin}
spec:
  namespaces: [vision-dev, vision-prod]
  min: {nos.nebuly.com/gpu-memory: 64, cpu: 8}
  max: {nos.nebuly.com/gpu-memory: "160"}
status: {used: {cpu: 1}}
---
apiVersion: nos.nebuly.com/v1alpha1
kind: ElasticQuota
metadata: {name: quota, namespace: speech}
spec:
  min: {nvidia.com/gpu: 1, nvidia.com/mig-1g.10gb: 1}
"""


def converted(text, **options):
    notes = []
    output = convert([("in", text.encode())], notes.append, **options)
    return list(YAML(typ="safe").load_all(output)), "\n".join(notes)


def test_quotas_become_budgets_and_what_changes_is_said():
    budgets, notes = converted(QUOTAS)
    assert budgets == [
        make.budget("vision", ["vision-dev", "vision-prod"], "64Gi", "160Gi", weight=64),
        make.budget("speech", ["speech"], "42Gi", weight=42),
    ]
    for text in ("spec.min: cpu is dropped", "taken as 32Gi", "count MPS shares"):
        assert text in notes


def test_weights_keep_their_proportions_past_the_largest_one():
    budgets, _ = converted(QUOTAS.replace("64", "2000").replace('"160"', "4000"))
    assert [budget["spec"]["weight"] for budget in budgets] == [1000, 21]


def test_quotas_convert_as_kubectl_lists_them():
    quota = {
        "apiVersion": "nos.nebuly.com/v1alpha1",
        "kind": "ElasticQuota",
        "metadata": {"name": "quota", "namespace": "speech", "uid": "1", "resourceVersion": "4"},
        "spec": {"min": {"nvidia.com/gpu": "500m"}, "max": {"nos.nebuly.com/gpu-memory": "1k"}},
    }
    (listed,), _ = converted(json.dumps({"apiVersion": "v1", "kind": "List", "items": [quota]}))
    assert listed["items"] == [make.budget("speech", ["speech"], "16Gi", "1000Gi", weight=16)]


def test_a_maximum_of_zero_stays_a_limit():
    budgets, _ = converted(QUOTAS.replace("64", "0").replace('"160"', "0"))
    assert budgets[0]["spec"]["limit"] == {"memory": "0Gi"}


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("namespace: speech", "namespace: vision-dev", "namespace vision-dev is also in in:1"),
        ("namespace: speech", "namespace: vision", "the name vision is also in in:1"),
        (", namespace: speech", "", "metadata.namespace: is required"),
        ('"160"', "160Gi", "spec.max.nos.nebuly.com/gpu-memory: '160Gi' is not a plain number"),
        ('"160"', "32", "limit.memory: is below guaranteed.memory"),
        ('gpu-memory: "160"', 'gpu-memroy: "160"', "gpu-memroy: cannot be converted"),
        ("kind: ElasticQuota", "kind: Elasticquota", "kind: is not one of nos's"),
        ("  max:", "  maximum:", "spec.maximum: unknown field"),
        ('{nos.nebuly.com/gpu-memory: "160"}', "160", "spec.max must be a map"),
    ],
)
def test_a_quota_that_cannot_be_converted_is_named(old, new, text):
    with pytest.raises(InputError) as refusal:
        converted(QUOTAS.replace(old, new))
    assert text in str(refusal.value)


def test_budgets_are_refused_where_kube_scheduler_allocates():
    with pytest.raises(InputError, match="budgets need the chart value allocator: controller"):
        converted(QUOTAS, allocator="scheduler")
