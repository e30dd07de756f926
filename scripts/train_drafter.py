"""Train the embedded model's DSpark drafter on that model's own continuations of the standard library.

python scripts/train_drafter.py --out DIR --seconds 90
"""

import argparse
import json
import logging
import multiprocessing
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from demo_training import corpus, export, rollouts
from demo_training.drafter import Drafter
from demo_training.model import Model
from demo_training.optimizers import Optimizer
from demo_training.recipe import MAX_DRAFTER_BYTES, DrafterRecipe, DrafterShape, Shape
from demo_training.tokenizer import encode_documents

log = logging.getLogger("train_drafter")

REPORT_FORMAT = 1
MAX_WORKERS = 8
TARGET = Path(__file__).parents[1] / "dsa_runtime" / "demo"


class Drafts(NamedTuple):
    """All are [texts, anchors, block], and are made with the right tokens before them."""

    logits: Tensor  # and a last axis for the vocabulary
    confidence: Tensor  # as logits
    labels: Tensor
    right: Tensor
    reached: Tensor  # the text is greedy, and the earlier drafts are right


def draft(drafter: Drafter, target: Model, texts: rollouts.Rollouts) -> Drafts:
    spans = texts.tokens.unfold(1, drafter.shape.block_size + 1, 1)
    logits, confidence = drafter(texts.taps, spans[..., :-1], target.embed_tokens, target.lm_head)
    right = logits.argmax(-1) == spans[..., 1:]
    reached = F.pad(right.cumprod(-1)[..., :-1], (1, 0), value=1).bool() & texts.greedy[:, None, None]
    return Drafts(logits, confidence, spans[..., 1:], right, reached)


def loss(drafter: Drafter, target: Model, texts: rollouts.Rollouts, recipe: DrafterRecipe) -> Tensor:
    drafts, block = draft(drafter, target, texts), drafter.shape.block_size
    # Sampled drafts need the model's whole distribution, and greedy ones its choice.
    teacher = target.lm_head(texts.states).softmax(-1, dtype=torch.float32).unfold(1, block, 1).mT
    logprobs = drafts.logits.log_softmax(-1, dtype=torch.float32)
    surprise = -((teacher * logprobs).sum(-1) + logprobs.gather(-1, drafts.labels[..., None])[..., 0]) / 2
    weights = recipe.position_decay ** torch.arange(block, device=surprise.device)
    errors = F.binary_cross_entropy_with_logits(drafts.confidence, drafts.right.float(), reduction="none")
    doubt = (errors * drafts.reached).sum() / drafts.reached.sum().clamp_min(1)
    return (surprise @ weights).mean() / weights.sum() + recipe.confidence_loss_weight * doubt


def batches(target: Model, stream: Tensor, shape: DrafterShape, recipe: DrafterRecipe) -> Iterator[rollouts.Rollouts]:
    while True:
        with torch.autocast(stream.device.type, torch.bfloat16):
            texts = rollouts.write(target, stream, recipe.texts, shape, recipe)
        for _ in range(2):
            yield from map(texts.pick, torch.randperm(recipe.texts, device=stream.device).split(recipe.batch))


def train(drafter: Drafter, target: Model, stream: Tensor, recipe: DrafterRecipe, seconds: float) -> int:
    """Returns the steps that it took."""
    optimizer = Optimizer(drafter, recipe)
    start, steps, progress, texts = time.monotonic(), 0, 0.0, batches(target, stream, drafter.shape, recipe)
    while progress < 1:
        batch = next(texts)
        with torch.autocast(stream.device.type, torch.bfloat16):
            total = loss(drafter, target, batch, recipe)
        total.backward()
        optimizer.step(recipe.learning_rate * recipe.rate_factor(progress))
        if steps % 200 == 0:
            log.info("step %d: %.3f", steps, total.item())
        steps, progress = steps + 1, (time.monotonic() - start) / seconds
    return steps


@torch.no_grad()
def calibrate(
    drafter: Drafter, target: Model, stream: Tensor, recipe: DrafterRecipe
) -> tuple[list[float], list[float]]:
    """On new texts, for each position: the likeliest temperature of its confidence, and how often it is accepted."""
    with torch.autocast(stream.device.type, torch.bfloat16):
        texts = rollouts.write(target, stream, recipe.texts, drafter.shape, recipe)
        parts = torch.arange(recipe.texts, device=stream.device).split(recipe.batch)
        found = [draft(drafter, target, texts.pick(part))[1:] for part in parts]
    confidence, _, right, reached = (torch.cat(each).flatten(0, 1) for each in zip(*found, strict=True))
    candidates = torch.arange(0.5, 2.01, 0.02, device=stream.device)
    errors = F.softplus(torch.where(right, -confidence, confidence) / candidates[:, None, None]) * reached
    temperatures, accepted = candidates[errors.sum(1).argmin(0)], (right & reached).sum(0) / reached[:, 0].sum()
    return [round(value, 2) for value in temperatures.tolist()], [round(value, 3) for value in accepted.tolist()]


def save(drafter: Drafter, target: Shape, temperatures: list[float], folder: Path) -> None:
    tensors = {name: tensor.bfloat16().cpu() for name, tensor in drafter.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = asdict(drafter.shape) | {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "max_position_embeddings": target.max_position_embeddings,
        "num_target_layers": target.num_hidden_layers,
        "layer_types": ["sliding_attention"] * drafter.shape.num_hidden_layers,
        "use_sliding_window": True,
        "is_causal": False,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "confidence_temperatures": temperatures,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def train_and_export(
    out: Path, stream: Tensor, credit: Mapping[str, object], seconds: float, recipe: DrafterRecipe
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(recipe.seed)
    target = export.load_model(Shape(), TARGET).requires_grad_(False).to(stream.device)
    drafter = Drafter(DrafterShape(), target.shape).to(stream.device)
    steps = train(drafter, target, stream, recipe, seconds)
    temperatures, accepted = calibrate(drafter, target, stream, recipe)
    save(drafter, target.shape, temperatures, out)
    report = {
        "format": REPORT_FORMAT,
        "device": torch.cuda.get_device_name(stream.device) if stream.is_cuda else "CPU",
        "torch": torch.__version__,
        "parameters": sum(parameter.numel() for parameter in drafter.parameters()),
        "recipe": {"seconds": seconds, **asdict(recipe)},
        "steps": steps,
        "prompts": {**credit, "tokens": len(stream)},
        "greedy_acceptance_by_position": accepted,
    }
    (out / "training.json").write_text(json.dumps(report, indent=2) + "\n")
    log.info("%s holds %d bytes; acceptance %s", out, export.check_size(out, MAX_DRAFTER_BYTES), accepted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="folder for the checkpoint")
    parser.add_argument("--seconds", type=float, default=90, help="wall-clock time to optimize for (default 90)")
    args = parser.parse_args()
    if args.seconds <= 0:
        parser.error("--seconds must be positive")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")

    workers = min(multiprocessing.cpu_count(), MAX_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        [package] = corpus.collect([replace(corpus.standard_library(), repeats=1)], 10**8, pool)
        documents = corpus.shuffled_documents([package], seed=0)
        stream = encode_documents(Tokenizer.from_file(str(TARGET / "tokenizer.json")), documents, pool)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It spends seconds compiling for each new shape.
    stream = stream.cuda() if torch.cuda.is_available() else stream
    train_and_export(args.out, stream, package.credit(), args.seconds, DrafterRecipe())


if __name__ == "__main__":
    main()
