"""What the programs share. It imports none of them."""

VERSION = "0.3.0"
"""The number of the release. `make generate` copies it to the chart and the install commands."""
