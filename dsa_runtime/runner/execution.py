"""Resolves every `auto` against the machine and the model, and says why."""

from dataclasses import dataclass

import torch

from dsa_runtime.cache.allocation import CacheTypes
from dsa_runtime.config.layers import HyperConnectionSpec, KdaSpec, PooledIndexerSpec
from dsa_runtime.config.settings import Settings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.draft_attention import DIMS
from dsa_runtime.kernels.hopper.all_reduce import MAX_RANKS, MAX_WIDTH, WIDTH_STEP
from dsa_runtime.kernels.topk import MAX_K
from dsa_runtime.memory.layout import FP8, GROUP
from dsa_runtime.models.parts import Variant
from dsa_runtime.runner.machine import Machine


@dataclass(frozen=True)
class Execution:
    """How the model runs on this machine."""

    device: torch.device
    dtype: torch.dtype
    cache_types: CacheTypes
    variant: Variant
    captured: bool
    pads_prompts: bool  # to buckets; also without graphs, so that the results are those of the graphs
    compiled: bool
    has_second_stream: bool
    summary: dict[str, str]  # lines of the start-up report
    fused_all_reduce_obstacle: str | None  # as far as one rank can tell


def resolve_execution(settings: Settings, shapes: Shapes, machine: Machine) -> Execution:
    dtype_name = settings.model.dtype
    if dtype_name == "auto":
        dtype_name = "bfloat16" if machine.is_gpu else "float32"
    dtype = getattr(torch, dtype_name)
    quant = settings.indexer.quant
    if quant == "auto":
        quant = "none" if dtype == torch.float32 else "fp8"
    cache_name = dtype_name if settings.cache.dtype == "auto" else "fp8"
    _refuse_unsupported(settings, shapes, quant)

    why_not_tuned = _why_not_tuned(settings, shapes, machine, dtype)
    why_not_captured = _why_not_captured(settings, machine, tuned=why_not_tuned is None)
    has_second_stream = machine.is_gpu and settings.graphs.max_streams > 1
    variant = Variant(
        backend=Backend.REFERENCE if why_not_tuned else machine.backend,
        fused=bool(settings.indexer.fused),
        shortcut=settings.indexer.shortcut,
        hadamard=settings.indexer.hadamard,
        ue8m0=quant == "ue8m0",
        two_streams=has_second_stream and not settings.parallel.layer_split,  # whose fetches take it
        invariant=settings.deterministic,
    )
    return Execution(
        device=machine.device,
        dtype=dtype,
        cache_types=CacheTypes(
            model=dtype,
            latent=FP8 if cache_name == "fp8" else dtype,
            index=dtype if quant == "none" else FP8,
            int8_snapshots=settings.cache.checkpoint_dtype == "int8",
        ),
        variant=variant,
        captured=why_not_captured is None,
        pads_prompts=machine.is_gpu and why_not_tuned is None,
        compiled=settings.compile,
        has_second_stream=has_second_stream,
        summary={
            "device": f"{machine.name}, {dtype_name}, {cache_name} cache",
            "kernels": _describe_kernels(settings, machine, why_not_tuned),
            "graphs": f"uncaptured ({why_not_captured})" if why_not_captured else "captured",
            "indexer": _describe_indexer(settings, shapes, quant),
        },
        fused_all_reduce_obstacle=_fused_all_reduce_obstacle(settings, shapes, variant),
    )


def _refuse_unsupported(settings: Settings, shapes: Shapes, quant: str) -> None:
    index_dim = shapes.indexer.dim
    if settings.indexer.hadamard and index_dim & (index_dim - 1):
        raise DsaError(f"indexer.hadamard needs an index_head_dim that is a power of two, not {index_dim}.")
    if quant != "none" and index_dim > GROUP:
        raise DsaError(f"indexer.quant={quant} needs an index_head_dim of at most {GROUP}. Use indexer.quant=none.")
    if settings.cache.dtype == "fp8" and shapes.mla.latent % 4:
        raise DsaError(f"cache.dtype=fp8 needs a kv_lora_rank that 4 divides, not {shapes.mla.latent}.")
    if settings.deterministic and shapes.has_state:
        raise DsaError(
            "deterministic=true cannot serve GLM-5.3-Flash, whose recurrent layers sum a prompt in another order than "
            "they decode. Leave it out."
        )


