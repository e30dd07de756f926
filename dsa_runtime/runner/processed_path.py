"""The second round and prefill, for requests that have a bias, a penalty, `min_tokens` or a grammar."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from dsa_runtime.graphs.region import Region
from dsa_runtime.runner.prefill import Prefill
from dsa_runtime.sampling.logits_processor import LogitsProcessor
from dsa_runtime.sampling.mask_maker import MaskMaker, PendingFailures
from dsa_runtime.scheduler.output import Place


@dataclass(frozen=True)
class ProcessedPath:
    """A pass takes this path if any of its requests needs it. So passes of plain requests launch nothing for it."""

    processor: LogitsProcessor
    masks: MaskMaker | None  # on rank 0
    round: Region
    prefill: Prefill

    def answering(self, places: Iterable[Place]) -> AbstractContextManager[PendingFailures]:
        """A context for the launch of one pass, in which its masks are made."""
        return nullcontext(dict) if self.masks is None else self.masks.answering(places)

    def capture(self) -> int:
        """Capture the round, count its streams, and return the bytes that its graphs take."""
        with self.answering(()), torch.inference_mode(False):
            return self.round.capture(max_streams=None)

    def close(self) -> None:
        self.round.release()
        if self.masks is not None:
            self.masks.close()
