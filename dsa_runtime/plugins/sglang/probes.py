"""Calls into SGLang for the start-up comparison, with one real layer and with metadata that SGLang itself builds."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from torch import Tensor

from dsa_runtime.memory.layout import FP8, index_parts
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.plugins import limits
from dsa_runtime.plugins.comparison import Probe, RandomInputs
from dsa_runtime.plugins.hooks import Hook
from dsa_runtime.plugins.selection import MAX_WINDOW
from dsa_runtime.plugins.sglang.obstacles import prefill_takes_slots

REQUESTS = 2


class Probes:
    """Makes the probes. They borrow the first pages of one layer and the first entries of the request table."""

    def __init__(self, backend: Any, indexer: Any, layer: Any) -> None:
        self._backend = backend
        self._indexer = indexer
        self._layer = layer
        self._random = RandomInputs(backend.req_to_token.device)
        pool = backend.token_to_kv_pool
        self._index_cache = pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
        self._latent_cache = pool.get_key_buffer(layer.layer_id)
        # Half as many keys again as are selected, if the server has room for them.
        wanted_pages = cdiv(3 * indexer.index_topk // 2, PAGE)
        self._pages = min(wanted_pages, len(self._index_cache) - 1, backend.req_to_token.shape[1] // PAGE)
        self._length = self._pages * PAGE - 1
        self._slots = backend.req_to_token[:REQUESTS, : self._pages * PAGE]  # by request and position

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Fill what the probes borrow with random contents, and afterwards restore it. Page 0 is not borrowed."""
        index_pages = self._index_cache[1 : 1 + self._pages]
        latent_slots = self._latent_cache[PAGE : PAGE + self._pages * PAGE].view(torch.uint8)
        borrowed = index_pages, latent_slots, self._slots
        saved = [tensor.clone() for tensor in borrowed]
        self._random.fill_index_pages(index_pages)
        if self._backend.dsa_kv_cache_store_fp8:
            self._random.fill_latent_slots(latent_slots)
        for slots in self._slots:
            pages = 1 + self._random.shuffled(self._pages)
            slots.copy_((PAGE * pages[:, None] + torch.arange(PAGE, device=pages.device)).flatten())
        # The probes' contexts may be so short that SGLang would otherwise attend to them densely.
        always_sparse = envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD.override(0)
        try:
            with torch.no_grad(), forward_context(ForwardContext(attn_backend=self._backend)), always_sparse:
                yield
        finally:
            for tensor, contents in zip(borrowed, saved, strict=True):
                tensor.copy_(contents)

    def prologue(self, hook: Hook) -> list[Probe]:
        batch = self._batch(ForwardMode.DECODE, new_tokens=1)
        x = self._random.normal(batch.batch_size, self._indexer.hidden_size)
        query_latent = self._random.normal(batch.batch_size, self._indexer.q_lora_rank)

        def run() -> list[Tensor]:
            pages = self._index_cache[1 : 1 + self._pages]
            before = pages.clone()
            inputs = x, query_latent, batch.seq_lens - 1, batch, self._indexer.layer_id
            # `act_quant` serves only a path that pages of 64 never take.
            queries, gates = hook.target.current()(self._indexer, *inputs, act_quant=None)
            keys = self._keys_at(batch.out_cache_loc)
            pages.copy_(before)  # or the second run would pass without writing
            return [queries.float() * gates, keys]

        return [Probe("prologue", "decode", hook, run)]

    def select(self, hook: Hook) -> list[Probe]:
        probes = [self._select("decode", hook, self._batch(ForwardMode.DECODE, new_tokens=1), window=1)]
        window = self._backend.speculative_num_draft_tokens or 0
        if 0 < window <= MAX_WINDOW:
            probes.append(self._select("verify", hook, self._batch(ForwardMode.TARGET_VERIFY, window), window))
        return probes

    def select_prefill(self, hook: Hook) -> list[Probe]:
        """There is none if the server could never make a call that the hook takes."""
        rows = limits.PREFILL_ROWS
        if (
            self._length < rows + REQUESTS
            or self._backend.get_topk_transform_method(ForwardMode.EXTEND).name != "PAGED"
        ):
            return []
        return [self._select("prefill", hook, self._batch(ForwardMode.EXTEND, rows), rows)]

    def attend(self, hook: Hook) -> list[Probe]:
        batch = self._batch(ForwardMode.DECODE, new_tokens=1)
        queries, rotated = self._random_parts(self._layer.tp_q_head_num)
        selection = self._first_tokens()

        def run() -> list[Tensor]:
            self._backend.init_forward_metadata(batch)
            forward = partial(self._backend.forward_decode, queries, None, None, self._layer, batch)
            return [forward(save_kv_cache=False, q_rope=rotated, topk_indices=selection).clone()]

        return [Probe("attend", "decode", hook, run)]

    def attend_prefill(self, hook: Hook) -> list[Probe]:
        """There is none if the server could never make a call that the hook takes."""
        batch = self._batch(ForwardMode.EXTEND, new_tokens=1)
        self._backend.init_forward_metadata(batch)  # which may choose the prefill backend
        if not prefill_takes_slots(self._backend):
            return []
        queries, rotated = self._random_parts(self._layer.tp_q_head_num)
        queries = queries.transpose(0, 1).contiguous().transpose(0, 1)  # by head, as SGLang's absorption leaves them
        latents, rotated_keys = self._random_parts(heads=1)
        batch._attn_output = queries.new_empty(queries.shape).flatten(1)  # noqa: SLF001  # as under a prefill graph
        selection = self._first_tokens()
        cache = self._latent_cache.view(torch.uint8)

        def run() -> list[Tensor]:
            before = cache[batch.out_cache_loc]
            self._backend.init_forward_metadata(batch)
            forward = partial(self._backend.forward_extend, queries, latents, latents, self._layer, batch)
            out = forward(q_rope=rotated, k_rope=rotated_keys, topk_indices=selection).clone()
            stored = cache[batch.out_cache_loc]
            cache[batch.out_cache_loc] = before  # or the second run would pass without writing
            return [out, stored]

        return [Probe("attend", "prefill", hook, run)]

    def _random_parts(self, heads: int) -> tuple[Tensor, Tensor]:
        """One row of queries or keys for each request: the part that is as wide as a latent, and the rotated one."""
        latent = self._layer.v_head_dim
        rope = self._layer.head_dim - latent
        return self._random.normal(len(self._slots), heads, latent), self._random.normal(len(self._slots), heads, rope)

    def _first_tokens(self) -> Tensor:
        """A selection of each request's first tokens: as positions, or as slots if SGLang's top-k would map them."""
        count = min(self._length, self._indexer.index_topk)
        selection = self._slots.new_full((len(self._slots), self._indexer.index_topk), -1)
        positions = torch.arange(count, device=selection.device)
        selection[:, :count] = self._slots[:, :count] if self._backend.use_fused_topk else positions
        return selection

    def _select(self, case: str, hook: Hook, batch: Any, window: int) -> Probe:
        indexer = self._indexer
        rows = batch.batch_size * window
        queries = self._random.normal(rows, indexer.n_heads, indexer.head_dim, dtype=FP8)
        gates = self._random.normal(rows, indexer.n_heads, 1, dtype=torch.float32)
        arguments = {"forward_batch": batch, "layer_id": indexer.layer_id, "q_fp8": queries, "weights": gates}
        if "enable_dual_stream" in inspect.signature(hook.target.current()).parameters:
            arguments["enable_dual_stream"] = False

        def run() -> list[Tensor]:
            self._backend.init_forward_metadata(batch)
            metadata = self._backend.get_indexer_metadata(indexer.layer_id, batch)
            return [hook.target.current()(indexer, metadata=metadata, **arguments).clone()]

        return Probe("select", case, hook, run)

    def _batch(self, mode: Any, new_tokens: int) -> Any:
        """A batch whose requests each add `new_tokens`. Their lengths differ."""
        device = self._slots.device
        count = len(self._slots)
        ends = self._length - torch.arange(count, device="cpu")
        # A verify batch counts a request's tokens without its drafts.
        lengths = ends - new_tokens if mode == ForwardMode.TARGET_VERIFY else ends
        new_slots = torch.cat(
            [slots[end - new_tokens : end] for slots, end in zip(self._slots, ends.tolist(), strict=True)]
        )
        batch = ForwardBatch(
            forward_mode=mode,
            batch_size=count,
            input_ids=torch.zeros_like(new_slots, dtype=torch.int64),
            req_pool_indices=torch.arange(count, device=device),
            seq_lens=lengths.to(device),
            out_cache_loc=new_slots.long(),
            seq_lens_sum=int(lengths.sum()),
            seq_lens_cpu=lengths,
        )
        if mode == ForwardMode.EXTEND:
            batch.extend_num_tokens = count * new_tokens
            batch.extend_seq_lens_cpu = [new_tokens] * count
            batch.extend_seq_lens = torch.full((count,), new_tokens, dtype=torch.int32, device=device)
            batch.extend_prefix_lens_cpu = (lengths - new_tokens).tolist()
            batch.extend_prefix_lens = (lengths - new_tokens).to(device, torch.int32)
        return batch

    def _keys_at(self, slots: Tensor) -> Tensor:
        keys, scales = index_parts(self._index_cache[slots // PAGE])
        assert scales is not None
        rows = torch.arange(len(slots), device=slots.device)
        return keys.float()[rows, slots % PAGE] * scales[rows, slots % PAGE, None]
