"""The shapes of a DSpark drafter, which has its own config.json. architectures/dspark.py parses that."""

from dataclasses import dataclass

from dsa_runtime.config.caches import DraftCacheSpec
from dsa_runtime.config.layers import RopeSpec


@dataclass(frozen=True)
class DrafterShapes:
    """A few layers of grouped-query attention, which draft a block of tokens in one pass."""

    taps: tuple[int, ...]  # the model's layers whose outputs it reads
    vocab: int  # all of it, also in a rank's share
    heads: int
    key_heads: int
    dim: int
    width: int  # of the MLPs
    eps: float
    rotary: RopeSpec
    slides: tuple[bool, ...]  # for each layer, whether it has the sliding window
    window: int  # the sliding window's tokens, or 0 if no layer has it
    causal: tuple[bool, ...]  # for each layer, within the draft block
    block: int  # the drafts of a draft block
    first_draft_row: int  # of a draft block: 0 if the anchor token's row makes a draft, and 1 if only the masks do
    mask_token: int
    rank: int  # of the Markov head
    temperatures: tuple[float, ...] | None  # of the confidences, by position
    logprob_weight: float  # in a confidence, of the draft's own logprob against the head's

    @property
    def token_values(self) -> int:
        """The values that a layer caches of a token."""
        return 2 * self.key_heads * self.dim

    @property
    def caches(self) -> tuple[DraftCacheSpec, ...]:
        """One for each layer."""
        return tuple(DraftCacheSpec(self.token_values, self.window if slides else None) for slides in self.slides)
