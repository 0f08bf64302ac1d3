"""Decides which workload goes next, and whether it starts or waits. It does no I/O."""
