"""What a user of NVIDIA's class for passing a GPU through to a virtual machine is told."""

from gpu_core import names

UNSUPPORTED = (
    f"this driver has no VFIO, and so no DeviceClass {names.VFIO_CLASS}; for a container ask for "
    f"{names.GPU_CLASS}, and serve virtual machines by a device plugin on nodes of their own"
)
