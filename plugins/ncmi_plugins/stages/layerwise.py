"""Fitting a changed network to its original, layer by layer.

Both run once, in step, and all images wait at each layer with their activations. So the cost is linear in the depth.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ncmi_audit.toolkit import track
from ncmi_plugins.onnx_graph.executor import GraphModule
from ncmi_plugins.onnx_graph.network_operators import padded, window_padding

_BATCH = 16
_BAND = 256  # rows of a Gram matrix
_WAITING_VALUES = 2**27  # in the largest input of a layer, over all images
_FEWEST_ROWS, _ROWS_PER_WEIGHT = 16_384, 4
_RIDGE, _RIDGE_FOR_FEW_ROWS = 0.005, 0.2


def _patches(layer: Any, x: Tensor) -> Tensor:
    """A view of what the layer multiplies its weights with: images × rows × columns × the shape of a filter."""
    if isinstance(layer, nn.Linear):
        return x.reshape(len(x), -1, 1, x.shape[-1])
    kernel = layer.weight.shape[2:]
    x = padded(x, window_padding(x, kernel, layer.window))
    dilations = layer.window.get("dilations", (1, 1))
    for axis, size, stride, dilation in zip(
        (2, 3), kernel, layer.window.get("strides", (1, 1)), dilations, strict=True
    ):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, 3)


def _rows(layer: Any, x: Tensor, most: int, seed: int) -> Tensor:
    """Patches at seeded places, each ending in a 1 if there is a bias."""
    patches = _patches(layer, x)
    places = torch.randperm(patches.shape[:3].numel(), generator=torch.Generator().manual_seed(seed))[:most]
    rows = patches[torch.unravel_index(places.to(x.device), patches.shape[:3])].flatten(1)
    return functional.pad(rows, (0, int(layer.bias is not None)), value=1.0)


def matrix_of(layer: Any) -> Tensor:
    """A row for each output channel, with any bias as the last column."""
    return torch.cat([layer.weight.flatten(1), *([] if layer.bias is None else [layer.bias[:, None]])], 1)


def set_matrix(layer: Any, matrix: Tensor) -> None:
    layer.weight.copy_(matrix[:, : layer.weight[0].numel()].reshape(layer.weight.shape))
    if layer.bias is not None:
        layer.bias.copy_(matrix[:, -1])


@dataclass
class Regression:
    """The least-squares problem of giving the original layer's outputs from the changed network's inputs."""

    gram: Tensor  # with a ridge, which holds the weights to what they were wherever the images say too little
    pull: Tensor
    start: Tensor
    columns: int  # of weights, before any bias

    @cached_property
    def order(self) -> Tensor:
        """Of the columns: any bias, and then the inputs from the quietest to the loudest."""
        inputs = self.gram.diagonal()[: self.columns].argsort()
        return torch.cat([torch.arange(self.columns, len(self.gram), device=inputs.device), inputs])

    @cached_property
    def factor(self) -> Tensor:
        """Cholesky's, with the columns in `order`."""
        return torch.linalg.cholesky(self.gram[self.order][:, self.order])

    def solution(self) -> Tensor:
        return self.start + torch.cholesky_solve(self.pull[self.order], self.factor)[self.order.argsort()].T


def _add_lower_half(gram: Tensor, rows: Tensor) -> None:
    """rowsᵀ·rows is symmetric, and is most of the work."""
    for start in range(0, len(gram), _BAND):
        stop = start + _BAND
        gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])


def _regression(layer: Any, original: Any, pairs: list[tuple[Tensor, Tensor]], kept: list[int] | None) -> Regression:
    start = matrix_of(layer)
    wanted = matrix_of(original)[slice(None) if kept is None else kept]
    gram = start.new_zeros(start.shape[1], start.shape[1])
    pull = torch.zeros_like(start.T)
    most = max(_FEWEST_ROWS, _ROWS_PER_WEIGHT * len(gram)) // len(pairs)
    count = 0
    for seed, (x, original_x) in enumerate(pairs):
        rows = _rows(layer, x, most, seed)
        count += len(rows)
        _add_lower_half(gram, rows)
        if layer is not original:
            pull.addmm_(rows.T, _rows(original, original_x, most, seed) @ wanted.T - rows @ start.T)
    gram = gram.tril() + gram.tril(-1).T
    ridge = _RIDGE + _RIDGE_FOR_FEW_ROWS * len(gram) / count
    gram.diagonal().add_(ridge * gram.diagonal()[: layer.weight[0].numel()].mean() + 1e-8)
    return Regression(gram, pull, start, layer.weight[0].numel())


@torch.no_grad()
def regressions(
    changed: GraphModule, original: GraphModule, inputs: Tensor, kept: dict[str, list[int]] | None = None
) -> Iterator[tuple[str, Any, Regression]]:
    """For each layer that is not grouped. What the caller does to one shows in the inputs of the next.

    `kept` gives the original's output channels that a layer still has. The two may be one network.
    """
    largest = max(x.numel() for _, x in original.walk(inputs[:1])) // (original.batch or 1)
    parts = inputs[: max(_BATCH, _WAITING_VALUES // largest)].split(original.batch or _BATCH)
    walks = [changed.walk(part) for part in parts]
    original_walks = walks if changed is original else [original.walk(part) for part in parts]
    for name, layer in track(changed.weighted.items(), "Fitting each layer", len(changed.weighted)):
        own = [next(walk)[1] for walk in walks]
        theirs = own if changed is original else [next(walk)[1] for walk in original_walks]
        if getattr(layer, "groups", 1) == 1:
            pairs = list(zip(own, theirs, strict=True))
            yield name, layer, _regression(layer, original.weighted[name], pairs, kept[name] if kept else None)
