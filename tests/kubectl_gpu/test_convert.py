import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.convert import convert
from tests.support import make

CLAIM = """\
# The team's claim.
apiVersion: resource.k8s.io/v1alpha2
kind: ResourceClaimTemplate
metadata:
  name: "on"
spec:
  spec:
    resourceClassName: gpu.nvidia.com  # the usual class
    parametersRef:
      apiGroup: gpu.resource.nvidia.com
      kind: GpuClaimParameters
      name: "on"
"""
PARAMETERS = """\
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuClaimParameters
metadata:
  name: "on"
spec:
  count: 2
  sharing:
    strategy: MPS
    mpsConfig:
      defaultActiveThreadPercentage: 50  # half
      defaultPerDevicePinnedMemoryLimit:
        "0": 5Gi
"""
JOB = """\
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  jobTemplate:
    spec:
      template:
        spec:
          containers:
            - name: main
              args: ["yes", "0644"]
          resourceClaims:
            - name: gpu
              source:
                resourceClaimTemplateName: "on"  # made above
          restartPolicy: Never
"""
CLEAN = "---\n".join([CLAIM, PARAMETERS, JOB])


def run(data, notes=None, **options):
    data = data if isinstance(data, bytes) else data.encode()
    return convert([("in.yaml", data)], (notes if notes is not None else []).append, **options)


def objects(text):
    """As kubectl would read them."""
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)
    return [
        item
        for document in yaml.load_all(text)
        if document
        for item in document.get("items", [document])
    ]


def test_claims_get_their_count_and_pod_specs_lose_source():
    template, _, job = objects(run(CLEAN))
    assert template["apiVersion"] == "resource.k8s.io/v1"
    devices = template["spec"]["spec"]["devices"]
    assert devices["requests"] == [
        {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 2}}
    ]
    assert devices["config"][0]["opaque"]["parameters"]["name"] == "on"
    assert job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["resourceClaims"] == [
        {"name": "gpu", "resourceClaimTemplateName": "on"}
    ]


