"""What a change to each layer would do to the outputs, for all layers from one backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ncmi_audit.toolkit import track
from ncmi_plugins.onnx_graph.executor import GraphModule

BATCH = 8
_TEMPERATURE = 2.0  # a model is so sure of its training images that its own probabilities show little


def ranking_images(macs: int) -> int:
    """A ranking needs fewer images than a verdict."""
    return max(32, int(3e10 / macs))


def fisher_probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random sum whose change, squared, is on average the KL between the softened outputs, times T²."""
    scores = (logits / _TEMPERATURE).log_softmax(1).clamp(min=-1e4)
    signs = torch.randint(2, scores.shape, generator=generator).to(scores) * 2 - 1
    return _TEMPERATURE * (signs * (scores.detach().exp() / 2).sqrt() * scores).sum()


def harms(
    module: GraphModule,
    to_logits: Callable[[Tensor], Tensor],
    inputs: Tensor,
    changed: Mapping[str, Callable[[Tensor], Tensor]],
) -> dict[str, float]:
    """The KL, to second order, if a layer alone were replaced by the function that is given for it."""
    layers = {name: module.weighted[name] for name in changed}
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def watch(layer: nn.Module, given: Any, output: Tensor) -> None:
        calls[layer] = given[0].detach(), output

    totals = dict.fromkeys(layers, 0.0)
    generator = torch.Generator().manual_seed(0)
    for part in track(inputs.split(module.batch or BATCH), "Measuring each layer's sensitivity"):
        hooks = [layer.register_forward_hook(watch) for layer in layers.values()]
        with torch.enable_grad():
            probe = fisher_probe(to_logits(module(part)), generator)
        for hook in hooks:
            hook.remove()
        slopes = torch.autograd.grad(probe, [calls[layer][1] for layer in layers.values()], materialize_grads=True)
        for (name, layer), slope in zip(layers.items(), slopes, strict=True):
            x, y = calls.pop(layer)
            with torch.no_grad():
                effect = slope * (changed[name](x) - y)
            # Channels round independently, and squaring each apart leaves out terms that are only noise.
            effect = effect.movedim(-1, 1) if isinstance(layer, nn.Linear) else effect
            totals[name] += float(effect.reshape(*effect.shape[:2], -1).sum(2).square().sum()) / len(inputs)
    return totals
