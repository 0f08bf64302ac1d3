"""The GPU driver as the node sees it: NVML, the driver root and health."""
