"""An ONNX graph as a trainable torch module."""

import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from onnx import ModelProto, NodeProto, TensorProto, inliner
from torch import Tensor, nn

from ncmi_audit.errors import Unsupported, brief, listing
from ncmi_plugins.onnx_graph import network_operators, surgery  # noqa: F401  the first registers its operators
from ncmi_plugins.onnx_graph.interface import ImageInput, as_rows
from ncmi_plugins.onnx_graph.layers import Slot, build_layer
from ncmi_plugins.onnx_graph.operators import OPERATORS, straight_through, to_tensor
from ncmi_plugins.onnx_graph.runtime import Runner, cycled

# Operators whose constant inputs are learned, once the layers have begun. Before that they are preprocessing.
_LEARNED = {
    "Add",
    "Mul",
    "Concat",
    "PRelu",
    "LayerNormalization",
    "RMSNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "Conv",
    "Gemm",
}


@cache
def _parameters(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters) if inspect.isfunction(function) else set()


def bind(node: NodeProto, opset: int) -> Callable[..., Any]:
    """A node as a function of its inputs, with None for an omitted one."""
    operator = OPERATORS[node.op_type]
    settings = surgery.attributes(node)
    context = {"opset": opset, "outputs": len(node.output)}
    settings |= {name: value for name, value in context.items() if name in _parameters(operator.function)}

    def run(*inputs: Tensor | None) -> Any:
        if operator.host:
            host = {
                name: value.tolist()
                for name, value in zip(operator.host, inputs[1:], strict=False)
                if value is not None
            }
            return operator.function(inputs[0], **settings, **host)
        # Shapes and indices live on the host, and come over only to meet a tensor on the device.
        if device := next((x.device for x in inputs if x is not None and not x.is_cpu), None):
            inputs = tuple(x if x is None else x.to(device, non_blocking=True) for x in inputs)
        return operator.function(*inputs, **settings)

    return run


def _working(tensor: Tensor) -> Tensor:
    """Half and double precision graphs run in float32 here."""
    return tensor.float() if tensor.is_floating_point() else tensor


@dataclass
class Step:
    run: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    spent: list[str] = field(default_factory=list)  # tensors that no later step reads


