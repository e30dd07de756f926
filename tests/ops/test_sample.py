import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from triton.runtime.jit import JITFunction

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.hopper.nvrtc import Kernel
from dsa_runtime.ops.sample import gumbel, propose, sample
from tests.tensors import I32, both_backends, ints, on_gpu, same_bits, tuned_backend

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


@both_backends
@pytest.mark.parametrize("vocab", [5000, on_gpu(154880)])
def test_the_likeliest_tokens_may_share_a_slice_or_tie(backend, vocab):
    logits = torch.randn(2, vocab)
    logits[0, [2050, 2048, 4095, vocab - 1, vocab - 2]] = torch.tensor([14.0, 13.0, 12.0, 11.0, 10.0])
    logits[1, [vocab - 1, 3000, 3001, 5, 2047, 4500]] = 9.0
    tokens, _ = draw(backend, logits, 1.0, alternatives=20)  # more than there is room for
    assert tokens[:, 1:].tolist() == [[2050, 2048, 4095, vocab - 1, vocab - 2], [5, 2047, 3000, 3001, 4500]]


@pytest.mark.parametrize("backend", ["tuned"], indirect=True)
@pytest.mark.parametrize("vocab", [9000, on_gpu(154880)])
def test_estimated_noise_never_decides_a_near_tie(backend, vocab):
    """The logits cancel the noise up to rounding. `propose` computes every score exactly."""
    positions = torch.arange(4, dtype=I32)
    logits = -gumbel(torch.full((4,), -7), positions, vocab)
    table = SamplingSettings(*(torch.tensor([0, value]) for value in (1.0, 0, 1.0, 0.0, -7)))
    exact, _ = propose.pick(backend)(logits, ints([1] * 4), positions, table, 3)
    assert draw(backend, logits, 1.0)[0][:, 0].tolist() == exact[:, 0].tolist()


@pytest.mark.parametrize("backend", ["tuned"], indirect=True)
@pytest.mark.parametrize(("rows", "vocab"), [(12, 9000), on_gpu(256, 154880)])
def test_rows_with_different_settings_share_a_batch(backend, monkeypatch, rows, vocab):
    monkeypatch.setattr("dsa_runtime.kernels.survey.multiprocessors", lambda device: 3)  # programs take several slices
    filters = [*FILTERS, (0.0, 3, 0.5, 0.0)]
    table = SamplingSettings(*map(torch.tensor, zip(*filters, strict=True)), seed=torch.arange(6))
    positions = torch.arange(rows, dtype=I32)
    logits = torch.randn(rows, vocab) * 3
    scores = logits.clone()
    noise = gumbel(positions.long() % 6, positions, vocab)
    for request, settings in enumerate(FILTERS):
        scores[request::6] = filtered(logits[request::6], *settings) + noise[request::6]
    tokens, _ = sample.pick(backend)(logits, positions % 6, positions, table, torch.full((6,), 2), 1)
    guesses, _ = propose.pick(backend)(logits, positions % 6, positions, table, 3)
    assert tokens[:, 0].tolist() == guesses[:, 0].tolist() == scores.argmax(1).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.parametrize("settings", [(0.0, 0, 1.0, 0.0), (1.0, 0, 0.95, 0.0), (0.7, 50, 0.9, 0.0)], ids=str)
def test_overlapping_kernels_give_what_waiting_ones_do(monkeypatch, rows, settings):
    sources = torch.randn(4, rows, 154880)
    requests = ints([1] * rows)
    positions = torch.arange(rows, dtype=I32)
    table = SamplingSettings(*(torch.tensor([0, value]) for value in (*settings, -7)))
    alternatives = torch.tensor([0, 3])

    def work():
        """Later calls reuse the memory of earlier ones, so a read that comes too early finds other values."""
        results = []
        for source in sources:
            logits = source * 2
            results += sample.pick(tuned_backend())(logits, requests, positions, table, alternatives, 6)
            results += propose.pick(tuned_backend())(logits, requests, positions, table, 3)
        return results

    def waiting(launch):
        def launch_and_wait(*arguments, **options):
            result = launch(*arguments, **options)
            torch.cuda.synchronize()
            return result

        return launch_and_wait

    with monkeypatch.context() as patch:
        patch.setattr(JITFunction, "run", waiting(JITFunction.run))
        patch.setattr(Kernel, "__call__", waiting(Kernel.__call__))
        expected = work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = work()
    for _ in range(10):
        graph.replay()
        assert all(map(same_bits, found, expected))
