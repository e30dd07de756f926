"""The schedulers of an engine's data-parallel groups, which take their steps together.

They all live on rank 0's host. So the groups agree on a step's sizes without exchanging anything.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from dsa_runtime.memory.paging import PAGE
from dsa_runtime.scheduler.messages import EngineCoreRequest, RequestUpdate
from dsa_runtime.scheduler.output import JointPass, SchedulerOutput
from dsa_runtime.scheduler.request import Request
from dsa_runtime.scheduler.scheduler import Scheduler

# A group is much busier than the least busy one if it has more than this many times its requests, and these on top.
BUSIER_FACTOR = 1.5
BUSIER_REQUESTS = 4


class Schedulers:
    """One scheduler for each group. Without data parallelism there is one, and all of this passes straight through."""

    def __init__(self, by_group: Sequence[Scheduler]) -> None:
        self._by_group = list(by_group)
        self._assigned: dict[int, int] = {}  # the groups of requests that are yet to be added, by their ids

    def __iter__(self) -> Iterator[Scheduler]:
        return iter(self._by_group)

    def __getitem__(self, group: int) -> Scheduler:
        return self._by_group[group]

    def __len__(self) -> int:
        return len(self._by_group)

    @property
    def are_copying(self) -> bool:
        return any(scheduler.cache.is_copying for scheduler in self)

    def add_request(self, request: EngineCoreRequest) -> None:
        """A request stays in the group that it is given here."""
        group = self._assigned.pop(request.id, None)
        if group is None:
            group = self._best_group(request)
        self[group].add_request(request)

    def assign(self, requests: Sequence[EngineCoreRequest]) -> int:
        """Choose the group for requests of one prompt now, so that its pages can be sent there. They must follow."""
        group = self._best_group(requests[0])
        self._assigned |= {request.id: group for request in requests}
        return group

    def abort_request(self, request_id: int) -> None:
        for scheduler in self:
            scheduler.abort_request(request_id)

    def schedule(self, decode: bool) -> list[SchedulerOutput]:
        """Each group's part of the next step."""
        steps = [scheduler.schedule(decode) for scheduler in self]
        if len(steps) > 1:
            self._join(steps)
        return steps

    def take_updates(self) -> list[RequestUpdate]:
        return [update for scheduler in self for update in scheduler.take_updates()]

    def _best_group(self, given: EngineCoreRequest) -> int:
        """The group that has the most of a request's prefix, unless it is much busier than another or out of pages."""
        if len(self) == 1:
            return 0
        request = Request(given)
        assigned = Counter(self._assigned.values())
        loads = [_load(scheduler) + assigned[group] for group, scheduler in enumerate(self)]
        most_requests = BUSIER_FACTOR * min(loads) + BUSIER_REQUESTS

        def merit(group: int) -> tuple[bool, bool, int, int]:
            scheduler = self[group]
            cached_pages = scheduler.cache.lookup.device_hit(request).length // PAGE
            has_room = cached_pages + scheduler.cache.available_pages > len(request.tokens) // PAGE
            pages_in_any_tier = max(cached_pages, scheduler.cache.lookup.tokens_on_host(request) // PAGE)
            return loads[group] <= most_requests, has_room, pages_in_any_tier, -loads[group]

        return max(range(len(self)), key=merit)

    def _join(self, steps: list[SchedulerOutput]) -> None:
        """If any group has a round or a prefill, all must run one, since each holds a part of the experts."""
        joint_round = joint_prefill = None
        if any(step.decode for step in steps):
            entries = [step.decode for step in steps]
            joint_round = JointPass(entries, self._processes_logits(entries))
        if any(step.prefill for step in steps):
            entries = [step.prompt_ends for step in steps]
            rows = max(sum(len(chunk.tokens) for chunk in step.prefill) for step in steps)
            joint_prefill = JointPass(entries, self._processes_logits(entries), rows)
        for step in steps:
            step.joint_round = joint_round
            step.joint_prefill = joint_prefill

    def _processes_logits(self, entries_by_group: list[list[int]]) -> bool:
        by_group = zip(self, entries_by_group, strict=True)
        requests = (scheduler.running[entry] for scheduler, entries in by_group for entry in entries)
        return any(request.processes_logits for request in requests)


def _load(scheduler: Scheduler) -> int:
    return len(scheduler.running) + len(scheduler.waiting)
