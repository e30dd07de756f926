"""The launch of a step with few prompt tokens, which is one graph."""

from functools import partial
from itertools import product

import torch
from msgspec.structs import replace
from torch import Tensor

from dsa_runtime.batch import Forward
from dsa_runtime.graphs.region import TokenRegion, download
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.sampling.sampler import RESULT_WORDS
from dsa_runtime.scheduler.output import JointPass, PromptRows, SchedulerOutput
from dsa_runtime.speculation.mixed_round import MixedInputs, MixedRound


class MixedPath:
    """The mixed round as a region, with a graph for each bucket of requests, prompt tokens and context."""

    def __init__(
        self,
        ledger: Ledger,
        mixed_round: MixedRound,
        forward: Forward,
        requests: list[int],
        tokens: list[int],
        contexts: list[int],
    ) -> None:
        self._drafter = mixed_round.round.drafter
        by_bucket = [mixed_round.input_lengths(*sizes) for sizes in product(requests, tokens)]
        longest = MixedInputs(*map(max, zip(*by_bucket, strict=True)))._asdict()
        inputs = {name: ledger.zeros("region buffers", (length,), torch.int32) for name, length in longest.items()}
        result_shape = max(requests), mixed_round.round.depth + 1, RESULT_WORDS
        outputs = [ledger.zeros("region buffers", result_shape, torch.int32) for _ in ("decoded", "first tokens")]
        function = partial(_run_bucket, mixed_round, forward)
        self.region = TokenRegion("mixed round", function, inputs, outputs, requests, tokens, contexts)

    def takes(self, round_pass: JointPass, prefill_pass: JointPass) -> bool:
        """Whether a step fits a graph. All data-parallel groups get the same answer."""
        if round_pass.processes_logits or prefill_pass.processes_logits or prefill_pass.scores_prompts:
            return False
        return 0 < prefill_pass.most_rows <= self.region.tokens[-1]

    def launch(
        self, step: SchedulerOutput, round_pass: JointPass, prefill_pass: JointPass, pending: PendingStep
    ) -> None:
        values = MixedInputs(step.decode, **PromptRows.of(step.prefill)._asdict())._asdict()
        requests = max(round_pass.most_requests, prefill_pass.most_chunks)
        context = max([step.max_seq_len, *(chunk.end for chunk in step.prefill)])
        launches = self.region.launches
        launch = partial(self.region, values, requests, prefill_pass.most_rows, context)
        (decoded, first_tokens), forecast = self._drafter.run_round(launch, len(step.decode))

        pending.graph_launches = self.region.launches - launches
        pending.decoded = download(decoded[: len(step.decode)])
        pending.first_tokens = download(first_tokens[: len(step.prompt_ends)])
        if forecast is not None and step.decode:
            pending.forecast = lambda: replace(forecast(), seconds=None)


def _run_bucket(
    mixed_round: MixedRound, forward: Forward, buffers: dict[str, Tensor], requests: int, tokens: int, context: int
) -> tuple[Tensor, Tensor]:
    lengths = mixed_round.input_lengths(requests, tokens)._asdict()
    inputs = MixedInputs(**{name: buffers[name][:length] for name, length in lengths.items()})
    return mixed_round(forward, inputs, context)
