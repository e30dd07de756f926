"""Loading a checkpoint of GLM-5.2's true widths from a cold page cache, beside a plain read of the same files."""

import json
import os
import shutil
import time
from math import prod
from pathlib import Path
from statistics import median

import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import Engine
from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.models.parts import Variant
from dsa_runtime.runner.memory_plan import inventory
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.weights.read_ahead import READ_BYTES
from tests.ranks import children
from tests.tensors import BF16, FP8

LAYERS = 4  # three dense ones, and one with its 256 experts
SHARD_BYTES, RUNS = 10**9, 3
TITLE = f"{LAYERS} layers of GLM-5.2 from a cold page cache, into the CPU's memory"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("true widths"), presets.CONFIGS["glm-5.2"]
    (folder / "config.json").write_text(json.dumps(config))
    variant = Variant(
        backend=Backend.REFERENCE, fused=True, shortcut=True, hadamard=False, ue8m0=False, two_streams=False
    )
    wanted = inventory(parse_shapes(config).first_layers(LAYERS), variant)
    noise = torch.randint(
        0x3C, (2 * max(map(prod, wanted.required.values())),), dtype=torch.uint8
    )  # finite in any type
    shard, files = {}, {}

    def save():
        name = f"model-{len(set(files.values())):05}.safetensors"
        save_file(shard, folder / name)
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, shape in wanted.required.items():
        dtype = wanted.stored_types[name] or BF16
        shard[name] = noise[: prod(shape) * dtype.itemsize].view(dtype).view(shape).clone()
        if dtype != FP8 and sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            save()
    save()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    os.sync()
    del noise
    yield folder
    shutil.rmtree(folder)


def evict(shards):
    for shard in shards:
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read_seconds(shards):
    evict(shards)
    buffer, start = bytearray(READ_BYTES), time.perf_counter()
    for shard in shards:
        with shard.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def disk_bytes_and_faults(pids):
    """What the processes have read from the disk, and how often they had to wait for a page that they touched."""
    io = [dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines()) for pid in pids]
    faults = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[9] for pid in pids]
    return torch.tensor([sum(int(counts["read_bytes"]) for counts in io), sum(map(int, faults))])


def load(folder, shards, ranks, monkeypatch):
    """Seconds, bytes from the disk, and major faults, from the end of the capture to the engine's being ready."""
    capture, marks = ModelRunner.capture, []

    def mark():
        marks.append((time.perf_counter(), disk_bytes_and_faults([os.getpid(), *children(os.getpid())])))

    def capture_then_evict(runner):
        streams = capture(runner)
        evict(shards)
        mark()
        return streams

    settings = {"path": folder, "layers": LAYERS, "dtype": "bfloat16"}
    small = {"spec": "none", "cache": {"tokens": 64}, "scheduler": {"max_requests": 1}}
    small["kernels"] = "tuned"  # none runs, and the references would set gigabytes aside for each rank
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(ModelRunner, "capture", capture_then_evict)
        with Engine({"device": "cpu", "model": settings, "parallel": {"tp": ranks}, **small}):
            mark()
    (start, before), (end, after) = marks
    return end - start, *(after - before).tolist()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_load(folder, tabulate, monkeypatch, ranks):
    shards = sorted(folder.glob("*.safetensors"))
    size = sum(shard.stat().st_size for shard in shards)
    runs = [(plain_read_seconds(shards), *load(folder, shards, ranks, monkeypatch)) for _ in range(RUNS)]
    plain_seconds, seconds, read, faults = map(median, zip(*runs, strict=True))
    row = {"Ranks": ranks, "Files, GB": f"{size / 1e9:.2f}", "Read from the disk, GB": f"{read / 1e9:.2f}"}
    row |= {"Major faults": f"{faults:,}", "Load, s": f"{seconds:.1f}", "Plain read, s": f"{plain_seconds:.1f}"}
    tabulate(TITLE, row)
    assert read == pytest.approx(size, rel=0.02)
