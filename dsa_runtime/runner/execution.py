"""Resolves every `auto` against the machine and the model, and says why."""

from dataclasses import dataclass

import torch

from dsa_runtime.config.settings import Settings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.block import DIMS
from dsa_runtime.kernels.hopper.all_reduce import MAX_RANKS, MAX_WIDTH, WIDTH_STEP
from dsa_runtime.kernels.topk import MAX_K
from dsa_runtime.memory.layout import FP8, GROUP
from dsa_runtime.models.parts import Variant
from dsa_runtime.runner.machine import Machine


@dataclass(frozen=True)
class Execution:
    device: torch.device
    dtype: torch.dtype
    latent_dtype: torch.dtype
    index_dtype: torch.dtype
    variant: Variant
    captured: bool
    compiled: bool
    summary: dict[str, str]
    fused_all_reduce_obstacle: str | None  # as far as one rank can tell


def resolve(settings: Settings, shapes: Shapes, machine: Machine) -> Execution:
    on_gpu, indexer = machine.is_gpu, settings.indexer
    dtype_name = settings.model.dtype if settings.model.dtype != "auto" else "bfloat16" if on_gpu else "float32"
    dtype = getattr(torch, dtype_name)
    quant = indexer.quant if indexer.quant != "auto" else "none" if dtype == torch.float32 else "fp8"
    cache_name = dtype_name if settings.cache.dtype == "auto" else "fp8"
    if indexer.hadamard and shapes.index_dim & (shapes.index_dim - 1):
        raise DsaError(f"indexer.hadamard needs an index_head_dim that is a power of two, not {shapes.index_dim}.")
    if quant != "none" and shapes.index_dim > GROUP:
        raise DsaError(f"indexer.quant={quant} needs an index_head_dim of at most {GROUP}. Use indexer.quant=none.")
    if cache_name == "fp8" and shapes.latent % 4:
        raise DsaError(f"cache.dtype=fp8 needs a kv_lora_rank that 4 divides, not {shapes.latent}.")

    if settings.deterministic and shapes.kda is not None:
        raise DsaError(
            "deterministic=true cannot serve GLM-5.3-Flash, whose recurrent layers sum a prompt in another order than "
            "they decode. Leave it out."
        )

    obstacle = "kernels=reference" if settings.kernels == "reference" else machine.obstacle or _obstacle(dtype, shapes)
    if obstacle and settings.kernels == "tuned":
        raise DsaError(f"kernels=tuned cannot run: {obstacle}. Use kernels=auto.")
    if not on_gpu and settings.kernels == "auto":
        obstacle = "the device is a CPU"  # even where Triton's interpreter could run the kernels
    uncaptured = (
        "graphs.enabled=false" if not settings.graphs.enabled
        else "the device is a CPU" if not on_gpu
        else "the references read device values on the host" if obstacle
        else None
    )  # fmt: skip
    variant = Variant(
        tuned=obstacle is None,
        fused=bool(indexer.fused),
        shortcut=indexer.shortcut,
        hadamard=indexer.hadamard,
        ue8m0=quant == "ue8m0",
        two_streams=on_gpu
        and settings.graphs.max_streams > 1
        and not settings.parallel.layer_split,  # it takes the second
        invariant=settings.deterministic,
    )
    index_path = ["fused" if indexer.fused else "split", f"quant {quant}"]
    index_path += ["Hadamard"] * indexer.hadamard + ["shortcut"] * indexer.shortcut
    tuned = "tuned, in Triton alone (the GPU is not a Hopper)" if on_gpu and not machine.hopper else "tuned"
    summary = {
        "device": f"{machine.name}, {dtype_name}, {cache_name} cache",
        "kernels": (f"reference ({obstacle})" if obstacle else tuned) + ", compiled" * settings.compile,
        "graphs": f"uncaptured ({uncaptured})" if uncaptured else "captured",
        "indexer": f"top {shapes.index_topk}, {', '.join(index_path)}",
    }
    if settings.deterministic:
        summary["kernels"] += ", deterministic" + " (one row at a time)" * bool(obstacle)
    latent_dtype, index_dtype = FP8 if cache_name == "fp8" else dtype, dtype if quant == "none" else FP8
    return Execution(
        machine.device, dtype, latent_dtype, index_dtype, variant, not uncaptured, settings.compile, summary,
        _fused_all_reduce_obstacle(settings, shapes, machine, variant),
    )  # fmt: skip


def _fused_all_reduce_obstacle(settings: Settings, shapes: Shapes, machine: Machine, variant: Variant) -> str | None:
    if settings.parallel.alone:
        return "parallel.alone skips the collectives"
    if not 2 <= settings.parallel.tp <= MAX_RANKS:
        return f"the fused all-reduce needs a parallel.tp from 2 to {MAX_RANKS}"
    if not (machine.hopper and variant.tuned):
        return "the fused all-reduce needs the tuned kernels, on a Hopper GPU"
    if shapes.hidden % WIDTH_STEP or shapes.hidden > MAX_WIDTH:
        return f"the fused all-reduce needs a hidden size that {WIDTH_STEP} divides, of at most {MAX_WIDTH}"
    return None


def _obstacle(dtype: torch.dtype, s: Shapes) -> str | None:
    """Why the tuned kernels cannot run this model, if there is a reason."""
    if dtype != torch.bfloat16:
        return "the kernels need model.dtype=bfloat16"
    if (s.latent, s.rope or 64, s.index_dim) != (512, 64, 128):
        return f"the kernels need cache widths 512 + 64 (or 0) and 128, not {s.latent} + {s.rope} and {s.index_dim}"
    if s.kda and s.hyper and (s.kda.dim, s.kda.taps, s.hyper.streams, s.index_pool) != (128, 4, 4, 4):
        return "the kernels need recurrent heads of 128, and 4 taps, 4 residual streams and 4 tokens in a pool"
    if s.drafter and s.drafter.dim not in DIMS:
        return f"the kernels need a drafter's head_dim to be one of {', '.join(map(str, DIMS))}"
    if s.index_heads not in (8, 16, 32, 64) or s.index_topk > MAX_K:
        return f"the kernels need 8, 16, 32 or 64 index heads and an index_topk of at most {MAX_K}"
    return None
