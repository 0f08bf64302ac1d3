"""Failures of API calls, split by what a caller can conclude from them."""

import re
from http import HTTPStatus


class KubeError(Exception):
    """An API call did not succeed."""


class UnavailableError(KubeError):
    """No clear answer came. A write may or may not have happened, or may still happen."""


class UnreadableError(UnavailableError):
    """The answer came, and is not what we know that kind of object to be."""


class RefusedError(KubeError):
    """The server answered that it did not do it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotFoundError(RefusedError):
    """The object, or its whole resource, does not exist."""


class ConflictError(RefusedError):
    """The object has changed since it was read, or exists already."""


class DisruptionBudgetError(RefusedError):
    """A PodDisruptionBudget forbids the eviction for now, or the pod is under more than one."""


class ThrottledError(KubeError):
    """The server was too busy to look at the request, which says nothing about the request."""


def error_for(status: int, message: str) -> KubeError:
    if status >= 500:
        return UnavailableError(message)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return ThrottledError(f"the API server is too busy: {message}")
    return {404: NotFoundError, 409: ConflictError}.get(status, RefusedError)(status, message)


def cause_of(error: Exception) -> str:
    """Its text, without the TLS context that aiohttp puts there as Python prints such an object."""
    return re.sub(r" ssl:<[^>]*>", "", str(error))