def test_comments_order_and_layout_are_kept():
    output = run(CLEAN)
    assert output.startswith("# The team's claim.\n")
    assert "# the usual class" in output
    assert PARAMETERS in output
    flat = JOB.replace("              source:\n  ", "")
    assert [line.split() for line in output.rpartition("---\n")[2].splitlines()] == [
        line.split() for line in flat.splitlines()
    ]
    assert "\n            - name: main\n" in output
    assert run(output) == output


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        "%YAML 1.1\n---\n---\n# nothing\n---\n"
        + CLEAN.replace("---\n", "...\n--- # next\n")
        + "---",
        json.dumps({"apiVersion": "v1", "kind": "List", "items": objects(CLEAN)}, indent="\t"),
        "\n".join(map(json.dumps, objects(CLEAN))),
        "kind: List\nitems:\n"
        + "".join(
            "- " + part.strip().replace("\n", "\n  ") + "\n" for part in (CLAIM, PARAMETERS, JOB)
        ),
        CLEAN.replace("count: 2", 'count: "2"').replace(": 50", ": '50'").replace('"0":', "0:"),
        CLEAN.replace('  name: "on"\nspec:\n  spec', '  name: &n "on"\nspec:\n  spec').replace(
            '      name: "on"\n', "      name: *n\n"
        ),
        CLEAN.replace(
            "    resourceClassName: gpu.nvidia.com", "    <<: {resourceClassName: gpu.nvidia.com}"
        ),
        CLEAN.replace("defaultActiveThreadPercentage", "activeThreadPercentage"),
    ],
    ids=[
        "crlf",
        "bom",
        "utf-16",
        "utf-16-no-bom",
        "empty",
        "json-list",
        "json-lines",
        "list",
        "quoted",
        "anchor",
        "merge",
        "old-name",
    ],
)
def test_input_as_people_write_it_converts_like_clean_input(data):
    assert objects(run(data)) == objects(run(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("MPS", "mps"),
            r"in.yaml:14: GpuClaimParameters on: spec.sharing.strategy: .*did you mean MPS",
        ),
        (
            CLAIM.replace("parametersRef", "parameterRef"),
            "spec.spec.parameterRef: unknown field; did you mean parametersRef",
        ),
        (
            CLAIM.replace("kind: GpuClaimParameters", "kind: ComputeInstanceClaimParameters"),
            "is not supported",
        ),
        (PARAMETERS + "  count: 3\n", "in.yaml:13: not valid YAML: .*duplicate"),
        ("kind: Pod\n\tname: x\n", "in.yaml:2: not valid YAML"),
        ("just words\n", "it has no kind"),
        (b"kind: \xff", "is not UTF-8"),
        ("[" * 100_000, "nested more than 64 levels"),
        ("a: &a [*a]", "no finished anchor"),
        (
            "k0: &k0 [x, x]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}]\n" for n in range(40)),
            "aliases are expanded",
        ),
        ("#" * 2**23 + "\n", "larger than 8 MiB"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused_with_its_place(text, message):
    with pytest.raises(InputError, match=message):
        run(text)


def test_missing_parameters_are_noted():
    notes = []
    run(CLAIM, notes)
    assert "GpuClaimParameters on is not in the input" in notes[0]


def test_beta_claims_gain_exactly():
    text = "apiVersion: resource.k8s.io/v1beta1\nkind: ResourceClaim\n"
    text += "spec: {devices: {requests: [{name: a, deviceClassName: c, count: 2}]}}"
    assert objects(run(text))[0]["spec"]["devices"]["requests"] == [
        {"name": "a", "exactly": {"deviceClassName": "c", "count": 2}}
    ]


def test_translation_adds_one_template_for_containers_that_share_an_anchor():
    text = """
kind: Pod
metadata: {name: p, namespace: team}
spec:
  containers:
  - {name: a, resources: &r {limits: {cpu: 1, aliyun.com/gpu-mem: 4}}}
  - {name: b, resources: *r}
"""
    template, pod = objects(run(text, translate=True))
    assert template["metadata"]["namespace"] == "team"
    assert [c["resources"] for c in pod["spec"]["containers"]] == [
        {"limits": {"cpu": 1}, "claims": [{"name": f"gpu-{n}"}]} for n in (0, 1)
    ]
    assert {entry["resourceClaimTemplateName"] for entry in pod["spec"]["resourceClaims"]} == {
        template["metadata"]["name"]
    }


ASKING = """
kind: Deployment
metadata: {name: web}
spec:
  template:
    metadata:
      annotations:
        gpu.resource.nvidia.com/gpu: %s
        team: vision
    spec:
      containers: [{name: a}]
"""


def test_the_annotation_becomes_a_claim_with_no_flag():
    template, web = objects(output := run(ASKING % "8Gi"))
    (config,) = template["spec"]["spec"]["devices"]["config"]
    assert config["opaque"]["parameters"]["spec"] == make.mps(memory="8Gi")
    pod = web["spec"]["template"]
    assert pod["metadata"]["annotations"] == {"team": "vision"}
    assert (
        pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"]
        == template["metadata"]["name"]
    )
    assert run(output) == output


def test_a_name_is_the_inputs_parameters_or_else_a_class():
    def request(text):
        (template,) = (o for o in objects(run(text)) if o["kind"] == "ResourceClaimTemplate")
        return template["spec"]["spec"]["devices"]["requests"][0]["exactly"]

    assert request(ASKING % "pair") == {"deviceClassName": "pair", "count": 1}
    named = f"{ASKING % 'pair'}---\n{json.dumps(make.parameters('pair', {'count': 2}))}"
    assert request(named) == {"deviceClassName": "gpu.nvidia.com", "count": 2}


@pytest.mark.parametrize(("value", "message"), [("8GB", 'mean "8Gi"'), ("2", "put it in quotes")])
def test_a_wrong_annotation_is_refused_offline_too(value, message):
    with pytest.raises(InputError, match=message):
        run(ASKING % value)


def test_kais_annotations_go_when_they_are_translated():
    text = ASKING.replace("gpu.resource.nvidia.com/gpu", "gpu-fraction") % '"0.5"'
    _, web = objects(run(text, translate=True))
    assert web["spec"]["template"]["metadata"]["annotations"] == {"team": "vision"}


@settings(max_examples=400)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 30),
    st.text("\n :-#&*!|>'\"[]{},?%0aA\t\x00\u2028", max_size=6),
    st.booleans(),
)
def test_a_damaged_manifest_never_crashes_and_its_output_converts_again(
    start, length, noise, translate
):
    try:
        output = run(CLEAN[:start] + noise + CLEAN[start + length :], translate=translate)
    except InputError:
        return
    assert run(output, translate=translate).split() == output.split()


def test_the_command_reads_files_and_standard_input_and_prints_nothing_on_failure(tmp_path):
    (tmp_path / "claim.yaml").write_text(CLAIM)
    command = [
        Path(sys.executable).with_name("kubectl-gpu"),
        "convert",
        "-f",
        tmp_path / "claim.yaml",
        "-f",
        "-",
    ]
    done = subprocess.run(command, input=PARAMETERS, capture_output=True, text=True)
    assert (done.returncode, done.stderr, objects(done.stdout)) == (0, "", objects(run(CLEAN))[:2])
    done = subprocess.run(
        [*command, "-f", "nowhere.yaml"], input="", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (
        1,
        "",
        "error: nowhere.yaml: No such file or directory\n",
    )
