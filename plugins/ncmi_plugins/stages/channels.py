"""A graph's channels as groups that can only be removed together, found by torch-pruning."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch_pruning as tp
from onnx import ModelProto, NodeProto
from torch import Tensor, nn

from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.executor import GraphModule
from ncmi_plugins.onnx_graph.runtime import Runner

_ELEMENTWISE = {"Add", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu", "HardSwish", "Clip", "Identity"}


def with_flatten(runner: Runner, example: Tensor) -> ModelProto:
    """A Reshape to N×C names C, which pruning changes. Flatten does the same without it."""
    model, live = surgery.copy(runner.model), surgery.data_dependent(runner.model.graph)
    nodes = [
        n
        for n in model.graph.node
        if n.op_type == "Reshape" and surgery.constant(model.graph, n.input[1]) is not None and n.input[0] in live
    ]
    if nodes:
        seen = next(runner.observe([name for node in nodes for name in (node.input[0], node.output[0])], example[:1]))
        for node in nodes:
            before = seen[node.input[0]]
            after = seen[node.output[0]]
            if after.ndim == 2 and len(after) == len(before):
                node.op_type = "Flatten"
                del node.input[1:], node.attribute[:]
    surgery.tidy(model)
    return model


def _only_feeds_layers(name: str, users: dict[str, list[NodeProto]]) -> bool:
    """With nothing but an activation on the way."""
    return bool(users[name]) and all(
        (node.op_type in ("MatMul", "Gemm") and node.input[0] == name)
        or (node.op_type in _ELEMENTWISE and _only_feeds_layers(node.output[0], users))
        for node in users[name]
    )


class Channels:
    """A group is named by the output tensor of its first layer."""

    def __init__(self, runner: Runner, example: Tensor) -> None:
        self.module = module = GraphModule(runner.model, runner.scores, runner.batch).to(example.device)
        self.example = example[:2]
        self.layers = module.weighted
        self._runner = runner
        self.kept = {name: list(range(len(layer.weight))) for name, layer in self.layers.items()}  # output channels
        self.first_widths = {name: len(kept) for name, kept in self.kept.items()}
        self.places: dict[Any, int] = {}  # how often in an image each layer's weights are applied

        def count(layer: Any, _: Any, output: Tensor) -> None:
            self.places[layer] = output.numel() // len(layer.weight) // (runner.batch or len(self.example))

        hooks = [layer.register_forward_hook(count) for layer in self.layers.values()]
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            self._graph = tp.DependencyGraph().build_dependency(module, example_inputs=self.example, verbose=False)
        for hook in hooks:
            hook.remove()

    def names(self) -> list[str]:
        """Every group but the one that holds the class scores. Of a transformer's, only those within its MLPs."""
        graph = self._runner.model.graph
        made_by = surgery.producers(graph)
        users = surgery.consumers(graph)
        names = []
        covered = set()
        for name, layer in list(self.layers.items())[:-1]:
            in_reach = made_by[name].op_type != "MatMul" or _only_feeds_layers(name, users)
            if layer not in covered and getattr(layer, "groups", 1) == 1 and in_reach:
                members = {
                    dependency.target.module
                    for dependency, _ in self.group(name, [0])
                    if self._graph.is_out_channel_pruning_fn(dependency.handler)
                }
                covered |= members
                names += [] if list(self.layers.values())[-1] in members else [name]
        return names

    def width(self, name: str) -> int:
        return len(self.layers[name].weight)

    def group(self, name: str, channels: list[int] | None = None) -> Any:
        layer = self.layers[name]
        pruner = self._graph.get_pruner_of_module(layer).prune_out_channels
        return self._graph.get_pruning_group(
            layer, pruner, list(range(self.width(name))) if channels is None else channels
        )

    def gate_gradient(self, group: Any) -> Tensor:
        """After a backward pass: the loss's slope in a factor on each of the group's channels."""
        slope = torch.zeros(len(group[0].idxs))
        for item in group.items:
            layer = item.dep.target.module
            # A depthwise layer only passes on what another made.
            if (
                layer in self.places
                and getattr(layer, "groups", 1) == 1
                and self._graph.is_out_channel_pruning_fn(item.dep.handler)
            ):
                own = sum((w.detach() * w.grad).reshape(len(w), -1).sum(1) for w in layer.parameters())
                slope.index_add_(0, torch.tensor(item.root_idxs), torch.as_tensor(own).cpu()[item.idxs])
        return slope

    def remove(self, name: str, channels: list[int]) -> None:
        group = self.group(name, sorted(channels))
        gone = {}
        for dependency, indices in group:
            if self._graph.is_out_channel_pruning_fn(dependency.handler):
                gone[dependency.target.module] = set(indices)
        for own, layer in self.layers.items():
            self.kept[own] = [old for place, old in enumerate(self.kept[own]) if place not in gone.get(layer, ())]
        group.prune()

    def cost_per_channel(self, name: str, cost: Callable[[Any], float]) -> float:
        """`cost` is that of a whole layer."""
        shares = {}
        for dependency, indices in self.group(name, [0]):
            if (layer := dependency.target.module) in self.places:
                outward = self._graph.is_out_channel_pruning_fn(dependency.handler) or getattr(layer, "groups", 1) > 1
                shares[layer, outward] = cost(layer) * len(indices) / layer.weight.shape[0 if outward else 1]
        return sum(shares.values())

    @torch.no_grad()
    def removal_is_sound(self, names: list[str]) -> bool:
        """Removing a channel must give what silencing it gives. This spoils the module."""
        for name in names:
            for dependency, indices in self.group(name, [self.width(name) // 3]):
                layer = dependency.target.module
                if isinstance(layer, nn.Module) and self._graph.is_out_channel_pruning_fn(dependency.handler):
                    for weights in layer.parameters(recurse=False):
                        weights[indices] = 0
        expected = self.module(self.example)
        for name in names:
            self.remove(name, [self.width(name) // 3])
        scores = self.module(self.example)
        return scores.shape == expected.shape and bool((scores - expected).norm() <= 1e-4 * expected.norm())


def removable(runner: Runner, example: Tensor) -> list[str]:
    """torch-pruning guesses how channels pass through reshapes, shuffles and splits. Only checked groups are kept."""

    def sound(names: list[str]) -> list[str]:
        try:
            if Channels(runner, example).removal_is_sound(names):
                return names
        except (RuntimeError, IndexError, ValueError, AssertionError, TypeError):  # shapes that no longer fit
            pass
        return sound(names[: len(names) // 2]) + sound(names[len(names) // 2 :]) if len(names) > 1 else []

    channels = Channels(runner, example)
    return sound([name for name in channels.names() if channels.width(name) > 1])
