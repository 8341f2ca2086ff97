"""Activation ranges and channel means, gathered a few images at a time, so that memory does not grow with them."""

from dataclasses import dataclass

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.runtime import Runner

_BINS = 8192
Range = tuple[float, float]


@dataclass
class Statistics:
    ranges: dict[str, Range]
    means: dict[str, np.ndarray]  # by channel, for tensors of rank 2 and 4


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


class Histogram:
    """Of one tensor's values, held within `useful`. Its bins merge as larger values come, so one pass is enough."""

    def __init__(self, useful: Range) -> None:
        self._useful = useful
        self._reach = 2.0**-20  # on either side of zero
        self._counts = np.zeros(_BINS)
        self.span = (0.0, 1e-6)

    def add(self, values: Tensor) -> None:
        extremes = np.clip([float(each) for each in values.aminmax()], *self._useful)
        self.span = float(np.min([*self.span, *extremes])), float(np.max([*self.span, *extremes]))
        if not np.isfinite(self.span).all():
            return
        while self._reach < np.abs(self.span).max():
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
            self._reach *= 2
        places = values.flatten().clamp(*self.span).mul_(_BINS / 2 / self._reach).add_(_BINS / 2)
        self._counts += places.clamp_(max=_BINS - 1).int().bincount(minlength=_BINS).numpy()  # twice as quick as histc

    def best_range(self) -> Range:
        """Minimises rounding plus clipping error. Clipping counts tenfold: large activations carry the signal."""
        low, high = self.span
        filled = np.flatnonzero(self._counts)
        counts = self._counts[filled]
        centres = (self._reach * (2 * (filled + 0.5) / _BINS - 1)).clip(low, high)
        shares = np.geomspace(0.1, 1, 40)[:, None]
        below = ((low * shares - centres).clip(min=0) ** 2 * counts).sum(1)
        above = ((centres - high * shares).clip(min=0) ** 2 * counts).sum(1)
        rounding = ((high * shares.T - low * shares) / 255) ** 2 / 12 * counts.sum()
        lower, upper = np.unravel_index((rounding + 10 * (below[:, None] + above)).argmin(), rounding.shape)
        return low * shares[lower, 0], high * shares[upper, 0]


def calibrate(runner: Runner, names: list[str], inputs: Tensor) -> Statistics:
    """Of the float tensors among `names`."""
    users = surgery.consumers(runner.model.graph)
    histograms: dict[str, Histogram] = {}
    sums: dict[str, np.ndarray] = {}
    rows: dict[str, int] = {}
    for values in runner.observe(names, inputs):
        for name, value in values.items():
            if value.dtype != np.float32 or not value.size:
                continue
            if name not in histograms:
                histograms[name] = Histogram(_useful_range(name, users[name]))
            histograms[name].add(torch.from_numpy(value))
            if value.ndim in (2, 4):
                sums[name] = sums.get(name, 0) + value.reshape(*value.shape[:2], -1).mean(2).sum(0, dtype=np.float64)
                rows[name] = rows.get(name, 0) + len(value)
    ranges = {name: each.best_range() for name, each in histograms.items() if np.isfinite(each.span).all()}
    return Statistics(ranges, {name: total / rows[name] for name, total in sums.items()})
