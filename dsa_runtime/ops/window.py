"""A round's bookkeeping: where a window's rows go, which of them are accepted, and moving those into place."""

from itertools import pairwise

import torch
from torch import Tensor

from dsa_runtime.kernels import window as kernels
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.registry import op


def _rows_like(entries: Tensor, ancestors: Tensor | None, first: int, count: int, *_: object) -> tuple[Tensor, ...]:
    return tuple(entries.new_empty(entries.shape[0] * count) for _ in range(4))


@op("lay out", tuned=kernels.lay_out, fake=_rows_like)
def lay_out(
    entries: Tensor, ancestors: Tensor | None, first: int, count: int, lengths: Tensor, running: Tensor, limits: Tensor,
    page_table: Tensor, end: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """A `Batch`'s positions, requests, slots and prefix, for `count` new rows of each request in `entries`.

    A request's row j takes its cache entry length + first + j. Without `ancestors` [requests, count] it sees all before
    that; with them, its position follows from their number. `lengths` to `page_table` are the request table's. A row
    is padding if its request has stopped, if the token after it would pass the limit, or if its entry reaches `end`.
    """
    length = lengths[entries, None]
    entry = length + first + torch.arange(count, device=entries.device)
    positions, prefix = entry, entry + 1
    if ancestors is not None:
        seen = (ancestors[..., None] >> torch.arange(64, device=entries.device) & 1).sum(2)
        positions, prefix = length + seen - 1, length
    live = running[entries, None].bool() & (positions + 1 < limits[entries, None]) & (entry < end)
    slots = torch.where(live, page_table[entries[:, None], entry * live // PAGE] * PAGE + entry % PAGE, -1)
    positions, requests, prefix = (part.mul(live).flatten().int() for part in (positions, entries[:, None], prefix))
    return positions, requests, slots.flatten().int(), prefix


def _verdict_like(samples: Tensor, logprobs: Tensor, depth: int, row_starts: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    requests, (rows, width) = row_starts.shape[0] - 1, samples.shape
    return samples.new_empty(requests, depth + 1, 2 * width), samples.new_empty(rows), samples.new_empty(requests)


@op("match", tuned=kernels.accept, fake=_verdict_like, mutates=("lengths", "last_tokens", "running"))
def accept(
    samples: Tensor, logprobs: Tensor, depth: int, row_starts: Tensor, tokens: Tensor, positions: Tensor,
    requests: Tensor, slots: Tensor, ancestors: Tensor | None, window: int, lengths: Tensor, last_tokens: Tensor,
    running: Tensor, limits: Tensor, stops: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Follow each request's drafts for as long as they equal the model's own samples, and advance the request.

    `samples` and `logprobs` [rows, width] come from `sample`. The arguments from `row_starts` to `window` are a
    `Batch`'s, in which parents precede their children and siblings differ. The rest are the request table's; `stops` is
    [count, entries]. A path also ends at a stop token and at the request's limit. Returns three int32 tensors:

    - results [requests, depth + 1, 2 * width]: the samples along the path, then their logprobs' bits; -1 past its end
    - homes [rows]: the slot where an accepted row belongs, and -1 for the others
    - last_rows [requests]: the path's last row, or the first row of a request that is padding
    """
    results = samples.new_full((len(row_starts) - 1, depth + 1, 2 * samples.shape[1]), -1)
    homes, last_rows = torch.full_like(slots, -1), row_starts[:-1].clone()
    drafted, drawn, places, starts = tokens.tolist(), samples[:, 0].tolist(), positions.tolist(), row_starts.tolist()
    live, masks = (slots >= 0).tolist(), None if ancestors is None else ancestors.tolist()
    for request, (first, end) in enumerate(pairwise(starts)):
        if not live[first]:
            continue
        entry, path = int(requests[first]), [first]
        stop_tokens, limit = stops[:, entry].tolist(), int(limits[entry])
        for row in range(first + 1, end + 1):
            tip = path[-1]
            ended = drawn[tip] in stop_tokens or places[tip] + 2 >= limit
            if ended or row == end:
                break
            is_child = places[row] == places[tip] + 1 and (masks is None or masks[row] >> (tip - first) & 1)
            if live[row] and is_child and drafted[row] == drawn[tip]:
                path.append(row)
        results[request, : len(path)] = torch.cat([samples[path], logprobs[path].view(torch.int32)], dim=1)
        homes[path], last_rows[request] = slots[first : first + len(path)], tip
        lengths[entry], last_tokens[entry], running[entry] = places[tip] + 1, drawn[tip], not ended
    return results, homes, last_rows


@op("move", tuned=kernels.move_rows, fake=lambda *_: None, mutates=("planes",))
def move_rows(planes: list[Tensor], directory: Tensor, row_starts: Tensor, slots: Tensor, homes: Tensor) -> None:
    """In every plane, copy each row's slot to its home, unless that is -1 or the reserved slot 0.

    A request's homes never lie past its slots. Planes are views [pages, 64, bytes] of the caches, and `directory` is
    their `plane_directory`.
    """
    moved = (homes > 0) & (homes != slots)
    sources, targets = slots[moved].long(), homes[moved].long()
    for plane in planes:
        plane[targets // PAGE, targets % PAGE] = plane[sources // PAGE, sources % PAGE]
