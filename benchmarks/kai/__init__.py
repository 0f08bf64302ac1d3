"""This driver and the KAI Scheduler, side by side."""
