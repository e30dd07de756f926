"""The same stages on the kernels that SGLang runs: its own, DeepGEMM's and FlashMLA's.

Whatever SGLang prepares once for all layers, or might, is prepared here outside the timed graph: schedules, top-k
plans, the padding of queries to 64 heads and, in prefill, the gathering of keys.
"""

from functools import cached_property

import torch
import torch.nn.functional as F

from dsa_runtime.memory.layout import index_parts
from tests.benchmarks.workload import GLM
from tests.releases import find
from tests.tensors import BF16, FP8, I32


def sglang(*places):
    return find("SGLang", *(f"sglang.kernels.ops.{place}" for place in places))


def deep_gemm(name):
    find("DeepGEMM", "deep_gemm:set_pdl")(True)
    return find("DeepGEMM", f"deep_gemm:{name}")


def flash_mla(name):
    return find("FlashMLA", f"sgl_kernel.flash_mla:{name}")


class Peers:
    """`group` is the number of a request's rows that DeepGEMM scores together: 1 or 2."""

    def __init__(self, work, group=1):
        batch = work.batch
        self.work, self.group, self.prefill = work, group, batch.max_query_len > 64
        self.weights = [indexer.prologue for indexer in work.build_indexers()]
        self.side = torch.cuda.Stream()
        self.slots, self.positions = batch.slots.long(), batch.positions.long()
        values, scales = work.latent
        by_column = F.pad(scales.T, (0, -work.rows % 4)).contiguous()  # DeepGEMM reads them through TMA
        self.latent = values, by_column.T[: work.rows]
        self.raw_queries = torch.empty(work.rows, GLM.indexer.heads, 128, dtype=BF16)
        self.selection = torch.empty(work.rows, GLM.indexer.top_k, dtype=I32)
        self.padded_queries = F.pad(work.queries, (0, 0, 0, -work.queries.shape[1] % 64))

    def prologue(self, layer):
        work, weights, main = self.work, self.weights[layer], torch.cuda.current_stream()
        name = "fused_q_indexer_rope_first_quant"
        finish_queries = sglang(f"attention.dsa.indexer_q:{name}", f"attention.dsv4.elementwise:{name}")
        name = "fused_k_indexer_norm_rope_store"
        finish_keys = sglang(f"attention.dsa.indexer_k:{name}", f"quantization.dsv32.elementwise:{name}")

        self.side.wait_stream(main)
        key_gates = F.linear(work.x, weights.key_gates)
        with torch.cuda.stream(self.side):
            matrix = weights.query.weight, weights.query.scale
            deep_gemm("fp8_gemm_nt")(self.latent, matrix, self.raw_queries.flatten(1))
        main.wait_stream(self.side)
        self.side.wait_stream(main)
        scale = (GLM.indexer.heads * 128) ** -0.5
        queries, gates = finish_queries(self.raw_queries, key_gates[:, 128:], scale, work.rope, self.positions)
        with torch.cuda.stream(self.side):
            norm = weights.gain, weights.shift, 1e-6
            finish_keys(key_gates[:, :128], work.index_caches[layer], self.slots, *norm, work.rope, self.positions, 64)
        main.wait_stream(self.side)
        return queries, gates[..., 0]

    def select(self, layer, queries, gates):
        batch = self.work.batch
        if self.prefill:
            keys, starts = self._gathered_keys
            scores = deep_gemm("fp8_mqa_logits")(queries, keys[layer], gates, starts, batch.prefix_lens)
        else:
            cache, grouped = self.work.index_caches[layer].view(-1, 64, 1, 132), queries.unflatten(0, (-1, self.group))
            scores = deep_gemm("fp8_paged_mqa_logits")(grouped, cache, gates, *self._scoring_inputs, batch.max_seq_len)
        return self.topk(scores)

    def topk(self, scores):
        batch, (table, plan) = self.work.batch, self._topk_inputs
        if len(scores) == 1:  # its row stride is arbitrary, and the top-k kernel checks it
            scores = scores.as_strided(scores.shape, (batch.max_seq_len, 1))
        topk = sglang("attention.dsv4.topk:topk_transform_paged_v2", "attention.dsv4.topk:topk_transform_512_v2")
        topk(scores, batch.prefix_lens, table, self.selection, 64, plan)
        return self.selection

    def attend(self, cache, selection):
        queries, scale = self.padded_queries, GLM.mla.softmax_scale
        if cache.dtype == BF16:
            return flash_mla("flash_mla_sparse_fwd")(queries, cache.view(-1, 1, 576), selection[:, None], scale)[0]
        out, _ = flash_mla("flash_mla_with_kvcache")(
            queries[:, None], cache.view(FP8)[:, :, None], None, None, 512, self._attention_schedule,
            softmax_scale=scale, is_fp8_kvcache=True, indices=selection[:, None],
        )  # fmt: skip
        return out[:, 0]

    @cached_property
    def _topk_inputs(self):
        batch = self.work.batch
        return batch.page_table[batch.requests], sglang("attention.dsv4.topk:plan_topk_v2")(batch.prefix_lens)

    @cached_property
    def _scoring_inputs(self):
        lengths = self.work.batch.prefix_lens.view(-1, self.group)
        schedule = deep_gemm("get_paged_mqa_logits_metadata")(lengths, 64, deep_gemm("get_num_sms")())
        return lengths, self._topk_inputs[0][:: self.group].contiguous(), schedule

    @cached_property
    def _gathered_keys(self):
        [pages] = self.work.batch.page_table
        keys = [tuple(part[pages].flatten(0, 1) for part in index_parts(cache)) for cache in self.work.index_caches]
        return keys, torch.zeros_like(self.work.batch.prefix_lens)

    @cached_property
    def _attention_schedule(self):
        return flash_mla("get_mla_metadata")()[0]
