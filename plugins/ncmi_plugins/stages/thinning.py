"""Removing the channels and residual blocks that matter least for what they cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch_pruning as tp
from onnx import ModelProto
from torch import Tensor

from ncmi_audit.errors import Unsupported
from ncmi_plugins.stages.blocks import Block, drop_blocks, find_blocks
from ncmi_plugins.stages.channels import Channels, removable, with_flatten
from ncmi_plugins.stages.float_graph import FloatGraph
from ncmi_plugins.stages.layerwise import regressions, set_matrix
from ncmi_plugins.stages.sensitivity import BATCH, fisher_probe, ranking_images

Cost = Literal["MACs", "size", "latency"]
_MACS_PER_WEIGHT_READ = 8  # for one image, fetching a weight from memory takes about as long
_LARGEST_ROUND = 0.12  # of the cost; by then the scores are stale
_SMALLEST_ROUNDS: dict[Cost, float] = {"MACs": 0.0, "size": 0.005, "latency": 0.04}
_REFIT_MACS = 1e12


@dataclass
class Aim:
    cost: Cost
    most: float
    measure: Callable[[], float]


def narrower(width: int) -> int | None:
    """The next width down. Vector kernels want round numbers, and narrow layers want small steps."""
    step = 4 if width <= 16 else 8 if width <= 64 else 16 if width <= 1024 else 64
    return (width - 1) // step * step or None


class Pruner:
    """A dropped block is only silenced in the module, and is cut out of the graph that is written."""

    def __init__(self, source: FloatGraph, importance: str) -> None:
        self._source = source
        self._importance = importance
        self._inputs = source.inputs.to(source.device)
        source.in_torch()
        example = self._inputs[:4]
        self._runner = source.runner_of(with_flatten(source.runner, source.inputs[:4]))
        self._names = removable(self._runner, example)
        self.channels = Channels(self._runner, example)
        self._whole = Channels(self._runner, example)
        layers = self.channels.layers.keys()
        self._blocks = [block for block in find_blocks(self._runner.model) if block.tensors & layers]
        self.dropped: list[Block] = []
        self.first_macs = self.total("MACs")

    def _cost(self, cost: Cost, layer: Any) -> float:
        places = self.channels.places[layer]
        each = {"MACs": places, "size": 1, "latency": places + _MACS_PER_WEIGHT_READ}[cost]
        return layer.weight.numel() * each if places else 0

    def total(self, cost: Cost) -> float:
        """For size, this counts weights."""
        return sum(self._cost(cost, layer) for layer in self.channels.layers.values())

    def _layers_in(self, block: Block) -> list[Any]:
        return [layer for name, layer in self.channels.layers.items() if name in block.tensors]

    def _taylor(self) -> tuple[dict[str, Tensor], dict[Block, float]]:
        """The KL without each channel and each block, to second order."""
        channels = self.channels
        module = channels.module
        groups = {name: channels.group(name) for name in self._names}
        totals = dict.fromkeys(groups, torch.zeros(()))
        gates = {block: torch.ones((), device=self._inputs.device, requires_grad=True) for block in self._blocks}
        block_totals = dict.fromkeys(gates, 0.0)
        module.taps |= {block.branch: gate.mul for block, gate in gates.items()}
        generator = torch.Generator().manual_seed(0)
        for inputs in self._inputs[: ranking_images(int(self.first_macs))].split(BATCH):
            with torch.enable_grad():
                fisher_probe(self._source.to_logits(module(inputs)), generator).backward()
            totals = {name: totals[name] + channels.gate_gradient(group) ** 2 for name, group in groups.items()}
            for block, gate in gates.items():
                block_totals[block] += 0.0 if gate.grad is None else float(gate.grad) ** 2
                gate.grad = None
            module.zero_grad(set_to_none=False)
        for block in gates:
            del module.taps[block.branch]
        return totals, block_totals

    def _magnitude(self, cost: Callable[[Any], float]) -> dict[str, Tensor]:
        """The classic way: every group is thinned alike, and loses its smallest filters."""
        importance = tp.importance.GroupMagnitudeImportance(p=2)
        scores = {}
        for name in self._names:
            whole = self.channels.first_widths[name]
            ranks = importance(self.channels.group(name)).argsort().argsort().cpu()
            scores[name] = (whole - len(ranks) + ranks) / whole * self.channels.cost_per_channel(name, cost)
        return scores

    def _drop(self, block: Block) -> None:
        self.dropped.append(block)
        self.channels.module.taps[block.branch] = lambda branch: 0 * branch
        self.channels.places |= dict.fromkeys(self._layers_in(block), 0)
        self._blocks = [other for other in self._blocks if other.branch not in block.tensors]
        self._names = [name for name in self._names if name not in block.tensors]

    def _round(self, kind: Cost, kept: float) -> bool:
        """Returns False if nothing is left to remove."""
        channels = self.channels
        cost = partial(self._cost, kind)
        before = self.total(kind)
        scores, harms = self._taylor() if self._importance == "taylor" else (self._magnitude(cost), {})
        prices = {name: channels.cost_per_channel(name, cost) for name in scores}
        while self.total(kind) > kept * before:
            offers: list[tuple[float, Block | tuple[str, list[int]]]] = [
                (harms[block] / sum(map(cost, self._layers_in(block))), block) for block in self._blocks if harms
            ]
            for name in self._names:
                score = scores[name]
                if (width := narrower(len(score))) and width >= channels.first_widths[name] // 8:
                    least = score.topk(len(score) - width, largest=False)
                    offers.append((float(least.values.mean()) / prices[name], (name, least.indices.tolist())))
            if not offers:
                return self.total(kind) < before
            _, best = min(offers, key=lambda offer: offer[0])
            if isinstance(best, Block):
                self._drop(best)
                continue
            name, gone = best
            channels.remove(name, gone)
            scores[name] = scores[name][[index for index in range(len(scores[name])) if index not in gone]]
        return True

    def thin(self, aim: Aim) -> None:
        first = self.total(aim.cost)
        while aim.most < math.inf and (excess := aim.measure() / aim.most) > 1:
            share = min(max(1 - 1 / excess, _SMALLEST_ROUNDS[aim.cost]), _LARGEST_ROUND)
            if not self._round(aim.cost, 1 - share):
                raise Unsupported(
                    f"with every removable channel and block gone, {self.total(aim.cost) / first:.0%} of its "
                    f"{aim.cost} remain{'s' * (aim.cost != 'MACs')}. The rest is in narrow layers, or tied by "
                    "reshapes, shuffles, grouped convolutions or normalisation across channels",
                    "Ask for a larger share, or use int8.",
                )

    @torch.no_grad()
    def refit(self) -> None:
        """Layer by layer, find the weights with which the remaining channels best give the original's outputs."""
        inputs = self._inputs[: max(32, int(_REFIT_MACS / self.first_macs))]
        for _, layer, regression in regressions(self.channels.module, self._whole.module, inputs, self.channels.kept):
            set_matrix(layer, regression.solution())

    def graph(self) -> ModelProto:
        graph = self.channels.module.written_into(self._runner.model)
        drop_blocks(graph, self.dropped)
        return graph
