"""The few calls of the CUDA driver that the selftest makes. They need no CUDA toolkit."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

_OUT_OF_MEMORY = 2
_MULTIPROCESSOR_COUNT = 16
_BLOCKS, _THREADS_PER_BLOCK = 8, 128

# Each thread stores the square of its number. The driver compiles this for the GPU at hand.
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry squares(.param .u64 target)
{
    .reg .b32 %block, %width, %thread, %number, %square;
    .reg .b64 %start, %offset, %address;
    ld.param.u64 %start, [target];
    cvta.to.global.u64 %start, %start;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %number, %block, %width, %thread;
    mul.lo.u32 %square, %number, %number;
    mul.wide.u32 %offset, %number, 4;
    add.u64 %address, %start, %offset;
    st.global.u32 [%address], %square;
    ret;
}
"""


class CudaError(Exception):
    """A call of the CUDA driver failed."""


class Context:
    """A CUDA context on the first visible device. It and its memory last until the process ends."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise CudaError(f"the CUDA driver cannot be loaded: {error}") from error
        self._device, context = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._call("cuCtxSetCurrent", context)

    def _call(self, function: str, *arguments: object, may_fail_with: int = 0) -> bool:
        """Whether it succeeded. Any failure but the one named raises CudaError."""
        code = getattr(self._library, function)(*arguments)
        if code and code != may_fail_with:
            name = c_char_p()
            self._library.cuGetErrorName(code, byref(name))
            raise CudaError(f"{function}: {name.value.decode() if name.value else code}")
        return not code

    def multiprocessors(self) -> int:
        """Under MPS, those that the thread cap leaves."""
        count = c_int()
        self._call("cuDeviceGetAttribute", byref(count), _MULTIPROCESSOR_COUNT, self._device)
        return count.value

    def can_allocate(self, size: int) -> bool:
        arguments = (byref(c_uint64()), c_size_t(size))
        return self._call("cuMemAlloc_v2", *arguments, may_fail_with=_OUT_OF_MEMORY)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address.value

    def write(self, address: int, data: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))

    def read(self, address: int, size: int) -> bytes:
        target = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", target, c_uint64(address), c_size_t(size))
        return target.raw

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def computes_rightly(self) -> bool:
        results = (c_uint32 * (_BLOCKS * _THREADS_PER_BLOCK))()
        address = c_uint64(self.allocate(ctypes.sizeof(results)))
        module, kernel = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), KERNEL)
        self._call("cuModuleGetFunction", byref(kernel), module, b"squares")
        grid, block = (_BLOCKS, 1, 1), (_THREADS_PER_BLOCK, 1, 1)
        parameters = (c_void_p * 1)(ctypes.addressof(address))
        self._call("cuLaunchKernel", kernel, *grid, *block, 0, None, parameters, None)
        self.synchronize()
        self._call("cuMemcpyDtoH_v2", results, address, c_size_t(ctypes.sizeof(results)))
        return list(results) == [number * number for number in range(len(results))]
