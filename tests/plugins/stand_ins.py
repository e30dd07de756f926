"""The engines' CUDA kernels, as formulas on a CPU. They share no code with ours."""

import torch
import torch.nn.functional as F

from tests.tensors import BF16, FP8, I32


def quantize(x):
    """Each vector of the last dimension as FP8 values and a scale."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448
    return (x / scale).to(FP8), scale


def fp8_linear(x, weight, weight_scale):
    values, scales = quantize(x.unflatten(1, (-1, 128)))
    matrix = weight.float() * torch.kron(weight_scale, torch.ones(128, 128))
    return ((values.float() * scales).flatten(1) @ matrix.T).to(BF16)


def rotate(x, table, positions):
    """Interleaved RoPE on the first 64 columns of [rows, heads, 128]."""
    angles = torch.complex(*table[positions, None].float().chunk(2, dim=2))
    pairs = torch.view_as_complex(x[..., :64].float().unflatten(2, (32, 2)).contiguous())
    return torch.cat([torch.view_as_real(pairs * angles).flatten(2), x[..., 64:].float()], dim=2)


def finish_queries(queries, gates, gate_scale, table, positions, **_):
    values, scales = quantize(rotate(queries, table, positions))
    return values, gates.float()[..., None] * gate_scale * scales


def store_keys(keys, cache, slots, gain, bias, eps, table, positions, page_size, **_):
    normalized = F.layer_norm(keys.float(), [128], gain, bias, eps)
    values, scales = quantize(rotate(normalized[:, None], table, positions)[:, 0])
    cache[:, :8192].unflatten(1, (64, 128))[slots // 64, slots % 64] = values.view(torch.uint8)
    cache[:, 8192:].view(torch.float32)[slots // 64, slots % 64] = scales[:, 0]


def store_latents(cache, slots, latents, rotated_keys):
    values, scales = quantize(latents.unflatten(2, (4, 128)))
    parts = values.flatten(2), scales.flatten(2), rotated_keys
    cache.view(torch.uint8)[slots] = torch.cat([part.view(torch.uint8) for part in parts], dim=2)


def ragged_logits(queries, keys_and_scales, gates, *_, **__):
    keys, scales = keys_and_scales
    return (gates[:, None] @ (queries.float() @ keys.float().T).relu())[:, 0] * scales


def paged_logits(queries, cache, gates, lengths, page_table, *_, **__):
    """`queries` is [requests, window, heads, 128]."""
    logits = []
    for own_queries, own_gates, pages in zip(queries, gates.split(queries.shape[1]), page_table, strict=True):
        own = cache.flatten(1)[pages]
        keys = own[:, :8192].reshape(-1, 128).view(FP8), own[:, 8192:].flatten().view(torch.float32)
        logits.append(ragged_logits(own_queries, keys, own_gates))
    return torch.cat(logits)


def best_positions(logits, lengths, k, starts=None):
    """By falling score, so not in our order."""
    out = torch.full((len(logits), k), -1, dtype=I32)
    for row, length in enumerate(lengths.flatten().tolist()):
        start = 0 if starts is None else int(starts[row])
        best = logits[row, start : start + length].topk(min(k, length)).indices
        out[row, : len(best)] = best
    return out


def slots_of_positions(page_table, topk_indices, **_):
    return page_table.gather(1, topk_indices.clamp_min(0).long()).masked_fill(topk_indices < 0, -1)


def sparse_attention(q, k_cache, indices, softmax_scale, **_):
    """FlashMLA on an FP8 cache: results [requests, window, heads, 512], and log-sum-exps [requests, heads, window]."""
    assert q.shape[2] % 64 == 0
    slots = k_cache.view(torch.uint8).reshape(-1, 656)[indices]
    scales = slots[..., 512:528].view(torch.float32).repeat_interleave(128, dim=-1)
    latents = slots[..., :512].view(FP8).float() * scales
    keys = torch.cat([latents, slots[..., 528:].view(BF16).float()], dim=-1).masked_fill(indices[..., None] < 0, 0)
    logits = (q.float() @ keys.mT * softmax_scale).masked_fill(indices[:, :, None] < 0, -torch.inf)
    return (logits.softmax(-1) @ keys[..., :512]).to(BF16), logits.logsumexp(-1).transpose(1, 2)
