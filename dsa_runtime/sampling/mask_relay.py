"""Token masks under data parallelism, where the grammars of all groups run on rank 0's host."""

import torch
from torch import Tensor

from dsa_runtime.parallel.collectives import Group
from dsa_runtime.sampling.mask_mailbox import MaskMailbox
from dsa_runtime.text.vocabulary import mask_words


class MaskRelay:
    """Stands in for the mailbox on the first rank of each group. Rank 0 asks for all, and passes the masks on."""

    def __init__(self, first_ranks: Group, mailbox: MaskMailbox | None, vocab: int, device: torch.device) -> None:
        """Only rank 0 has a `mailbox`."""
        self._first_ranks = first_ranks
        self._mailbox = mailbox
        self._words = mask_words(vocab)
        self._device = device

    def ask(self, lines: Tensor) -> None:
        lines_of_all = self._first_ranks.gather(lines)
        if self._mailbox is not None:
            self._mailbox.ask(lines_of_all)

    def await_masks(self, rows: int) -> Tensor:
        ranks = self._first_ranks
        if self._mailbox is None:
            masks = torch.empty(ranks.size * rows, self._words, dtype=torch.int32, device=self._device)
        else:
            masks = self._mailbox.await_masks(ranks.size * rows)
        ranks.broadcast(masks, root=0)
        return masks.split(rows)[ranks.rank]
