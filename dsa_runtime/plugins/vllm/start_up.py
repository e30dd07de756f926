"""Checks vLLM when it loads its plugins, and replaces its ops once a rank has its weights and caches."""

from functools import wraps
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from dsa_runtime.errors import DsaError
from dsa_runtime.plugins import limits
from dsa_runtime.plugins.comparison import compare, refuse_obstacles, report
from dsa_runtime.plugins.hooks import Hook, check_release, check_signatures
from dsa_runtime.plugins.vllm import replacements, targets
from dsa_runtime.plugins.vllm.backend import SparseBackend, SparseImpl
from dsa_runtime.plugins.vllm.probes import attend_probe, select_probe

PLAIN_PAGES = "it needs --block-size 64, and a KV cache layout in which each layer's pages lie together"


def install(wanted: tuple[str, ...]) -> None:
    """Check the release and its signatures, and arrange for the rest to follow at the model's start-up."""
    release = check_release("vLLM", vllm.__version__, targets.RELEASES)
    check_signatures([targets.START_UP, targets.SELECT, targets.ATTEND])
    if "attend" in wanted:
        _register_backend()
    original = targets.START_UP.current()

    @wraps(original)
    def start_up(self: Any) -> Any:
        replace_ops(self, wanted, release)
        return original(self)

    targets.START_UP.replace(start_up)


def _register_backend() -> None:
    name = AttentionBackendEnum.FLASHMLA_SPARSE
    if name.is_overridden():
        raise DsaError(f"another plugin has registered {name.get_path()} as {name.name}.")
    register_backend(name)(SparseBackend)


def replace_ops(worker: Any, wanted: tuple[str, ...], release: str) -> None:
    """Replace all the wanted ops in this process, or raise."""
    modules = worker.get_model().modules()
    layers = [module for module in modules if isinstance(module, DeepseekV32Attention) and module.indexer is not None]
    if reason := _server_obstacle(worker, layers):
        refuse_obstacles({",".join(wanted): reason})
    layer = layers[0]
    reasons = {"select": _select_obstacle(layer.indexer), "attend": _attend_obstacle(layer)}
    refuse_obstacles({op: reasons[op] for op in wanted})

    probes = []
    if "select" in wanted:
        probes.append(select_probe(Hook(targets.SELECT, replacements.select), layer.indexer))
    if "attend" in wanted:
        probes.append(attend_probe(Hook(targets.ATTEND, replacements.attend), layer))

    with torch.inference_mode():  # as in vLLM's forward pass, which made its workspaces so
        differences = compare(probes)
    scopes = {"select": "batches without prefill", "attend": limits.attend_scope(layer.impl.num_heads)}
    report(f"vLLM {release}", scopes, differences)


def _server_obstacle(worker: Any, layers: list[Any]) -> str | None:
    """What rules out every op."""
    parallel = worker.vllm_config.parallel_config
    if not layers:
        return "this rank has no layer of GLM-5.2 or DeepSeek-V3.2 with an indexer"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "the server uses context parallelism"
    if worker.vllm_config.attention_config.hisparse_config is not None:
        return "the server uses HiSparse"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our kernels' bits depend on the batch"
    return limits.device_obstacle(layers[0].kv_cache.device)


def _select_obstacle(indexer: Any) -> str | None:
    if indexer.n_head not in limits.INDEX_HEADS:
        return f"the indexer has {indexer.n_head} heads, not 32 or 64"
    return None if replacements.has_plain_pages(indexer.k_cache.kv_cache) else PLAIN_PAGES


def _attend_obstacle(layer: Any) -> str | None:
    if not isinstance(layer.impl, SparseImpl) or layer.kv_cache_dtype != "fp8_ds_mla":
        return "it needs --attention-backend FLASHMLA_SPARSE and --kv-cache-dtype fp8_ds_mla"
    if not replacements.has_plain_pages(layer.kv_cache):
        return PLAIN_PAGES
    return limits.heads_obstacle(layer.impl.num_heads)
