"""Whose MPS clients are. Before R555 a daemon serves one user id at a time.

A pod's user id is known only if it sets runAsUser. Otherwise its image decides, and all tags of
one image are taken to agree: if they were not, a rollout to a new tag would wait for itself.
"""

import hashlib
from collections.abc import Collection

MIXED = "mixed"
_IMAGE = "image"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_uid(uid: int) -> str:
    return f"uid:{uid}"


def of_image(image: str) -> str:
    registry, _, name = image.partition("@")[0].rpartition("/")
    repository = f"{registry}/{name.partition(':')[0]}"
    return f"{_IMAGE}:{_digest(image)}:{_digest(repository)}"


def of_all(users: Collection[str]) -> str:
    first = min(users, default="unused")
    return first if all(same(first, user) for user in users) else MIXED


def follows_image(user: str | None) -> bool:
    return user is not None and user.startswith(f"{_IMAGE}:")


def same(one: str | None, other: str | None) -> bool:
    if one and other and follows_image(one) and follows_image(other):
        # A grant that the first release stored has the digest of the image alone.
        digests = zip(one.split(":")[1:], other.split(":")[1:], strict=False)
        return any(mine == theirs for mine, theirs in digests)
    return one == other
