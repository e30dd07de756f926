"""Structured output from the embedded model, which knows Python and no JSON."""

import json
import re
import threading
from dataclasses import replace

import jsonschema
import pytest

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.text.constraint import Constraint
from tests.engine.test_batching import assert_idle
from tests.sampling.schemas import PYDANTIC_MODELS, varied_schemas

PROMPT = "data = "
DIGITS = SamplingParams(regex=r"[0-9]{12}", temperature=1, seed=0)
PLAIN = SamplingParams(max_tokens=12, temperature=1, seed=1)


@pytest.fixture(scope="module")
def engine():
    with Engine.from_overrides(["model.dtype=float32"]) as engine:
        yield engine


def text_of(engine, prompt=PROMPT, **params):
    [output] = engine.generate([prompt], SamplingParams(**{"temperature": 1, "seed": 0} | params))
    return output.text


def chain_of_references(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_sampled_output_satisfies_200_schemas(engine):
    # Left to itself, the model would spend most of its time on indentation and on decimals.
    tokenizer = engine._core.inputs.tokenizer
    biases = {token: -8 for token in range(2048) if tokenizer.bytes_of(token).isspace()}
    biases |= {token: 5 for end in ("<|endoftext|>", ",", "]", "}") for token in tokenizer.encode(end)}
    schemas = varied_schemas(200)
    common = SamplingParams(max_tokens=400, temperature=1, logit_bias=biases, frequency_penalty=1)
    params = [replace(common, json_schema=schema, seed=seed) for seed, schema in enumerate(schemas)]
    with Engine.from_overrides(["model.dtype=float32", "spec=none"]) as without_drafts:  # few would be accepted
        outputs = without_drafts.generate([PROMPT] * len(schemas), params)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    for schema, output in zip(schemas, outputs, strict=True):
        assert output.finish_reason == "stop", output.text
        jsonschema.Draft202012Validator(schema, format_checker=checker).validate(json.loads(output.text))
    for model, output in zip(PYDANTIC_MODELS, outputs, strict=False):
        model.model_validate_json(output.text)
    assert sum(not output.text.isascii() for output in outputs) > 50


def test_output_that_is_cut_short_says_so(engine):
    [whole] = engine.generate([PROMPT], DIGITS)
    [cut] = engine.generate([PROMPT], replace(DIGITS, max_tokens=3))
    assert re.fullmatch(DIGITS.regex, whole.text) and whole.finish_reason == "stop"
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:3], "length")


def test_a_large_schema_passes_its_trial(engine):
    names = [f"name {number}" for number in range(2000)]
    assert json.loads(text_of(engine, json_schema={"enum": names})) in names


def test_a_lark_grammar_nests(engine):
    grammar = 'start: "((" pair "))"\npair: "[" pair "]" | /[a-c]{2}/'
    opening, closing = re.fullmatch(r"\(\((\[*)[a-c]{2}(\]*)\)\)", text_of(engine, grammar=grammar)).groups()
    assert len(opening) == len(closing)


