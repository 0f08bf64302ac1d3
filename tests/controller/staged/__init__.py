"""Races and timers, staged on the in-memory API in virtual time."""
