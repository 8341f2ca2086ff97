"""Reading and editing ONNX graphs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from ncmi_audit.errors import Unsupported, brief


def copy(model: ModelProto) -> ModelProto:
    twin = ModelProto()
    twin.CopyFrom(model)
    return twin


def opset(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def refill(field: Any, items: Iterable[Any]) -> None:
    """Replace a repeated field's contents."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def real_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Those in branches and loops included."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def reads(node: NodeProto) -> list[str]:
    inner = [name for a in node.attribute if a.HasField("g") for child in all_nodes(a.g) for name in child.input]
    return [name for name in (*node.input, *inner) if name]


def producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def consumers(graph: GraphProto) -> dict[str, list[NodeProto]]:
    users = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            users[name].append(node)
    return users


def constant(graph: GraphProto, name: str) -> np.ndarray | None:
    """An initializer's or Constant node's value."""
    for tensor in graph.initializer:
        if tensor.name == name:
            return numpy_helper.to_array(tensor)
    for node in graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            value = helper.get_attribute_value(node.attribute[0])
            return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)
    return None


def data_dependent(graph: GraphProto) -> set[str]:
    """The tensors that change with the input."""
    names = {value.name for value in real_inputs(graph)}
    for node in graph.node:
        if names.intersection(reads(node)):
            names.update(node.output)
    return names


def set_constants(
    model: ModelProto, changes: Iterable[tuple[NodeProto, int, np.ndarray]], before: Sequence[NodeProto] = ()
) -> None:
    """Give nodes new constant inputs: under the old name where only they use it, else in a tensor of their own.

    `before` are new nodes that compute constants, and so can go first.
    """
    graph = model.graph
    users = consumers(graph)
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node, slot, value in changes:
        node.input.extend([""] * (slot + 1 - len(node.input)))
        name = node.input[slot]
        if name not in tensors or len(users[name]) > 1:
            name = node.input[slot] = f"{node.output[0]}__input{slot}"
        tensors[name] = tensors.get(name) or graph.initializer.add()
        tensors[name].CopyFrom(numpy_helper.from_array(value, name))
    if before:
        refill(graph.node, [*before, *graph.node])
    tidy(model)


def tidy(model: ModelProto) -> None:
    """Drop what no output needs, and stop listing weights as inputs, which keeps a runtime from folding them."""
    graph = model.graph
    refill(graph.input, real_inputs(graph))
    model.ir_version = max(model.ir_version, 4)
    needed = {value.name for value in graph.output}
    for place in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[place].output):
            needed.update(reads(graph.node[place]))
        else:
            del graph.node[place]
    for field in (graph.initializer, graph.value_info):
        for place in reversed(range(len(field))):
            if field[place].name not in needed:
                del field[place]


def with_outputs(model: ModelProto, names: Iterable[str]) -> ModelProto:
    """A copy that computes these tensors and nothing else."""
    cut = copy(model)
    refill(cut.graph.output, (ValueInfoProto(name=name) for name in dict.fromkeys(names)))
    tidy(cut)
    return cut


def with_free_batch(model: ModelProto, batch: int) -> ModelProto:
    """A copy meant to take any number of images. Only running it shows whether it does."""
    free = copy(model)
    graph = free.graph
    del graph.value_info[:]
    for value in [*real_inputs(graph), *graph.output]:
        if value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    live = data_dependent(graph)
    changes = []
    for node in graph.node:
        shape = constant(graph, node.input[1]) if node.op_type == "Reshape" and node.input[0] in live else None
        if shape is not None and len(shape) and shape[0] == batch:
            changes.append((node, 1, np.array([0 if -1 in shape else -1, *shape[1:]], np.int64)))
            del node.attribute[:]  # allowzero
    set_constants(free, changes)
    return free


def raise_opset(model: ModelProto, version: int) -> ModelProto:
    if opset(model) >= version:
        return copy(model)
    try:
        raised = onnx.version_converter.convert_version(model, version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise Unsupported(
            f"The graph cannot be raised from opset {opset(model)} to {version}: {brief(error)}",
            f"Export it again at opset {version} or later.",
        ) from None
    raised.ir_version = max(raised.ir_version, helper.find_min_ir_version_for(raised.opset_import, ignore_unknown=True))
    return raised


def is_quantised(graph: GraphProto) -> bool:
    narrow = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
    return any(t.data_type in narrow and len(t.dims) > 1 for t in graph.initializer) or any(
        "QuantizeLinear" in node.op_type for node in graph.node
    )
