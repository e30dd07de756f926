"""The launch of a step that has prompt chunks, which is one graph: the mixed round."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from dsa_runtime.batch import Forward
from dsa_runtime.graphs.region import TokenGrid, TokenRegion, download
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.sampling.sampler import RESULT_WORDS
from dsa_runtime.scheduler.output import JointPass, PromptRows, SchedulerOutput
from dsa_runtime.speculation.mixed_round import MixedInputs, MixedOutputs, MixedRound

ForwardBySize = Callable[[int], Forward]  # `CachePlacement` says what a pass's size is


class MixedBuffers:
    """The static inputs and outputs of mixed rounds, as long as the largest bucket of a grid needs."""

    def __init__(self, ledger: Ledger, mixed_round: MixedRound, grid: TokenGrid, dtype: torch.dtype) -> None:
        zeros = partial(ledger.zeros, "region buffers")
        requests = grid.requests[-1]
        rows = mixed_round.most_prompt_rows(requests, grid.tokens[-1])
        lengths = MixedInputs.of_lengths(requests, rows)._asdict()
        self.inputs = {name: zeros((length,), torch.int32) for name, length in lengths.items()}
        result_shape = requests, mixed_round.round.depth + 1, RESULT_WORDS
        self.outputs = MixedOutputs(
            decoded=zeros(result_shape, torch.int32),
            first_tokens=zeros(result_shape, torch.int32),
            prompt_states=zeros((rows, mixed_round.hidden), dtype),
        )


class MixedLauncher:
    """The mixed round as a region, with a graph for each bucket of requests, prompt tokens and size."""

    def __init__(
        self,
        name: str,
        mixed_round: MixedRound,
        forward_for: ForwardBySize,
        buffers: MixedBuffers,
        grids: Sequence[TokenGrid],
    ) -> None:
        self._drafter = mixed_round.round.drafter
        self._outputs = buffers.outputs
        max_context = mixed_round.round.sampler.table.max_context

        def input_lengths(requests: int, tokens: int) -> dict[str, int]:
            return MixedInputs.of_lengths(requests, mixed_round.prompt_rows(requests, tokens))._asdict()

        def function(inputs: Mapping[str, Tensor], size: int) -> MixedOutputs:
            return mixed_round(forward_for(size), MixedInputs(**inputs), min(size, max_context))

        self.region = TokenRegion(name, function, buffers.inputs, input_lengths, buffers.outputs, grids)

    def launch(self, step: SchedulerOutput, joint: JointPass, size: int, pending: PendingStep) -> Tensor:
        """Returns the final states of the chunks' rows, which the next launch overwrites."""
        values = MixedInputs(step.decode, **PromptRows.of(step.prefill)._asdict())._asdict()
        requests = max(joint.most_decoding, joint.most_chunks)
        size = max(size, joint.longest)  # a bucket's rows depend on its context, and all groups need equally many
        launch = partial(self.region, values, requests, joint.most_tokens, size)
        _, forecast = self._drafter.run_round(launch, len(step.decode))

        pending.decoded = download(self._outputs.decoded[: len(step.decode)])
        pending.first_tokens = download(self._outputs.first_tokens[: len(step.prompt_ends)])
        if forecast is not None and step.decode:
            pending.forecast = lambda: replace(forecast(), seconds=None)
        return self._outputs.prompt_states
