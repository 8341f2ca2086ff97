"""Helping a pruned network back on its feet: a least-squares refit, and batch norm lent for the retraining."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ncmi_audit.toolkit import track
from ncmi_plugins.onnx_graph.network_operators import padded, window_padding
from ncmi_plugins.stages.channels import Channels

_BATCH, _ROWS_PER_BATCH, _RIDGE = 16, 2048, 0.01


class _Reached(Exception):
    pass


def _at(module: nn.Module, layer: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A layer's input and output, without running what follows it."""
    seen = []

    def stop(_: nn.Module, given: tuple[Tensor], output: Tensor) -> None:
        seen.append((given[0], output))
        raise _Reached

    with layer.register_forward_hook(stop), suppress(_Reached):
        module(inputs)
    return seen[0]


def _as_rows(layer: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """What the layer multiplies its weights with, and what it should give: a row for each place in each image."""
    if isinstance(layer, nn.Linear):
        return x.flatten(0, -2), y.flatten(0, -2)
    kernel = layer.weight.shape[2:]
    window = layer.window
    x = padded(x, window_padding(x, kernel, window))
    patches = functional.unfold(x, kernel, window.get("dilations", 1), 0, window.get("strides", 1))
    return patches.transpose(1, 2).flatten(0, 1), y.movedim(1, -1).flatten(0, 2)


@torch.no_grad()
def refit(pruned: Channels, whole: Channels, inputs: Tensor) -> None:
    """Layer by layer, find the weights with which the remaining channels best give the original's outputs."""
    generator = torch.Generator().manual_seed(0)
    changed = False
    for name, layer in track(pruned.layers.items(), "Refitting", len(pruned.layers)):
        changed = changed or layer.weight.shape[1] != whole.layers[name].weight.shape[1]
        if not changed or getattr(layer, "groups", 1) > 1:
            continue
        biased = layer.bias is not None
        gram = torch.zeros(())
        pull = torch.zeros(())
        weights = torch.cat([layer.weight.flatten(1), *([layer.bias[:, None]] if biased else [])], 1)
        for part in inputs.split(_BATCH):
            x, y = _as_rows(layer, _at(pruned.module, layer, part)[0], _at(whole.module, whole.layers[name], part)[1])
            rows = torch.randperm(len(x), generator=generator)[:_ROWS_PER_BATCH]
            x = functional.pad(x[rows], (0, int(biased)), value=1.0)
            gram = gram + x.T @ x
            pull = pull + x.T @ (y[rows][:, pruned.kept[name]] - x @ weights.T)
        # The ridge holds the weights to what they were, wherever the images say too little.
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-8)
        weights += torch.linalg.solve(gram, pull).T
        layer.weight.copy_(weights[:, : layer.weight[0].numel()].reshape(layer.weight.shape))
        if biased:
            layer.bias.copy_(weights[:, -1])


@contextmanager
def batch_norm_lent(channels: Channels, inputs: Tensor) -> Iterator[None]:
    """With batch norm folded away a network takes only tiny steps, too small to mend it.

    So each convolution gets one that changes nothing at first, and that is folded in again afterwards.
    """
    moments: dict[Any, list[Tensor]] = {}

    def watch(layer: nn.Module, _: Any, output: Tensor) -> None:
        if output.shape[2:].numel() > 1:  # a squeeze-and-excite gate never had one
            moments.setdefault(layer, []).append(torch.stack([output.mean((0, 2, 3)), output.square().mean((0, 2, 3))]))

    convolutions = [m for m in channels.layers.values() if isinstance(m, nn.Conv2d) and m.bias is not None]
    hooks = [layer.register_forward_hook(watch) for layer in convolutions]
    with torch.no_grad():
        for part in inputs.split(_BATCH):
            channels.module(part)
        for layer, seen in moments.items():
            mean, square = torch.stack(seen).mean(0)
            length = layer.weight.flatten(1).norm(dim=1).clamp(min=1e-6)
            norm = nn.BatchNorm2d(len(mean))
            variance = (square - mean**2).clamp(min=0) / length**2
            state = {"running_mean": (mean - layer.bias) / length, "running_var": variance}
            norm.load_state_dict(state | {"weight": length * (variance + norm.eps).sqrt(), "bias": mean})
            layer.weight /= length.view(-1, 1, 1, 1)  # filters of one length learn at one pace
            layer.bias.zero_()
            layer.norm = norm.eval()
    for hook in hooks:
        hook.remove()
    hooks = [layer.register_forward_hook(lambda own, _, output: own.norm(output)) for layer in moments]
    yield
    with torch.no_grad():
        for layer, hook in zip(moments, hooks, strict=True):
            layer.weight, layer.bias = nn.utils.fuse_conv_bn_weights(
                layer.weight,
                layer.bias,
                layer.norm.running_mean,
                layer.norm.running_var,
                layer.norm.eps,
                layer.norm.weight,
                layer.norm.bias,
            )
            del layer.norm
            hook.remove()
