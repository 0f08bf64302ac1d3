"""The node side of the driver, and the models that it shares with the controller."""

VERSION = "0.3.0"
"""The number of the release. `make generate` copies it to the chart and the install commands."""
