"""Everything that is asked of NVML. It runs in the worker process, and alone uses pynvml.

Call these functions through `Nvml.read` and `Nvml.change`. Each change is safe to repeat.
"""
