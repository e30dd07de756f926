"""Which fields of a body are read, refused and ignored, and the fields `n` and `echo`."""

import json
import shutil

import httpx
import pytest

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.config.compose import compose
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.serve.answers import token_text
from dsa_runtime.serve.calls import completion
from dsa_runtime.serve.defaults import describe_defaults
from dsa_runtime.serve.fields import MAX_LOGGED_NAMES, IgnoredFieldLog
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO

PROMPT = "def mean(values):"
CODE = "import os\nimport sys\n\n\ndef main(args):\n    for name in args:\n        print(os.path.join(name, 'é'))\n" * 3
MESSAGES = [{"role": "user", "content": "Add two numbers."}]
BODIES = {"completions": {"prompt": PROMPT}, "chat/completions": {"messages": MESSAGES}}


@pytest.fixture(scope="module")
def url(serving):
    with serving("scheduler.chunk_tokens=64") as (url, _):
        yield url


@pytest.fixture(scope="module")
def control():
    with Engine.from_overrides(["model.dtype=float32", "spec=none"]) as engine:
        yield engine


def post(url, route="completions", **fields):
    return httpx.post(f"{url}/v1/{route}", content=json.dumps(BODIES[route] | fields), timeout=60)


def streamed_chunks(url, **fields):
    events = post(url, stream=True, **fields).text.split("\n\n")[:-2]
    return [json.loads(event.removeprefix("data: ")) for event in events]


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.mark.parametrize("route", BODIES)
def test_what_routers_add_is_taken(url, route):
    added = {"no_stop_trim": False, "skip_special_tokens": True, "return_hidden_states": False, "echo": False}
    added |= {"separate_reasoning": True, "stream_reasoning": True, "continue_final_message": False}
    assert post(url, route, max_tokens=1, **added).status_code == 200


def test_an_unknown_field_is_logged_once_as_text(url, caplog):
    for _ in range(2):
        assert post(url, max_tokens=1, user="a", stream_options={"x": 1}, **{"a\n\ud800": 2}).status_code == 200
    logged = [record.getMessage() for record in caplog.records if "unknown field" in record.getMessage()]
    assert [message.split("'")[1] for message in logged] == [r"a\n\ud800", "stream_options.x"]


def test_the_log_of_unknown_fields_is_bounded(caplog):
    IgnoredFieldLog().add(map(str, range(2 * MAX_LOGGED_NAMES)))
    assert len(caplog.records) == MAX_LOGGED_NAMES


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    ("name", "value"),
    [("structural_tag", {}), ("bad_words", ["a"]), ("skip_special_tokens", False), ("prompt_logprobs", 0)],
)
def test_a_result_that_we_cannot_give_is_refused_by_name(url, route, name, value):
    answer = post(url, route, **{name: value})
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("make_fields", "words"),
    [
        (lambda: {"stop_token_ids": [1] * 10**6}, "stop_token_ids takes at most 1,024 items"),
        (lambda: {"stop": ["a"] * 10**6}, "at most 16"),
        (lambda: {"cache_salt": "a" * 15 * 10**6}, "cache_salt takes at most 1,024 characters"),
        (lambda: {"prompt": [1] * 7 * 10**6}, "at most 3,000,000 commas"),
        (lambda: {"unknown": [[]] * 500_000}, "at most 500,000 opening brackets"),
        (lambda: {"prompt": [None] * 10**6}, "1,000,000 ids exceed"),
        (lambda: dict.fromkeys(map(str, range(300))), "at most 256 fields"),
        (lambda: {"n": 129}, "n must be between 1 and 128"),
        (lambda: {"n": 100, "prompt": ["a"] * 3}, "at most 2 prompts"),
        (lambda: {"n": 100, "prompt": [1] * 1000, "echo": True, "logprobs": 20}, "at most 262,144 logprobs"),
        (lambda: {"max_tokens": -1}, "max_tokens must be at least 0"),
    ],
)
def test_every_size_has_a_limit(url, make_fields, words):
    body = json.dumps({"prompt": PROMPT} | make_fields(), separators=(",", ":"))
    answer = httpx.post(f"{url}/v1/completions", content=body, timeout=60)
    assert answer.status_code == 400
    assert words in answer.json()["error"]["message"]


