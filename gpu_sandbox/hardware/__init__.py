"""Simulated GPUs, below the unchanged driver.

The package is copied into each machine's folder and run there by other interpreters, in pods too.
So it uses the standard library only, and relative imports.
"""
