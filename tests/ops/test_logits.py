"""The logits stage against a formula in Python, and the mailbox through which its masks come."""

import threading
import time

import pytest
import torch
import triton
import triton.language as tl

from dsa_runtime.kernels import logits as kernels
from dsa_runtime.kernels import mailbox
from dsa_runtime.ops.logits import process_logits
from dsa_runtime.ops.mailbox import ask_host, await_host
from tests.tensors import same_bits

pytestmark = pytest.mark.usefixtures("on_device")


def on_host(tensor):
    return tensor.cpu().pin_memory() if tensor.is_cuda else tensor


def random_tables(entries, vocab):
    return kernels.LogitsTables(
        modes=torch.arange(entries, dtype=torch.int32) % 3,
        biases=torch.randn(entries, vocab) * (torch.rand(entries, vocab) < 0.3),
        counts=torch.randint(-6, 4, (entries, vocab), dtype=torch.int32).clamp_min(0),
        marks=torch.randint(4, (entries, vocab), dtype=torch.int8),
        repetition_penalties=0.5 + torch.rand(entries),
        frequency_penalties=torch.randn(entries),
        presence_penalties=torch.randn(entries),
        min_lengths=torch.full((entries,), 10, dtype=torch.int32),
    )


def formula(logits, position, drafts, entry, mask):
    """One row, from its entry of the tables as lists."""
    for token, logit in enumerate(logits):
        uses = entry.counts[token] + drafts.count(token)
        logit += entry.biases[token]
        if uses or entry.marks[token] & kernels.IN_PROMPT:
            logit = logit / entry.repetition_penalties if logit > 0 else logit * entry.repetition_penalties
        if uses:
            logit -= uses * entry.frequency_penalties + entry.presence_penalties
        if position < entry.min_lengths and entry.marks[token] & kernels.STOPS:
            logit = kernels.SUPPRESSED
        if mask is not None and entry.modes == kernels.CONSTRAINED and not mask[token // 32] >> token % 32 & 1:
            logit = -torch.inf
        yield logit


@pytest.mark.parametrize(
    ("vocab", "draft_count", "has_masks"),
    [(211, 0, True), (2079, 5, True), (64, 3, False), pytest.param(154880, 7, True, marks=pytest.mark.gpu)],
)
def test_processing_follows_the_formula(path, vocab, draft_count, has_masks):
    tables = random_tables(6, vocab)
    requests = torch.tensor([5, 5, 1, 0, 3, 2, 4], dtype=torch.int32)
    positions = torch.tensor([9, 10, 9, 0, 3, 11, 10], dtype=torch.int32)
    logits = torch.randn(7, vocab)
    drafts = torch.randint(-1, 4, (7, draft_count), dtype=torch.int32)
    masks = torch.randint(-(2**31), 2**31, (7, -(-vocab // 32))).int() if has_masks else None

    found = path(process_logits)(logits, requests, positions, drafts, tables, masks)
    for row, number in enumerate(requests.tolist()):
        entry = kernels.LogitsTables(*(field[number].tolist() for field in tables))
        if entry.modes == kernels.PLAIN:
            assert same_bits(found[row], logits[row])
            continue
        mask = masks[row].tolist() if has_masks else None
        expected = formula(logits[row].tolist(), int(positions[row]), drafts[row].tolist(), entry, mask)
        torch.testing.assert_close(found[row], torch.tensor(list(expected)))


@pytest.fixture
def signals(monkeypatch):
    if not torch.cuda.is_available():  # the interpreter has no GPU's clock
        monkeypatch.setattr(mailbox, "_nanoseconds", triton.jit(host_nanoseconds))
    return on_host(torch.zeros(mailbox.SIGNALS, dtype=torch.int64))


def host_nanoseconds():
    return tl.full((), time.monotonic_ns(), tl.int64)


def finish():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def test_the_device_waits_for_the_answer_to_its_question(path, signals):
    question, inbox = torch.arange(3000, dtype=torch.int32).view(-1, 6), on_host(torch.zeros(4000, dtype=torch.int32))
    ticket = torch.tensor([2**33])
    outbox = on_host(torch.zeros(3, 701, dtype=torch.int32))
    heard, signal_array, inbox_array, outbox_array = [], signals.numpy(), inbox.numpy(), outbox.numpy()

    def host():
        while signal_array[mailbox.ASKED] != 2**33:
            time.sleep(0.001)
        time.sleep(0.05)
        heard.extend(inbox_array[: signal_array[mailbox.LENGTH]])
        outbox_array.flat = range(outbox.numel())
        signal_array[mailbox.ANSWERED] = 2**33

    threading.Thread(target=host, daemon=True).start()
    path(ask_host)(question, ticket, inbox, signals)
    answer = path(await_host)(ticket, signals, outbox, 60_000)
    finish()
    assert torch.equal(answer, torch.arange(3 * 701, dtype=torch.int32).view(3, 701))
    assert heard == list(range(3000)) and not inbox[3000:].any() and not signals[mailbox.MISSED]


def test_a_wait_ends_at_its_deadline_and_no_ticket_asks_nothing(path, signals):
    inbox = on_host(torch.zeros(4, dtype=torch.int32))
    path(ask_host)(torch.ones(4, dtype=torch.int32), torch.tensor([0]), inbox, signals)
    path(await_host)(torch.tensor([0]), signals, inbox, 10**6)
    finish()
    assert not signals.any() and not inbox.any()

    signals[mailbox.ANSWERED] = 6
    path(await_host)(torch.tensor([7]), signals, inbox, 20)
    finish()
    assert signals[mailbox.MISSED] == 7
