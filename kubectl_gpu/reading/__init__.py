"""Reads from the cluster what the views are made of, as far as the user's rights go."""
