"""Runs MPS control daemons in a pod of their own, so that they outlive the plugin."""
