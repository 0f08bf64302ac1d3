"""Evicts running pods. Every eviction goes through `disruptor`."""
