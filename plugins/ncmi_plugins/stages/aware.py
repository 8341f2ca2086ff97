"""Quantisation-aware training: the float graph in torch, rounding as a plan would, with straight-through gradients."""

from collections.abc import Callable
from functools import partial

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.executor import executor_for
from ncmi_plugins.onnx_graph.operators import straight_through
from ncmi_plugins.stages.float_graph import FloatGraph
from ncmi_plugins.stages.qdq import Plan, Quantiser, levels_of


class RoundedWeights(nn.Module):
    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, weight: Tensor) -> Tensor:
        scale = (weight.detach().abs().amax(list(range(1, weight.ndim)), keepdim=True) / self.levels).clamp(min=1e-30)
        return straight_through(weight, (weight / scale).round() * scale)


def train_aware(
    source: FloatGraph, quantiser: Quantiser, plan: Plan, fit: Callable[[nn.Module, nn.Linear | None], object]
) -> ModelProto:
    """The float graph, with weights that suit the plan and the quantiser's ranges."""
    module = executor_for(source.runner, source.inputs[:4], torch.device("cpu"))
    ranges = quantiser.statistics.ranges
    target = quantiser.target
    users = surgery.consumers(source.graph.graph)
    for node in quantiser.integer_nodes(plan):
        gives_floats = target.signed or node.op_type in ("Gemm", "MatMul")
        for name in (*node.input, *(() if gives_floats else node.output)):
            fused = [user.op_type for user in users[name]] in (["Relu"], ["Clip"])  # rounded once, after that
            if name in ranges and not fused:
                module.taps[name] = partial(target.rounded, ranges[name])
    rounded = []
    for name, mode in plan.items():
        if mode != "float" and (layer := module.layer_at.get(quantiser.layers[name].node.output[0])) is not None:
            rounded.append(
                parametrize.register_parametrization(layer, "weight", RoundedWeights(levels_of(mode, target)))
            )
    fit(module, module.head)
    for layer in rounded:
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    return module.written_into(source.graph)