def _why_not_tuned(settings: Settings, shapes: Shapes, machine: Machine, dtype: torch.dtype) -> str | None:
    if settings.kernels == "reference":
        return "kernels=reference"
    if settings.kernels == "auto" and not machine.is_gpu:
        return "the device is a CPU"  # even where Triton's interpreter could run the kernels
    obstacle = machine.obstacle or _model_obstacle(dtype, shapes)
    if obstacle and settings.kernels == "tuned":
        raise DsaError(f"kernels=tuned cannot run: {obstacle}. Use kernels=auto.")
    return obstacle


def _why_not_captured(settings: Settings, machine: Machine, tuned: bool) -> str | None:
    if not settings.graphs.enabled:
        return "graphs.enabled=false"
    if not machine.is_gpu:
        return "the device is a CPU"
    if not tuned:
        return "the references read device values on the host"
    return None


def _model_obstacle(dtype: torch.dtype, shapes: Shapes) -> str | None:
    """Why the tuned kernels cannot run this model, if there is a reason."""
    mla = shapes.mla
    indexer = shapes.indexer
    if dtype != torch.bfloat16:
        return "the kernels need model.dtype=bfloat16"
    if mla.latent != 512 or mla.rope not in (0, 64) or indexer.dim != 128:
        found = f"{mla.latent} + {mla.rope} and {indexer.dim}"
        return f"the kernels need cache widths 512 + 64 (or 0) and 128, not {found}"
    parts = (part for layer in shapes.layer_specs for part in (layer.attention, layer.indexer, layer.residual))
    if not all(map(_has_the_kernels_sizes, parts)):
        return "the kernels need recurrent heads of 128, and 4 taps, 4 residual streams and 4 tokens in a pool"
    if shapes.drafter is not None and shapes.drafter.dim not in DIMS:
        return f"the kernels need a drafter's head_dim to be one of {', '.join(map(str, DIMS))}"
    if indexer.heads not in (8, 16, 32, 64) or indexer.top_k > MAX_K:
        return f"the kernels need 8, 16, 32 or 64 index heads and an index_topk of at most {MAX_K}"
    return None


def _has_the_kernels_sizes(part: object) -> bool:
    match part:
        case KdaSpec():
            return part.dim == 128 and part.taps == 4
        case PooledIndexerSpec():
            return part.pool == 4
        case HyperConnectionSpec():
            return part.streams == 4
    return True


def _fused_all_reduce_obstacle(settings: Settings, shapes: Shapes, variant: Variant) -> str | None:
    if settings.parallel.alone:
        return "parallel.alone skips the collectives"
    if not 2 <= settings.parallel.tp <= MAX_RANKS:
        return f"the fused all-reduce needs a parallel.tp from 2 to {MAX_RANKS}"
    if variant.backend is not Backend.HOPPER:
        return "the fused all-reduce needs the tuned kernels, on a Hopper GPU"
    if shapes.hidden % WIDTH_STEP or shapes.hidden > MAX_WIDTH:
        return f"the fused all-reduce needs a hidden size that {WIDTH_STEP} divides, of at most {MAX_WIDTH}"
    return None


def _describe_kernels(settings: Settings, machine: Machine, why_not_tuned: str | None) -> str:
    if why_not_tuned:
        parts = [f"reference ({why_not_tuned})"]
    elif machine.is_gpu and machine.backend is Backend.TRITON:
        parts = ["tuned, in Triton alone (the GPU is not a Hopper)"]
    else:
        parts = ["tuned"]
    if settings.compile:
        parts.append("compiled")
    if settings.deterministic:
        parts.append("deterministic (one row at a time)" if why_not_tuned else "deterministic")
    return ", ".join(parts)


def _describe_indexer(settings: Settings, shapes: Shapes, quant: str) -> str:
    parts = [f"top {shapes.indexer.top_k}", "fused" if settings.indexer.fused else "split", f"quant {quant}"]
    if settings.indexer.hadamard:
        parts.append("Hadamard")
    if settings.indexer.shortcut:
        parts.append("shortcut")
    return ", ".join(parts)
