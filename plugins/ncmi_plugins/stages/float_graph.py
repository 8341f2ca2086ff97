"""What the built-in compression stages start from: a float graph, made ready to work on."""

import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
import torch
from onnx import ModelProto

from ncmi_audit.contracts import Stage, StageContext, Subject, Unsupported
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.executor import GraphModule, executor_for
from ncmi_plugins.onnx_graph.runtime import Runner, open_session, session_options

OPSET = 13  # the first with a scale per channel


def optimised(model: ModelProto, level: ort.GraphOptimizationLevel) -> ModelProto:
    """The graph as ONNX Runtime rewrites it."""
    options = session_options()
    with tempfile.TemporaryDirectory() as folder:
        options.graph_optimization_level = level
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        open_session(model, options=options)
        return onnx.load(options.optimized_model_filepath)


def _simplified(model: ModelProto, opset: int) -> ModelProto:
    """With constants and batch norm folded, in standard operators only, and every node under a name of its own."""
    model = surgery.raise_opset(model, opset)
    surgery.tidy(model)
    simple = optimised(model, ort.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    if {node.domain for node in simple.graph.node} - {node.domain for node in model.graph.node} - {""}:
        simple = model
    surgery.refill(simple.opset_import, list(model.opset_import))
    surgery.refill(simple.graph.output, list(model.graph.output))
    del simple.graph.value_info[:]
    names = [node.name for node in simple.graph.node]
    for place, node in enumerate(simple.graph.node):
        if not node.name or names.count(node.name) > 1:
            node.name = f"{node.name or node.op_type}#{place}"
    return simple


def _require_float32(graph: onnx.GraphProto) -> None:
    if surgery.is_quantised(graph):
        raise Unsupported("it is already quantised", "Give the float original.")
    if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer):
        raise Unsupported("it is already in half precision", "Give the float32 original.")


def shuffled(images: torch.Tensor) -> torch.Tensor:
    """So that the first few are not all of one class."""
    return images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]


class Compressor(Stage):
    compresses = True
    max_drop = 1.0

    def check(self, model: Subject) -> None:
        if model.model.facts.format == "ONNX":  # any other would have to be exported twice
            _require_float32(model.model.to_onnx(model.example).graph)


class FloatGraph:
    """`graph` is simplified and takes any batch; `inputs` are the calibration images, in a seeded order."""

    def __init__(self, model: Subject, context: StageContext, opset: int = OPSET) -> None:
        self._given = model.model.to_onnx(model.example)
        self._output_name = model.entry.output_name
        _require_float32(self._given.graph)
        self.device = context.device
        self.to_logits = model.to_logits
        self.inputs = model.normalise(shuffled(context.calibration().images))
        self.runner = self.runner_of(_simplified(self.runner_of(self._given).model, opset))
        self.graph = self.runner.model
        if not any(t.data_type == t.FLOAT and len(t.dims) > 1 for t in self.graph.graph.initializer):
            raise Unsupported("it holds no tensors of float32 weights", "Only neural networks can be compressed.")

    def runner_of(self, graph: ModelProto) -> Runner:
        runner = Runner(graph, self._output_name)
        runner.fit_batch(self.inputs[:4])
        return runner

    def in_torch(self) -> GraphModule:
        """A copy on the job's device. Raises `Unsupported` for a graph that only ONNX Runtime can run."""
        return executor_for(self.runner, self.inputs[:4], self.device)

    def finished(self, graph: ModelProto) -> ModelProto:
        """With the inputs, outputs and metadata that the user's graph had."""
        original = self._given
        graph = surgery.copy(graph)
        surgery.tidy(graph)
        surgery.refill(graph.graph.input, surgery.real_inputs(original.graph))
        surgery.refill(graph.graph.output, list(original.graph.output))
        surgery.refill(graph.metadata_props, list(original.metadata_props))
        del graph.graph.value_info[:]
        return graph
