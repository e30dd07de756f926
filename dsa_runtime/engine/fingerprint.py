"""Digests of all that decides what a cache's bytes mean. Two engines may exchange pages only if theirs are equal."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.weights.checkpoint import open_folders, shard_paths
from dsa_runtime.weights.lora import read_adapter

RECORD_VERSION = 1  # of the form that cache/records.py gives a record
SAMPLE_BYTES = 1024  # of each tensor; hashing all of a checkpoint would take as long as loading it
HEADER_LENGTH_BYTES = 8  # at the start of a safetensors file


def fingerprint(config: RunnerConfig, layout: HostLayout) -> dict[str, str]:
    """A digest for each thing that could differ. None depends on the layout of ranks, or on where the files lie."""
    return {
        "model or drafter": _digest(_model(config)),
        "adapter": _digest(_adapter(config)),
        "cache format": _digest(_cache_format(config, layout)),
    }


def _digest(parts: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _model(config: RunnerConfig) -> Iterator[bytes]:
    yield repr(config.shapes).encode()
    if config.settings.model.weights == "random":
        yield config.execution.device.type.encode()  # each kind of device draws its own
        return
    for path in shard_paths(open_folders(config.source)):
        yield from _samples(path)


def _samples(path: Path) -> Iterator[bytes]:
    """A safetensors file's header, and the middle of each of its tensors."""
    with path.open("rb", buffering=0) as file:
        header = file.read(int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little"))
        yield header
        tensors = json.loads(header)
        tensors.pop("__metadata__", None)
        for start, end in sorted(tensor["data_offsets"] for tensor in tensors.values()):
            size = min(SAMPLE_BYTES, end - start)
            file.seek(HEADER_LENGTH_BYTES + len(header) + (start + end - size) // 2)
            yield file.read(size)


def _adapter(config: RunnerConfig) -> Iterator[bytes]:
    for name, update in sorted(read_adapter(config.settings.lora.path, config.shapes).items()):
        yield repr((name, update.scale)).encode()
        for factor in (update.a, update.b):
            yield factor.to("cpu", torch.float32).numpy().tobytes()


def _cache_format(config: RunnerConfig, layout: HostLayout) -> Iterator[bytes]:
    variant = config.execution.variant
    yield repr((RECORD_VERSION, config.execution.cache_types, variant.hadamard, variant.ue8m0)).encode()
    for component, sections in layout.sections.items():
        for section in sections:
            yield repr((component, section.name, [tuple(view.shape[1:]) for view in section.views])).encode()
