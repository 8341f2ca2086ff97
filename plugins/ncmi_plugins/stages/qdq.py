"""Building an 8-bit graph from a plan that says, for each layer, how far to go."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import onnxruntime as ort
from onnx import ModelProto, NodeProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from torch import Tensor

from ncmi_audit.errors import Unsupported, brief
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.runtime import Runner
from ncmi_plugins.stages.calibration import Statistics
from ncmi_plugins.stages.float_graph import optimised

# Integer arithmetic; 8-bit weights that are widened on loading; or untouched.
Mode = Literal["integer", "stored", "float"]
Plan = dict[str, Mode]
# Without VNNI, x86 adds pairs of U8×S8 products in 16 bits, which cannot overflow with weights within ±64.
LEVELS: dict[Mode, int] = {"integer": 64, "stored": 127}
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


def integer_nodes(model: ModelProto, plan: Plan, ranged: set[str] | None = None) -> list[NodeProto]:
    """The integer layers and the glue between them. What follows the last layer, such as a Softmax, stays in float."""
    nodes = []
    integer = set[str]()
    last = max(place for place, node in enumerate(model.graph.node) if node.name in plan)
    for node in model.graph.node[: last + 1]:
        fed = node.op_type in _GLUE and integer.issuperset(node.input[:1] if node.op_type == "Clip" else node.input)
        if (plan.get(node.name) == "integer" or fed) and (ranged is None or ranged >= {node.input[0], node.output[0]}):
            nodes.append(node)
            integer.update(node.output if fed or node.op_type == "Conv" else ())  # matrix products give floats
    return nodes


def on_grid(weights: np.ndarray, axis: int, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers, and a scale for each output channel."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scale = (np.abs(weights).max(others, keepdims=True) / levels).clip(min=1e-30).astype(np.float32)
    return (weights / scale).round(), scale


def _drift(layer: Layer, error: np.ndarray, means: np.ndarray) -> np.ndarray:
    """What rounding the weights adds to each output channel, on average."""
    if layer.node.op_type != "Conv":
        return (error if layer.axis == 0 else error.T) @ means
    by_input = error.reshape(len(error), error.shape[1], -1).sum(2)
    groups = len(means) // error.shape[1]
    return (by_input.reshape(groups, -1, error.shape[1]) * means.reshape(groups, 1, -1)).sum(2).ravel()


def _round_weights(model: ModelProto, layers: dict[str, Layer], plan: Plan, means: dict[str, np.ndarray]) -> None:
    """Correct each bias for its rounded weights, and store those of `stored` layers as Cast and Mul.

    A runtime folds those two when it loads the graph. It would run a DequantizeLinear on every call.
    """
    graph = model.graph
    changes = []
    widening = list[NodeProto]()
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if (mode := plan.get(node.name, "float")) == "float":
            continue
        layer = layers[node.name]
        weights = numpy_helper.to_array(tensors[node.input[1]])
        whole, scale = on_grid(weights, layer.axis, LEVELS[mode])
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
        stem = f"w8_{len(widening) // 2}"
        graph.initializer.extend(
            [numpy_helper.from_array(whole.astype(np.int8), f"{stem}q"), numpy_helper.from_array(scale, f"{stem}s")]
        )
        widening.append(helper.make_node("Cast", [f"{stem}q"], [f"{stem}f"], to=onnx.TensorProto.FLOAT))
        widening.append(helper.make_node("Mul", [f"{stem}f", f"{stem}s"], [stem]))
        node.input[1] = stem
    surgery.set_constants(model, changes, before=widening)


def _slim(model: ModelProto, own: set[str]) -> None:
    """The quantiser's long names, and the zero points of its biases, are a good part of a small model."""
    graph = model.graph
    short = dict[str, str]()
    wide = {tensor.name for tensor in graph.initializer if tensor.data_type == tensor.INT32}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in wide:
            del node.input[2:]
        if node.op_type.endswith("uantizeLinear"):
            node.ClearField("name")
        for names in (node.input, node.output):
            names[:] = [
                name if name in own or not name else short.setdefault(name, f"q.{len(short)}") for name in names
            ]
    for tensor in graph.initializer:
        tensor.name = short.get(tensor.name, tensor.name)
    del graph.value_info[:]
    surgery.tidy(model)


def build(model: ModelProto, layers: dict[str, Layer], plan: Plan, statistics: Statistics) -> ModelProto:
    model = surgery.copy(model)
    _round_weights(model, layers, plan, statistics.means)
    if not (nodes := integer_nodes(model, plan, set(statistics.ranges))):
        return model
    own = {name for node in surgery.all_nodes(model.graph) for name in (*node.input, *node.output)}
    ranges = {
        name: tuple(np.array(bound, np.float32) for bound in bounds) for name, bounds in statistics.ranges.items()
    }
    quantizer = QDQQuantizer(
        onnx.shape_inference.infer_shapes(model),
        per_channel=True,
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=list({node.op_type for node in nodes}),
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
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
    _slim(quantizer.model.model, own)
    return quantizer.model.model


def integer_share(runner: Runner, example: Tensor) -> float:
    """Of the MACs, by the kernels that ONNX Runtime really picks: a QDQ pair that it cannot fuse runs in float."""
    counts = runner.layer_macs(example, optimised(runner.model, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED))
    return sum(macs for _, kernel, macs in counts if kernel in _INTEGER_KERNELS) / max(
        1, sum(macs for *_, macs in counts)
    )
