"""One rank's device side: it builds the model, its caches and its graphs, and launches the scheduler's steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import torch
from tqdm import tqdm

from dsa_runtime.graphs.bucketed import BucketedGraphs
from dsa_runtime.graphs.region import Region, download
from dsa_runtime.graphs.stopwatch import Stopwatch
from dsa_runtime.graphs.streams import pin_stream
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.build import build_model, build_step
from dsa_runtime.runner.capacity import Capacity, has_host_tier, prefill_rows
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.host_copier import HostCopier
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.runner.prefill import Prefill
from dsa_runtime.runner.rehearsal import Rehearsal
from dsa_runtime.runner.warm_up import warm_up_prefills
from dsa_runtime.scheduler.output import JointPass, SchedulerOutput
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
        self.table = parts.table
        self.drafter = parts.drafter
        self.round = parts.round
        self.processed = parts.processed
        self.transfer = parts.transfer
        self.mixed = parts.mixed
        self.regions: list[BucketedGraphs] = [parts.round, parts.transfer.region]
        if parts.mixed is not None:
            self.regions.append(parts.mixed.region)
        self._prefill = parts.prefill
        self._forward_for = parts.forward_for
        self.host_copier = None
        if has_host_tier(config.settings):
            layout = HostLayout.of(config, capacity)
            self.host_copier = HostCopier(config, layout, self.kv_cache, self.ledger, groups.host)

    def capture(self) -> dict[str, int | None]:
        """Capture the regions, if they are to be. Returns the streams of each one's replay, if they were counted."""
        if self.config.execution.captured:
            bound = None if self.groups.nccl_left_alone else self.config.settings.graphs.max_streams
            for region in self.regions:
                self.ledger.record("graphs", region.capture(bound))
        if self.config.settings.warm_up:
            self.warm_up()
        self.ledger.mark("after capture")
        return {region.name: region.streams for region in self.regions}

    def warm_up(self) -> None:
        """Do now what would otherwise hold up all requests at its first use."""
        self._capture_processed_round()
        rows = prefill_rows(self.config, self.capacity.pages)
        max_requests = self.config.settings.scheduler.max_requests
        layout = self.config.layout
        prefills = warm_up_prefills(rows, self.capacity.max_context, max_requests, layout.cp)
        with self._launching():
            for prefill in tqdm(prefills, desc="warm-up", unit="prefill", mininterval=2, disable=layout.rank != 0):
                step = prefill.step()
                self._launch_prefill(step, prefill.joint_pass(), PendingStep(step))
        self.synchronize()
        self._return_spare_memory()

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
                self.table.admit(request)
                self.processed.processor.admit(request)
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
            for region in (*self.regions, self.processed.round):
                stack.enter_context(region.uncaptured())
            yield

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        self.synchronize()
        for region in self.regions:
            region.release()
        self.processed.close()
        if self.host_copier is not None:
            self.host_copier.close()

    @contextmanager
    def _launching(self) -> Iterator[None]:
        """The caller may be on any thread and stream, and under autocast."""
        with self._on_stream(), torch.autocast(self.device.type, enabled=False):
            yield

    def _launch_model(self, step: SchedulerOutput, pending: PendingStep) -> None:
        """Run a step's rows in one pass if a graph holds them. Otherwise the round and the prefill each have theirs."""
        applies_to = self.processed.processor.applies_to
        round_pass = step.joint_round or JointPass([step.decode], applies_to(step.decode))
        prefill_pass = step.joint_prefill or JointPass.of_prefills([step], applies_to(step.prompt_ends))
        if self.mixed is not None and self.mixed.takes(round_pass, prefill_pass):
            self.mixed.launch(step, round_pass, prefill_pass, pending)
            return
        if round_pass.most_requests:
            self._launch_round(step, round_pass, pending)
        if prefill_pass.most_rows:
            self._launch_prefill(step, prefill_pass, pending)

    def _capture_processed_round(self) -> None:
        """The processed round has graphs of its own. Without a warm-up, they are made at their first use."""
        if self.round.graphs and not self.processed.round.graphs:
            if self.host_copier is not None:
                self.host_copier.wait()  # a capture frees memory and synchronizes the device
            self.ledger.record("graphs", self.processed.capture())

    @contextmanager
    def _path_for(self, joint: JointPass, pending: PendingStep) -> Iterator[tuple[Region, Prefill]]:
        """A context for the launch of one pass. It gives the round and the prefill that its requests need."""
        if not joint.processes_logits:
            yield self.round, self._prefill
            return
        with self.processed.answering(joint.places) as failures:
            pending.failures.append(failures)
            yield self.processed.round, self.processed.prefill

    def _launch_round(self, step: SchedulerOutput, joint: JointPass, pending: PendingStep) -> None:
        if joint.processes_logits:
            self._capture_processed_round()
        size = self.placement.prepare_round(step)
        entries = step.decode + [0] * (joint.most_requests - len(step.decode))
        with self._path_for(joint, pending) as (region, _):
            launches = region.launches
            launch = partial(region, entries, size, step.width)
            results, pending.forecast = self.drafter.run_round(launch, len(step.decode))
        pending.decoded = download(results[: len(step.decode)])
        pending.graph_launches = region.launches - launches

    def _launch_prefill(self, step: SchedulerOutput, joint: JointPass, pending: PendingStep) -> None:
        size = self.placement.prepare_prefill(step)
        with self._path_for(joint, pending) as (_, prefill):
            first_tokens, prompt_scores = prefill(self._forward_for(size), step.prefill, joint)
        if first_tokens is not None:
            pending.first_tokens = download(first_tokens)
        if prompt_scores is not None:
            pending.prompt_logprobs = download(prompt_scores.logprobs)
            if prompt_scores.top_tokens is not None and prompt_scores.top_logprobs is not None:
                pending.prompt_top_tokens = download(prompt_scores.top_tokens)
                pending.prompt_top_logprobs = download(prompt_scores.top_logprobs)

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        return Rehearsal(self.table, self.kv_cache, self.capacity.cache_sizes(self.config))

    def _return_spare_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
