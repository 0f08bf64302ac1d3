"""Views of the state, for kubectl and the metrics."""
