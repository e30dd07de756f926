"""A prompt that is handed from a prefill server to a decode server gives what an undisturbed run gives."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from dsa_runtime import Engine
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.runner.host_copier import HostCopier
from dsa_runtime.scheduler.prefix_exchange import PrefixExchange
from dsa_runtime.weights.files import DEMO
from tests.cache.families import PARAMS, empty_the_device
from tests.disaggregation.servers import (
    CALLS,
    REMOTE_DECODE,
    InProcessTransport,
    cached_tokens,
    complete,
    decode_body,
    handoffs,
    metric,
    post,
    prefill,
    prefill_body,
    wait_until,
    wait_until_nothing_is_held,
)
from tests.marks import slow

SIZE = "cache.tokens=1024"


@pytest.fixture(scope="module")
def pair(serving):
    """Gives a prefill server's URL, a decode server's, and the decode server's engine."""

    @contextmanager
    def start(overrides, prefill_layout=(), decode_layout=()):
        with (
            serving(*overrides, SIZE, "serve.role=prefill", *prefill_layout) as (sender, _),
            serving(*overrides, SIZE, "serve.role=decode", f"serve.prefill_peers=[{sender}]", *decode_layout) as served,
        ):
            yield sender, *served

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dsa_runtime.serve.disaggregation.role.Transport", InProcessTransport)
        yield start


def with_a_tokenizer(overrides, folder):
    """A server needs one, and the random checkpoints have none."""
    for override in overrides:
        if override.startswith("model.path="):
            shutil.copytree(Path(override.partition("=")[2].strip("'")), folder / "model")
            shutil.copy(DEMO / "tokenizer.json", folder / "model")
            return [*overrides, f"model.path='{folder / 'model'}'"]
    return overrides


def assert_undisturbed(answer, engine, overrides, prompt):
    """`engine` is the decode server's, which has served only this answer."""
    with Engine.from_overrides([*overrides, "cache.prefix=false"]) as control:
        [wanted] = control.generate([prompt], PARAMS)
    [choice] = answer["choices"]
    assert (choice["text"], sum(engine.core.rounds_by_tokens().values())) == (wanted.text, wanted.rounds)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted.logprobs, abs=1e-3)
    assert (cached_tokens(answer), engine.core.stats()["prefill_tokens"]) == (len(prompt) - 1, 1)


@pytest.mark.parametrize(
    ("name", "prefill_layout", "decode_layout"),
    [
        ("embedded mtp", "", ""),
        slow("embedded none", "", ""),
        slow("embedded tree", "", ""),
        slow("embedded dspark", "", ""),
        slow("deepseek-scaled none", "", ""),
        slow("deepseek-scaled mtp", "", ""),
        slow("deepseek-scaled tree", "", ""),
        slow("flash none", "", ""),
        slow("flash mtp", "", ""),
        slow("embedded mtp", "parallel.cp=2 parallel.layer_split=true", "parallel.tp=2"),
        slow("embedded dspark", "parallel.cp=2 parallel.layer_split=true", "parallel.tp=2"),
        slow("embedded dspark", "parallel.tp=2", ""),
        slow("flash mtp", "", "parallel.tp=2"),
        slow("embedded mtp", "parallel.cp=2 parallel.layer_split=true", "parallel.dp=2"),
    ],
)
def test_a_handoff_changes_neither_text_nor_rounds(family, pair, tmp_path, name, prefill_layout, decode_layout):
    overrides, prompt = family(name)
    overrides = with_a_tokenizer(overrides, tmp_path)
    with pair(overrides, prefill_layout.split(), decode_layout.split()) as (sender, receiver, engine):
        answer = complete(receiver, prompt, prefill(sender, prompt))
        assert_undisturbed(answer, engine, overrides, prompt)
        assert (handoffs(sender, "released"), handoffs(receiver, "received")) == (1, 1)
        wait_until_nothing_is_held(sender)
        wait_until_nothing_is_held(receiver)


@pytest.mark.slow
def test_pages_go_to_the_group_that_gets_the_request(family, pair):
    overrides, prompt = family("embedded none model.layers=2")
    prompts = [prompt[start:] for start in range(6)]
    with Engine.from_overrides([*overrides, "cache.prefix=false"]) as control:
        wanted = control.generate(prompts, PARAMS)
    with pair([*overrides, "parallel.dp=2"]) as (sender, receiver, engine):
        answer = complete(receiver, prompts, prefill(sender, prompts))
        stats = engine.core.stats()
        wait_until_nothing_is_held(sender)
        wait_until_nothing_is_held(receiver)
    for choice, output in zip(answer["choices"], wanted, strict=True):
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(output.logprobs, abs=1e-3)
    assert [group["prefix_cache"]["host"]["loads"] for group in stats["groups"]] == [3, 3]
    assert stats["prefill_tokens"] == len(prompts)


@pytest.fixture(scope="module")
def small(family, pair):
    overrides, prompt = family("embedded none model.layers=1")
    with pair(overrides) as served:
        yield prompt, *served


