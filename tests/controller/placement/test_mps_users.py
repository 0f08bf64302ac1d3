"""Before R555 an MPS daemon serves one user, which a pod may leave to its image."""

import hashlib

import pytest

from gpu_core.api import mps_users
from tests.controller.placement.world import World
from tests.support import make

SHARE = make.mps(10, "1Gi")


def ask(world, image):
    return world.ask(SHARE, containers=[make.container(claims=["gpu"], image=image)])


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("example.test/web:1", "example.test/web:2", True),
        ("example.test:5000/web", "example.test:5000/web:2@sha256:ab", True),
        ("example.test:5000/web", "example.test:5000/api", False),
        ("web:1", "api:1", False),
    ],
)
def test_tags_of_one_image_share_a_gpu(one, other, same):
    world = World("l4:1")
    ask(world, one)
    assert isinstance(ask(world, other), list) == same


def test_a_user_that_the_first_release_stored_still_matches_its_image():
    stored = f"image:{hashlib.sha256(b'web:1').hexdigest()[:16]}"
    assert mps_users.same(stored, mps_users.of_image("web:1"))
    assert not mps_users.same(stored, mps_users.of_image("api:1"))


def test_two_images_on_one_gpu_get_a_reason_that_names_the_remedy():
    containers = [make.container(name, [name], image=name) for name in ("a", "b")]
    claims = {name: make.devices(SHARE) for name in ("a", "b")}
    refused = World("l4:1").place_claims(claims, containers=containers)
    assert refused.reason == "StrategyUnavailable"
    assert "differ in image or runAsUser" in refused.message