class GraphModule(nn.Module):
    """Computes the tensor `scores` of a graph. Use `executor_for`, which checks it against ONNX Runtime."""

    def __init__(self, model: ModelProto, scores: str, batch: int | None = None) -> None:
        super().__init__()
        model = surgery.with_outputs(inliner.inline_local_functions(model) if model.functions else model, [scores])
        graph = model.graph
        foreign = {n.op_type for n in graph.node if n.domain not in ("", "ai.onnx") or n.op_type not in OPERATORS}
        if foreign:
            raise Unsupported(f"these operators cannot be run in torch: {listing(sorted(foreign), 100)}")
        self.input = ImageInput.of(graph)
        self.scores = scores
        self.batch = batch
        self.layers = nn.ModuleList()
        self.learned = nn.ParameterList()
        self.fixed = nn.Module()
        self.layer_at: dict[str, nn.Module] = {}  # by the first output of its node
        self.taps: dict[str, Callable[[Tensor], Tensor]] = {}  # applied to a tensor as it is made
        self._slots: list[Slot] = []
        self._steps: list[Step] = []
        self._sources: dict[str, Callable[[], Tensor]] = {}
        self._compile(model)
        self.eval()

    def _compile(self, model: ModelProto) -> None:
        constants = {tensor.name: to_tensor(tensor) for tensor in model.graph.initializer}
        live = []
        opset = surgery.opset(model)
        for node in model.graph.node:
            if all(name in constants for name in node.input if name):
                result = bind(node, opset)(*(constants.get(name) for name in node.input))
                constants.update(zip(node.output, result if isinstance(result, tuple) else [result], strict=False))
            else:
                live.append(node)
        users = surgery.consumers(model.graph)
        absorbed = set()
        for node in (node for node in live if node.output[0] not in absorbed):
            after = users[node.output[0]]
            if built := build_layer(node, constants, after[0] if len(after) == 1 else None):
                layer, slots, last = built
                self.layers.append(layer)
                self.layer_at[node.output[0]] = layer
                self._slots += slots
                absorbed.add(last.output[0])
                self._steps.append(Step(layer, [node.input[0]], [last.output[0]]))
            else:
                inputs = [
                    self._hold(node, i, constants[name]) if name in constants else name
                    for i, name in enumerate(node.input)
                ]
                self._steps.append(Step(bind(node, opset), inputs, list(node.output)))
        last_reader = {name: step for step in self._steps for name in step.inputs if name}
        for name, step in last_reader.items():
            step.spent.append(name)

    def _hold(self, node: NodeProto, index: int, value: Tensor) -> str:
        """Keep one use of a constant: on the host, as a parameter or as a buffer."""
        name = f"constant:{len(self._sources)}"
        if not value.is_floating_point() or (index and OPERATORS[node.op_type].host):
            self._sources[name] = partial(_working, value)
        elif node.op_type in _LEARNED and value.numel() > 1 and (self.layers or node.op_type in ("Conv", "Gemm")):
            self.learned.append(nn.Parameter(value.float().clone()))
            self._sources[name] = partial(self.learned.__getitem__, len(self.learned) - 1)
            self._slots.append(Slot(node.output[0], index, value.dtype, self._sources[name]))
        else:
            self.fixed.register_buffer(name, value.float(), persistent=False)
            self._sources[name] = partial(getattr, self.fixed, name)
        return name

    def walk(self, inputs: Tensor) -> Generator[tuple[nn.Module, Tensor], None, Tensor]:
        """One batch, with a pause before each layer to show it and its input. Its weights may be changed meanwhile."""
        x = self.input.fit(inputs)
        if self.input.integer_range:
            x = straight_through(x, x.round().clamp(*self.input.integer_range))
        if x.ndim == 4 and x.shape[1] <= 3:
            x = x.contiguous(memory_format=torch.channels_last)  # convolutions are faster so
        x = cycled(x, self.batch or len(x))
        values = {name: source() for name, source in self._sources.items()}
        values[self.input.name] = self.taps[self.input.name](x) if self.input.name in self.taps else x
        for step in self._steps:
            if isinstance(step.run, nn.Conv2d | nn.Linear):
                yield step.run, values[step.inputs[0]]
            result = step.run(*(values[name] if name else None for name in step.inputs))
            for name in step.spent:
                del values[name]
            for name, tensor in zip(step.outputs, result if isinstance(result, tuple) else [result], strict=False):
                tensor = tensor.float() if tensor.dtype in (torch.float16, torch.float64) else tensor
                values[name] = self.taps[name](tensor) if name in self.taps else tensor
        return as_rows(values[self.scores], len(x))[: len(inputs)]

    def _run(self, inputs: Tensor) -> Tensor:
        walk = self.walk(inputs)
        while True:
            try:
                next(walk)
            except StopIteration as end:
                return end.value

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([self._run(part) for part in inputs.split(self.batch)]) if self.batch else self._run(inputs)

    @property
    def weighted(self) -> dict[str, Any]:
        """The convolutions and linear layers in order, by the first output of their nodes."""
        return {name: layer for name, layer in self.layer_at.items() if isinstance(layer, nn.Conv2d | nn.Linear)}

    @property
    def head(self) -> nn.Linear | None:
        last = next((step.run for step in self._steps if self.scores in step.outputs), None)
        return last if isinstance(last, nn.Linear) else None

    def written_into(self, model: ModelProto) -> ModelProto:
        """A copy of the graph that this was built from, or of one with the same nodes, holding the present weights."""
        model = inliner.inline_local_functions(model) if model.functions else surgery.copy(model)
        nodes = surgery.producers(model.graph)
        for name, layer in self.layer_at.items():
            for attribute in nodes[name].attribute:
                if attribute.name == "group":  # pruning changes it for a depthwise convolution
                    attribute.i = layer.groups
        changes = [
            (nodes[s.node], s.index, s.value().detach().cpu().to(s.dtype).contiguous().numpy()) for s in self._slots
        ]
        surgery.set_constants(model, changes)
        return model


def executor_for(runner: Runner, example: Tensor, device: torch.device) -> GraphModule:
    """The runner's graph in torch, after it has been seen to agree with ONNX Runtime on real inputs."""
    expected = runner(example).float().cpu()
    graph = runner.model.graph
    try:
        module = GraphModule(runner.model, runner.scores, runner.batch).to(device)
        with torch.enable_grad():
            scores = module(example.to(device).clone().requires_grad_()).detach().cpu()
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"the graph cannot be run in torch: {type(error).__name__}: {brief(error)}") from error
    # Where values are rounded, a last-bit difference can move one by a whole level.
    rounds = surgery.is_quantised(graph) or any(
        node.op_type in ("Round", "Floor", "Ceil", "Sign") for node in graph.node
    )
    halved = any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.initializer)
    tolerance = 0.2 if rounds else 0.03 if halved else 2e-3
    if scores.shape != expected.shape or not (scores - expected).norm() <= tolerance * expected.norm() + 1e-6:
        raise Unsupported("run in torch, the graph does not give ONNX Runtime's outputs")
    return module
