"""Follows the API, and writes nothing."""
