"""Muon (Jordan et al., 2024): each layer steps along its momentum with all singular values set to about one.

It mends a small network in about half of AdamW's steps. `torch.optim.Muon` takes no convolutions, and works in
bfloat16, which many CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_LARGEST_SIDE = 256  # beyond this, a matrix's iterations cost more than the rest of the step


def orthogonalised(matrix: Tensor) -> Tensor:
    """By five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


def _suits(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.shape[1] > 1 and 1 < min(len(weight), weight[0].numel()) <= _LARGEST_SIDE


class Muon(torch.optim.AdamW):
    """Biases, depthwise filters and very large layers are left to AdamW. The same rate suits both."""

    def __init__(self, weights: list[Tensor], lr: Tensor, **options: Any) -> None:
        groups = [{"params": list(filter(_suits, weights))}, {"params": [w for w in weights if not _suits(w)]}]
        super().__init__(groups, lr, **options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        rate = group["lr"]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not (state := self.state[weight]):  # AdamW expects a step count in every state that it loads
                state |= {"step": torch.zeros_like(rate), "momentum": torch.zeros_like(weight)}
            state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            update = orthogonalised(weight.grad.lerp(state["momentum"], _MOMENTUM).flatten(1))
            update = update.reshape(weight.shape) * (0.2 * max(update.shape) ** 0.5)
            weight.addcmul_(update.add_(weight, alpha=group["weight_decay"]), rate, value=-1)
            weight.grad = None
        super().step()
