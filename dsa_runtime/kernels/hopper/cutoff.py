"""Launches `cutoff.cu`."""

from torch import Tensor

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.hopper.nvrtc import PORTABLE_CLUSTER, kernel, largest_cluster
from dsa_runtime.kernels.launch import multiprocessors, power_of_two_below
from dsa_runtime.memory.paging import cdiv

THREADS = 512
SMALLEST_CLUSTER = 4
SMALLEST_SHARE = 4096  # of a row's logits, for one CUDA block
LARGEST_SHARE = 49152  # they lie in shared memory


def fits(logits: Tensor) -> bool:
    """Whether the rows begin at multiples of 16 bytes, and a cluster's blocks can share one out."""
    vocab = logits.shape[1]
    is_aligned = vocab % 4 == 0 and logits.storage_offset() % 4 == 0
    return is_aligned and SMALLEST_CLUSTER * SMALLEST_SHARE <= vocab <= PORTABLE_CLUSTER * LARGEST_SHARE


def _cluster(logits: Tensor) -> int:
    """The CUDA blocks that share a row. The result does not depend on their number."""
    rows, vocab = logits.shape
    most = PORTABLE_CLUSTER
    if rows * largest_cluster(logits.device) <= multiprocessors(logits.device):
        most = largest_cluster(logits.device)
    return min(power_of_two_below(vocab // SMALLEST_SHARE), most)


def cutoffs_into(cutoffs: Tensor, logits: Tensor, bests: Tensor, requests: Tensor, settings: SamplingSettings) -> None:
    """Write each row's cutoff. The previous launch must write nothing that this one reads, except `bests`."""
    rows, vocab = logits.shape
    cluster = _cluster(logits)
    share = 4 * cdiv(vocab, 4 * cluster)
    filters = settings.temperature, settings.top_k, settings.top_p
    arguments = logits, vocab, share, bests, bests.shape[1], requests, *filters, cutoffs
    launch = kernel("cutoff", CLUSTER=cluster, THREADS=THREADS, REQUEST_BYTES=requests.itemsize)
    launch(rows * cluster, THREADS, arguments, share * logits.itemsize, cluster)
