"""Idle rules and suspending, on a model of the nodes and of what their pods do."""
