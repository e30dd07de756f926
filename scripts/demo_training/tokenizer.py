"""The byte-level BPE tokenizer and its chat format."""

import json
from array import array
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

END, SYSTEM, USER, ASSISTANT = SPECIAL_TOKENS = ("<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>")

# A newline and an indent are pieces of their own. A prompt that stops after a colon, a newline or an indent
# therefore stops on a token boundary that the model has seen.
PIECES = r"\n|[ \t]{2,}| ?[\p{L}_]+| ?\p{N}| ?[^\s\p{L}\p{N}_]+|\s"

CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>\n{{ message['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
SYSTEM_PROMPT = "You write Python."
TRAINING_DOCUMENTS = 3000
DOCUMENTS_PER_JOB = 200


def chat_sample(request: str, reply: str, with_system: bool) -> str:
    """A conversation as CHAT_TEMPLATE renders it."""
    system = f"{SYSTEM}\n{SYSTEM_PROMPT}" if with_system else ""
    return f"{system}{USER}\n{request}{ASSISTANT}\n{reply}"


def train_tokenizer(documents: list[str], vocab_size: int) -> Tokenizer:
    """Learn merges from the first of the shuffled documents. A special token's id is its place in SPECIAL_TOKENS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    sources = [document for document in documents if ASSISTANT not in document]
    tokenizer.train_from_iterator(sources[:TRAINING_DOCUMENTS], trainer)
    if tokenizer.get_vocab_size() != vocab_size:
        raise ValueError(f"the corpus is too small for a vocabulary of {vocab_size} tokens")
    return tokenizer


def encode_documents(tokenizer: Tokenizer, documents: list[str], pool: Executor) -> torch.Tensor:
    """One int32 stream, with END after each document."""
    jobs = [documents[start : start + DOCUMENTS_PER_JOB] for start in range(0, len(documents), DOCUMENTS_PER_JOB)]
    stream = bytearray().join(pool.map(partial(_encode, tokenizer), jobs))
    return torch.frombuffer(stream, dtype=torch.int32)


def save_tokenizer(tokenizer: Tokenizer, folder: Path, max_length: int) -> None:
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "pad_token": END,
        "model_max_length": max_length,
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _encode(tokenizer: Tokenizer, documents: list[str]) -> bytes:
    return b"".join(array("i", tokenizer.encode(document + END).ids).tobytes() for document in documents)
