"""Nodes with weights as real `nn` modules, which optimisers, hooks and torch-pruning understand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from onnx import NodeProto
from torch import Tensor, nn

from ncmi_plugins.onnx_graph.network_operators import conv
from ncmi_plugins.onnx_graph.surgery import attributes


@dataclass
class Slot:
    """Where a tensor came from, so that its new value can go back."""

    node: str  # the node's first output
    index: int
    dtype: torch.dtype
    value: Callable[[], Tensor]


class Conv(nn.Conv2d):
    """With ONNX's padding, which can be uneven or depend on the input's size."""

    window: dict[str, Any]

    def forward(self, x: Tensor) -> Tensor:
        return conv(x, self.weight, self.bias, self.groups, **self.window)


class BatchNorm(nn.BatchNorm2d):
    def _check_input_dim(self, x: Tensor) -> None:
        """ONNX has one operator for every rank."""


def _slot(
    node: NodeProto, index: int, original: Tensor, layer: nn.Module, name: str, undo: Callable[[Tensor], Tensor]
) -> Slot:
    return Slot(node.output[0], index, original.dtype, lambda: undo(getattr(layer, name)))


def build_layer(
    node: NodeProto, constants: dict[str, Tensor], only_user: NodeProto | None
) -> tuple[nn.Module, list[Slot], NodeProto] | None:
    """The module for a node with constant weights, its slots, and the last node that it computes."""
    weights = [constants.get(name) for name in node.input[1:] if name]
    if not weights or node.input[0] in constants or not all(w is not None and w.is_floating_point() for w in weights):
        return None
    weight, *rest = (constants[name] for name in node.input[1:] if name)
    settings = attributes(node)
    layer = nn.Module()
    if node.op_type == "BatchNormalization" and weight.ndim == 1:
        layer = BatchNorm(len(weight), settings.get("epsilon", 1e-5))
        values = dict(zip(("weight", "bias", "running_mean", "running_var"), (weight, *rest), strict=True))
        layer.load_state_dict(values)
        return (
            layer,
            [_slot(node, i + 1, v, layer, name, torch.clone) for i, (name, v) in enumerate(values.items())],
            node,
        )
    plain_gemm = (
        node.op_type == "Gemm"
        and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        and not settings.get("transA")
    )
    turn: Callable[[Tensor], Tensor] = torch.clone
    if node.op_type == "Conv" and weight.ndim == 4:
        groups = settings.pop("group", 1)
        layer = Conv(
            weight.shape[1] * groups,
            len(weight),
            (weight.shape[2], weight.shape[3]),
            groups=groups,
            bias=False,
            device="meta",
        )
        layer.window = settings
    elif (plain_gemm or node.op_type == "MatMul") and weight.ndim == 2:
        turn = torch.clone if settings.get("transB") else torch.t
        layer = nn.Linear(turn(weight).shape[1], len(turn(weight)), bias=False, device="meta")
    else:
        return None
    layer.weight = nn.Parameter(turn(weight).float().contiguous())
    slots = [_slot(node, 1, weight, layer, "weight", turn)]
    channels = len(layer.weight)
    holder = node
    index = 2
    bias = rest[0] if rest else None
    if bias is None and only_user is not None and only_user.op_type == "Add":
        # TensorFlow and CNTK add the bias in a node of its own.
        index = int(only_user.input[0] == node.output[0])
        added = constants.get(only_user.input[index])
        tail = (channels, 1, 1) if node.op_type == "Conv" else (channels,)
        if (
            added is not None
            and added.numel() == channels
            and added.shape[-len(tail) :] == tail
            and added.ndim <= weight.ndim
        ):
            holder = only_user
            bias = added
    if bias is not None:
        if bias.shape[-1:] == () or bias.numel() != channels or (holder is node and bias.shape[-1] != channels):
            return None
        shape = [-1 if side > 1 else 1 for side in bias.shape]
        layer.bias = nn.Parameter(bias.float().flatten().clone())
        slots.append(_slot(holder, index, bias, layer, "bias", lambda value: value.reshape(shape)))
    return layer, slots, holder
