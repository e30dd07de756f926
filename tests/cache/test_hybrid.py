"""All three components on real tensors, behind one tree and one transfer region."""

import random

import pytest
import torch

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Full, RecurrentState, SlidingWindow
from dsa_runtime.cache.radix import RadixTree, keys_of
from dsa_runtime.cache.states import allocate_state
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import MoveKind

WINDOW, CHUNK, DECODED, ENTRY = 127, 200, 20, 1


class Hybrid:
    """A mean over all rows, attention over a window and a recurrence.

    With drafts, a full row also holds the next token, as an MTP layer's does, and the rounds that decode the
    last rows leave rejected rows behind in the pages.
    """

    def __init__(self, drafts):
        self.drafts, self.chance, self.embedding = drafts, random.Random(0), torch.randn(50, 8)
        self.full, self.window = Full(PageAllocator(60)), SlidingWindow(PageAllocator(12), WINDOW)
        self.recurrent = RecurrentState(PageAllocator(6))
        self.tree, ledger = RadixTree([self.full, self.window, self.recurrent]), Ledger(torch.device("cpu"))
        self.rows = {c: torch.full((1 + c.allocator.capacity, 64, 8), torch.nan) for c in (self.full, self.window)}
        self.state = allocate_state(ledger, (8,), torch.float32, requests=1, snapshots=6)
        self.state.live.fill_(torch.nan)
        full, window = ([rows.view(torch.uint8)] for rows in self.rows.values())
        self.transfer = Transfer(
            ledger, torch.zeros(1, 1, dtype=torch.int32), Backend.REFERENCE, full, window, [self.state]
        )

    def embed(self, tokens):
        """Rows for all tokens but the last, which was sampled and not yet run."""
        x = self.embedding[tokens]
        return {self.full: x[:-1] + 2 * x[1:] * bool(self.drafts), self.window: x[:-1]}

    def output(self, everything, window, state):
        return torch.cat([everything.mean(0), (window @ window[-1]).softmax(0) @ window, state])

    def oracle(self, tokens):
        x, state = self.embed(tokens), torch.zeros(8)
        for row in x[self.window]:
            state = (0.99 * state + 0.1 * row).tanh()
        return self.output(x[self.full], x[self.window][-WINDOW - 1 :], state)

    def resume(self, keys):
        hit = self.tree.match(None, keys)
        held, page = hit.units, hit.length // 64
        for component, units in held.items():
            component.allocator.hold(units.values())
        moves = [(MoveKind.LOAD, held[self.recurrent][hit.length], ENTRY) if hit.length else (MoveKind.RESET, 0, ENTRY)]
        for component, kind in (
            ((self.full, MoveKind.COPY), (self.window, MoveKind.COPY_SLIDING)) if hit.length % 64 else ()
        ):
            source, [held[component][page]] = held[component][page], self.tree.take(component, 1)
            moves.append((kind, source, held[component][page]))
            component.allocator.release([source])
        self.transfer(moves)
        return hit.length, held

    def run(self, tokens):
        """The last row's output, and how many rows were cached."""
        x, length, keys = self.embed(tokens), len(tokens) - 1, keys_of(tokens, bool(self.drafts))
        cached, held = self.resume(keys[: length - 1])

        def read(component, first):
            return torch.stack([self.rows[component][held[component][i // 64], i % 64] for i in range(first, length)])

        start, state = cached, self.state.live[ENTRY]
        while start < length:
            decodes = length - start <= DECODED
            kept = 1 + self.chance.randint(0, self.drafts)
            end = min(start + kept, length) if decodes else min(start - start % CHUNK + CHUNK, length - DECODED)
            for component, rows in self.rows.items():
                for i in range(start, start + 1 + self.drafts if decodes else end):
                    if i // 64 not in held[component]:
                        [held[component][i // 64]] = self.tree.take(component, 1)
                    rows[held[component][i // 64], i % 64] = x[component][i] if i < end else torch.nan
            for row in x[self.window][start:end]:
                state.copy_((0.99 * state + 0.1 * row).tanh())
            if end == length:
                output = self.output(read(self.full, 0), read(self.window, max(end - WINDOW - 1, 0)), state)
            if end == length or (end % CHUNK == 0 and not decodes):
                [held[self.recurrent][end]] = self.tree.take(self.recurrent, 1)
                self.transfer([(MoveKind.STORE, ENTRY, held[self.recurrent][end])])
                self.tree.insert(None, keys[:end], held)
                for component, units in held.items():
                    needed = () if end == length else component.needs(end)
                    component.allocator.release([units.pop(number) for number in list(units) if number not in needed])
            start = end
        return output, cached


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("length", [1023, 1024, 1025])
def test_all_components_resume_at_one_point_under_eviction(length, drafts):
    model, text = Hybrid(drafts), torch.randint(49, (length + 1,)).tolist()
    cached = []
    for tokens in (text, [*text, 3, 4], [*text[:length], 49, 1], [*text[:1010], 49, 1], [*text[:300], 49], [*text, 3]):
        output, hit = model.run(tokens)
        torch.testing.assert_close(output, model.oracle(tokens))
        cached.append(hit)
    # A changed next token takes the last checkpoint from a drafter. The early windows were evicted to make room.
    assert cached[:5] == [0, length, 1000 if drafts else length, 1000, 0]
    assert model.tree.evictions[model.window] > 0
    assert all(component.allocator.held == 0 for component in model.tree.components)
