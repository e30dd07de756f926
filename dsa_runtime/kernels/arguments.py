"""The named parts in which the ops take their arguments. A reference and its kernels take the same ones.

An op's schema lists its parts' fields under the fields' own names, so no two parts of one op may share a name.
Fields that are named as a `Batch`'s mean what they mean there.
"""

from typing import NamedTuple

from torch import Tensor

# Parts that several families of ops share.


class Norm(NamedTuple):
    """An RMS norm."""

    gain: Tensor
    eps: float


class Rope(NamedTuple):
    """The angles by which each row is rotated."""

    table: Tensor  # float32 [positions, d]: d/2 cosines, then d/2 sines
    positions: Tensor


class CacheTarget(NamedTuple):
    """Where a cache writer puts each row. It skips negative slots and the slot `reserved`."""

    slots: Tensor
    cache: Tensor
    reserved: int  # -1 reserves none


# Attention.


class MlaWeights(NamedTuple):
    """The weights between MLA's down-projections and its output projection."""

    query_gain: Tensor  # of the query latent's RMS norm
    latent_gain: Tensor  # of the cached latent's
    eps: float  # of both
    query_weight: Tensor  # `q_b_proj`: [heads * (nope + rope), query rank]
    query_scale: Tensor | None  # its block scales, if it is in FP8
    up: Tensor  # `kv_b_proj`: [heads, nope + value, latent]

    def up_halves(self, rope: int) -> tuple[Tensor, Tensor]:
        """The rows of `up` that make keys, and those that make values."""
        nope = self.query_weight.shape[0] // self.up.shape[0] - rope
        return self.up[:, :nope], self.up[:, nope:]


# The indexers.


class KeyWeights(NamedTuple):
    """The projection of hidden states to an index key and the gates, and the key's LayerNorm."""

    key_gate_weight: Tensor  # [dim + heads, hidden], the key's rows first
    gain: Tensor  # float32 [dim]
    bias: Tensor  # float32 [dim]


class QueryProjection(NamedTuple):
    """The operands of the `linear` that makes the index queries."""

    latent: Tensor
    latent_scale: Tensor | None
    query_weight: Tensor
    query_scale: Tensor | None


class IndexFormat(NamedTuple):
    """How index keys and queries are encoded."""

    hadamard: bool  # whether they pass the Walsh-Hadamard transform
    ue8m0: bool  # whether their FP8 scales are rounded up to powers of two


class PoolWeights(NamedTuple):
    """The pooled indexer's LayerNorm, and what it adds to a token's logits for its place in its pool."""

    gain: Tensor
    bias: Tensor
    places: Tensor  # [pool size, dim]


class PoolRows(NamedTuple):
    """The rows whose index keys are pooled. Each request's rows form a chain."""

    requests: Tensor
    positions: Tensor
    slots: Tensor
    max_query_len: int


class VisibleKeys(NamedTuple):
    """The cached keys that each row may select: a prefix of its request's, and its ancestors."""

    page_table: Tensor
    requests: Tensor
    prefix_lens: Tensor
    ancestors: Tensor | None

    def take(self, rows: slice) -> "VisibleKeys":
        ancestors = None if self.ancestors is None else self.ancestors[rows]
        return VisibleKeys(self.page_table, self.requests[rows], self.prefix_lens[rows], ancestors)


class VisiblePrefixes(NamedTuple):
    """`VisibleKeys` for an op that takes no trees."""

    page_table: Tensor
    requests: Tensor
    prefix_lens: Tensor


class Bounds(NamedTuple):
    """What the host knows of a batch's sizes. Launches are sized by these."""

    max_seq_len: int
    max_query_len: int


# Mixture of experts.


class Router(NamedTuple):
    """What scores a row's experts."""

    weight: Tensor  # [experts, hidden]
    bias: Tensor  # float32 [experts], which changes the ranks but not the weights


class RoutingRule(NamedTuple):
    """How a row's experts are chosen and weighted."""

    k: int  # experts for each row
    groups: int
    top_groups: int  # the groups that a row may choose from
    normalize: bool  # whether a row's weights are divided by their sum
    scale: float  # multiplies the weights last


class Operand(NamedTuple):
    """A GEMM's input: what `quantize` returns, or unquantized values and no scales."""

    x: Tensor
    x_scale: Tensor | None


class Routes(NamedTuple):
    """What `route` returns."""

    chosen: Tensor  # int32 [rows, choices]
    weights: Tensor  # float32 [rows, choices]


class ExpertWeights(NamedTuple):
    """Stacks of the weights and scales that `linear` takes."""

    gate_up: Tensor  # [experts, 2 * width, hidden]
    gate_up_scale: Tensor | None
    down: Tensor  # [experts, hidden, width]
    down_scale: Tensor | None


# Kimi delta attention.


