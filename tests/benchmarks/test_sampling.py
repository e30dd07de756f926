"""One call of the sampler at GLM-5.2's vocabulary, by its settings and its rows."""

import pytest
import torch

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.ops.sample import sample
from dsa_runtime.sampling.sampler import CANDIDATES
from tests.benchmarks.timing import median_seconds
from tests.tensors import I32, tuned_backend

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]

VOCAB = 154880
ROWS = 1, 4, 16, 64, 256
CALLS = 10  # in one graph
# Temperature, top-k, top-p and min-p, then the number of top logprobs
SETTINGS = {
    "greedy": (0.0, 0, 1.0, 0.0, 0),
    "greedy, 20 top logprobs": (0.0, 0, 1.0, 0.0, 20),
    "temperature 1": (1.0, 0, 1.0, 0.0, 0),
    "top-p 0.95": (1.0, 0, 0.95, 0.0, 0),
    "top-p 0.1": (1.0, 0, 0.1, 0.0, 0),
    "top-k 50, top-p 0.9": (0.7, 50, 0.9, 0.0, 0),
}


def flat(rows):
    """As from random weights."""
    return torch.randn(rows, VOCAB)


def peaked(rows):
    """As from a trained model: a few tokens have nearly all the mass."""
    peaks = 19 - 2 * torch.arange(30).log1p() + torch.randn(rows, 30)
    return (2.5 * flat(rows)).scatter_(1, torch.randint(VOCAB, (rows, 30)), peaks)


def microseconds(logits, settings):
    *filters, alternatives = (torch.tensor([value]) for value in settings)
    table = SamplingSettings(*filters, seed=torch.tensor([1]))
    positions = torch.arange(len(logits), dtype=I32)
    arguments = logits, torch.zeros_like(positions), positions, table, alternatives, CANDIDATES
    call = sample.pick(tuned_backend())
    return median_seconds(lambda: [call(*arguments) for _ in range(CALLS)]) / CALLS * 1e6


@pytest.mark.parametrize("make_logits", [flat, peaked])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_call(tabulate, name, make_logits):
    times = {f"{rows} at once": f"{microseconds(make_logits(rows), SETTINGS[name]):.1f}" for rows in ROWS}
    title = f"A call of the sampler on {make_logits.__name__} logits of {VOCAB:,} tokens, µs"
    tabulate(title, {"Settings": name, **times})
