"""The public engine: a front end for Python programs, whose callers run the steps."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from dsa_runtime.config.compose import compose, parse
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.engine.core import EngineCore, request_error
from dsa_runtime.engine.input_processor import Prompt
from dsa_runtime.engine.output_processor import Output, OutputCollector, OutputProcessor
from dsa_runtime.engine.preflight import Preflight, preflight
from dsa_runtime.engine.worker import follow
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.scheduler.messages import Delta, EngineCoreRequest

POLL_SECONDS = 0.002  # between two looks at a result, while another thread runs the steps


class _SharedCore:
    """An `EngineCore` that any number of threads wait on. One of them at a time runs its steps, for all requests."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.lock = threading.Lock()
        self._outputs = OutputProcessor()
        self._adding = threading.Lock()  # so that a reset finds a request in the core and `_outputs`, or in neither

    def add(self, request: EngineCoreRequest) -> OutputCollector:
        with self._adding:
            self.core.require_open()
            try:
                collector = self._outputs.track(request)
                self.core.add_request(request)
            except BaseException:  # after Ctrl-C between the two, an abort would wait for a request that never came
                self._outputs.forget(request.id)
                self.core.abort_request(request.id)
                raise
        return collector

    def abort(self, requests: Sequence[EngineCoreRequest]) -> None:
        """End those of the requests that have been added and have not ended, and wait for that."""
        unfinished = [request.id for request in requests if request.id in self._outputs]
        for request_id in unfinished:
            self.core.abort_request(request_id)
        self.run_until(lambda: not any(number in self._outputs for number in unfinished))

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            if self.lock.acquire(timeout=POLL_SECONDS):
                try:
                    if not is_ready():
                        self._outputs.process(self.core.step())
                except BaseException as cause:  # Ctrl-C included: a half-made step cannot be resumed
                    with self._adding:
                        self._outputs.process(self.core.reset(cause))
                        self._outputs.fail_all(request_error(cause))
                    raise
                finally:
                    self.lock.release()

    def close(self) -> None:
        with self.lock, self._adding:
            self._outputs.process(self.core.reset())
            self.core.close()


class Generation:
    """A submitted request. Iterating over it streams its deltas, from the first. Leaving `with` aborts it."""

    def __init__(self, shared: _SharedCore, collector: OutputCollector) -> None:
        self._shared = shared
        self._collector = collector

    def __iter__(self) -> Iterator[Delta]:
        seen = 0
        while True:
            delta = self._wait_for_delta(seen)
            if delta.finish_reason and self._collector.error:
                raise self._collector.error
            yield delta
            if delta.finish_reason:
                return
            seen += 1

    def result(self) -> Output:
        """Wait for the request to end."""
        self._shared.run_until(lambda: self._collector.finish_reason is not None)
        return self._collector.output()

    def abort(self) -> None:
        """End the request with the tokens that it has so far. Does nothing if it has ended."""
        self._shared.abort([self._collector.request])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def _wait_for_delta(self, number: int) -> Delta:
        self._shared.run_until(lambda: len(self._collector.deltas) > number)
        return self._collector.deltas[number]


class Engine:
    """Generates text from one model.

    It has no thread of its own: whichever caller waits for a result runs the steps, for all requests. Every method may
    be called from any thread.
    """

    def __init__(self, config: Mapping[Any, Any] | Preflight | None = None) -> None:
        """`config` is a whole or partial tree of settings, as a dict or a DictConfig."""
        if not isinstance(config, Preflight):
            settings_tree = {} if config is None else config
            if follow(parse(settings_tree)):
                raise SystemExit(0)  # the program goes on in rank 0 alone
            config = preflight(settings_tree)
        self._core = EngineCore(config)
        self._shared = _SharedCore(self._core)

    @classmethod
    def from_overrides(cls, overrides: Sequence[str] = ()) -> Self:
        return cls(compose(overrides))

    def generate(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        namespace: str | None = None,
    ) -> list[Output]:
        """An output for each prompt, in order. If any prompt is refused, none runs."""
        requests = self._requests(prompts, params, namespace)
        self._core.require_open()
        try:
            collectors = [self._shared.add(request) for request in requests]
            return [Generation(self._shared, collector).result() for collector in collectors]
        except BaseException:
            self._shared.abort(requests)
            raise

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, *, namespace: str | None = None
    ) -> Generation:
        """Queue a request, which joins the running ones at the next step."""
        request = self._core.inputs.process(prompt, params, namespace)
        return Generation(self._shared, self._shared.add(request))

    def flush_cache(self) -> None:
        """Forget all cached prefixes. Running requests go on, but leave nothing in the cache."""
        with self._shared.lock:
            self._core.flush_cache()

    def stats(self) -> dict[str, Any]:
        return self._core.stats()

    def close(self) -> None:
        """Abort all requests and give the memory back."""
        self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _requests(
        self, prompts: Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None, namespace: str | None
    ) -> list[EngineCoreRequest]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise DsaError("generate takes a list of prompts. Put a single prompt in a list.")
        prompts = list(prompts)
        each: Sequence[SamplingParams | None] = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise DsaError(
                f"generate got {len(prompts)} prompts and {len(each)} SamplingParams. Give one, or one each."
            )
        requests = []
        for index, prompt in enumerate(prompts):
            with blame(f"prompts[{index}]"):
                requests.append(self._core.inputs.process(prompt, each[index], namespace))
        return requests
