"""Whatever goes wrong with a handoff, the decode server computes the prompt itself, and counts why."""

import asyncio
import ctypes
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count

import httpx
import pytest

from dsa_runtime import DsaError
from dsa_runtime.config.compose import compose, parse
from dsa_runtime.engine.fingerprint import fingerprint
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.serve.disaggregation.choice import require_possible_role
from dsa_runtime.serve.disaggregation.transport import TransferBroken, ucx_variables
from tests.adapters import write_adapter
from tests.disaggregation.servers import (
    REMOTE_DECODE,
    InProcessTransport,
    cached_tokens,
    complete,
    handoffs,
    metric,
    post,
    prefill,
    wait_until,
    wait_until_nothing_is_held,
)

SMALL = "embedded none model.layers=1 cache.tokens=1024 cache.host_tokens=512"
CLAIM = "/kv_transfer/claim"


class Servers:
    """Two listed prefill servers, of which one has another cache format, an unlisted one, and a decode server."""

    def __init__(self, stack, serving, family):
        overrides, self.prompt = family(SMALL)

        def start(*more):
            return stack.enter_context(serving(*overrides, *more))

        self.sender, self.sender_engine = start("serve.role=prefill")
        self.other_format, _ = start("serve.role=prefill", "cache.dtype=fp8")
        self.unlisted, _ = start("serve.role=prefill")
        peers = f"serve.prefill_peers=[{self.other_format},{self.sender}]"
        self.receiver, self.engine = start("serve.role=decode", peers)
        self.wanted = complete(self.unlisted, self.prompt)["choices"][0]["text"]
        self._salts = map(str, count())

    def prefill(self, url=None):
        """In a new namespace, so that the decode server has nothing of the prompt."""
        self.salt = next(self._salts)
        return prefill(url or self.sender, self.prompt, cache_salt=self.salt)

    def assert_computed_here(self, params, outcome):
        before = handoffs(self.receiver, outcome)
        recomputed = metric(self.receiver, "recomputed_tokens_total")
        answer = complete(self.receiver, self.prompt, params, cache_salt=self.salt)
        assert (answer["choices"][0]["text"], cached_tokens(answer)) == (self.wanted, 0)
        assert handoffs(self.receiver, outcome) == before + 1
        wait_until(lambda: metric(self.receiver, "recomputed_tokens_total") == recomputed + len(self.prompt) - 1)


@pytest.fixture(scope="module")
def started(serving, family):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr("dsa_runtime.serve.disaggregation.role.Transport", InProcessTransport)
        yield Servers(stack, serving, family)


@pytest.fixture
def servers(started):
    yield started
    for url in (started.sender, started.other_format, started.receiver):
        wait_until_nothing_is_held(url)


@pytest.fixture
def hurry(monkeypatch):
    """Shortens a server's `serve.handoff_s`."""

    def shorten(engine):
        role = engine.server.role
        monkeypatch.setattr(role, "settings", parse({"serve": {"handoff_s": 0.2}}).serve)

    return shorten


