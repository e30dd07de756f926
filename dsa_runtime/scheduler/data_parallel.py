"""The schedulers of an engine's data-parallel groups, which take their steps together.

They all live on rank 0's host. So the groups agree on a step's sizes without exchanging anything.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.scheduler.messages import EngineCoreRequest, RequestUpdate
from dsa_runtime.scheduler.output import JointPass, SchedulerOutput
from dsa_runtime.scheduler.request import Request
from dsa_runtime.scheduler.routing import Candidate, best_candidate
from dsa_runtime.scheduler.scheduler import Scheduler


class _Assignment(NamedTuple):
    """The group of a request that is yet to be added."""

    group: int
    shared_pages: int  # those of its prompt that the group has, or gets with an earlier request
    new_pages: int


class Schedulers:
    """One scheduler for each group. Without data parallelism there is one, and all of this passes straight through."""

    def __init__(self, by_group: Sequence[Scheduler]) -> None:
        self._by_group = list(by_group)
        self._assigned: dict[int, _Assignment] = {}  # by the request's id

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
        if request.id not in self._assigned:
            self.assign([request])
        assignment = self._assigned.pop(request.id)
        self[assignment.group].add_request(request, assignment.shared_pages)

    def assign(self, requests: Sequence[EngineCoreRequest]) -> int:
        """Choose the group for requests of one prompt now, so that its pages can be sent there. They must follow."""
        group = 0
        shared_pages = 0
        if len(self) > 1:
            first = Request(requests[0])
            best = best_candidate([self._candidate(group, first) for group in range(len(self))])
            group = best.group
            shared_pages = best.pages_on_device

        prompt_length = len(requests[0].prompt)
        for request in requests:
            new_pages = cdiv(prompt_length, PAGE) - shared_pages
            self._assigned[request.id] = _Assignment(group, shared_pages, new_pages)
            shared_pages = (prompt_length - 1) // PAGE  # the others reuse the first one's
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

    def _candidate(self, group: int, request: Request) -> Candidate:
        scheduler = self[group]
        cache = scheduler.cache
        assigned = [each for each in self._assigned.values() if each.group == group]
        pages_left = cache.available_pages - scheduler.waiting.pages - sum(each.new_pages for each in assigned)

        hit_pages = cache.whole_pages(cache.lookup.device_hit(request))
        held_pages = sum(map(cache.allocator.is_held, hit_pages))  # the others count as available
        cached_pages = max(len(hit_pages), cache.lookup.tokens_on_host(request) // PAGE)
        return Candidate(
            group=group,
            load=len(scheduler.running) + len(scheduler.waiting) + len(assigned),
            has_room=scheduler.pages_to_admit(request) - held_pages <= pages_left,
            pages_to_compute=cdiv(len(request.tokens), PAGE) - cached_pages,
            pages_on_device=len(hit_pages),
        )

    def _join(self, steps: list[SchedulerOutput]) -> None:
        """If any group has rows, all must run the model, since each holds a part of the experts."""
        by_group = zip(self, steps, strict=True)
        sampled = (scheduler.running[entry] for scheduler, step in by_group for entry in step.sampled_entries)
        joint = JointPass.of(steps, any(request.processes_logits for request in sampled))
        for step in steps:
            step.joint = joint
