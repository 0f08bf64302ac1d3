"""What every program needs to run: the clock, pausable work, logs, flags and probes."""
