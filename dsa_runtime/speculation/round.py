"""The speculative round: a region that advances every request by at least one token.

A draft is accepted when it equals the model's own sample, and the sampler's noise depends only on the seed, the
position and the token. So drafts decide how many tokens a round yields, but never which.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.mover import Mover
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.sampling.sampler import Sampler
from dsa_runtime.speculation.drafter import Drafter


class Round:
    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        sampler: Sampler,
        drafter: Drafter,
        mover: Mover,
        replay: Callable[[Batch], None] | None,
        depth: int,
        pack: Callable[[Batch, int], Batch] | None = None,
    ) -> None:
        """`replay` advances any recurrent state by the rows that still have a slot. `pack` shortens windows."""
        self.replay, self.pack = replay, pack
        self.forward, self.sampler, self.drafter, self.mover, self.depth = forward, sampler, drafter, mover, depth

    def __call__(self, entries: Tensor, context: int, width: int = 0, *, occupied: Tensor | None = None) -> Tensor:
        """Results [requests, depth + 1, RESULT_WORDS]. A request that had already stopped gets no token."""
        with stage("draft"):
            batch = self.drafter.draft(entries, context)
            if self.pack is not None and width:
                batch = self.pack(batch, width)
        with stage("verify"):
            states = self.forward(replace(batch, occupied=occupied))
        with stage("accept"):
            verdict = self.sampler.accept(states, batch, self.depth)
        with stage("commit"):
            if batch.ancestors is not None:  # otherwise the accepted rows already lie in order
                self.mover(batch.row_starts, batch.slots, verdict.homes)
            accepted = replace(batch, slots=verdict.homes, committed=True)
            if self.replay is not None and not batch.committed:
                self.replay(accepted)
            self.drafter.absorb(accepted, states, verdict.tokens, verdict.last_rows)
        return verdict.results
