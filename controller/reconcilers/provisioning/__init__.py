"""Asks the autoscaler for nodes, and empties nodes for it."""
