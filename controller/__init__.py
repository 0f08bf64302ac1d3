"""The controller: it decides which GPU, and how much of it, each claim gets."""
