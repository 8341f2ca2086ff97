"""Activation ranges and channel means, gathered a few images at a time, so that memory does not grow with them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.runtime import Runner

_BINS = 2048
Range = tuple[float, float]


@dataclass
class Statistics:
    ranges: dict[str, Range]
    means: dict[str, np.ndarray]  # by channel, for tensors of rank 2 and 4


def extremes(runner: Runner, names: Iterable[str], inputs: Tensor) -> Statistics:
    """Of the float tensors among `names`."""
    ranges: dict[str, Range] = {}
    sums: dict[str, np.ndarray] = {}
    rows: dict[str, int] = {}
    for values in runner.observe(names, inputs):
        for name, value in values.items():
            if value.dtype != np.float32 or not value.size:
                continue
            low, high = ranges.get(name, (0.0, 0.0))
            ranges[name] = min(low, float(value.min())), max(high, float(value.max()))
            if value.ndim in (2, 4):
                sums[name] = sums.get(name, 0) + value.reshape(*value.shape[:2], -1).mean(2).sum(0, dtype=np.float64)
                rows[name] = rows.get(name, 0) + len(value)
    return Statistics(ranges, {name: total / rows[name] for name, total in sums.items()})


def _useful_range(name: str, users: list[NodeProto]) -> Range:
    """Values past which the next activation is flat need no levels of their own."""
    gates = [node for node in users if node.op_type in ("Sigmoid", "HardSigmoid")]
    if [node.op_type for node in users] == ["HardSwish"]:
        return -3.0, np.inf
    if len(gates) != 1:
        return -np.inf, np.inf
    settings = surgery.attributes(gates[0])
    alpha = settings.get("alpha", 0.2)
    beta = settings.get("beta", 0.5)
    low, high = (-8.0, 8.0) if gates[0].op_type == "Sigmoid" else (-beta / alpha, (1 - beta) / alpha)
    if len(users) == 1:
        return low, high
    swish = all(
        node is gates[0] or (node.op_type == "Mul" and set(node.input) == {name, gates[0].output[0]}) for node in users
    )
    return (low if swish else -np.inf), np.inf


def _least_error(counts: np.ndarray, low: float, high: float) -> Range:
    """Minimises rounding plus clipping error. Clipping counts tenfold: large activations carry the signal."""
    centres = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS
    shares = np.geomspace(0.1, 1, 40)[:, None]
    below = ((low * shares - centres).clip(min=0) ** 2 * counts).sum(1)
    above = ((centres - high * shares).clip(min=0) ** 2 * counts).sum(1)
    rounding = ((high * shares.T - low * shares) / 255) ** 2 / 12 * counts.sum()
    lower, upper = np.unravel_index((rounding + 10 * (below[:, None] + above)).argmin(), rounding.shape)
    return low * shares[lower, 0], high * shares[upper, 0]


def calibrate(runner: Runner, names: list[str], inputs: Tensor) -> Statistics:
    statistics = extremes(runner, names, inputs)
    users = surgery.consumers(runner.model.graph)
    spans = {}
    for name, (low, high) in statistics.ranges.items():
        floor, ceiling = _useful_range(name, users[name])
        if np.isfinite(span := (min(0.0, max(low, floor)), max(1e-6, min(high, ceiling)))).all():
            spans[name] = span
    counts = {name: np.zeros(_BINS) for name in spans}
    for values in runner.observe(spans, inputs):
        for name, value in values.items():
            counts[name] += torch.from_numpy(value).clamp(*spans[name]).histc(_BINS, *spans[name]).numpy()
    return Statistics({name: _least_error(counts[name], *span) for name, span in spans.items()}, statistics.means)
