"""Reads holds from where the controller stores them, in the waiting pods' status."""

import json

from tests.support import make


def holds_of(life, app=None):
    """One record for each of the app's pods that has a hold."""
    return [
        json.loads(condition["message"])
        for pod in life.pods(app).values()
        for condition in pod.get("status", {}).get("conditions", ())
        if (condition["type"], condition["status"]) == (f"{make.GROUP}/Hold", "True")
    ]


def held_nodes(life, app=None):
    return sorted(hold["node"] for hold in holds_of(life, app) if "node" in hold)


def pods_on(life, node):
    """Their keys, with those of pods that are leaving."""
    pods = life.api.objects["pods"]
    return [key for key, pod in pods.items() if pod["spec"].get("nodeName") == node]
