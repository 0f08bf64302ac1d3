"""CDI specs: everything that a GPU program needs in its container, one file for each claim."""