@pytest.mark.parametrize("params", [{"ignore_eos": True}, {"min_tokens": 50}, {"logit_bias": {0: -100}}])
def test_nothing_follows_a_grammars_end(engine, params):
    [output] = engine.generate([PROMPT], SamplingParams(regex="yes|no", **params))
    assert output.text in ("yes", "no") and output.finish_reason == "stop"


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be enforced: .*uniqueItems"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, r"minimum \(3\) is greater"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json_schema": {"$ref": "#/$defs/lost"}}, "lost"),
        ({"json_schema": {"const": {1, 2}}}, "cannot be written as JSON"),
        ({"json_schema": {"enum": list(range(100_000))}}, "may have at most 262,144"),
        ({"json_schema": "[]"}, "json_schema must be a mapping"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"regex": "(?=a)b"}, "regex cannot be enforced: .*look-around"),
        ({"regex": "(" * 5000 + ")" * 5000}, "regex cannot be enforced: .{,400}$"),
        ({"regex": "\ud800"}, "regex"),
        ({"grammar": "start: missing"}, r'at 1\(8\): unknown name: "missing".$'),
        ({"grammar": 'start: word "x"\nword[stop="."]: /[a-z]+/'}, "stop="),
        ({"json_schema": chain_of_references(7000)}, "too deeply nested"),
        ({"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(16_000))}, "too deeply nested"),
        ({"regex": "a", "grammar": 'start: "a"'}, "regex and grammar cannot be used together"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_it_is_queued(engine, params, cause):
    with pytest.raises(DsaError, match=cause):
        engine.submit(PROMPT, SamplingParams(**params))
    assert engine.stats()["waiting"] == 0


def test_a_model_without_a_tokenizer_refuses_grammars(checkpoint):
    with checkpoint().engine() as engine, pytest.raises(DsaError, match="needs a tokenizer"):
        engine.submit([1], DIGITS)


def test_a_grammar_that_runs_into_a_dead_end_fails_alone(engine):
    dead_end = engine.submit(PROMPT, SamplingParams(grammar='start: /[a-z]{9}/ "," never\nnever: never "x"'))
    beside = engine.generate([PROMPT] * 2, [DIGITS, PLAIN])
    with pytest.raises(DsaError, match="no text can satisfy it"):
        dead_end.result()
    assert [output.text for output in beside] == [engine.generate([PROMPT], each)[0].text for each in (DIGITS, PLAIN)]
    assert_idle(engine)


def test_a_request_that_exhausts_its_lexer_fails_alone(engine, monkeypatch):
    monkeypatch.setattr("dsa_runtime.text.grammar.MAX_LEXER_STATES", 150)
    short = SamplingParams(regex="[a-z]{1000}", max_tokens=3)
    [expected] = engine.generate([PROMPT], short)
    with pytest.raises(DsaError, match="too many states"):
        engine.generate([PROMPT], replace(short, max_tokens=500))
    assert engine.generate([PROMPT], short)[0].text == expected.text


@pytest.mark.parametrize("passes_before", [0, 2])
def test_a_grammar_that_hangs_fails_alone(engine, monkeypatch, passes_before):
    expected = [output.text for output in engine.generate([PROMPT] * 2, [DIGITS, PLAIN])]
    masks, released, passes = Constraint.masks, threading.Event(), []
    slow = SamplingParams(regex="[a-z ]{200}")
    slow_source = engine._core.inputs.process(PROMPT, slow).grammar.source

    def hang(self, *arguments):
        if self._grammar.source == slow_source:
            passes.append(None)
            if len(passes) > passes_before:
                released.wait()
        return masks(self, *arguments)

    monkeypatch.setattr(Constraint, "masks", hang)
    monkeypatch.setattr("dsa_runtime.sampling.mask_maker.MASK_SECONDS", 1)
    try:
        hung = engine.submit(PROMPT, slow)
        assert [output.text for output in engine.generate([PROMPT] * 2, [DIGITS, PLAIN])] == expected
        with pytest.raises(DsaError, match="took more than 1 s"):
            hung.result()
    finally:
        released.set()
    assert len(passes) == passes_before + 1
    assert_idle(engine)


def test_a_grammar_that_is_slow_in_every_pass_fails_alone(engine, monkeypatch):
    """By a mock clock, each of its passes takes 1.5 s. That is within the limit for one pass."""
    expected = [output.text for output in engine.generate([PROMPT] * 2, [DIGITS, PLAIN])]
    masks = Constraint.masks
    clock = threading.local()
    passes = []

    def dawdle(self, *arguments):
        if "a-z" in self._grammar.source:
            passes.append(None)
            clock.now = getattr(clock, "now", 0) + 1.5
        return masks(self, *arguments)

    monkeypatch.setattr(Constraint, "masks", dawdle)
    monkeypatch.setattr("time.thread_time", lambda: getattr(clock, "now", 0))
    slow = engine.submit(PROMPT, SamplingParams(regex="[a-z ]{200}"))
    assert [output.text for output in engine.generate([PROMPT] * 2, [DIGITS, PLAIN])] == expected
    with pytest.raises(DsaError, match="more than 5 s and 10 ms for each"):
        slow.result()
    assert len(passes) == 4
    assert_idle(engine)


def test_the_device_goes_on_without_a_host_that_never_answers(engine, monkeypatch):
    [expected] = engine.generate([PROMPT], PLAIN)
    with monkeypatch.context() as patch:
        patch.setattr("dsa_runtime.sampling.mask_mailbox.DEVICE_WAIT_SECONDS", 0)
        patch.setattr("dsa_runtime.sampling.mask_mailbox.MaskMailbox.answer", lambda self, ticket: None)
        unanswered = engine.submit(PROMPT, DIGITS)
        assert engine.generate([PROMPT], PLAIN)[0].text == expected.text
        with pytest.raises(DsaError, match="made no token masks"):
            unanswered.result()
    assert re.fullmatch(DIGITS.regex, engine.generate([PROMPT], DIGITS)[0].text)


def test_an_interrupt_before_a_pass_has_asked_leaves_grammars_usable(engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._core.runner.processed.round, "function", interrupt)
        engine.generate([PROMPT], DIGITS)
    assert re.fullmatch(DIGITS.regex, engine.generate([PROMPT], DIGITS)[0].text)


def test_the_grammar_of_a_chat_binds_only_what_follows_the_reasoning(tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text("{{ messages[0].content }}<think>")
    with Engine.from_overrides(["model.dtype=float32", f"serve.chat_template='{template}'"]) as engine:
        # The model copies the pattern, and so closes its reasoning.
        pattern = "a = b</think>\n" * 12
        text = text_of(engine, [{"role": "user", "content": pattern}], regex="[0-9]{4}", temperature=0, max_tokens=200)
    assert re.fullmatch(r"(?s).*</think>[0-9]{4}", text)


def test_generate_takes_a_grammar_for_all_lines_and_for_one(run_command):
    lines = [
        {"prompt": PROMPT, "regex": "a column of the data set"},
        {"prompt": PROMPT, "sampling": {"json_schema": {"enum": ["é"]}, "logit_bias": {"7": 1}}},
    ]
    stdin = "\n".join(map(json.dumps, lines)).encode()
    code, out, err = run_command("generate", "--input", "-", "--json", "sampling.regex='[x-z]{3}'", stdin=stdin)
    first, second = (json.loads(line)["text"] for line in out.splitlines())
    assert (code, json.loads(second)) == (0, "é") and re.fullmatch("[x-z]{3}", first)
    assert "regex has no effect beside a prompt" in err


def test_generate_takes_a_schema_as_text_and_warns_of_the_servers_fields(run_command):
    fields = {"response_format": {"type": "json_object"}, "guided_json": {}, "tools": [{"type": "function"}]}
    stdin = json.dumps({"prompt": PROMPT} | fields).encode()
    override = """sampling.json_schema='{"enum": ["a, b: {c}"]}'"""
    code, out, err = run_command("generate", "--input", "-", "--json", override, stdin=stdin)
    assert (code, json.loads(json.loads(out)["text"])) == (0, "a, b: {c}")
    assert all(f"{field} has no effect beside a prompt" in err for field in fields)


def test_generate_names_the_line_of_a_bad_grammar(run_command):
    stdin = json.dumps({"prompt": PROMPT, "sampling": {"regex": "("}}).encode()
    code, _, err = run_command("generate", "--input", "-", stdin=stdin)
    assert code == 2 and "line 1: regex cannot be enforced" in err
