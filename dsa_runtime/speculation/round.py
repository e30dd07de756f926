"""The speculative round: a region that advances every request by at least one token.

A draft is accepted when it equals the model's own sample, and the sampler's noise depends only on the seed, the
position and the token. So drafts decide how many tokens a round yields, but never which.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from dsa_runtime.batch import Batch, Forward
from dsa_runtime.cache.mover import Mover
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.sampling.sampler import Sampler
from dsa_runtime.speculation.drafter import Drafter


@dataclass(frozen=True)
class Round:
    sampler: Sampler
    drafter: Drafter
    mover: Mover
    replay: Callable[[Batch], None] | None  # advances any recurrent state by the rows that still have a slot
    depth: int  # the most drafts that a request can have accepted

    def __call__(self, forward: Forward, entries: Tensor, max_seq_len: int, width: int) -> Tensor:
        """Results [requests, depth + 1, RESULT_WORDS]. A request that had already stopped gets no token."""
        with stage("draft"):
            batch = self.draft(entries, max_seq_len, width)
            self.sampler.announce(batch)
        with stage("verify"):
            states = forward(batch)
        with stage("accept"):
            verdict = self.sampler.accept(states, batch, self.depth)
        with stage("commit"):
            accepted = self.keep_accepted(batch, verdict.final_slots)
            self.drafter.observe(accepted, states, verdict.tokens, verdict.last_rows)
        return verdict.results

    def draft(self, entries: Tensor, max_seq_len: int, width: int) -> Batch:
        """The verify windows: `width` rows for each request on average, or with 0 all that were drafted."""
        batch = self.drafter.draft(entries, max_seq_len)
        return self.drafter.shorten(batch, width) if width else batch

    def keep_accepted(self, batch: Batch, final_slots: Tensor) -> Batch:
        """Commit the accepted rows to the model's caches. In the batch that it returns, only they have a slot."""
        if batch.ancestors is not None:  # otherwise the accepted rows already lie in order
            self.mover(batch.row_starts, batch.slots, final_slots)
        accepted = replace(batch, slots=final_slots, committed=True)
        if self.replay is not None and not batch.committed:
            self.replay(accepted)
        return accepted
