"""Failures on the node, split by whether trying again soon can help."""


class NodeError(Exception):
    """A failure on the node. Its message names the cause and the remedy, for an event on the pod."""


class TransientError(NodeError):
    """A failure that may pass by itself: prepare keeps trying while the kubelet waits."""


class NoAnswerError(TransientError):
    """The question could not be put, or timed out. That says nothing about what was asked."""
