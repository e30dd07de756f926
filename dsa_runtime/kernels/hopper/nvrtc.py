"""Compiles and launches a kernel.

`NAME.cu` holds one, called `NAME_kernel`. It takes its constants as macros, and lays out its shared memory as `Shared`.
"""

import ctypes
import re
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from dsa_runtime.kernels.compile_ahead import compile_queue
from dsa_runtime.kernels.hopper.tensor_map import TensorMap, encode
from dsa_runtime.kernels.launch import MAX_SHARED

PORTABLE_CLUSTER = 8
MAX_CLUSTER = 16
IDLE = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry idle() { ret; }\n\0"


class Compiled(NamedTuple):
    cubin: bytes
    shared: int  # bytes
    report: str


def _checked(result: tuple[Any, ...]) -> Any:
    """The value that a call to cuda-bindings returned after its status."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}.")
    return values[0] if values else None


class Kernel(NamedTuple):
    """A `.cu` file with values for its constants. Calling it launches it."""

    name: str
    constants: tuple[tuple[str, int], ...]

    def __call__(
        self, blocks: int, threads: int, arguments: Sequence[object], extra: int = 0, cluster: int = 1
    ) -> None:
        """Launch on the current stream of the first argument's device. The kernel must call `begin()`.

        A tensor or None is passed as a pointer, an int as `i64`, a float as `float` and a `TensorMap` by value. `extra`
        bytes of shared memory follow `Shared`.
        """
        assert isinstance(arguments[0], Tensor)
        device = arguments[0].device
        if (queue := compile_queue.get()) is not None:
            queue.add(self, partial(self._prepare, device))
            return
        # As in Triton's and Inductor's launchers, the raw handle spares each launch a `torch.cuda.Stream`.
        stream = torch._C._cuda_getCurrentRawStream(device.index)  # noqa: SLF001
        config = _launch_config(blocks, threads, compile_kernel(self).shared + extra, cluster, stream)
        with _current(device):
            values, types = zip(*map(_packed, arguments), strict=True)
            _checked(driver.cuLaunchKernelEx(config, _load(self, device), (values, types), 0))

    def _prepare(self, device: torch.device) -> None:
        with _current(device):
            _load(self, device)


def _packed(argument: object) -> tuple[object, object]:
    """A kernel's argument as the value and type that cuda-bindings takes."""
    if isinstance(argument, Tensor):
        return argument.data_ptr(), ctypes.c_int64
    if isinstance(argument, TensorMap):
        return _checked(encode(argument)), None
    if isinstance(argument, float):
        return argument, ctypes.c_float
    return 0 if argument is None else argument, ctypes.c_int64


def kernel(name: str, **constants: int) -> Kernel:
    return Kernel(name, tuple(constants.items()))


@cache
def compile_kernel(kernel: Kernel) -> Compiled:
    """Compile a kernel, which needs no GPU. The driver keeps what NVRTC has compiled in its cache on disk."""
    folder = files(__package__)
    name = f"{kernel.name}.cu"
    headers = [path for path in folder.iterdir() if path.name.endswith(".cuh")]
    texts = [path.read_bytes() for path in headers]
    names = [path.name.encode() for path in headers]
    program = _checked(nvrtc.nvrtcCreateProgram((folder / name).read_bytes(), name.encode(), len(names), texts, names))
    options = ["--gpu-architecture=sm_90a", "--std=c++20", "--generate-line-info", "--ptxas-options=--verbose"]
    options += [f"-D{key}={int(value)}" for key, value in kernel.constants]
    size = b"size_of<sizeof(Shared)>"
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, size))
        [failed] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC could not compile {kernel}:\n{log[:-1].decode()}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        [shared] = re.findall(rb"Li(\d+)E", _checked(nvrtc.nvrtcGetLoweredName(program, size)))
        return Compiled(cubin, int(shared), log[:-1].decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def largest_cluster(device: torch.device) -> int:
    """The most CUDA blocks in a cluster, if each fills a multiprocessor. Smaller cards have no room for 16."""
    if device.type != "cuda":
        return MAX_CLUSTER
    config = _launch_config(blocks=MAX_CLUSTER, threads=256, shared=MAX_SHARED, cluster=1, stream=0)
    with _current(device):
        most = _checked(driver.cuOccupancyMaxPotentialClusterSize(_function(IDLE, "idle"), config))
    return MAX_CLUSTER if most >= MAX_CLUSTER else PORTABLE_CLUSTER


@cache
def _load(kernel: Kernel, device: torch.device) -> Any:
    return _function(compile_kernel(kernel).cubin, f"{kernel.name}_kernel")


def _function(image: bytes, name: str) -> Any:
    function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(image)), name.encode()))
    key = driver.CUfunction_attribute
    _checked(driver.cuFuncSetAttribute(function, key.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, MAX_SHARED))
    _checked(driver.cuFuncSetAttribute(function, key.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    return function


@lru_cache(maxsize=4096)
def _launch_config(blocks: int, threads: int, shared: int, cluster: int, stream: int) -> Any:
    """The driver only reads it, so all launches of one shape share it."""
    config = driver.CUlaunchConfig()
    config.gridDimX = blocks
    config.blockDimX = threads
    config.sharedMemBytes = shared
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.hStream = driver.CUstream(stream)
    config.attrs = attributes = _attributes(cluster)
    config.numAttrs = len(attributes)
    return config


@cache
def _attributes(cluster: int) -> list[Any]:
    early = driver.CUlaunchAttribute()
    grouped = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    grouped.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = grouped.value.clusterDim
    size.x = cluster
    size.y = 1
    size.z = 1
    return [early, grouped] if cluster > 1 else [early]


class _CurrentContext:
    """Makes a device's CUDA context current. A thread has none until torch needs one, or it may have another's.

    Every launch enters it, and a class does so faster than a generator with `contextmanager`.
    """

    def __init__(self, device: torch.device) -> None:
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        _checked(driver.cuCtxPopCurrent())


@cache
def _current(device: torch.device) -> _CurrentContext:
    return _CurrentContext(device)
