"""Token masks, against a search of each token's bytes. The tokenizers are real, and their tokens split characters."""

import random
from itertools import product

import numpy as np
import pytest

from dsa_runtime import DsaError, SamplingParams
from dsa_runtime.text.constraint import Constraint
from dsa_runtime.text.grammar import GrammarCompiler
from dsa_runtime.text.tokenizer import Tokenizer
from tests.engine.test_text import folder, hub_folder  # noqa: F401

EOS = 0
WORDS = ["日本語", "本当", "語", "🙂", "🚀", "naïve", "ü", " the", "ab", "<tool_call>"]
SENTENCES = {"".join(words).encode() for words in product(WORDS, repeat=3)}
PARAMS = SamplingParams(regex=f"({'|'.join(WORDS)}){{3}}")


@pytest.fixture(scope="module")
def tokenizer(folder):  # noqa: F811
    tokenizer = Tokenizer(folder)
    tokenizer.backend.add_tokens(["<tool_call>", "</think>", "</think>a"])  # as GLM's, these are not special
    return tokenizer


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.backend.get_vocab_size() + 45, [EOS])


@pytest.fixture(scope="module")
def valid_tokens(tokenizer):
    """The oracle: which tokens keep a text the beginning of a sentence."""
    vocabulary = set(range(tokenizer.backend.get_vocab_size())) - set(tokenizer.special_tokens)
    by_bytes = {tokenizer.bytes_of(token): token for token in vocabulary}

    def valid(tokens):
        text = b"".join(map(tokenizer.bytes_of, tokens))
        rests = [sentence.removeprefix(text) for sentence in SENTENCES if sentence.startswith(text)]
        pieces = {rest[:end] for rest in rests for end in range(1, len(rest) + 1)}
        return {by_bytes[piece] for piece in pieces & by_bytes.keys()} | ({EOS} if text in SENTENCES else set())

    return valid


def allowed(mask):
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


def test_masks_allow_what_is_valid_and_drafts_leave_no_trace(tokenizer, compiler, valid_tokens):
    chance, grammar = random.Random(0), compiler.compile(PARAMS)
    split_characters = exact = 0
    for _ in range(25):
        constraint, output, new_tokens = Constraint(grammar, []), [], []
        while EOS not in new_tokens:
            output += new_tokens
            draft = chance.choice(sorted(valid_tokens(output)))
            wrong = tokenizer.encode("Q", special_tokens=False)
            after_draft, after_wrong, mask = constraint.masks(new_tokens, [[draft], wrong, []])
            assert after_wrong is None
            if draft != EOS:
                assert allowed(after_draft) == allowed(Constraint(grammar, [*output, draft]).masks([], [[]])[0])

            # Where the grammar leaves no choice of bytes, only the tokenizer's own spelling of them is allowed.
            assert allowed(mask) == valid_tokens(output) or len(allowed(mask) & valid_tokens(output)) == 1
            assert allowed(mask) <= valid_tokens(output)
            exact += len(allowed(mask)) > 1
            split_characters += tokenizer.backend.decode(output).endswith("\ufffd")
            new_tokens = [chance.choice(sorted(allowed(mask)))]
        assert tokenizer.backend.decode(output).encode() in SENTENCES
    assert split_characters > 25 and exact > 75


@pytest.mark.parametrize("spelling", [["</think>"], ["<", "/", "th", "ink", ">"], ["<<", "/think", ">"]])
def test_reasoning_is_free_until_its_tag_is_complete(tokenizer, compiler, valid_tokens, spelling):
    def encode(*pieces):
        return [token for piece in pieces for token in tokenizer.encode(piece, special_tokens=False)]

    tag, overshooting = encode(*spelling), set(encode("</think>a"))
    constraint = Constraint(compiler.compile(PARAMS, after_reasoning=True), encode("Is </thin k> it?"))
    paths = [tag[:length] for length in range(len(tag) + 1)]
    *within, after, further = constraint.masks([], [*paths, tag + encode("ab")])
    for mask in within:
        assert set(encode("Q", "</think>")) <= allowed(mask) and allowed(mask).isdisjoint({EOS} | overshooting)
    assert (allowed(after), allowed(further)) == (valid_tokens([]), valid_tokens(encode("ab")))
    assert allowed(constraint.masks(tag, [[]])[0]) == valid_tokens([])


def test_a_drafted_end_token_is_taken_back_too(tokenizer, compiler):
    letter = tokenizer.encode("a", special_tokens=False)
    constraint = Constraint(compiler.compile(SamplingParams(regex="a+")), letter)
    *_, mask = constraint.masks([], [[EOS], [EOS, *letter], [*letter, EOS], []])
    assert {EOS, *letter} <= allowed(mask)
    assert {EOS, *letter} <= allowed(constraint.masks(letter, [[]])[0])


def test_choices_that_share_a_grammar_do_not_share_its_limits(tokenizer, compiler, monkeypatch):
    monkeypatch.setattr("dsa_runtime.text.grammar.MAX_LEXER_STATES", 300)
    grammar = compiler.compile(SamplingParams(regex="a{200}|b{200}|c{200}"))
    for letter in "abc":
        tokens = 200 * tokenizer.encode(letter, special_tokens=False)
        assert allowed(Constraint(grammar, tokens).masks([], [[]])[0]) == {EOS}


def test_a_long_output_resumes_after_a_preemption(tokenizer, compiler):
    constraint = Constraint(compiler.compile(SamplingParams(json_schema={"type": "string", "maxLength": 10**6})), [])
    output = tokenizer.encode('"' + " the" * 25_000, special_tokens=False)
    for start in range(0, len(output), 100):
        [mask] = constraint.masks(output[start : start + 100], [[]])
    assert allowed(constraint.resumed(output).masks([], [[]])[0]) == allowed(mask)


def test_a_bounded_string_may_have_100_000_characters(tokenizer, compiler):
    """Each byte of the string has a state of its own in the lexer."""
    constraint = Constraint(compiler.compile(SamplingParams(json_schema={"type": "string", "maxLength": 100_000})), [])
    output = tokenizer.encode('"' + "語" * 100_000 + '"', special_tokens=False)
    for start in range(0, len(output), 300):
        [mask] = constraint.masks(output[start : start + 300], [[]])
    assert allowed(mask) == {EOS}


def test_a_grammar_is_checked_once_and_within_a_time(compiler, monkeypatch):
    compiler.compile(PARAMS)
    with monkeypatch.context() as patch:
        patch.setattr("dsa_runtime.text.grammar.Grammar.new_matcher", None)
        compiler.compile(SamplingParams(regex=PARAMS.regex))
    monkeypatch.setattr("dsa_runtime.text.grammar.START_SECONDS", 0)
    with pytest.raises(DsaError, match="more than 0 s to allow its first token"):
        compiler.compile(SamplingParams(regex="b{30}"))
    monkeypatch.setattr("dsa_runtime.text.grammar.COMPILE_SECONDS", 0)
    with pytest.raises(DsaError, match="takes more than 0 s to compile"):
        compiler.compile(SamplingParams(regex="((a{300}){300}){300}"))