class KdaInputs(NamedTuple):
    """Each row's projections. They may be columns of a wider tensor, as `kda` describes."""

    mixed: Tensor  # [rows, 3 * heads * dim]: queries, keys and values before the convolution
    forget: Tensor  # [rows, heads * dim]: the forget logits
    strength: Tensor  # [rows, heads]: the write logits


class KdaState(NamedTuple):
    """One layer's recurrent state, for every entry of the request table."""

    histories: Tensor  # [entries, taps - 1, 3 * heads * dim]: the last inputs to the convolution
    states: Tensor  # float32 [entries, heads, dim, dim], keys by values


class KdaWeights(NamedTuple):
    """One layer's constants. A key channel decays by exp(floor * sigmoid(exp(log_rate) * (forget + bias)))."""

    taps: Tensor  # [3 * heads * dim, taps], of the convolution
    log_rate: Tensor
    bias: Tensor
    gain: Tensor  # of each head's RMS norm
    floor: float
    eps: float  # of that norm


class KdaLayers(NamedTuple):
    """What `replay` needs of the layers. Each list has a tensor for every layer."""

    records: list[Tensor]
    histories: list[Tensor]
    states: list[Tensor]
    taps: list[Tensor]
    log_rates: list[Tensor]
    biases: list[Tensor]


class ChainRows(NamedTuple):
    """Rows that follow one another within each request. A negative slot ends its request's chain."""

    row_starts: Tensor
    requests: Tensor
    slots: Tensor
    max_query_len: int


# Hyper-connections.


class HyperWeights(NamedTuple):
    """One sublayer's float32 weights. The logits come in three kinds: to read, to write, and between the streams."""

    weight: Tensor  # [(2 + streams) * streams, streams * hidden]
    base: Tensor  # added to the logits
    scales: Tensor  # [3], which multiply each kind first
    gain: Tensor  # of the RMS norm of the sublayer's input


class HyperRule(NamedTuple):
    """The constants of a model's hyper-connections."""

    norm_eps: float
    eps: float  # keeps the weights and Sinkhorn's sums positive
    iterations: int  # of Sinkhorn's normalization


# Sampling and speculation.


class SamplingSettings(NamedTuple):
    """The request table's sampling settings, indexed by entry."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int64; 0 keeps every token
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    seed: Tensor  # int64


class NewRows(NamedTuple):
    """The rows that `lay_out` places. They begin `first` tokens past its committed length."""

    entries: Tensor  # the requests' places in the request table
    ancestors: Tensor | None  # [requests, per_request] for trees, and None for chains
    first: int
    per_request: int


class RequestPages(NamedTuple):
    """What `lay_out` reads of the request table."""

    lengths: Tensor
    running: Tensor
    limits: Tensor
    page_table: Tensor


class VerifiedRows(NamedTuple):
    """The rows of the verify windows. Parents precede their children, and siblings have different tokens."""

    row_starts: Tensor
    tokens: Tensor
    positions: Tensor
    requests: Tensor
    slots: Tensor
    ancestors: Tensor | None
    max_query_len: int


class RequestProgress(NamedTuple):
    """What `accept` uses of the request table. It advances the first three."""

    lengths: Tensor
    last_tokens: Tensor
    running: Tensor
    limits: Tensor
    stops: Tensor  # [stop tokens, entries]


class RowFields(NamedTuple):
    """The fields of a `Batch` that have a value for each row."""

    tokens: Tensor
    positions: Tensor
    requests: Tensor
    slots: Tensor
    prefix_lens: Tensor


# The DSpark drafter's attention.


class HeadRotation(NamedTuple):
    """The constants of a head's RMS norm, and of the RoPE over its two halves that follows."""

    eps: float
    frequencies: Tensor  # [dim / 2], in radians per position
    amplitude: float


class DraftCache(NamedTuple):
    """One drafter layer's keys and values."""

    pages: Tensor  # [pages, 64, 2 * key heads * dim]
    page_table: Tensor


class DraftBlocks(NamedTuple):
    """The requests that each have a draft block, of equally many rows."""

    entries: Tensor  # their places in the request table
    lengths: Tensor  # the position of each block's first row
    max_seq_len: int  # no length exceeds this


class Unions(NamedTuple):
    """The keys that the rows of each row group have selected between them, as `unite` lists them."""

    entries: Tensor  # int32 [groups, capacity]
    lengths: Tensor  # int32 [groups]; -1 for a group that has no union, and -2 for one in a dense chunk
    group_rows: int


class SelectedKeys(NamedTuple):
    """A layer's latent cache, and the slots of it that each row attends to."""

    cache: Tensor
    selection: Tensor  # int32 [rows, k], with -1 in the empty places


class DenseChunk(NamedTuple):
    """The prompt chunk that is attended over all its keys, as `choose_dense_chunk` describes it."""

    extent: Tensor  # int32 [3]: its first row, one past its last row, and the number of keys that the last one sees
    pages: Tensor  # int32 [256]: those of its keys, and then zeros
    masks: Tensor  # int32 [rows, 512]: a bit for each position that a row has selected; zeros in the other rows
