"""Verbs for pods on nodes that have no kubelet."""

from tests.support.cluster import eventually


def bound(api, name, namespace=None):
    return eventually(lambda: api.get("pods", name, namespace)["spec"].get("nodeName"))


def bound_pods(api):
    return [pod for pod in api.list("pods") if pod["spec"].get("nodeName")]


def end(api, *names):
    for name in names:
        api.delete("pods", name, grace=0)


def allocated(api):
    """The allocations in the test's namespace."""
    return [
        c["status"]["allocation"] for c in api.list("resourceclaims") if "allocation" in c["status"]
    ]
