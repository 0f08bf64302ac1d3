"""Evicts or suspends running pods. Every such decision goes through `disruptor`."""
