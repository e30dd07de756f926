"""Is RoPE paired as config.json says, and is what it says right for these weights?"""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.models.rope import frequencies
from dsa_runtime.ops.indexer import hadamard_matrix
from dsa_runtime.tools.corpus import source_tokens
from dsa_runtime.tools.doctor.check import Failed, NotRun
from dsa_runtime.tools.doctor.writers import attentions, index_keys, latents, rows_for, small_cache
from dsa_runtime.tools.driver import Driver

POSITION = 61
TOLERANCE = 0.15  # FP8 rounds each of two vectors by some 3%; the other pairing is off by more than half
CLEARLY_BETTER = 0.97
NO_ROPE = "the model has none"


def _pairing(interleaved: bool) -> str:
    return "adjacent columns" if interleaved else "halves"


def _turned(x: Tensor, shapes: Shapes, position: int, interleaved: bool) -> Tensor:
    """x under RoPE, by complex multiplication, which shares nothing with the ops."""
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    angles = position * frequencies(shapes.mla.rope, shapes.mla.rotary.theta, shapes.mla.rotary.yarn)
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles).exp())
    return (turned if interleaved else turned.mT).flatten(-2)


def pairing_in_use(driver: Driver) -> str:
    """The same input at two positions must give vectors that differ by the configured rotation."""
    shapes = driver.core.config.shapes
    execution = driver.core.config.execution
    if not shapes.mla.rope:
        return NO_ROPE
    device = execution.device
    position = min(POSITION, driver.core.capacity.max_context - 1)
    batch = rows_for([0, position], [1, 2], device)
    chance = torch.Generator().manual_seed(0)
    x, latent = (
        torch.randn(n, generator=chance).repeat(2, 1).to(device, execution.dtype)
        for n in (shapes.hidden, shapes.mla.query_rank)
    )

    def judge(what: str, both: Tensor, interleaved: bool) -> None:
        first, second = both.cpu()[..., : shapes.mla.rope]
        if not first.any():
            raise Failed(f"{what} are all zero")
        errors = [
            (second - _turned(first, shapes, position, way)).norm() / second.norm()
            for way in (interleaved, not interleaved)
        ]
        if errors[1] < TOLERANCE <= errors[0]:
            raise Failed(f"{what} pair {_pairing(not interleaved)}, but config.json pairs {_pairing(interleaved)}")
        if not errors[0] < TOLERANCE:
            raise Failed(f"{what} are not rotated as config.json says: the relative error is {errors[0]:.2f}")

    def plain(vectors: Tensor) -> Tensor:
        return vectors @ hadamard_matrix(shapes.indexer.dim, device) if execution.variant.hadamard else vectors

    for attention in attentions(driver):
        name = f"layer {attention.layer}'s"
        kv_cache = small_cache(driver, attention.layer)
        attention.write_keys(x, None, batch, kv_cache)
        judge(
            f"{name} attention keys",
            latents(kv_cache.latent[attention.layer], shapes.mla.rope)[1:3, shapes.mla.latent :],
            shapes.mla.interleaved,
        )
        vectors = torch.randn(shapes.mla.nope + shapes.mla.rope, generator=chance).repeat(2, len(attention.up), 1).to(x)
        judge(f"{name} attention queries", attention.absorbed(vectors, batch)[1].float(), shapes.mla.interleaved)
        if isinstance(attention.indexer, Indexer):
            prologue = attention.indexer.prologue
            cache = kv_cache.index[attention.layer]
            judge(f"{name} index keys", plain(index_keys(cache)[1:3]), shapes.indexer.interleaved)
            queries, gates = prologue(x, prologue.query.operand(latent), batch, cache)
            judge(f"{name} index queries", plain(queries.float() * gates[..., None]), shapes.indexer.interleaved)
    return f"attention pairs {_pairing(shapes.mla.interleaved)}, and the indexer {_pairing(shapes.indexer.interleaved)}"


@contextmanager
def _flipped(modules: list[Any]) -> Iterator[None]:
    def flip() -> None:
        for module in modules:
            module.interleaved = not module.interleaved

    flip()
    try:
        yield
    finally:
        flip()


def pairing_for_weights(driver: Driver) -> str:
    """Trained weights predict text worse under the wrong pairing."""
    config = driver.core.config
    shapes = config.shapes
    length = min(4 * shapes.indexer.top_k, driver.core.capacity.max_context - 1)
    if not shapes.mla.rope:
        return NO_ROPE
    if (
        driver.core.inputs.tokenizer is None
        or config.settings.model.weights == "random"
        or shapes.layers < shapes.mtp_layers.start
    ):
        raise NotRun("it needs a tokenizer and all of a trained model's layers")
    if config.layout.ranks > 1:
        raise NotRun("it changes the layers in place, and so needs a single rank")
    if length <= shapes.indexer.top_k + 1:
        raise NotRun("it needs a context longer than index_topk")
    prompt = source_tokens(driver.core.inputs, length)
    scored = SamplingParams(max_tokens=1, prompt_logprobs=True)

    def loss() -> float:
        driver.core.flush_cache()
        with driver.core.executor.uncaptured():  # a graph keeps the pairing that it was captured with
            logprobs = driver.generate([prompt], scored)[0].prompt_logprobs or []
        driver.core.flush_cache()
        return -fmean(logprobs[shapes.indexer.top_k :])

    configured = loss()
    others = []
    layers = list(attentions(driver))
    indexers = [layer.indexer.prologue for layer in layers if isinstance(layer.indexer, Indexer)]
    for key, modules in (("rope_interleave", layers), ("indexer_rope_interleave", indexers)):
        with _flipped(modules):
            others.append(other := loss())
        if other < CLEARLY_BETTER * configured:
            raise Failed(
                f"{key} looks wrong in config.json: flipping it takes the loss from {configured:.2f} to {other:.2f}"
            )
    losses = f"the loss is {configured:.2f}, against {others[0]:.2f} and {others[1]:.2f} with either pairing flipped"
    if configured >= CLEARLY_BETTER * min(others):
        raise NotRun(f"these weights do not tell: {losses}")
    return losses
