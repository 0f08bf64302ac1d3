"""The kubectl plugins."""
