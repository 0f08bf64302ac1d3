"""Suspends and resumes this node's pods, as the controller orders in their conditions."""