def read_half_as_nan(reads):
    for read in reads[: len(reads) // 2]:
        ctypes.memset(read.local_address, 0xFF, read.size)


def test_a_handle_cannot_be_guessed_and_works_once(servers):
    params = servers.prefill()
    [handle] = params["handles"]
    assert len(handle) >= 43 and post(servers.sender, {"handle": handle[:-1]}, CLAIM).status_code == 404
    assert post(servers.sender, {"handle": 1}, CLAIM).status_code == 400
    assert [post(servers.sender, {"handle": handle}, CLAIM).status_code for _ in range(2)] == [200, 404]
    servers.assert_computed_here(params, "expired")
    assert post(servers.sender, {"handle": handle}, "/kv_transfer/release").status_code == 200


def test_a_handle_that_nobody_fetches_frees_its_pages(servers, hurry):
    hurry(servers.sender_engine)
    params = servers.prefill()
    wait_until(lambda: handoffs(servers.sender, "expired") > 0 and metric(servers.sender, "open_handles") == 0)
    servers.assert_computed_here(params, "expired")


def test_pages_whose_handle_expired_during_the_read_are_not_used(servers, hurry, monkeypatch):
    async def slow_read(self, metadata, reads):
        while servers.sender_engine.server.role._kept:
            await asyncio.sleep(0.01)
        read_half_as_nan(reads)  # the prefill server has reused them

    monkeypatch.setattr(InProcessTransport, "read", slow_read)
    params = servers.prefill()
    hurry(servers.sender_engine)
    servers.assert_computed_here(params, "expired")


def test_only_listed_peers_are_called(servers):
    port = int(servers.unlisted.rpartition(":")[2])
    params = servers.prefill(servers.unlisted) | {"remote_host": "127.0.0.1", "remote_port": port}
    servers.assert_computed_here(params, "unknown_peer")
    assert post(servers.unlisted, {"handle": params["handles"][0]}, CLAIM).status_code == 200


def test_pages_of_another_format_prompt_or_version_are_refused(servers):
    servers.assert_computed_here(servers.prefill(servers.other_format), "mismatch")
    params = servers.prefill()
    servers.salt = "not the one that was prefilled"
    servers.assert_computed_here(params, "mismatch")
    servers.salt = "of a later release"
    servers.assert_computed_here(params | {"version": 2}, "mismatch")


def test_a_transfer_that_breaks_off_publishes_nothing(servers, monkeypatch):
    async def broken_read(self, metadata, reads):
        read_half_as_nan(reads)
        raise TransferBroken("on purpose")

    monkeypatch.setattr(InProcessTransport, "read", broken_read)
    servers.assert_computed_here(servers.prefill(), "broken")


def test_a_stalled_transfer_holds_up_no_one_and_keeps_its_pages_until_it_ends(servers, hurry, monkeypatch):
    may_end = threading.Event()

    async def stalled_read(self, metadata, reads):
        while not may_end.is_set():
            read_half_as_nan(reads)
            await asyncio.sleep(0.001)
        raise TransferBroken("on purpose")

    monkeypatch.setattr(InProcessTransport, "read", stalled_read)
    hurry(servers.engine)
    servers.assert_computed_here(servers.prefill(), "timed_out")
    wait_until(lambda: metric(servers.receiver, "host_pages", state="held") == 4)
    may_end.set()


def test_a_flush_during_a_transfer_is_not_undone(servers, monkeypatch):
    async def read_across_a_flush(self, metadata, reads):
        await servers.engine.flush_cache()

    monkeypatch.setattr(InProcessTransport, "read", read_across_a_flush)
    servers.assert_computed_here(servers.prefill(), "flushed")


def test_full_host_tiers(servers):
    kept = [servers.prefill() for _ in range(2)]  # each takes four of the eight pages
    servers.assert_computed_here(servers.prefill(), "not_offered")
    for params in kept:
        post(servers.sender, {"handle": params["handles"][0]}, "/kv_transfer/release")

    cache = servers.engine.core.scheduler.cache
    on_host = cache.host.components["full"]
    taken = cache.tree.take(on_host, 5)
    servers.assert_computed_here(servers.prefill(), "no_room")
    on_host.allocator.release(taken)


def test_a_prompt_that_arrives_in_part_is_counted_and_logged(started, serving, family, caplog):
    overrides, prompt = family(SMALL)
    cramped = "cache.host_tokens=128", "scheduler.chunk_tokens=64"
    with (
        serving(*overrides, *cramped, "serve.role=prefill") as (sender, _),
        serving(*overrides, "serve.role=decode", f"serve.prefill_peers=[{sender}]") as (receiver, _),
    ):

        def hand_over(prompt):
            answer = complete(receiver, prompt, prefill(sender, prompt))
            wait_until_nothing_is_held(receiver)
            wait_until_nothing_is_held(sender)
            return answer

        def counts():
            outcomes = [handoffs(receiver, outcome) for outcome in ("partial", "received", "not_needed")]
            return outcomes, metric(receiver, "recomputed_tokens_total")

        answer = hand_over(prompt)
        assert (answer["choices"][0]["text"], cached_tokens(answer)) == (started.wanted, 128)
        wait_until(lambda: counts() == ([1, 0, 0], 199 - 128))
        assert "only 128 of its 200 tokens" in caplog.text

        hand_over(prompt)  # it has all of this one by now
        wait_until(lambda: counts() == ([1, 0, 1], 71))
        hand_over(prompt[:130] + [1] * 100)  # it has all that is offered of this one, but that is not all
        wait_until(lambda: counts() == ([2, 0, 1], 71 + 99))


def test_the_routes_between_servers_need_the_key(started, serving, family):
    overrides, prompt = family(SMALL)
    key = {"headers": {"x-api-key": "secret"}}
    with (
        serving(*overrides, "serve.role=prefill", key="secret") as (sender, _),
        serving(*overrides, "serve.role=decode", f"serve.prefill_peers=[{sender}]", key="secret") as (receiver, _),
    ):
        body = {"prompt": prompt, "max_tokens": 1}
        params = post(sender, body | {"kv_transfer_params": REMOTE_DECODE}, **key).json()["kv_transfer_params"]
        assert httpx.get(sender + "/kv_transfer/identity", trust_env=False).status_code == 401
        for route in (CLAIM, "/kv_transfer/release"):
            assert post(sender, {"handle": params["handles"][0]}, route).status_code == 401
        assert cached_tokens(post(receiver, body | {"kv_transfer_params": params}, **key).json()) == 199


def test_a_call_that_waits_behind_a_hung_step_does_not_outlast_the_drain(started, serving, family):
    overrides, prompt = family(SMALL)
    may_go_on = threading.Event()
    with serving(*overrides, "serve.role=decode", f"serve.prefill_peers=[{started.sender}]") as (receiver, engine):
        body = {"prompt": prompt, "kv_transfer_params": {"do_remote_prefill": True}}
        engine._loop.call_soon_threadsafe(engine.between_steps, partial(may_go_on.wait, 30))
        with ThreadPoolExecutor(1) as thread:
            response = thread.submit(post, receiver, body)
            wait_until(lambda: engine.load == 1)
            engine._loop.call_soon_threadsafe(engine.abandon_jobs)
            assert response.result(10).status_code == 503
        may_go_on.set()


def test_the_fingerprint_tells_what_differs(checkpoint, tmp_path):
    model = checkpoint("sharded", False, True)
    write_adapter(model, tmp_path)
    copy = shutil.copytree(model.folder, tmp_path / "copy")

    def digests(*overrides):
        checked = preflight(compose([f"model.path='{model.folder}'", "device=cpu", "serve.role=prefill", *overrides]))
        return fingerprint(checked.config, HostLayout.of(checked.config, checked.capacity))

    def differences(*overrides):
        return [subject for subject, digest in digests(*overrides).items() if digest != plain[subject]]

    plain = digests()
    assert differences(f"model.path='{copy}'", "parallel.tp=2", "spec=tree", "cache.tokens=128") == []
    assert differences(f"lora.path='{tmp_path}'") == ["adapter"]
    assert differences("indexer.quant=fp8") == ["cache format"]
    assert digests("indexer.quant=fp8") != digests("indexer.quant=ue8m0")  # though the bytes lie alike
    shard = min(copy.glob("*.safetensors"))
    data = shard.read_bytes()
    half = len(data) // 2
    shard.write_bytes(data[:half] + data[half:][::-1])
    assert differences(f"model.path='{copy}'") == ["model or drafter"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("serve.role=decode", "List their URLs"),
        ("serve.role=prefill cache.prefix=false", "needs cache.prefix=true"),
        ("serve.prefill_peers=[http://127.0.0.1:1]", "is for serve.role=decode"),
        ("serve.role=decode serve.prefill_peers=[127.0.0.1:1]", "takes URLs such as"),
        ("serve.role=decode serve.prefill_peers=[http://127.0.0.1:99999]", "takes URLs such as"),
    ],
)
def test_settings_that_are_refused(overrides, message):
    with pytest.raises(DsaError, match=message):
        parse(compose(overrides.split()))


def test_a_role_needs_nixl_and_one_host(monkeypatch):
    settings = parse(compose(["serve.role=prefill", "parallel.tp=2"]))
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(DsaError, match=r"needs NIXL.*\[disaggregation\]"):
        require_possible_role(settings)
    for name, value in {"RANK": "0", "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DsaError, match="on one host"):
        require_possible_role(settings)


def test_ucx_is_left_alone_only_where_a_server_leaves_loopback(monkeypatch):
    """These settings are only parsed."""
    monkeypatch.delenv("UCX_TLS", raising=False)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)

    def variables(**serve):
        return ucx_variables(parse({"serve": {"role": "decode"} | serve}).serve)

    assert variables(prefill_peers=["http://localhost:1"]) == {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    assert variables(prefill_peers=["http://prefill.invalid"]) == {}
    assert variables(prefill_peers=["http://[::1]:1"], host="decode.invalid") == {}
