"""Our CDI specs and MPS daemons, against NVIDIA's real programs. None of this needs a GPU."""
