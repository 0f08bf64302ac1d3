"""The kubelet plugin."""
