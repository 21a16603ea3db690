"""A stand-in for the CUDA driver. It runs the generated source on CPU tensors, with a thread for each CUDA thread.

Everything above the driver's functions is the package's own: the plan, the buffers and the packing of arguments.
"""

import contextlib
import ctypes
import functools
import re
import struct
import subprocess
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from blocksparse._scan.backends.cuda import driver, kernels

HERE = Path(__file__).parent
_folder = tempfile.TemporaryDirectory(prefix="emulator-")
_SHARED_BYTES = 99 << 10


def _build(name, *options, source=None):
    target = Path(tempfile.mkdtemp(dir=_folder.name), name)
    command = ["g++", "-std=c++17", "-ffp-contract=off", "-pthread", "-w", "-I", HERE, *options, "-o", target]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return str(target)


@functools.cache
def _runtime():
    library = ctypes.CDLL(_build("launch.so", "-shared", "-fPIC", HERE / "launch.cpp"), ctypes.RTLD_GLOBAL)
    library.launch.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_void_p]
    return library


@functools.cache
def _replayer(sanitizer):
    return _build(
        "replay", f"-fsanitize={sanitizer}", "-rdynamic", HERE / "launch.cpp", HERE / "replay.cpp", "-ldl"
    )


@functools.cache
def _library(source, *options):
    entries = "".join(
        f'extern "C" void run_{name}(void** arguments) {{ call({name}, arguments); }}\n'
        for name in re.findall(r"__global__ .* (\w+)\(", source)
    )
    source = f'#include "device.h"\n{source}{entries}'
    return _build("kernels.so", "-shared", "-fPIC", *options, "-x", "c++", "-", source=source)


class Emulator:
    """It has the functions of `cuda.bindings.driver` that the package calls."""

    CUdevice_attribute = SimpleNamespace(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=None)
    CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=None)
    CUstream = int

    def __init__(self):
        self.shared_bytes = _SHARED_BYTES
        self.sources = []  # Of every launch, in order.
        self.sanitizers = ()
        self.complaints = []
        self.edit = str  # What a test does to a source before the sanitizers see it.
        self.buffers = weakref.WeakValueDictionary()

    def _succeed(self, *_):
        return 0, None

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuCtxPushCurrent = cuCtxPopCurrent = _succeed
    cuCtxSynchronize = cuModuleUnload = _succeed

    def cuDeviceGetAttribute(self, *_):
        return 0, self.shared_bytes

    def cuModuleLoadData(self, image):
        return 0, image.decode()

    def cuModuleGetFunction(self, source, name):
        return 0, SimpleNamespace(source=source, name=f"run_{name.decode()}", most_bytes=48 << 10)

    def cuFuncSetAttribute(self, kernel, _, most_bytes):
        assert most_bytes <= self.shared_bytes
        kernel.most_bytes = most_bytes
        return (0,)

    def cuLaunchKernel(self, kernel, blocks, y, z, threads, height, depth, shared, stream, arguments, extra):
        assert (y, z, height, depth, extra) == (1, 1, 1, 1, 0) and shared <= kernel.most_bytes
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
        self.sources.append(kernel.source)
        for sanitizer in self.sanitizers:
            self._sanitize(sanitizer, kernel, (blocks, threads, shared), arguments)
        runtime = _runtime()
        runtime.launch(ctypes.CDLL(_library(kernel.source))[kernel.name], blocks, threads, shared, arguments)
        return (0,)

    def _sanitize(self, sanitizer, kernel, sizes, arguments):
        parameters = re.search(rf"{kernel.name[4:]}\((.*)\)", kernel.source)[1].split(", ")
        values = [
            each[0] for each in (ctypes.POINTER(ctypes.c_int64) * len(parameters)).from_address(arguments)
        ]
        tensors = [tensor for buffers in self.buffers.values() for tensor in buffers.values()]
        memory = {each.data_ptr(): each.nbytes() for each in map(torch.Tensor.untyped_storage, tensors)}
        fault = values[parameters.index("int* fault")]
        memory = list((memory | ({fault: 4} if fault else {})).items())

        def located(value):
            places = (
                (at, value - start) for at, (start, size) in enumerate(memory) if 0 <= value - start < size
            )
            return struct.pack("2q", *next(places, (-1, value)))

        launch = [
            struct.pack("4q", *sizes, len(memory)),
            *(struct.pack("q", size) + ctypes.string_at(start, size) for start, size in memory),
            struct.pack("q", len(values)),
            *map(located, values),
        ]
        library = _library(self.edit(kernel.source), f"-fsanitize={sanitizer}")
        done = subprocess.run(
            [_replayer(sanitizer), library, kernel.name], input=b"".join(launch), capture_output=True
        )
        if done.returncode or done.stderr:
            self.complaints.append(done.stderr.decode()[:2000])


@contextlib.contextmanager
def emulated_driver():
    emulator, real_bindings = Emulator(), driver._bindings

    class WatchedBuffers(kernels._Buffers):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            emulator.buffers[id(self)] = self

    with (
        mock.patch.multiple(
            driver,
            _bindings=lambda name: emulator if name == "driver" else real_bindings(name),
            compile_for=lambda source, _: driver.Binary(source.encode(), ""),
        ),
        mock.patch.multiple(kernels, _Buffers=WatchedBuffers, gpu_of=driver.Gpu, _MOST_BLOCKS=2),
        mock.patch.multiple(
            torch.cuda,
            get_device_capability=lambda _: (9, 0),
            current_stream=lambda _: SimpleNamespace(cuda_stream=0),
        ),
    ):
        yield emulator
