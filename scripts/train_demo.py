"""Train the embedded demo model on the Python installed on this machine, and export it in GLM-5.2-FP8's format.

python scripts/train_demo.py --out DIR --seconds 240
"""

import argparse
import json
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer

from demo_training import corpus, evaluation, export
from demo_training.model import Model
from demo_training.recipe import Recipe, Shape
from demo_training.tokenizer import encode_documents, save_tokenizer, train_tokenizer
from demo_training.training import Trainer

log = logging.getLogger("train_demo")

REPORT_FORMAT = 1
MAX_WORKERS = 16


@dataclass(frozen=True)
class Data:
    packages: list[corpus.Package]
    tokenizer: Tokenizer
    training: torch.Tensor
    held_out: torch.Tensor


def prepare_data(corpus_mb: float, vocab_size: int, seed: int) -> Data:
    # Forked workers need not import torch again. They all start on the first job, before the tokenizer's threads do.
    workers = min(multiprocessing.cpu_count(), MAX_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        available = [corpus.standard_library(), *corpus.installed_packages(pool)]
        packages = corpus.collect(available, int(corpus_mb * 1e6), pool)
        documents = corpus.shuffled_documents(packages, seed)
        log.info("collected %.1f MB from %d packages", sum(map(len, documents)) / 1e6, len(packages))
        tokenizer = train_tokenizer(documents, vocab_size)
        log.info("trained the tokenizer")
        training = encode_documents(tokenizer, documents, pool)
        held_out = encode_documents(tokenizer, corpus.held_out_texts(), pool)
    log.info("encoded %d training and %d held-out tokens", len(training), len(held_out))
    return Data(packages, tokenizer, training, held_out)


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        log.warning("no GPU found: the recipe is sized for one, and will be very slow")
        return torch.device("cpu")
    # The math kernel would exhaust memory on long sequences, and cuDNN spends seconds compiling for each new shape.
    torch.backends.cuda.enable_math_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda")


def train_and_export(out: Path, data: Data, seconds: float, shape: Shape, recipe: Recipe, device: torch.device) -> None:
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(recipe.seed)
    model = Model(shape).to(device)
    stages = Trainer(model, data.training.to(device), recipe).run(seconds)

    # Everything is saved before the evaluation, so that a failure there does not cost the model.
    export.save_model(model, out)
    save_tokenizer(data.tokenizer, out, shape.max_position_embeddings)
    report = {
        "format": REPORT_FORMAT,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "torch": torch.__version__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "recipe": {"seconds": seconds, "optimizer": "Muon and AdamW", **asdict(recipe)},
        "tokens_seen": sum(int(stage["tokens"]) for stage in stages),
        "stages": stages,
        "corpus": {"tokens": len(data.training), "packages": [package.credit() for package in data.packages]},
    }
    write_report(out, report)
    write_report(out, report | {"held_out": measure(model, out, data.held_out.to(device), recipe)})


def measure(trained: Model, out: Path, held_out: torch.Tensor, recipe: Recipe) -> dict[str, object]:
    exported = export.load_model(trained.shape, out).to(held_out.device)
    results = []
    for length in recipe.evaluation_lengths:
        result = evaluation.evaluate(exported, held_out, length, recipe)
        result["sparse_loss_before_fp8"] = evaluation.text_loss(trained, held_out, length, "indexer")
        log.info("held out: %s", result)
        results.append(result)
    return {
        "modules": corpus.HELD_OUT_MODULES,
        "bytes": sum(len(text.encode()) for text in corpus.held_out_texts()),
        "tokens": len(held_out),
        "results": results,
    }


def write_report(out: Path, report: dict[str, object]) -> None:
    (out / "training.json").write_text(json.dumps(report, indent=2) + "\n")
    log.info("%s holds %d bytes", out, export.check_size(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="folder for the checkpoint")
    parser.add_argument("--seconds", type=float, default=240, help="wall-clock time to optimize for (default 240)")
    parser.add_argument("--corpus-mb", type=float, default=200, help="most source to read, in MB (default 200)")
    args = parser.parse_args()
    if args.seconds <= 0 or args.corpus_mb <= 0:
        parser.error("--seconds and --corpus-mb must be positive")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")

    shape, recipe = Shape(), Recipe()
    log.info("collecting source")
    data = prepare_data(args.corpus_mb, shape.vocab_size, recipe.seed)
    train_and_export(args.out, data, args.seconds, shape, recipe, choose_device())


if __name__ == "__main__":
    main()
