"""Which data-parallel group gets a new request."""

from collections.abc import Sequence
from dataclasses import dataclass

# A group is much busier than the least busy one if it has more than this many times its requests, and these on top.
BUSIER_FACTOR = 1.5
BUSIER_REQUESTS = 4
# A longer cached prefix outranks the load only if it saves this share of what another group would compute.
LEAST_SAVING = 0.25


@dataclass(frozen=True)
class Candidate:
    """What one group offers a request."""

    group: int
    load: int  # its requests: running, waiting and assigned
    has_room: bool  # for this request, after those that wait
    pages_to_compute: int  # those of the prompt that neither tier has
    pages_on_device: int  # those of the prompt that it has cached there


def best_candidate(candidates: Sequence[Candidate]) -> Candidate:
    """The least busy of the groups that are not overloaded, have room, and have about the most of the prompt."""
    most_requests = BUSIER_FACTOR * min(each.load for each in candidates) + BUSIER_REQUESTS
    candidates = [each for each in candidates if each.load <= most_requests]

    if any(each.has_room for each in candidates):
        candidates = [each for each in candidates if each.has_room]

    fewest_pages = min(each.pages_to_compute for each in candidates)
    candidates = [each for each in candidates if (1 - LEAST_SAVING) * each.pages_to_compute < fewest_pages]

    return min(candidates, key=lambda each: (each.load, each.pages_to_compute))
