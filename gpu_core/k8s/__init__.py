"""Kubernetes' own objects and rules, cut down to what the driver needs. It does no I/O."""