@pytest.mark.parametrize(("route", "prompt"), [("completions", PROMPT), ("chat/completions", MESSAGES)])
def test_n_choices_have_consecutive_seeds(url, control, route, prompt):
    params = [SamplingParams(max_tokens=6, temperature=2, seed=seed, ignore_eos=True) for seed in (5, 6, 7)]
    expected = [output.text for output in control.generate([prompt] * 3, params)]
    answer = post(url, route, n=3, seed=5, temperature=2, max_tokens=6, ignore_eos=True).json()
    single = post(url, route, max_tokens=1).json()
    assert len(set(expected)) == 3
    assert [(choice["index"], text_of(choice)) for choice in answer["choices"]] == list(enumerate(expected))
    assert answer["usage"]["prompt_tokens"] == single["usage"]["prompt_tokens"]
    assert answer["usage"]["completion_tokens"] == 18


def test_n_choices_of_a_prompt_are_neighbours(url):
    choices = post(url, prompt=["a", "b"], n=2, echo=True, max_tokens=0).json()["choices"]
    assert [choice["text"] for choice in choices] == ["a", "a", "b", "b"]


def test_echoed_logprobs_are_those_of_sampling_after_each_prefix(url, control):
    """The prompts span several chunks, and share some."""
    tokenizer = Tokenizer(DEMO)
    texts = PROMPT, CODE, "x"
    prompts = [tokenizer.encode(text) for text in texts]
    answer = post(url, prompt=prompts, echo=True, logprobs=3, max_tokens=0).json()
    assert answer["usage"]["completion_tokens"] == 0
    for prompt, text, choice in zip(prompts, texts, answer["choices"], strict=True):
        found = choice["logprobs"]
        assert (choice["text"], choice["finish_reason"], len(found["tokens"])) == (text, "length", len(prompt))
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        for position in range(1, len(prompt), 5):
            [expected] = control.generate([prompt[:position]], SamplingParams(max_tokens=1, top_logprobs=3))
            top = found["top_logprobs"][position]
            assert list(top.values())[:3] == pytest.approx(list(expected.top_logprobs[0].values()), abs=1e-3)
            assert next(iter(top)) == token_text(tokenizer.bytes_of(expected.token_ids[0]))
            is_greedy = found["token_logprobs"][position] == max(top.values())  # as lm-eval decides it
            assert is_greedy == (expected.token_ids == [prompt[position]])


@pytest.mark.parametrize("alternatives", [0, 2])
def test_echo_is_the_same_whole_and_streamed(url, control, alternatives):
    fields = {"echo": True, "logprobs": alternatives, "max_tokens": 12, "temperature": 0}
    [expected] = control.generate([PROMPT], SamplingParams(max_tokens=12, logprobs=True, prompt_logprobs=True))
    [whole] = post(url, **fields).json()["choices"]
    parts = [chunk["choices"][0] for chunk in streamed_chunks(url, **fields)]
    assert whole["text"] == PROMPT + expected.text == "".join(part["text"] for part in parts)
    assert all(map(whole["text"].startswith, whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"]))
    for choices in ([whole], parts):
        logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
        assert logprobs[1:] == pytest.approx(expected.prompt_logprobs + expected.logprobs, abs=1e-4)


def checkpoint_with(tmp_path, **generation_config):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return f"model.path='{folder}'"


def test_defaults_are_the_checkpoints(serving, control, tmp_path):
    with serving(checkpoint_with(tmp_path, top_k=1, temperature=50, top_p=None)) as (url, _):
        for route, prompt in [("completions", PROMPT), ("chat/completions", MESSAGES)]:
            params = [SamplingParams(max_tokens=6), SamplingParams(max_tokens=6, temperature=50, seed=1)]
            greedy, hot = control.generate([prompt] * 2, params)
            assert text_of(post(url, route, max_tokens=6, seed=1).json()["choices"][0]) == greedy.text
            assert text_of(post(url, route, max_tokens=6, seed=1, top_k=0).json()["choices"][0]) == hot.text


def test_the_repetition_penalty_is_the_checkpoints(tmp_path):
    inputs = preflight(compose([checkpoint_with(tmp_path, repetition_penalty=1.25)])).inputs
    bodies = b'{"prompt": "a"}', b'{"prompt": "a", "repetition_penalty": 1}'
    assert [completion(body, inputs, "demo").requests[0].params.repetition_penalty for body in bodies] == [1.25, 1]
    assert describe_defaults(inputs).endswith("repetition_penalty=1.25")


def test_a_bad_default_is_blamed_on_the_checkpoint(tmp_path):
    inputs = preflight(compose([checkpoint_with(tmp_path, top_p=7)])).inputs
    with pytest.raises(DsaError, match=r"generation_config\.json: top_p must be"):
        describe_defaults(inputs)
