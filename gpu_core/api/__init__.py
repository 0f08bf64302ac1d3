"""Models and their rules. Nothing in this package does I/O."""
