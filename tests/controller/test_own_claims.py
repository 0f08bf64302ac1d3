"""The claim that the controller makes for a pod's annotation, with no template."""

import pytest
from hypothesis import given, strategies

from controller.admission.translation import own_claims, templates
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, end

KEY = f"{make.GROUP}/gpu"
FINALIZER = "resource.kubernetes.io/delete-protection"
SUFFIX = "0123456789ab"


def entry_for(ask):
    entry = {"name": "gpu-0", "resourceClaimTemplateName": templates.template_name(ask)}
    pod = own_claims.named({"spec": {"resourceClaims": [entry]}}, [ask], SUFFIX)
    return pod["spec"]["resourceClaims"][0]


def claim_of(api, name):
    (entry,) = api.get("pods", name)["spec"]["resourceClaims"]
    return api.get("resourceclaims", entry["resourceClaimName"])


def test_a_name_as_it_was_first_written_still_spells_its_ask():
    name = f"gpu-translated-gi2sklbyi5uxytkqkn6hy7dmgr6fg4dsmvqwi7cdmfyhazle-{SUFFIX}"
    ask = {KEY: "25%,8Gi", "strategy": "MPS", f"{make.GROUP}/gpu-type": "l4"}
    ask |= {f"{make.GROUP}/placement": "Spread", f"{make.GROUP}/neighbours": "Capped"}
    assert (own_claims.ask_in(name), entry_for(ask)["resourceClaimName"]) == (ask, name)


@pytest.mark.parametrize("ask", [{KEY: "a" * 200}, {KEY: "a|b"}, {"nvidia.com/gpu": 1}])
def test_an_ask_that_no_name_can_spell_keeps_its_template(ask):
    assert entry_for(ask)["resourceClaimTemplateName"] == templates.template_name(ask)


@given(strategies.text("abcdefghijklmnopqrstuvwxyz234567", min_size=1, max_size=40))
def test_any_name_is_read_without_a_crash(code):
    ask = own_claims.ask_in(f"gpu-translated-{code}-{SUFFIX}")
    assert ask is None or KEY in ask


def test_the_claim_is_kept_while_its_pod_has_it_and_goes_when_that_has_ended(api):
    add_node(api, "a", "t4:2")
    api.create(*(make.asking(make.pod(name), "1") for name in ("deleted", "done")))
    assert bound(api, "deleted") == bound(api, "done") == "a"
    assert api.list("resourceclaimtemplates") == []
    api.delete("resourceclaims", claim_of(api, "deleted")["metadata"]["name"])
    api.create(make.asking(make.pod("next"), "2"))
    api.waiting("next", "NoRoom")
    assert len(api.grants("deleted")) == 1
    end(api, "deleted")
    api.patch("pods", "done/status", {"status": {"phase": "Succeeded"}})
    bound(api, "next")
    eventually(lambda: len(api.list("resourceclaims")) == 1)


def test_a_waiting_pods_claim_has_no_finalizer_and_is_made_again_if_it_is_deleted(api):
    add_node(api, "a", "t4:1")
    api.create(make.asking(make.pod("holder"), "1"))
    bound(api, "holder")
    api.create(make.asking(make.pod("p"), "1"))
    api.waiting("p", "NoRoom")
    eventually(lambda: "finalizers" not in claim_of(api, "p")["metadata"])
    first = claim_of(api, "p")["metadata"]
    api.delete("resourceclaims", first["name"])
    eventually(lambda: claim_of(api, "p")["metadata"]["uid"] != first["uid"])
    end(api, "holder")
    bound(api, "p")
    assert claim_of(api, "p")["metadata"]["finalizers"] == [FINALIZER]


@pytest.mark.parametrize("keeps", [("gpu", "translated", "served"), ("translated", "served"), ()])
def test_a_copy_gets_a_gpu_of_its_own(api, keeps):
    add_node(api, "a", "t4:2")
    api.create(make.asking(make.pod("p"), "1"))
    bound(api, "p")
    copy = api.get("pods", "p")
    notes = copy["metadata"]["annotations"]
    notes = {key: text for key, text in notes.items() if key.partition("/")[2] in keeps}
    del copy["spec"]["nodeName"]
    api.create(copy | {"metadata": {"name": "copy", "annotations": notes}})
    bound(api, "copy")
    (original,), (copied,) = api.grants("p"), api.grants("copy")
    assert original["gpuUUID"] != copied["gpuUUID"]


def test_a_pod_whose_claim_a_quota_refuses_says_so_and_starts_once_that_is_lifted(api):
    add_node(api, "a")
    api.create(make.quota({"gpu.nvidia.com.deviceclass.resource.k8s.io/devices": "0"}))
    eventually(lambda: api.get("resourcequotas", "gpus")["status"].get("used"))
    api.create(make.asking(make.pod("p"), "1Gi"))
    assert "exceeded quota" in api.waiting("p", "MissingClaim")
    api.delete("resourcequotas", "gpus")
    bound(api, "p")
