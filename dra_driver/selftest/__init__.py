"""Proves a node: runs real CUDA under each strategy, and sees whether each limit holds."""
