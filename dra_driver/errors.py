"""Failures on the node, split by whether trying again soon can help."""


class NodeError(Exception):
    """Its message names the cause and the remedy, and ends up in an event on the pod."""


class TransientError(NodeError):
    """May pass by itself: prepare keeps trying while the kubelet waits."""


class NoAnswerError(TransientError):
    """The question could not be put, or timed out. That says nothing about what was asked."""
