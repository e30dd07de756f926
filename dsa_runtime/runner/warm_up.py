"""Made-up prefills that launch every variant of the kernels, so that no request has to wait for a compiler.

Capturing does that for the regions. A prefill has no buckets, and its launchers choose their variants by its sizes.
`tests/kernels/test_warm_up.py` checks that the sizes here leave out none of those.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from dsa_runtime.memory.paging import cdiv
from dsa_runtime.memory.sizing import LOGIT_ROWS
from dsa_runtime.scheduler.output import PADDING_ENTRY, JointPass, PrefillChunk, SchedulerOutput

FEW_ROWS = 16  # up to here, every number of rows may have variants of its own
ROWS_GROWTH = 1.2  # beyond, a GEMM's tiles and splits never change twice within this factor
LEAST_SCORED_CONTEXT = 3072
TOP_K_ROWS = 8, 16, 32, 64, 128, 256  # top-k gives a row half as many multiprocessors with each of these


@dataclass(frozen=True)
class WarmUpPrefill:
    """The sizes of one made-up prefill, all of whose rows are padding."""

    rows: int
    context: int
    prompts: int = 1  # which all end in it
    scored_rows: int = 0
    processes_logits: bool = False

    def step(self) -> SchedulerOutput:
        first_length = self.rows - (self.prompts - 1)
        first = PrefillChunk(PADDING_ENTRY, self.context - first_length, [0] * first_length, None, self.scored_rows)
        one_token = PrefillChunk(PADDING_ENTRY, 0, [0], None, 0)
        return SchedulerOutput(prefill=[first, *[one_token] * (self.prompts - 1)])

    def joint_pass(self) -> JointPass:
        return JointPass.of_prefills([self.step()], self.processes_logits)


def warm_up_prefills(most_rows: int, max_context: int, max_requests: int, cp: int) -> list[WarmUpPrefill]:
    """Under context parallelism, each of `cp` ranks gets its share of a prefill's rows."""
    most_rows = min(most_rows, max_context)
    rows_of_a_rank = _row_counts(cdiv(most_rows, cp))
    row_counts = {*_row_counts(most_rows), *(min(rows * cp, most_rows) for rows in rows_of_a_rank)}
    prefills = [WarmUpPrefill(rows, max_context) for rows in sorted(row_counts)]
    prefills.append(WarmUpPrefill(rows=1, context=1))  # it takes the shortcut
    for rows, context in product(TOP_K_ROWS, _contexts(max_context)):
        prefills.append(WarmUpPrefill(min(rows * cp, most_rows, context), context))
    # fla-core chooses its kernels by the number of its chunks, and each prompt begins a new one.
    prefills.append(WarmUpPrefill(most_rows, max_context, prompts=min(max_requests, most_rows)))

    # The head, the sampler and the drafter get a row for each prompt that ends, and the head one for each scored row.
    for prompts in _row_counts(min(max_requests, most_rows)):
        prefills.append(WarmUpPrefill(prompts, max_context, prompts, processes_logits=True))
    scored_rows = min(LOGIT_ROWS, most_rows)
    prefills.append(WarmUpPrefill(scored_rows, max_context, scored_rows=scored_rows))
    return list(dict.fromkeys(prefills))


def _row_counts(most: int) -> list[int]:
    """Larger ones are odd, since cuBLAS may stand in for our GEMM on an even number of rows."""
    counts = list(range(1, FEW_ROWS + 2))
    while counts[-1] < most:
        counts.append(int(counts[-1] * ROWS_GROWTH) | 1)
    largest_odd = (most - 1) | 1
    return sorted({*(count for count in counts if count < most), largest_odd, most})


def _contexts(max_context: int) -> Iterator[int]:
    """One between each two powers of two."""
    context = LEAST_SCORED_CONTEXT
    while context < max_context:
        yield context
        context *= 2
    yield max_context
