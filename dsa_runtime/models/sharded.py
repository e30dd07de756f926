"""Joins the ranks' shares of a model with collectives. The layers themselves know nothing of them."""

from collections.abc import Callable

from torch import Tensor, nn

from dsa_runtime.models.block import Block
from dsa_runtime.models.decoder import Decoder
from dsa_runtime.models.dspark import Layer as DraftLayer
from dsa_runtime.models.mlp import Moe
from dsa_runtime.models.parts import Variant
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.parallel.groups import Groups


class _Embedding(nn.Module):
    def __init__(self, share: nn.Module, rows: int, group: Group) -> None:
        super().__init__()
        self.share, self.rows, self.group = share, rows, group

    def forward(self, tokens: Tensor) -> Tensor:
        return self.group.pick(self.share(tokens % self.rows), tokens // self.rows)


def _after(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda module, arguments, output: function(output))


def _connect_block(block: Block, groups: Groups, interleaved: bool, variant: Variant) -> None:
    """The experts are shared among all ranks. Where context ranks hold different rows, those come together there."""
    if (context := groups.context) is not None and isinstance(block.mlp, Moe):
        if interleaved:  # the operand is left behind: making it again is cheaper than another exchange
            block.mlp.register_forward_pre_hook(lambda module, arguments: (context.gather(arguments[0]),))
        _after(block.mlp, context.sum_scatter if interleaved else context.sum)
    if (tensor := groups.tensor) is not None:
        for module in (block.attention.out, block.mlp):
            _after(module, (lambda x: tensor.ordered_sum(x, variant.tuned)) if variant.invariant else tensor.sum)


def connect(model: Decoder, groups: Groups, vocab: int, variant: Variant) -> None:
    for block in model.blocks:
        assert isinstance(block, Block)
        _connect_block(block, groups, interleaved=True, variant=variant)
    if model.mtp is not None:  # it runs few rows, so every context rank runs them all
        _connect_block(model.mtp.block, groups, interleaved=False, variant=variant.for_drafter())
    if (tensor := groups.tensor) is None:
        return

    def whole_logits(share: Tensor) -> Tensor:
        by_rank = tensor.gather(share).unflatten(0, (tensor.size, -1))
        return by_rank.transpose(0, 1).flatten(1)[:, :vocab].contiguous()

    _after(model.head, whole_logits)
    model.embedding = _Embedding(model.embedding, len(model.head.weight), tensor)
    if model.mtp is not None:
        model.mtp.embedding = model.embedding
    if model.dspark is not None:
        model.dspark.embedding = model.embedding
        for layer in model.dspark.layers:
            assert isinstance(layer, DraftLayer)
            _after(layer.out, tensor.sum)
            _after(layer.mlp, tensor.sum)
