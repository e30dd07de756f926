"""A round's bookkeeping: where a window's rows go, which of them are accepted, and moving those into place."""

from itertools import pairwise

import torch
from torch import Tensor

from dsa_runtime.kernels import verify as kernels
from dsa_runtime.kernels.arguments import NewRows, RequestPages, RequestProgress, VerifiedRows
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.registry import op, returns_nothing


def _fake_lay_out(new: NewRows, table: RequestPages, end: int) -> tuple[Tensor, ...]:
    return tuple(new.entries.new_empty(new.entries.shape[0] * new.per_request) for _ in range(4))


@op("lay out", tuned=kernels.lay_out, fake=_fake_lay_out)
def lay_out(new: NewRows, table: RequestPages, end: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A `Batch`'s positions, requests, slots and prefix_lens, for the new rows.

    A request's row j takes place length + first + j of its cache. In a chain it sees all places before that one. In a
    tree its position follows from the number of its ancestors. A row is padding if its request has stopped, if the
    token after it would pass the request's limit, or if its place reaches `end`.
    """
    entries = new.entries[:, None]
    length = table.lengths[entries]
    place = length + new.first + torch.arange(new.per_request, device=entries.device)
    if new.ancestors is None:
        positions = place
        prefix_lens = place + 1
    else:
        depth = (new.ancestors[..., None] >> torch.arange(64, device=entries.device) & 1).sum(2) - 1
        positions = length + depth
        prefix_lens = length
    live = table.running[entries].bool() & (positions + 1 < table.limits[entries]) & (place < end)
    pages = table.page_table[entries, torch.where(live, place, 0) // PAGE]

    def field(values: Tensor, padding: int) -> Tensor:
        return torch.where(live, values, padding).flatten().int()

    return field(positions, 0), field(entries, 0), field(pages * PAGE + place % PAGE, -1), field(prefix_lens, 0)


def _fake_accept(
    samples: Tensor, logprobs: Tensor, depth: int, rows: VerifiedRows, table: RequestProgress
) -> tuple[Tensor, Tensor, Tensor]:
    requests = rows.row_starts.shape[0] - 1
    results = samples.new_empty(requests, depth + 1, 2 * samples.shape[1])
    return results, samples.new_empty(samples.shape[0]), samples.new_empty(requests)


@op("match", tuned=kernels.accept, fake=_fake_accept, mutates=("lengths", "last_tokens", "running"))
def accept(
    samples: Tensor, logprobs: Tensor, depth: int, rows: VerifiedRows, table: RequestProgress
) -> tuple[Tensor, Tensor, Tensor]:
    """Follow each request's drafts for as long as they equal the model's own samples, and advance the request.

    `samples` and `logprobs` [rows, width] come from `sample`. A path also ends at a stop token and at the request's
    limit. Returns three int32 tensors:

    - results [requests, depth + 1, 2 * width]: the samples along the path, then their logprobs' bits; -1 past its end
    - destinations [rows]: the slot where an accepted row belongs, and -1 for the others
    - last_rows [requests]: the path's last row, or the first row of a request that is padding
    """
    results = samples.new_full((len(rows.row_starts) - 1, depth + 1, 2 * samples.shape[1]), -1)
    destinations = torch.full_like(rows.slots, -1)
    last_rows = rows.row_starts[:-1].clone()
    drafted = rows.tokens.tolist()
    sampled = samples[:, 0].tolist()
    positions = rows.positions.tolist()
    live = (rows.slots >= 0).tolist()
    masks = None if rows.ancestors is None else rows.ancestors.tolist()
    for request, (first, end) in enumerate(pairwise(rows.row_starts.tolist())):
        if not live[first]:
            continue
        entry = int(rows.requests[first])
        stop_tokens = table.stops[:, entry].tolist()
        limit = int(table.limits[entry])
        path = [first]
        for row in range(first + 1, end + 1):
            tip = path[-1]
            ended = sampled[tip] in stop_tokens or positions[tip] + 2 >= limit
            if ended or row == end:
                break
            descends = masks is None or masks[row] >> (tip - first) & 1
            is_child = descends and positions[row] == positions[tip] + 1
            if live[row] and is_child and drafted[row] == sampled[tip]:
                path.append(row)
        results[request, : len(path)] = torch.cat([samples[path], logprobs[path].view(torch.int32)], dim=1)
        destinations[path] = rows.slots[first : first + len(path)]
        last_rows[request] = tip
        table.lengths[entry] = positions[tip] + 1
        table.last_tokens[entry] = sampled[tip]
        table.running[entry] = not ended
    return results, destinations, last_rows


@op("move", tuned=kernels.move_rows, fake=returns_nothing, mutates=("planes",))
def move_rows(planes: list[Tensor], directory: Tensor, row_starts: Tensor, slots: Tensor, destinations: Tensor) -> None:
    """In every plane, copy each row's slot to its destination, unless that is -1 or the reserved slot 0.

    A request's destinations never lie past its slots. Planes are views [pages, 64, bytes] of the caches, and
    `directory` is their `plane_directory`.
    """
    moved = (destinations > 0) & (destinations != slots)
    sources = slots[moved].long()
    targets = destinations[moved].long()
    for plane in planes:
        plane[targets // PAGE, targets % PAGE] = plane[sources // PAGE, sources % PAGE]
