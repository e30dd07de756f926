"""Start-up's work on the graphs: it compiles the kernels of all buckets, and then captures them."""

from collections.abc import Mapping, Sequence
from functools import partial

from tqdm import tqdm

from dsa_runtime.graphs.bucketed import BucketedGraphs, GraphPool
from dsa_runtime.kernels.compile_ahead import compiling_ahead
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.runner.config import RunnerConfig

PROGRESS_DELAY_SECONDS = 2  # a shorter wait shows no bar


def capture_regions(
    config: RunnerConfig,
    model: Decoder,
    regions: Sequence[BucketedGraphs],
    pool: GraphPool,
    max_streams: Mapping[str, int],
) -> None:
    """The region that needs the most memory should come first, so that the others fit into what it leaves.

    `max_streams` has the bounds that must hold, by region.
    """
    progress = partial(tqdm, delay=PROGRESS_DELAY_SECONDS, disable=config.layout.rank != 0)
    if config.execution.compiled:  # torch.compile traces the whole model, and times its kernels
        _run_every_bucket(regions)
    else:
        with compiling_ahead(config.execution.device) as queue:
            with model.abridged(), pool.discarding():
                _run_every_bucket(regions)
            for job in progress(queue.jobs(), desc="Compiling", unit="kernel"):
                job.result()

    with progress(total=sum(len(region.buckets()) for region in regions), desc="Capturing", unit="graph") as bar:
        for region in regions:
            region.capture(pool, max_streams.get(region.name), bar.update)


def _run_every_bucket(regions: Sequence[BucketedGraphs]) -> None:
    for region in regions:
        region.run_every_bucket()
