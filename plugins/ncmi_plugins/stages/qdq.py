"""Building a quantised graph from a plan that says, for each layer, how far to go."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from torch import Tensor

from ncmi_audit.errors import Unsupported, brief
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.runtime import Runner
from ncmi_plugins.stages.calibration import Statistics
from ncmi_plugins.stages.float_graph import optimised
from ncmi_plugins.stages.targets import Target

# Integer arithmetic; integer weights that are widened on loading; or untouched.
Mode = Literal["integer", "stored", "float"]
Plan = dict[str, Mode]
INT4_OPSET = 21
# These have integer kernels and no weights. They go integer where everything that feeds them is.
_GLUE = {"Relu", "Clip", "MaxPool", "Add", "Mul", "Sigmoid", "Concat", "GlobalAveragePool"}
_INTEGER_KERNELS = {"QLinearConv", "ConvInteger", "QGemm", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat"}


@dataclass
class Layer:
    node: NodeProto
    weights: int
    macs: int
    axis: int  # of the output channels in its weights


def find_layers(runner: Runner, example: Tensor) -> dict[str, Layer]:
    """The convolutions and matrix products with constant weights, by node name."""
    graph = runner.model.graph
    macs = {output: count for output, _, count in runner.layer_macs(example)}
    weights = {t.name: t for t in graph.initializer if t.data_type == t.FLOAT and len(t.dims) > 1}
    return {
        node.name: Layer(
            node,
            int(np.prod(weights[node.input[1]].dims)),
            macs[node.output[0]],
            0
            if node.op_type == "Conv" or surgery.attributes(node).get("transB")
            else len(weights[node.input[1]].dims) - 1,
        )
        for node in graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul")
        and node.input[1] in weights
        and not surgery.attributes(node).get("transA")
    }


def integer_nodes(model: ModelProto, plan: Plan, target: Target) -> list[NodeProto]:
    """The integer layers and the glue between them. What follows the last layer, such as a Softmax, stays in float."""
    nodes = []
    integer = set[str]()
    glue = () if target.signed else _GLUE
    last = max(place for place, node in enumerate(model.graph.node) if node.name in plan)
    for node in model.graph.node[: last + 1]:
        fed = node.op_type in glue and integer.issuperset(node.input[:1] if node.op_type == "Clip" else node.input)
        if plan.get(node.name) == "integer" or fed:
            nodes.append(node)
            integer.update(node.output if fed or node.op_type == "Conv" else ())  # matrix products give floats
    return nodes


def levels_of(mode: Mode, target: Target) -> int:
    """The largest of a layer's 8-bit weights."""
    return target.integer_levels if mode == "integer" else 127


def _drift(layer: Layer, error: np.ndarray, means: np.ndarray) -> np.ndarray:
    """What rounding the weights adds to each output channel, on average."""
    if layer.node.op_type != "Conv":
        return (error if layer.axis == 0 else error.T) @ means
    by_input = error.reshape(len(error), error.shape[1], -1).sum(2)
    groups = len(means) // error.shape[1]
    return (by_input.reshape(groups, -1, error.shape[1]) * means.reshape(groups, 1, -1)).sum(2).ravel()


def _int4(whole: np.ndarray, name: str) -> TensorProto:
    return numpy_helper.from_array(
        whole.astype(np.int8).astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4)), name
    )


def _widening(stem: str, whole: TensorProto, scale: np.ndarray, axis: int, target: Target) -> tuple[list, list]:
    """The tensors and nodes that give float weights under the name `stem`.

    A runtime folds Cast and Mul when it loads the graph. It would run a DequantizeLinear on every call.
    """
    if target.folds_casts:
        cast = helper.make_node("Cast", [whole.name], [f"{stem}f"], to=TensorProto.FLOAT)
        return [whole, numpy_helper.from_array(scale, f"{stem}s")], [
            cast,
            helper.make_node("Mul", [f"{stem}f", f"{stem}s"], [stem]),
        ]
    grid = {f"{stem}s": scale.ravel(), f"{stem}z": np.zeros(scale.size, np.int8)}
    tensors = [whole, *(numpy_helper.from_array(values, name) for name, values in grid.items())]
    return tensors, [helper.make_node("DequantizeLinear", [whole.name, *grid], [stem], axis=axis)]


def _pack(model: ModelProto, names: set[str]) -> None:
    """Store the integer weights of these layers in four bits. They are widened to eight on loading."""
    graph = model.graph
    made_by = surgery.producers(graph)
    packed = {made_by[node.input[1]].input[0] for node in graph.node if node.name in names}
    casts = []
    for tensor in (tensor for tensor in graph.initializer if tensor.name in packed):
        casts.append(helper.make_node("Cast", [f"{tensor.name}4"], [tensor.name], to=TensorProto.INT8))
        tensor.CopyFrom(_int4(numpy_helper.to_array(tensor), casts[-1].input[0]))
    surgery.set_constants(model, [], before=casts)


def _slim(model: ModelProto, own: set[str]) -> None:
    """The quantiser's long names, and the zero points of its biases, are a good part of a small model.

    The tensors in `own` keep their names.
    """
    graph = model.graph
    short = dict[str, str]()
    wide = {tensor.name for tensor in graph.initializer if tensor.data_type == tensor.INT32}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in wide:
            del node.input[2:]
        if node.op_type.endswith("uantizeLinear") or node.output[0] not in own:
            node.ClearField("name")
        for names in (node.input, node.output):
            names[:] = [
                name if name in own or not name else short.setdefault(name, f"q.{len(short)}") for name in names
            ]
    for tensor in graph.initializer:
        tensor.name = short.get(tensor.name, tensor.name)
    del graph.value_info[:]
    surgery.tidy(model)


