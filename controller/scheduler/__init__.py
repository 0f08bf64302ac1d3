"""Decides who goes next, and whether it starts, makes room or waits. It does no I/O.

Begin with `cycle`. Time comes in as an argument, in seconds of the wall clock, as objects have it.
"""
