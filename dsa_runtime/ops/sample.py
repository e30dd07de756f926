"""Sampling by Gumbel-max, with noise that depends on nothing but (seed, position, token)."""

import torch
from torch import Tensor

from dsa_runtime.kernels import propose as proposing
from dsa_runtime.kernels import sample as kernels
from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.noise import GOLDEN, MIX_1, MIX_2
from dsa_runtime.ops.registry import op


def _draw(state: Tensor, counter: Tensor) -> Tensor:
    """Output number `counter` of SplitMix64, in wrapping int64 arithmetic."""

    def fold(x: Tensor, shift: int) -> Tensor:
        return x ^ (x >> shift & (1 << 64 - shift) - 1)

    x = state + (counter.long() + 1) * (GOLDEN - 2**64)
    x = fold(x, 30) * (MIX_1 - 2**64)
    x = fold(x, 27) * (MIX_2 - 2**64)
    return fold(x, 31)


def gumbel(seeds: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """Float32 noise [rows, vocab]."""
    state = _draw(_draw(seeds, torch.zeros_like(seeds)), positions)
    bits = _draw(state[:, None], torch.arange(vocab, device=seeds.device)) >> 32 & 0xFFFFFFFF
    uniform = ((bits.float() + 0.5) * 2**-32).clamp_max(1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _filtered(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Scaled logits whose maximum is 0, and -inf for tokens that a filter removes. Settings are [rows, 1]."""
    ranked = logits.sort(descending=True).values
    floor = ranked.gather(1, torch.where(top_k > 0, top_k, 2**31).clamp_max(logits.shape[1]) - 1)
    shares = torch.where(ranked >= floor, (ranked - ranked[:, :1]) / temperature, -torch.inf).exp().nan_to_num()
    mass = (shares * 2**40).long().cumsum(1).float()  # a GPU's running sum of floats differs from run to run
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    floor = torch.where(top_p < 1, ranked.gather(1, last), floor)
    scaled = (logits - ranked[:, :1]) / temperature
    return torch.where((logits >= floor) & (scaled >= min_p.log()), scaled, -torch.inf)


def _perturbed(logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings) -> Tensor:
    """Scores whose maximum is the sample. A greedy row keeps its logits."""
    scores = logits.clone()
    sampled = settings.temperature[requests] > 0
    if sampled.any():
        temperature, top_k, top_p, min_p, seed = (setting[requests[sampled], None] for setting in settings)
        noise = gumbel(seed[:, 0], positions[sampled], logits.shape[1])
        scores[sampled] = _filtered(logits[sampled], temperature, top_k, top_p, min_p) + noise
    return scores


def _fake_sample(
    logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings, alternatives: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    return kernels.samples_like(logits, width)


@op("sample", tuned=kernels.sample, fake=_fake_sample)
def sample(
    logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings, alternatives: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Tokens (int32) and their logprobs, both [rows, width]: the sample, then the likeliest tokens, then -1.

    logits: float32 [rows, vocab], where NaN counts as -inf. `positions` are those of the tokens being chosen.
    `requests` index the settings and `alternatives`, the int64 number of likeliest tokens that each request wants,
    which is at most the vocabulary. It gets as many as `width` has room for. Top-k, top-p and min-p apply in that
    order, and each keeps all tokens that tie at its cut. Logprobs are taken before temperature and filters.
    """
    logits = logits.masked_fill(logits.isnan(), -torch.inf)
    tokens = logits.new_full((len(logits), width), -1, dtype=torch.long)
    tokens[:, 0] = _perturbed(logits, requests, positions, settings).argmax(1)
    most = min(int(alternatives[requests].max()), width - 1)
    if most:
        likeliest = logits.argsort(descending=True, stable=True)[:, :most]
        unwanted = torch.arange(most, device=logits.device) >= alternatives[requests, None]
        tokens[:, 1 : 1 + most] = likeliest.masked_fill(unwanted, -1)
    logprobs = logits.log_softmax(1).gather(1, tokens.clamp_min(0))
    return tokens.int(), logprobs.masked_fill(tokens < 0, -torch.inf)


@op("sample", tuned=None, invariant=kernels.logprob, fake=lambda logits, _: logits.new_empty(logits.shape[0]))
def logprob(logits: Tensor, targets: Tensor) -> Tensor:
    """The logprob of each row's int32 target, for float32 logits [rows, vocab]."""
    return logits.log_softmax(1).gather(1, targets.long()[:, None])[:, 0]


def _fake_propose(
    logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings, count: int
) -> tuple[Tensor, Tensor]:
    return kernels.samples_like(logits, count)


@op("sample", tuned=proposing.propose, fake=_fake_propose)
def propose(
    logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings, count: int
) -> tuple[Tensor, Tensor]:
    """`count` different guesses at what `sample` will choose from similar logits, and their log chances, at most 0.

    The first is what it would choose from these, and the others are its runners-up under the same noise. Chances are
    the softmax of the scores with that noise, since only the error in the logits is still unknown.
    """
    logits = logits.masked_fill(logits.isnan(), -torch.inf)
    scores = _perturbed(logits, requests, positions, settings)
    tokens = scores.argsort(descending=True, stable=True)[:, :count]
    return tokens.int().contiguous(), scores.log_softmax(1).gather(1, tokens)
