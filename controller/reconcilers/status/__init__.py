"""Publishes what the leader knows, in objects' status and in gauges."""
