"""The losses, and the loop that minimizes them against the clock."""

import logging
import math
import time

import torch
from torch import Tensor
from torch.nn import functional as F

from demo_training.attention import Policy, Probe, Selection
from demo_training.model import Model
from demo_training.optimizers import Optimizer
from demo_training.recipe import Recipe, Stage

log = logging.getLogger(__name__)

LOG_SECONDS = 5.0


def indexer_loss(probe: Probe) -> Tensor:
    """KL divergence from dense attention to the softmax of the index scores."""
    return F.kl_div(probe.scores.log_softmax(-1).flatten(0, 1), probe.target().flatten(0, 1), reduction="batchmean")


def losses(model: Model, windows: Tensor, stage: Stage, recipe: Recipe) -> dict[str, Tensor]:
    tokens, labels = windows[:, :-1], windows[:, 1:]
    policy: Policy = "indexer" if stage.sparse else "dense"
    rows = torch.randint(stage.length, (stage.length // recipe.rows_per_probe,), device=windows.device)
    selection, draft_selection = Selection(policy, rows), Selection(policy, rows)

    state = model(tokens, selection)
    logits = model.lm_head(state)
    drafted = slice(stage.draft_batch)
    drafts = model.draft(tokens[drafted], state[drafted], draft_selection, recipe.draft_steps)
    # A draft is accepted for agreeing with the model, so it learns the model's distribution and not the text.
    teacher = logits[drafted].detach().softmax(-1, dtype=torch.float32)
    distillation = [
        -(teacher[:, step:] * draft.log_softmax(-1, dtype=torch.float32)).sum(-1).mean()
        for step, draft in enumerate(drafts, start=1)
    ]
    return {
        "text": F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()),
        "draft": torch.stack(distillation).mean(),
        "indexer": torch.stack([indexer_loss(probe) for probe in selection.probes + draft_selection.probes]).mean(),
    }


class Trainer:
    """Trains on random windows of a token stream, which must be on the model's device."""

    def __init__(self, model: Model, stream: Tensor, recipe: Recipe) -> None:
        if len(stream) <= max(stage.length for stage in recipe.stages):
            raise ValueError(f"the corpus has only {len(stream)} tokens, too few for one training sequence")
        self.model, self.stream, self.recipe = model.train(), stream, recipe
        self.optimizer = Optimizer(model, recipe)

    def run(self, seconds: float) -> list[dict[str, str | float]]:
        """Go through the stages in `seconds`, and return a summary of each."""
        # A stage that does not fit in memory fails here, before the budget is spent. This also loads the kernels.
        for stage in self.recipe.stages:
            self._read(self.step(stage, rate=0.0))
            torch.cuda.empty_cache()
        log.info("rehearsed every stage; training for %g s", seconds)

        summaries = []
        start = deadline = time.monotonic()
        for stage in self.recipe.stages:
            deadline += stage.time_share * seconds
            summaries.append(self._run_stage(stage, start, seconds, deadline))
            log.info("finished %s", summaries[-1])
            torch.cuda.empty_cache()
        return summaries

    def step(self, stage: Stage, rate: float) -> dict[str, Tensor]:
        """Queue one update without waiting for the GPU."""
        device = self.stream.device
        starts = torch.randint(len(self.stream) - stage.length, (stage.batch, 1), device=device)
        windows = self.stream[starts + torch.arange(stage.length + 1, device=device)].long()
        with torch.autocast(device.type, torch.bfloat16, enabled=self.stream.is_cuda):
            parts = losses(self.model, windows, stage, self.recipe)
        (parts["text"] + self.recipe.draft_loss_weight * parts["draft"] + parts["indexer"]).backward()
        self.optimizer.step(rate)
        return {name: loss.detach() for name, loss in parts.items()}

    def _run_stage(self, stage: Stage, start: float, seconds: float, deadline: float) -> dict[str, str | float]:
        if self.stream.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        steps = 0
        entered = logged = now = time.monotonic()
        while steps == 0 or now < deadline:
            latest = self.step(stage, self.recipe.learning_rate * self.recipe.rate_factor((now - start) / seconds))
            steps += 1
            now = time.monotonic()
            if now - logged > LOG_SECONDS:
                log.info("%s step %d: %s", stage.name, steps, self._read(latest))
                logged = now
        final = self._read(latest)
        elapsed = time.monotonic() - entered
        tokens = steps * stage.batch * stage.length
        return {
            "stage": stage.name,
            "steps": steps,
            "tokens": tokens,
            "seconds": round(elapsed, 1),
            "tokens_per_second": round(tokens / elapsed),
            "peak_gpu_gb": round(torch.cuda.max_memory_reserved() / 1e9, 1) if self.stream.is_cuda else 0.0,
            **{f"last_{name}_loss": value for name, value in final.items()},
        }

    @staticmethod
    def _read(parts: dict[str, Tensor]) -> dict[str, float]:
        """Wait for a step's losses."""
        values = {name: loss.item() for name, loss in parts.items()}
        if not all(map(math.isfinite, values.values())):
            raise FloatingPointError(f"training diverged: {values}")
        return {name: round(value, 4) for name, value in values.items()}
