"""One rank's device side: it builds the model, its caches and its graphs, and launches the scheduler's steps."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from dsa_runtime.graphs.bucketed import GraphPool
from dsa_runtime.graphs.region import Region, download
from dsa_runtime.graphs.stopwatch import Stopwatch
from dsa_runtime.graphs.streams import pin_stream
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.sizing import LOGIT_ROWS
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.build import build_model, build_step
from dsa_runtime.runner.capacity import Capacity, has_host_tier
from dsa_runtime.runner.capture import capture_regions
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.host_copier import HostCopier
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.runner.prompt_scores import score_prompts
from dsa_runtime.runner.rehearsal import Rehearsal
from dsa_runtime.runner.warm_up import made_up_chunks, made_up_requests
from dsa_runtime.sampling.sampler import Scores
from dsa_runtime.scheduler.output import PADDING_ENTRY, JointPass, NewRequest, PrefillChunk, SchedulerOutput
from dsa_runtime.weights.checkpoint import joined, open_folders, shard_paths
from dsa_runtime.weights.lora import read_adapter
from dsa_runtime.weights.random_tensors import RandomTensors
from dsa_runtime.weights.read_ahead import read_ahead


class ModelRunner:
    """Runs steps on one rank. All ranks must make theirs, and call its methods, together.

    The graphs are captured over weights that are still zeros, so nothing refuses a start after minutes of loading.
    """

    def __init__(self, config: RunnerConfig, capacity: Capacity, groups: Groups) -> None:
        self.config = config
        self.capacity = capacity
        self.groups = groups
        self.device = config.execution.device
        self.ledger = Ledger(self.device)
        self.ledger.mark("before load")
        self._on_stream = pin_stream(self.device)
        if self.device.type == "cuda":
            # This makes cuBLAS's workspace, which outlives the engine. Later it would be cut from some freed segment
            # of gigabytes, and keep all of it.
            torch.cuda.current_blas_handle()

        is_random = config.settings.model.weights == "random"
        folders = [] if is_random else open_folders(config.source)
        checkpoint = RandomTensors(config.shapes, self.device) if is_random else joined(folders)
        adapter = read_adapter(config.settings.lora.path, config.shapes)
        build, self.model = build_model(config, capacity, groups, self.ledger, checkpoint, adapter)
        self._shards = shard_paths(folders)
        self.weight_notices = [notice for folder in folders for notice in folder.notices()]
        self._weights = build.weights
        self._weights.check()
        if is_random:  # whole tensors are drawn on the device, for which there is room only before the caches
            self._weights.load()
        self._return_spare_memory()  # or the first small buffer would keep a whole segment of loading's
        self.ledger.mark("after weights")
        self.memory_warnings = self.ledger.audit(self.model)

        parts = build_step(config, capacity, groups, build, self.model)
        self.placement = parts.placement
        self.kv_cache = parts.placement.kv_cache
        self.table = parts.sampler.table
        self.drafter = parts.drafter
        self.plain = parts.plain
        self.round = parts.plain.round
        self.processed = parts.processed
        self.transfer = parts.transfer
        self.regions = parts.regions
        self._sampler = parts.sampler
        self._pool: GraphPool | None = None
        self.host_copier = None
        if has_host_tier(config.settings):
            layout = HostLayout.of(config, capacity)
            self.host_copier = HostCopier(config, layout, self.kv_cache, self.ledger, groups.host)

    def capture(self) -> dict[str, int | None]:
        """Capture the regions, if they are to be. Returns the streams of each one's replay, if they were counted."""
        if self.config.execution.captured:
            self._return_spare_memory()
            before = torch.cuda.memory_reserved()
            self._pool = GraphPool(self.device)
            capture_regions(self.config, self.model, self.regions, self._pool, self._stream_bounds())
            self._warm_up()
            self.ledger.record("graphs", torch.cuda.memory_reserved() - before)
        self.ledger.mark("after capture")
        return {region.name: region.streams for region in self.regions}

    def load_weights(self) -> None:
        with self._on_stream():
            self._weights.load(read_ahead(self._shards, self.groups.host))
        del self._weights  # which keeps a shard mapped
        self._return_spare_memory()

    def launch(self, step: SchedulerOutput) -> PendingStep:
        """Queue a step on the device, without waiting for any of it."""
        pending = PendingStep(step)
        with self._launching():
            self.placement.begin_step(step)
            for request in step.new_requests:
                self._admit(request)
            self.transfer(step.moves, step.mappings)
            if self.host_copier is not None and step.copies:
                pending.copies = self.host_copier.launch(step.copies)
            self._launch_model(step, pending)
            self.transfer(step.snapshots)
            if self.device.type == "cuda":
                pending.done = torch.cuda.Event()
                pending.done.record()
        return pending

    def rehearse_round(self, requests: int, max_seq_len: int, width: int) -> Stopwatch:
        """Queue and time a round of made-up requests. It overwrites the caches, so it must come before any real one."""
        with self._launching():
            self._rehearsal.fill(requests, max_seq_len)
            with Stopwatch(self.device) as stopwatch:
                self.round(range(1, 1 + requests), max_seq_len, width)
        return stopwatch

    @contextmanager
    def uncaptured(self) -> Iterator[None]:
        """Run the regions' functions themselves meanwhile, so that their ranges and hooks fire."""
        with ExitStack() as stack:
            for region in self.regions:
                stack.enter_context(region.uncaptured())
            yield

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        self.synchronize()
        if self._pool is not None:
            self._pool.release()
        self.processed.close()
        if self.host_copier is not None:
            self.host_copier.close()

    @contextmanager
    def _launching(self) -> Iterator[None]:
        """The caller may be on any thread and stream, and under autocast."""
        with self._on_stream(), torch.autocast(self.device.type, enabled=False):
            yield

    def _stream_bounds(self) -> dict[str, int]:
        """Those that refuse a start, by region. For any other region, start-up only warns."""
        if self.groups.nccl_left_alone:
            return {}
        return dict.fromkeys([self.round.name, self.transfer.region.name], self.config.settings.graphs.max_streams)

    def _admit(self, request: NewRequest) -> None:
        self.table.admit(request)
        self.processed.processor.admit(request)

    def _launch_model(self, step: SchedulerOutput, pending: PendingStep) -> None:
        """Run all of a step's rows in one pass, if any data-parallel group has some."""
        joint = step.joint or JointPass.of([step], self.processed.processor.applies_to(step.sampled_entries))
        if not joint.most_decoding and not joint.most_chunks:
            return
        chosen = self.processed if joint.processes_logits else self.plain
        size = self.placement.prepare_pass(step)
        launches = sum(region.launches for region in chosen.regions)
        with chosen.answering(joint.places) as pending.failures:
            if joint.most_chunks:
                prompt_states = chosen.mixed.launch(step, joint, size, pending)
                pending.prompt_scores = self._score(prompt_states, step.prefill)
            else:
                self._launch_round(chosen.round, step, joint, size, pending)
        pending.graph_launches = sum(region.launches for region in chosen.regions) - launches

    def _launch_round(
        self, region: Region, step: SchedulerOutput, joint: JointPass, size: int, pending: PendingStep
    ) -> None:
        entries = step.decode + [PADDING_ENTRY] * (joint.most_decoding - len(step.decode))
        results, pending.forecast = self.drafter.run_round(partial(region, entries, size, step.width), len(step.decode))
        pending.decoded = download(results[: len(step.decode)])

    def _score(self, states: Tensor, chunks: Sequence[PrefillChunk]) -> Scores | None:
        """The chunks' prompt logprobs on their way to the host, if any were asked for."""
        if not any(chunk.scored_rows for chunk in chunks):
            return None
        row_multiple = LOGIT_ROWS if self.config.execution.pads_prompts else 1
        return score_prompts(self._sampler, states, chunks, row_multiple)

    def _warm_up(self) -> None:
        """Launch the few kernels that no graph holds, since even torch's own take long to load at their first use."""
        states = torch.zeros(1, self.config.shapes.hidden, dtype=self.config.execution.dtype, device=self.device)
        for request in made_up_requests():
            self._admit(request)
        for chunk in made_up_chunks():
            self._score(states, [chunk])
        self.synchronize()
        self._return_spare_memory()

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        return Rehearsal(self.table, self.kv_cache, self.capacity.cache_sizes(self.config))

    def _return_spare_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
