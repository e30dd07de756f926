import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.ops.sample import gumbel, propose, sample
from tests.tensors import I32, both_backends, ints, on_gpu

pytestmark = pytest.mark.usefixtures("on_device")
FILTERS = [(1.0, 0, 1.0, 0.0), (0.7, 5, 1.0, 0.0), (1.3, 0, 0.8, 0.0), (1.0, 0, 1.0, 0.1), (1.5, 12, 0.7, 0.05)]


def draw(backend, logits, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, alternatives=0, seed=-7):
    """Each row samples at a position of its own, as request 1."""
    rows = len(logits)
    settings = SamplingSettings(
        *(torch.tensor([0, value]) for value in (float(temperature), top_k, top_p, min_p, seed))
    )
    alternatives = torch.tensor([0, alternatives])
    return sample.pick(backend)(logits, ints([1] * rows), torch.arange(rows, dtype=I32), settings, alternatives, 6)


def filtered(logits, temperature, top_k, top_p, min_p):
    scores = logits / temperature
    for warper in (TopKLogitsWarper(top_k or logits.shape[1]), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores


@both_backends
@pytest.mark.parametrize("vocab", [300, 9000, on_gpu(154880)])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_the_sample_is_the_noisy_maximum_of_what_transformers_keeps(backend, vocab, settings):
    logits = torch.randn(8, vocab) * 2
    tokens, logprobs = draw(backend, logits, *settings, alternatives=3)
    noise = gumbel(torch.full((8,), -7), torch.arange(8), vocab)
    assert tokens[:, 0].tolist() == (filtered(logits, *settings) + noise).argmax(1).tolist()
    assert tokens[:, 1:].tolist() == [[*row, -1, -1] for row in logits.topk(3).indices.tolist()]
    torch.testing.assert_close(
        logprobs[:, :4], logits.log_softmax(1).gather(1, tokens[:, :4].long()), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("backend", ["reference", on_gpu("tuned")], indirect=True)
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_frequencies_follow_the_filtered_distribution(backend, settings):
    logits, draws = torch.randn(1, 30), 20000
    counts = draw(backend, logits.repeat(draws, 1), *settings)[0][:, 0].bincount(minlength=30)
    expected = filtered(logits, *settings).softmax(1)[0] * draws
    kept = expected > 0
    assert not counts[~kept].any()
    chi_square = ((counts - expected)[kept].square() / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) > 1e-4


@both_backends
def test_greedy_takes_the_lowest_of_equals_and_never_nan(backend):
    logits = torch.zeros(3, 50)
    logits[0, [9, 30]], logits[1, :3], logits[2] = 1.0, torch.nan, torch.nan
    assert draw(backend, logits)[0][:, 0].tolist() == [9, 3, 0]
    assert all(0 <= token < 50 for token in draw(backend, logits, 1.0, 5, 0.5)[0][:, 0].tolist())


@both_backends
@pytest.mark.parametrize("settings", [(1e-6, 0, 1.0, 0.0), (9.0, 1, 1.0, 0.0), (9.0, 0, 1e-9, 0.0), (9.0, 0, 1.0, 1.0)])
def test_extreme_settings_leave_only_the_best(backend, settings):
    logits = torch.randn(4, 100)
    assert draw(backend, logits, *settings)[0][:, 0].tolist() == logits.argmax(1).tolist()


@both_backends
@pytest.mark.parametrize("vocab", [300, on_gpu(154880)])
@pytest.mark.parametrize("settings", [(0.0, 0, 1.0, 0.0), (1.0, 2, 1.0, 0.0), *FILTERS], ids=str)
def test_proposals_are_the_sample_and_its_runners_up(backend, vocab, settings):
    logits, positions = torch.randn(4, vocab) * 2, torch.arange(4, dtype=I32)
    table = SamplingSettings(*(torch.tensor([0, value]) for value in (*settings, -7)))
    tokens, chances = propose.pick(backend)(logits, ints([1] * 4), positions, table, 3)
    scores = filtered(logits, *settings) + gumbel(torch.full((4,), -7), positions, vocab) if settings[0] else logits
    torch.testing.assert_close(chances, scores.log_softmax(1).topk(3).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.gather(1, tokens.long()), scores.topk(3).values)
    assert tokens[:, 0].tolist() == draw(backend, logits, *settings)[0][:, 0].tolist()
    assert all(len(set(row)) == 3 for row in tokens.tolist())  # even where the filters leave fewer


def test_neighbouring_seeds_and_positions_share_no_noise():
    noise = gumbel(torch.tensor([1, 1, 2, 2]), torch.tensor([5, 6, 5, 4]), 20000)
    assert (noise.corrcoef() - torch.eye(4)).abs().max() < 0.03
    assert noise.mean().item() == pytest.approx(0.5772, abs=0.02)
