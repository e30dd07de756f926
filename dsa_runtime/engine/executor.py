"""What carries out the core's steps: one rank here, and several in `multiproc_executor.py`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from dsa_runtime.engine.preflight import Preflight
from dsa_runtime.parallel.all_reduce_choice import Choice
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.capacity import Capacity
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.scheduler.output import SchedulerOutput, StepOutput


class Executor(ABC):
    """Runs each call on all of an engine's ranks. Making one settles the capacity, and `load` then builds the model."""

    capacity: Capacity
    all_reduce: Choice | None  # None where there is nothing to choose
    runner: ModelRunner  # rank 0's, after `load`

    @abstractmethod
    def load(self) -> dict[str, int | None]:
        """Build the runners, capture their graphs and load the weights. Returns the streams of each region."""

    @abstractmethod
    def launch(self, steps: Sequence[SchedulerOutput]) -> PendingStep:
        """Queue each data-parallel group's part of a step, without waiting for it. Returns rank 0's."""

    @abstractmethod
    def wait(self, pending: PendingStep) -> list[StepOutput]:
        """Each group's output of one of the last two steps, once it has ended."""

    @abstractmethod
    def have_others_copied(self, group: int, steps: int) -> bool:
        """Whether a group's ranks, this one aside, have finished the copies of so many steps. It does not wait."""

    @abstractmethod
    def time_round(self, requests: int, max_seq_len: int, width: int) -> float:
        """The seconds of a round of made-up requests."""

    @abstractmethod
    def uncaptured(self) -> AbstractContextManager[None]:
        """A context in which no rank replays a graph, so that a tool can watch each op."""

    @abstractmethod
    def watching(self) -> AbstractContextManager[None]:
        """A context for the other calls, in which a failure ends all ranks: they cannot resume a half-done step."""

    @abstractmethod
    def check_health(self) -> None:
        """Raise if a rank has been lost."""

    @abstractmethod
    def close(self) -> None: ...


class UniProcExecutor(Executor):
    """One rank, in this process."""

    def __init__(self, checked: Preflight) -> None:
        self.config = checked.config
        self.capacity = checked.capacity
        self.all_reduce = None

    def load(self) -> dict[str, int | None]:
        self.runner = ModelRunner(self.config, self.capacity, Groups.skipped(self.config.layout))
        streams = self.runner.capture()
        self.runner.load_weights()
        return streams

    def launch(self, steps: Sequence[SchedulerOutput]) -> PendingStep:
        [step] = steps
        return self.runner.launch(step)

    def wait(self, pending: PendingStep) -> list[StepOutput]:
        return [pending.output()]

    def have_others_copied(self, group: int, steps: int) -> bool:
        return True

    def time_round(self, requests: int, max_seq_len: int, width: int) -> float:
        stopwatch = self.runner.rehearse_round(requests, max_seq_len, width)
        self.runner.synchronize()
        return stopwatch.seconds

    def uncaptured(self) -> AbstractContextManager[None]:
        return self.runner.uncaptured()

    def watching(self) -> AbstractContextManager[None]:
        return nullcontext()

    def check_health(self) -> None:
        """There is no other rank to lose."""

    def close(self) -> None:
        self.runner.close()
