"""`doctor`: checks that have nothing to look at, and the bundle."""

import json
import stat
import tarfile

from kubectl_gpu.commands.doctor.redaction import Redactor
from tests.kubectl_gpu.test_commands import place
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node

TOKEN = "hush-hush-hush-hush-hush"


def unpacked(file):
    with tarfile.open(file) as archive:
        return {
            m.name.removeprefix("bundle/"): archive.extractfile(m).read().decode() for m in archive
        }


def test_nothing_is_ok_that_is_not_there_and_guarantees_that_cannot_be_met_are_named(api):
    add_node(api, "a", "t4")
    api.add_for_test(make.budget("vast", [api.namespace], "960Gi"))
    eventually(lambda: api.budget_status("vast"))
    said = " ".join(api.attempt("kubectl", "gpu", "doctor").stdout.split())
    for check in ("hard limits", "cGPU", "Kueue", "autoscaler"):
        assert (f"none {check}:" in said, f"ok {check}" in said) == (True, False)
    assert "warn budgets: vast: all budgets together guarantee 960Gi" in said


def test_the_bundle_has_the_objects_and_no_secret_wherever_one_was_put(api, tmp_path):
    add_node(api, "a", "t4")
    api.patch("gpunodes", "a/status", {"status": {"usageToken": TOKEN}})
    place(api, "runs")
    main = make.container(
        claims=["waits"], args=["--key=hush"], env=[{"name": "KEY", "value": "hush"}]
    )
    foreign = {"opaque": {"driver": "other.example.com", "parameters": {"password": "hush"}}}
    devices = make.devices() | {"config": [foreign]}
    pod = make.noted(make.pod("waits", ["waits"], containers=[main]), {"example.com/key": "hush"})
    items = {"apiVersion": "v1", "kind": "List", "items": [make.template("waits", devices), pod]}
    api.run("kubectl", "apply", "-n", api.namespace, "-f-", stdin=json.dumps(items))
    api.waiting("waits", "NoRoom")
    api.gpu("list", f"--kubeconfig={api.tenant_kubeconfig()}")
    of_namespace = api.get("gpustandings", "gpu")["status"]["token"]
    (file := tmp_path / "bundle.tar.gz").write_text("an older one")
    assert f"Wrote {file}" in api.attempt("kubectl", "gpu", "doctor", f"--bundle={file}").stderr
    files = unpacked(file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert [name for name, text in files.items() if "hush" in text or of_namespace in text] == []
    wanted = {"gpunodes": "Tesla T4", "resourceslices": "gpu-", "resourceclaims": "GpuGrant"}
    wanted |= {"waiting-pods": "NoRoom", "deviceclasses": "holdAfterSeconds", "doctor": "findings"}
    assert {n: words in files[f"{n}.json"] for n, words in wanted.items()} == dict.fromkeys(
        wanted, True
    )
    assert all(json.loads(text) is not None for n, text in files.items() if n.endswith(".json"))


def test_a_tenants_bundle_says_what_it_lacks(api, tmp_path):
    flags = [f"--bundle={tmp_path}/b", f"--kubeconfig={api.tenant_kubeconfig()}"]
    assert "see its missing.txt" in api.attempt("kubectl", "gpu", "doctor", *flags).stderr
    assert "gpunodes: " in unpacked(tmp_path / "b")["missing.txt"]


def test_credentials_are_taken_out_of_logs():
    redactor = Redactor()
    redactor.tree({"status": {"usageToken": TOKEN}})
    log = (
        f'"{TOKEN}" Bearer hush.hush /usage?token=hush&a=1 https://me:hush@host/ eyJhush.hush.hush'
    )
    assert redactor.text(log) == (
        '"(removed)" Bearer (removed) /usage?token=(removed)&a=1 https://(removed)@host/ (removed)'
    )
