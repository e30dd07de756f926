import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.ops.embed import EVERY_PART, embed
from tests.tensors import BF16, both_backends, ints

pytestmark = [pytest.mark.usefixtures("on_device"), both_backends]


@pytest.mark.parametrize("width", [48, 1536])
def test_each_token_comes_from_the_part_that_holds_it(backend, width):
    weight = torch.randn(30, width, dtype=BF16)
    tokens = ints([[0, 1], [9, 1], [10, 1], [29, 1], [9, 1]])[:, 0]
    shares = [embed.pick(backend)(part, tokens, number) for number, part in enumerate(weight.split(10))]
    assert torch.equal(sum(shares), F.embedding(tokens, weight))


def test_one_part_can_stand_for_all(backend):
    weight = torch.randn(10, 48)
    assert torch.equal(embed.pick(backend)(weight, ints([3, 13, 29]), EVERY_PART), weight[[3, 3, 9]])
