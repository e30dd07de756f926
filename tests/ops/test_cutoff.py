"""Where top-k and top-p cut, against a sort in float64."""

import pytest
import torch

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.cutoff import find_cutoffs
from dsa_runtime.kernels.survey import survey
from tests.tensors import I32, on_gpu, same_bits, tuned_backend

pytestmark = pytest.mark.usefixtures("on_device")
MASS_ERROR = 1e-6  # of the whole mass
# Temperature, top-k and top-p
FILTERS = [
    (1.0, 0, 0.95),
    (0.6, 0, 0.5),
    (1.0, 0, 1e-30),
    (50.0, 0, 0.3),
    (1e-6, 0, 0.9),
    (1.0, 0, 0.99999),
    (1.0, 1, 1.0),
    (1.0, 50, 1.0),
    (0.8, 250, 0.9),
]


def kinds_of_logits(vocab):
    """A row of each kind that takes another path through the histograms."""
    normal = torch.randn(vocab)
    is_rare = torch.arange(vocab) % (vocab // 20) == 3
    rows = [
        normal,
        -2 * torch.randperm(vocab).log1p() + 20,  # peaked, as from a trained model
        normal * 1e-4,  # within two bins, on either side of zero
        normal * 40,  # mostly below the lowest bin
        normal + 1e6,  # beyond the bins' reach
        normal - 1e6,
        normal.bfloat16().float(),
        normal.round(),  # with both zeros
        torch.full((vocab,), 3.0),
        torch.where(is_rare, normal, -torch.inf),  # as under a grammar
        torch.where(is_rare, torch.nan, normal),
        torch.where(is_rare, -1e30, -torch.inf),
    ]
    return torch.stack(rows)


def cutoffs_of(backend, logits, filters):
    """With a request for each row, in reverse order."""
    temperature, top_k, top_p = (torch.tensor(values).flip(0) for values in zip(*filters, strict=True))
    settings = SamplingSettings(temperature, top_k, top_p, top_p, top_k)
    requests = torch.arange(len(logits), dtype=I32).flip(0)
    return find_cutoffs(logits, survey(logits).bests, requests, settings, backend)


def kept_by_sorting(row, temperature, top_k, top_p):
    ranked = row[row > -torch.inf].double().sort(descending=True).values
    if top_k:
        ranked = ranked[ranked >= ranked[:top_k][-1]]
    mass = ((ranked - ranked[0]) / temperature).softmax(0)
    is_needed = mass.cumsum(0) - mass < top_p
    is_needed[0] = True
    return int((ranked >= ranked[is_needed][-1]).sum())


@pytest.mark.parametrize("vocab", [300, on_gpu(2048), on_gpu(9001), on_gpu(20004), on_gpu(154880), on_gpu(393216)])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_the_cut_keeps_what_a_sort_keeps(vocab, settings):
    temperature, top_k, top_p = settings
    logits = kinds_of_logits(vocab)
    cutoffs = cutoffs_of(tuned_backend(), logits, [settings] * len(logits))
    for kind, (row, cutoff) in enumerate(zip(logits, cutoffs, strict=True)):
        fewest = kept_by_sorting(row, temperature, top_k, top_p - MASS_ERROR if top_p < 1 else 2)
        most = kept_by_sorting(row, temperature, top_k, top_p + MASS_ERROR if top_p < 1 else 2)
        assert fewest <= int((row >= cutoff).sum()) <= most, kind


@pytest.mark.parametrize("vocab", [300, on_gpu(154880)])
def test_a_row_without_a_finite_top_gets_a_cutoff(vocab):
    logits = torch.randn(3, vocab)
    logits[0] = torch.nan
    logits[1] = -torch.inf
    logits[2, 7] = torch.inf
    assert (cutoffs_of(tuned_backend(), logits, [(1.0, 5, 0.5)] * 3) > -torch.inf).all()


@pytest.mark.gpu
def test_a_rows_cutoff_has_the_same_bits_in_every_batch_and_run():
    filters = [*FILTERS, (0.0, 5, 0.5), (1.0, 0, 1.0)] * 12
    logits = kinds_of_logits(154880).repeat(11, 1)
    backend = tuned_backend()
    alone = torch.cat([cutoffs_of(backend, row[None], [own]) for row, own in zip(logits, filters, strict=True)])
    for _ in range(20):
        assert same_bits(cutoffs_of(backend, logits, filters), alone)
