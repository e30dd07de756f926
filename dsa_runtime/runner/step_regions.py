"""The regions that run a step: one set for plain requests, and one for biases, penalties, `min_tokens` and grammars."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from dsa_runtime.graphs.bucketed import BucketedGraphs
from dsa_runtime.graphs.region import Region
from dsa_runtime.runner.mixed_launcher import MixedLauncher
from dsa_runtime.sampling.logits_processor import LogitsProcessor
from dsa_runtime.sampling.mask_maker import MaskMaker, PendingFailures
from dsa_runtime.scheduler.output import Place


@dataclass(frozen=True)
class StepRegions:
    """The regions around one sampler. A step without prompt chunks runs the round, and any other the mixed round."""

    round: Region
    mixed: MixedLauncher

    @property
    def regions(self) -> list[BucketedGraphs]:
        return [self.mixed.region, self.round]

    def answering(self, places: Iterable[Place]) -> AbstractContextManager[PendingFailures]:
        """A context for the launch of one step, in which any masks for its requests are made."""
        return nullcontext(dict)


@dataclass(frozen=True)
class ProcessedRegions(StepRegions):
    """A step takes these if any of its requests needs them. So steps of plain requests launch nothing more."""

    processor: LogitsProcessor
    masks: MaskMaker | None  # on rank 0

    def answering(self, places: Iterable[Place]) -> AbstractContextManager[PendingFailures]:
        return nullcontext(dict) if self.masks is None else self.masks.answering(places)

    def close(self) -> None:
        if self.masks is not None:
            self.masks.close()
