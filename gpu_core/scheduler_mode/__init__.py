"""The mode in which kube-scheduler allocates: what it is offered, and what its results mean."""
