"""`compile=true`: a model as one graph for torch.compile, in which only the batch's sizes vary."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dsa_runtime.batch import Batch
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.ops.registry import declare_to_inductor


def compile_model(model: nn.Module, kv_cache: KvCache) -> Callable[[Batch], Tensor]:
    declare_to_inductor()
    # Left symbolic, the weights' sizes would take most of the compiler's time.
    attributes = tree_leaves([vars(module) for module in model.modules()])
    caches = [*kv_cache.latent.values(), *kv_cache.index.values(), kv_cache.scratch]
    caches += [state.live for state in kv_cache.states()]
    caches += [recurrence.records for recurrence in kv_cache.recurrent.values()]
    for value in (*attributes, *caches):
        if isinstance(value, Tensor):
            torch._dynamo.mark_static(value)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)

    def forward(batch: Batch) -> Tensor:
        # The limit counts the variants of all engines in the process, since they share one `forward`.
        with torch._dynamo.config.patch(recompile_limit=256, specialize_float=True), torch.no_grad():
            return compiled(batch, kv_cache)

    return forward
