"""Compiles CUDA C with NVRTC and launches it on torch's stream, through NVIDIA's `cuda-bindings`."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import Declined

# A block gets this much shared memory without asking.
_PLAIN_SHARED_BYTES = 48 << 10


class Binary(NamedTuple):
    cubin: bytes
    log: str  # It has each kernel's registers and spills.


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise Declined(
            "the CUDA kernel needs the package cuda-bindings, in torch's version of CUDA"
        ) from None


def _call(function: Any, *arguments: object) -> Any:
    """The bindings return a status, and then any results."""
    status, *results = function(*arguments)
    if status:
        raise Declined(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def compile_for(source: str, capability: tuple[int, int]) -> Binary:
    """This needs no GPU."""
    nvrtc = _bindings("nvrtc")
    try:
        program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"scan.cu", 0, [], [])
    except (OSError, RuntimeError) as error:
        raise Declined(f"NVRTC cannot be loaded: {error}") from error

    def fetch(size: Any, read: Any) -> bytes:
        data = bytearray(_call(size, program))
        _call(read, program, data)
        return bytes(data)

    # A value that is computed in two places must be equal in both, since the backward of `amax` compares them.
    # So the compiler may not choose where to fuse a multiplication with an addition.
    options = [
        "--gpu-architecture=sm_{}{}".format(*capability),
        "--std=c++17",
        "--fmad=false",
        "--ptxas-options=-v",
    ]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise Declined(f"NVRTC failed with {status.name}: {log[:500].strip()}")
        return Binary(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Gpu:
    """One CUDA device."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip is not None:
            raise Declined("the generated kernel is CUDA C, and this torch is built for ROCm")
        self.device, self.api = device, _bindings("driver")
        handle = _call(self.api.cuDeviceGet, device.index)
        # Torch's memory and streams belong to this context.
        self.context = _call(self.api.cuDevicePrimaryCtxRetain, handle)
        most = self.api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.shared_bytes: int = _call(self.api.cuDeviceGetAttribute, most, handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _call(self.api.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def unload(self, module: object) -> None:
        with self.current():
            self.api.cuCtxSynchronize()  # Its kernels may still be running.
            self.api.cuModuleUnload(module)


gpu_of = functools.cache(Gpu)


class Module:
    """Compiled kernels on a device. `shared_bytes` has what each of them needs, by name."""

    def __init__(self, gpu: Gpu, source: str, shared_bytes: dict[str, int]) -> None:
        self._gpu, self._shared_bytes, api = gpu, shared_bytes, gpu.api
        binary = compile_for(source, torch.cuda.get_device_capability(gpu.device))
        with gpu.current():
            module = _call(api.cuModuleLoadData, binary.cubin)
            weakref.finalize(self, gpu.unload, module).atexit = False
            self._kernels = {
                name: _call(api.cuModuleGetFunction, module, name.encode()) for name in shared_bytes
            }
            for name, needed in shared_bytes.items():
                if needed > _PLAIN_SHARED_BYTES:
                    most = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    _call(api.cuFuncSetAttribute, self._kernels[name], most, needed)

    def launch(self, name: str, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        """The arguments are addresses and counts, eight bytes each. The driver takes the address of each."""
        values = np.array(arguments, np.int64)
        addresses = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.uint64)
        gpu, shape = self._gpu, (blocks, 1, 1, threads, 1, 1, self._shared_bytes[name])
        stream = gpu.api.CUstream(torch.cuda.current_stream(gpu.device).cuda_stream)
        with gpu.current():
            _call(gpu.api.cuLaunchKernel, self._kernels[name], *shape, stream, addresses.ctypes.data, 0)
