"""The node side of the driver, and the models that it shares with the controller."""

VERSION = "0.1.0"
