"""The kubectl plugins: `kubectl gpu` and `kubectl inspect cgpu`."""
