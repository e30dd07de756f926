"""Muon for the hidden matrices, AdamW for the rest."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from demo_training.recipe import Schedule

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients for Muon.
ADAM_UPDATE_RMS = 0.2

# Multiples of the learning rate. Embeddings start at unit scale; gates saturate if they move fast.
ADAM_RATES = {"embed_tokens": 10.0, "lm_head": 1.0, "norm": 1.0, "gate.weight": 0.3, "weights_proj": 0.3}
ADAM_RATES |= {"markov_w1": 10.0, "markov_w2": 1.0, "confidence_head": 0.3}


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a stack towards one."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()


class StackedMuon:
    """Muon on all matrices of one shape at once.

    torch.optim.Muon rejects stacked experts, and its kernel launches per matrix would take longer than the step.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.rows, self.columns = parameters[0].shape[-2:]
        self.sizes = [parameter.numel() for parameter in parameters]
        self.momentum = parameters[0].new_zeros(sum(self.sizes))

    @torch.no_grad()
    def step(self, rate: float, weight_decay: float) -> None:
        gradient = torch.cat([p.grad.flatten() for p in self.parameters if p.grad is not None])
        self.momentum.lerp_(gradient, 1 - MOMENTUM)
        nesterov = gradient.lerp_(self.momentum, MOMENTUM).view(-1, self.rows, self.columns)
        updates = orthogonalize(nesterov).flatten().split(self.sizes)
        # Sized like an AdamW update, so that one learning rate serves both.
        scale = ADAM_UPDATE_RMS * max(self.rows, self.columns) ** 0.5
        flat = [parameter.view(-1) for parameter in self.parameters]
        torch._foreach_mul_(flat, 1 - rate * weight_decay)
        torch._foreach_add_(flat, updates, alpha=-rate * scale)


class Optimizer:
    def __init__(self, model: nn.Module, recipe: Schedule) -> None:
        self.recipe = recipe
        self.parameters = list(model.parameters())
        by_rate: dict[float, list[Tensor]] = defaultdict(list)
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            multiple = next((multiple for part, multiple in ADAM_RATES.items() if part in name), None)
            group = by_shape[parameter.shape[-2:]] if multiple is None else by_rate[multiple]
            group.append(parameter)
        self.muons = [StackedMuon(parameters) for parameters in by_shape.values()]
        groups = [{"params": parameters, "multiple": multiple} for multiple, parameters in by_rate.items()]
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-10, weight_decay=0.0, fused=True)

    def step(self, rate: float) -> None:
        """Apply the gradients and clear them."""
        nn.utils.clip_grad_norm_(self.parameters, self.recipe.max_gradient_norm)
        for group in self.adam.param_groups:
            group["lr"] = rate * group["multiple"]
        self.adam.step()
        for muon in self.muons:
            muon.step(rate, self.recipe.weight_decay)
        for parameter in self.parameters:
            parameter.grad = None
