"""What a release stored must open in every later one. Never edit the files in tests/fixtures."""

import json

import pytest

from dra_driver import checkpoint
from dra_driver.checkpoint import Checkpoint, PreparedClaim
from dra_driver.errors import NodeError
from gpu_core.api import budget
from gpu_core.api.grant import UnreadableGrantError, read_grants
from gpu_core.api.inventory import GpuNode
from gpu_core.api.policy import Policy
from gpu_core.k8s.objects import Claim
from tests.controller.placement.world import World
from tests.support import make
from tests.support.cluster import ROOT

FIXTURES = ROOT / "tests/fixtures"
CHECKPOINT = (FIXTURES / "checkpoint-v1.json").read_text()
BOOT = json.loads(CHECKPOINT)["state"]["bootId"]


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def opened(tmp_path, text, boot=BOOT):
    (tmp_path / "checkpoint.json").write_text(text)
    return Checkpoint(tmp_path / "checkpoint.json", boot)


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_each_version_of_the_checkpoint_opens_whole(tmp_path, version):
    text = (FIXTURES / f"checkpoint-v{version}.json").read_text()
    assert holds(opened(tmp_path, text).state.to_json(), json.loads(text)["state"])


@pytest.mark.parametrize(("version", "count"), [(1, 5), (2, 3), (3, 2), (4, 1)])
def test_each_version_of_the_grants_opens_whole(version, count):
    claims = json.loads((FIXTURES / f"claims-v{version}.json").read_text())
    assert len(claims) == count
    for claim in claims:
        stored = [
            config["opaque"]["parameters"]
            for config in claim["status"]["allocation"]["devices"]["config"]
        ]
        read = [grant.to_json() for grant in read_grants(Claim.model_validate(claim))]
        assert holds(
            read,
            [
                {k: v for k, v in grant.items() if k not in ("apiVersion", "kind")}
                for grant in stored
            ],
        )


def test_a_preferred_hard_limit_that_was_stored_as_words_is_still_one(tmp_path):
    claims = map(Claim.model_validate, json.loads((FIXTURES / "claims-v2.json").read_text()))
    granted = [grant for claim in claims for grant in read_grants(claim)]
    prepared = opened(tmp_path, (FIXTURES / "checkpoint-v2.json").read_text()).state.claims
    for grants in (granted, [grant for claim in prepared.values() for grant in claim.grants]):
        assert [grant.share.hard_limit for grant in grants] == ["Preferred", "Required", "Required"]


def test_only_a_share_that_needs_it_is_stored_in_a_form_that_earlier_releases_cannot_read():
    def stored(scope, **more):
        world = World("t4", policy=Policy().for_team("vision", None))
        grants = tuple(world.ask({"sharing": make.mps(10, scope=scope)["sharing"] | more}))
        claim = PreparedClaim(namespace="team", name="gpu", grants=grants)
        file = json.loads(checkpoint.encode(checkpoint.State(claims={"uid": claim})))
        (grant,) = file["state"]["claims"]["uid"]["grants"]
        return file["version"], grant["version"], grant["share"].keys() & {"team", "neighbours"}

    assert stored("Team") == (3, 3, {"team"})
    assert stored("Cluster", neighbours="Capped") == (4, 4, {"neighbours"})
    assert stored("Namespace") == stored("Cluster") == (2, 2, set())


def test_a_version_1_gpu_node_opens_whole():
    stored = json.loads((FIXTURES / "gpunode-v1.json").read_text())
    assert holds(GpuNode.model_validate(stored).to_json(), stored)


def test_a_v1alpha1_budget_opens_whole():
    stored = json.loads((FIXTURES / "gpubudget-v1alpha1.json").read_text())
    spec = budget.read_spec(stored["spec"], "the sample")
    assert dict(spec.limit) == {
        "memory": 400 * 2**30,
        "gpus": {"nvidia-h100-80gb": 4.5 * budget.PARTS_PER_GPU},
    }
    assert (spec.namespaces, spec.guaranteed.memory) == (("vision", "vision-dev"), 80 * 2**30)
    assert (spec.weight, spec.min_runtime) == (2, 600)
    assert holds(budget.BudgetStatus.model_validate(stored["status"]).to_json(), stored["status"])


def test_a_v1alpha1_standing_opens_whole():
    stored = json.loads((FIXTURES / "gpustanding-v1alpha1.json").read_text())
    assert holds(budget.GpuStanding.model_validate(stored).status.to_json(), stored["status"])


@pytest.mark.parametrize("change", [{"version": 5}, {"bandwidthLimit": 5}])
def test_a_newer_grant_is_never_guessed_at(change):
    claim = json.loads((FIXTURES / "claims-v1.json").read_text())[0]
    claim["status"]["allocation"]["devices"]["config"][0]["opaque"]["parameters"] |= change
    with pytest.raises(UnreadableGrantError, match="upgrade the driver"):
        read_grants(Claim.model_validate(claim))


def test_a_newer_checkpoint_is_left_alone(tmp_path):
    text = json.dumps({"version": checkpoint.VERSION + 1, "anything": []})
    with pytest.raises(NodeError, match="from a later release"):
        opened(tmp_path, text).set_claim("uid", None)
    assert [file.read_text() for file in tmp_path.iterdir()] == [text]


def test_a_field_that_a_later_release_added_does_not_spoil_the_checksum(tmp_path):
    state = json.loads(CHECKPOINT)["state"] | {"addedLater": 1}
    text = json.dumps({"version": 1, "checksum": checkpoint.checksum(state), "state": state})
    assert len(opened(tmp_path, text).state.claims) == 5


@pytest.mark.parametrize("text", ["", CHECKPOINT[:500], CHECKPOINT.replace("Long", "Short"), "[]"])
def test_a_damaged_checkpoint_is_set_aside(tmp_path, text):
    assert opened(tmp_path, text).state.incomplete
    assert [file.read_text() for file in tmp_path.glob("*.damaged-*")] == [text]


def test_nothing_counts_as_prepared_after_a_reboot(tmp_path):
    state = opened(tmp_path, CHECKPOINT, "another boot").state
    assert (state.claims, state.changes) == ({}, {})
