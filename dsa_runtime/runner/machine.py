"""The device that an engine is sized for: this machine's, or a GPU by name."""

import gc
import os
from dataclasses import dataclass, replace

import torch

from dsa_runtime.config.settings import Settings
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.backend import Backend, find_backend
from dsa_runtime.kernels.launch import device_obstacle

GPU_MEBIBYTES = {"h100": 81_559, "h200": 143_771, "b200": 183_359, "b300": 275_040}  # as nvidia-smi shows them
CONTEXT_MEBIBYTES = 1_140  # what the driver and a new process's context take of that


@dataclass(frozen=True)
class Machine:
    """One rank's device, and the memory that was free on it when the rank started."""

    name: str
    device: torch.device  # "meta" for a GPU that is only planned for
    free_bytes: int
    backend: Backend = Backend.TRITON  # of the tuned kernels
    obstacle: str | None = None  # to the tuned kernels

    @property
    def is_gpu(self) -> bool:
        return self.device.type != "cpu"

    def free_bytes_now(self) -> int:
        return _free_gpu_bytes(self.device) if self.device.type == "cuda" else self.free_bytes

    def for_each_of(self, processes: int) -> "Machine":
        """The machine as each of a host's ranks sees it: they take a GPU each, or share the CPU's memory."""
        if not self.is_gpu:
            return replace(self, free_bytes=self.free_bytes // processes)
        if self.device.type == "cuda" and processes > (gpus := torch.cuda.device_count()):
            raise DsaError(
                f"parallel.dp x tp x cp asks for {processes} GPUs, and this host has {gpus}. Lower them, use "
                "torchrun for several hosts, or profile one rank with parallel.alone=true."
            )
        return self


def _free_gpu_bytes(device: torch.device) -> int:
    gc.collect()  # dropped tensors in a reference cycle would otherwise shrink the cache
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def find_device(settings: Settings) -> torch.device:
    if settings.gpu is not None:
        if settings.device == "cpu":
            raise DsaError(f"gpu={settings.gpu} and device=cpu contradict each other. Leave one out.")
        return torch.device("meta")
    if settings.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if settings.device == "cuda":
        raise DsaError(f"device=cuda, but torch {torch.__version__} sees no GPU. Use device=auto or device=cpu.")
    return torch.device("cpu")


def find_machine(settings: Settings) -> Machine:
    device = find_device(settings)
    if (gpu := settings.gpu) is not None:
        free = (GPU_MEBIBYTES[gpu] - CONTEXT_MEBIBYTES) * 2**20
        return Machine(gpu.upper(), device, free, Backend.HOPPER if gpu.startswith("h") else Backend.TRITON)
    if device.type == "cuda":
        free = _free_gpu_bytes(device)
        return Machine(torch.cuda.get_device_name(device), device, free, find_backend(device), device_obstacle(device))
    obstacle = None if os.environ.get("TRITON_INTERPRET") == "1" else "the device is a CPU"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Machine("cpu", device, memory, obstacle=obstacle)
