"""Batch norm, lent to a network for its retraining."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ncmi_plugins.onnx_graph.executor import GraphModule

_BATCH = 16


@contextmanager
def batch_norm_lent(module: GraphModule, inputs: Tensor) -> Iterator[None]:
    """With batch norm folded away a network takes only tiny steps, too small to mend it.

    So each convolution gets one that changes nothing at first, and that is folded in again afterwards.
    """
    moments: dict[Any, list[Tensor]] = {}

    def watch(layer: nn.Module, _: Any, output: Tensor) -> None:
        if output.shape[2:].numel() > 1:  # a squeeze-and-excite gate never had one
            moments.setdefault(layer, []).append(torch.stack([output.mean((0, 2, 3)), output.square().mean((0, 2, 3))]))

    convolutions = [m for m in module.weighted.values() if isinstance(m, nn.Conv2d) and m.bias is not None]
    hooks = [layer.register_forward_hook(watch) for layer in convolutions]
    with torch.no_grad():
        for part in inputs.split(_BATCH):
            module(part)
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
