"""The host's work for many requests, with the embedded model's tokenizer and no device: the results are made up."""

import gc
import time
from statistics import median

import pytest
import torch

from demo_training.corpus import held_out_texts
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.engine.output_processor import OutputProcessor
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.sampling.sampler import RESULT_WORDS
from dsa_runtime.scheduler.cache_manager import KvCacheManager
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.scheduler.scheduler import Scheduler
from dsa_runtime.scheduler.stats import SchedulerStats
from dsa_runtime.text.detokenizer import Detokenizer
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO

REQUESTS = 256
STOPS = [f"{start}never {number}" for number, start in enumerate(["\n\n", "</", "Question: ", "```"] * 4)]
TITLE = "The host's time, in milliseconds"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(DEMO)


@pytest.fixture(scope="module")
def text(tokenizer):
    return tokenizer.encode("".join(held_out_texts())[:200_000])


class Host:
    """All that an engine does for a step on the host, but launching it. Every request's nth token is the text's."""

    def __init__(self, tokenizer, text):
        self.tokenizer, self.text, self.outputs = tokenizer, text, OutputProcessor()
        cache = KvCacheManager(40_000, reuse=True, looks_ahead=False)
        self.scheduler = Scheduler(cache, SpeculativeConfig(), SchedulerStats(0), REQUESTS, 4096, 2**17)
        self.steps = 0

    def add(self, prompt, **params):
        request = EngineCoreRequest(prompt, SamplingParams(**params), tokenizer=self.tokenizer)
        self.scheduler.add_request(request)
        return self.outputs.track(request)

    def results(self, count):
        results = torch.zeros(count, 1, RESULT_WORDS, dtype=torch.int32)
        results[:, 0, 0] = self.text[self.steps]
        return results if count else None

    def step(self):
        """Returns the seconds."""
        started = time.thread_time()
        step = self.scheduler.schedule()
        first_tokens = self.results(sum(chunk.is_last for chunk in step.prefill))
        pending = PendingStep(step, decoded=self.results(len(step.decode)), first_tokens=first_tokens)
        self.scheduler.update_from_output(step, pending.output())
        self.outputs.process(self.scheduler.take_updates())
        self.steps += 1
        return time.thread_time() - started


def report(tabulate, work, seconds):
    tabulate(TITLE, {"Work": work, "Time": f"{seconds * 1e3:.1f}"})


@pytest.mark.parametrize("stops", [[], STOPS], ids=["plain", "stops"])
def test_a_step(tabulate, tokenizer, text, stops):
    host = Host(tokenizer, text)
    collectors = [host.add([number + 1] * 8, max_tokens=300, stop=stops) for number in range(REQUESTS)]
    seconds = median(host.step() for _ in range(300))
    assert {collector.output().text for collector in collectors} == {tokenizer.backend.decode(text[:300])}
    report(tabulate, f"A step of {REQUESTS} requests with {len(stops)} stop strings each", seconds)


def test_a_full_garbage_collection(tabulate, tokenizer, text):
    """As in the server, what exists before the first request is frozen."""
    gc.collect()
    gc.freeze()
    host = Host(tokenizer, text)
    collectors = [host.add([number + 1] * 8, max_tokens=4001) for number in range(REQUESTS)]
    for _ in range(4000):
        host.step()
    assert {collector.generated_tokens for collector in collectors} == {4000}
    started = time.thread_time()
    gc.collect()
    report(
        tabulate, f"A full garbage collection beside {REQUESTS} outputs of 4,000 tokens", time.thread_time() - started
    )
    gc.unfreeze()


def test_arrivals_on_a_warm_prefix(tabulate, tokenizer, text):
    host, prefix = Host(tokenizer, text), text[:32768]
    first = host.add([*prefix, 0], max_tokens=1)
    while not first.finish_reason:
        host.step()
    collectors = [host.add([*prefix, *[number + 1] * 8], max_tokens=2) for number in range(REQUESTS)]
    seconds = host.step()
    assert {collector.cached_tokens for collector in collectors} == {32768}
    report(tabulate, f"The step that admits {REQUESTS} requests on a cached prefix of 32K", seconds)


def test_a_queue_behind_a_long_prompt(tabulate, tokenizer, text):
    host, prefix = Host(tokenizer, text), text[:32768]
    first = host.add([*prefix, 0], max_tokens=1)
    while not first.finish_reason:
        host.step()
    host.add([1] * 100_000, max_tokens=1)
    for number in range(REQUESTS - 1):
        host.add([*prefix, *[number + 1] * 2000], max_tokens=1)
    seconds = median(host.step() for _ in range(20))
    report(tabulate, f"A step while {REQUESTS - 1} turns on a cached prefix of 32K queue behind a long prompt", seconds)


def test_end_tokens_in_a_row(tabulate, tokenizer):
    detokenizer, started = Detokenizer(tokenizer, STOPS), time.thread_time()
    assert not any(detokenizer.push(0) for _ in range(8000))
    report(tabulate, "Detokenizing 8,000 end tokens in a row", time.thread_time() - started)


def test_aborts(tabulate, tokenizer, text):
    host = Host(tokenizer, text)
    collectors = [host.add([1]) for _ in range(20_000)]
    started = time.thread_time()
    for collector in reversed(collectors):
        host.scheduler.abort_request(collector.request.id)
    host.step()
    report(tabulate, "Aborting 20,000 waiting requests, the newest first", time.thread_time() - started)
    assert {collector.finish_reason for collector in collectors} == {"abort"}
