"""Which nodes to ask an autoscaler for, and which to empty for it. It does no I/O."""