def pages_sent(small, prompt, **fields):
    _, sender, receiver, _ = small
    before = metric(receiver, "received_pages_total")
    answer = complete(receiver, prompt, prefill(sender, prompt, **fields), max_tokens=1, **fields)
    wait_until_nothing_is_held(receiver)
    return metric(receiver, "received_pages_total") - before, cached_tokens(answer)


def test_only_pages_that_the_decode_side_lacks_are_sent(small):
    prompt, _, _, engine = small
    assert pages_sent(small, prompt) == (4, 199)
    assert pages_sent(small, prompt) == (0, 199)
    assert pages_sent(small, prompt[:130] + prompt) == (4, 329)  # two whole pages are there
    empty_the_device(engine.core)
    assert pages_sent(small, prompt) == (0, 199)  # from its own host tier
    cache = engine.core.scheduler.cache
    on_host = cache.host.components["full"]
    on_host.allocator.release(cache.tree.take(on_host, on_host.allocator.capacity))
    assert pages_sent(small, prompt * 2) == (4, 399)  # three whole pages are on its device
    assert pages_sent(small, prompt, cache_salt="other") == (4, 199)
    assert pages_sent(small, prompt[:64], cache_salt="short") == (0, 0)


def test_a_burst_fetches_a_shared_prefix_once(small):
    prompt, sender, receiver, _ = small
    prompts = [[*prompt[:192], token, *prompt[:64]] for token in range(3)]
    params = [prefill(sender, each, cache_salt="burst") for each in prompts]
    before = metric(receiver, "received_pages_total")
    with ThreadPoolExecutor(3) as threads:
        answers = threads.map(
            lambda *call: complete(receiver, *call, cache_salt="burst", max_tokens=1), prompts, params
        )
        assert list(map(cached_tokens, answers)) == [256] * 3
    assert metric(receiver, "received_pages_total") - before == 3 + 3


def test_no_handle_is_given_out_before_its_pages_have_reached_the_host(small, monkeypatch):
    prompt, sender, receiver, _ = small
    may_copy = threading.Event()
    copy_all = HostCopier._copy_all
    monkeypatch.setattr(HostCopier, "_copy_all", lambda *arguments: may_copy.wait(30) and copy_all(*arguments))
    # An idle engine waits for its copies before it answers. A busy one does not, and this one acts like that.
    monkeypatch.setattr(EngineCore, "_finish_last_copies", lambda self: None)
    polls = []
    is_written = PrefixExchange.is_written
    monkeypatch.setattr(PrefixExchange, "is_written", lambda *arguments: polls.append(1) or is_written(*arguments))

    with ThreadPoolExecutor(1) as thread:
        params = thread.submit(prefill, sender, prompt, cache_salt="blocked")
        try:
            wait_until(lambda: params.done() or len(polls) > 3)
            assert not params.done() and metric(sender, "open_handles") == 0
        finally:
            may_copy.set()
    answer = complete(receiver, prompt, params.result(), cache_salt="blocked")
    assert cached_tokens(answer) == len(prompt) - 1
    assert answer["choices"][0]["text"] == complete(sender, prompt, cache_salt="cold")["choices"][0]["text"]


@pytest.mark.parametrize("route", CALLS)
def test_every_route_takes_the_routers_calls(small, route):
    _, sender, receiver, _ = small
    body = CALLS[route] | {"cache_salt": route}
    before = handoffs(receiver, "received")
    first = post(sender, prefill_body(body, route), route)
    assert first.status_code == 200, first.text
    second = post(receiver, decode_body(body, first.json()["kv_transfer_params"], route), route)
    assert second.status_code == 200, second.text
    assert handoffs(receiver, "received") == before + 1


def test_several_prompts_and_choices(small):
    prompt, sender, receiver, _ = small
    prompts = [prompt[1:], prompt[:5], prompt[2:]]
    params = prefill(sender, prompts, n=2)
    assert [handle is None for handle in params["handles"]] == [False, True, False]
    before = handoffs(receiver, "received")
    texts = [choice["text"] for choice in complete(receiver, prompts, params, n=2)["choices"]]
    assert texts == [choice["text"] for choice in complete(sender, prompts, n=2)["choices"]]
    assert handoffs(receiver, "received") == before + 2


@pytest.mark.parametrize(
    ("side", "fields", "message"),
    [
        (1, {"kv_transfer_params": {"do_remote_prefill": True}}, "not for a server with serve.role=prefill"),
        (1, {"kv_transfer_params": REMOTE_DECODE, "stream": True}, "Set stream to false"),
        (2, {"kv_transfer_params": REMOTE_DECODE}, "not for a server with serve.role=decode"),
        (2, {"kv_transfer_params": "text"}, "kv_transfer_params is not valid"),
        (2, {"kv_transfer_params": {"handles": ["a" * 129]}}, "kv_transfer_params is not valid"),
        (2, {"kv_transfer_params": {"do_remote_prefill": True, "version": 1}}, "0 handles for 1 prompts"),
    ],
)
def test_refusals(small, side, fields, message):
    response = post(small[side], {"prompt": "a"} | fields)
    assert response.status_code == 400 and message in response.json()["error"]["message"]