@dataclass
class Quantiser:
    """Builds graphs from a float one. The layers in `steps` have weights that lie on those steps already."""

    graph: ModelProto
    layers: dict[str, Layer]
    statistics: Statistics
    target: Target
    steps: Mapping[str, np.ndarray] = field(default_factory=dict)
    four_bit: frozenset[str] = frozenset()  # of those

    @property
    def layer_of(self) -> dict[str, str]:
        """Each layer's name by its first output, which is what the executor calls it."""
        return {layer.node.output[0]: name for name, layer in self.layers.items()}

    def integer_nodes(self, plan: Plan) -> list[NodeProto]:
        ranged = self.statistics.ranges.keys()
        return [n for n in integer_nodes(self.graph, plan, self.target) if ranged >= {n.input[0], n.output[0]}]

    def _on_grid(self, name: str, weights: np.ndarray, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
        """Whole numbers, and a scale for each output channel."""
        others = tuple(other for other in range(weights.ndim) if other != self.layers[name].axis)
        scale = (np.abs(weights).max(others, keepdims=True) / levels_of(mode, self.target)).clip(min=1e-30)
        scale = self.steps.get(name, scale).reshape(scale.shape).astype(np.float32)
        return (weights / scale).round(), scale

    def _round_weights(self, model: ModelProto, plan: Plan) -> None:
        """Correct each bias for its rounded weights, and store those of `stored` layers as integers."""
        graph = model.graph
        means = self.statistics.means
        changes = []
        widening = list[NodeProto]()
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for place, node in enumerate(graph.node):
            if (mode := plan.get(node.name, "float")) == "float":
                continue
            layer = self.layers[node.name]
            weights = numpy_helper.to_array(tensors[node.input[1]])
            whole, scale = self._on_grid(node.name, weights, mode)
            if node.input[2:] and node.input[2] in tensors:
                bias = numpy_helper.to_array(tensors[node.input[2]])
                settings = surgery.attributes(node)
                bias = np.broadcast_to(bias.ravel(), scale.size)  # a Gemm's may be 1×N or a scalar
                if node.input[0] in means and settings.get("alpha", 1) == settings.get("beta", 1) == 1:
                    bias = bias - _drift(layer, whole * scale - weights, means[node.input[0]])
                changes.append((node, 2, bias.astype(np.float32)))
            if mode == "integer":
                changes.append((node, 1, weights))  # its own copy, should another layer share them
                continue
            stem = node.input[1] = f"w8_{place}"
            store = _int4 if node.name in self.four_bit else numpy_helper.from_array
            constants, nodes = _widening(stem, store(whole.astype(np.int8), f"{stem}q"), scale, layer.axis, self.target)
            graph.initializer.extend(constants)
            widening += nodes
        surgery.set_constants(model, changes, before=widening)

    def _given_steps(self, model: ModelProto, names: set[str]) -> dict[str, list[dict[str, Any]]]:
        """In the form of the quantiser's overrides."""
        return {
            node.input[1]: [
                {"axis": self.layers[node.name].axis, "scale": np.array(step), "zero_point": np.array(0, np.int8)}
                for step in self.steps[node.name]
            ]
            for node in model.graph.node
            if node.name in names
        }

    def _with_pairs(self, model: ModelProto, nodes: list[NodeProto]) -> ModelProto:
        """QuantizeLinear and DequantizeLinear around each of these nodes."""
        signed = self.target.signed
        on_steps = {node.name for node in nodes} & self.steps.keys()
        ranges = {
            name: tuple(np.array(bound, np.float32) for bound in bounds)
            for name, bounds in self.statistics.ranges.items()
        }
        quantizer = QDQQuantizer(
            onnx.shape_inference.infer_shapes(model),
            per_channel=True,
            reduce_range=self.target.integer_levels == 64,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8 if signed else QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=list({node.op_type for node in nodes}),
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"] + ["Conv"] * signed,
                "ActivationSymmetric": signed,
                "QuantizeBias": not signed,
                "TensorQuantOverrides": self._given_steps(model, on_steps),
                # It would widen a step to make room for a bias, and so leave the grid.
                "QDQDisableWeightAdjustForInt32Bias": bool(on_steps),
            },
        )
        before = logging.root.manager.disable
        logging.disable(logging.WARNING)  # it talks through the root logger
        try:
            quantizer.quantize_model()
        except (ValueError, RuntimeError, AssertionError) as error:
            raise Unsupported(f"ONNX Runtime's quantiser fails on it: {brief(error)}") from error
        finally:
            logging.disable(before)
        quantizer.model.topological_sort()
        _pack(quantizer.model.model, on_steps & self.four_bit)
        return quantizer.model.model

    def build(self, plan: Plan) -> ModelProto:
        model = surgery.copy(self.graph)
        self._round_weights(model, plan)
        graph = model.graph
        own = {name for node in surgery.all_nodes(graph) for name in (*node.input, *node.output)}
        if self.four_bit and not any(a.HasField("g") for node in graph.node for a in node.attribute):
            own = {value.name for value in (*graph.input, *graph.output)}  # at this size, the exporter's names count
        if nodes := self.integer_nodes(plan):
            model = self._with_pairs(model, nodes)
        _slim(model, own)
        return model


def integer_share(runner: Runner, example: Tensor) -> float:
    """Of the MACs, by the kernels that ONNX Runtime really picks: a QDQ pair that it cannot fuse runs in float."""
    counts = runner.layer_macs(example, optimised(runner.model, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED))
    return sum(macs for _, kernel, macs in counts if kernel in _INTEGER_KERNELS) / max(
        1, sum(macs for *_, macs in counts)
    )
