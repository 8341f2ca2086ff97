"""Half precision, behind the same inputs and outputs."""

import warnings
from collections.abc import Iterator
from itertools import chain

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ncmi_audit.contracts import AuditError, Candidate, StageContext, Subject
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.stages.float_graph import Compressor, FloatGraph
from ncmi_plugins.stages.options import TargetOptions
from ncmi_plugins.stages.targets import TARGETS

_SAFE = float(np.finfo(np.float16).max) / 4  # room for images brighter than any seen


def _computed_in_half(model: ModelProto) -> ModelProto:
    from onnxruntime.transformers import float16, onnx_model

    keep = [*float16.DEFAULT_OP_BLOCK_LIST, "Softmax", "LogSoftmax"]
    with warnings.catch_warnings(action="ignore"):
        half = onnx_model.OnnxModel(
            float16.convert_float_to_float16(surgery.copy(model), keep_io_types=True, op_block_list=keep)
        )
    half.topological_sort(is_deterministic=True)
    return half.model


def _stored_in_half(model: ModelProto) -> ModelProto:
    model = surgery.copy(model)
    casts = list[NodeProto]()
    for tensor in model.graph.initializer:
        if (
            tensor.data_type == TensorProto.FLOAT
            and (values := numpy_helper.to_array(tensor)).size > 64
            and np.abs(values).max() < _SAFE
        ):
            casts.append(helper.make_node("Cast", [f"w16_{len(casts)}"], [tensor.name], to=TensorProto.FLOAT))
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), casts[-1].input[0]))
    surgery.set_constants(model, [], before=casts)
    return model


def _overflows(source: FloatGraph) -> bool:
    """A CPU widens most half-precision operators, so running the graph here would not show it."""
    graph = source.graph.graph
    outputs = [node.output[0] for node in graph.node if node.domain == ""]
    activations = (value for values in source.runner.observe(outputs, source.inputs) for value in values.values())
    tensors = chain(map(numpy_helper.to_array, graph.initializer), activations)
    return any(max(-each.min(initial=0), each.max(initial=0)) > _SAFE for each in tensors if each.dtype == np.float32)


class Fp16(Compressor):
    """Half-precision weights and arithmetic; weights alone where that would overflow."""

    options: TargetOptions
    final = True
    leaves = 0.51
    advice = dict.fromkeys(
        ("max_size_mb", "max_latency_ms"), "Use --method int8, which halves the size again and is often faster."
    )

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        source = FloatGraph(model, context)
        target = TARGETS[self.options.target]
        caveat = "" if target.timed_here else f" {target.where_it_ran()}"
        hindrance = " Some values would overflow half precision." if _overflows(source) else ""
        if not hindrance:
            summary = "Weights and arithmetic are in half precision. For a CPU, --goal latency picks the faster form."
            summary += caveat
            half = Candidate("half precision", source.finished(_computed_in_half(source.graph)), summary)
            try:
                degradation = context.evaluate(half)
            except AuditError:
                hindrance = " ONNX Runtime cannot load this graph in half precision."
            else:
                half.scores["kl"] = degradation.kl
                yield half
                # A CPU gains nothing from half-precision arithmetic, but it is what a GPU wants fp16 for.
                if degradation.passes and context.goal == "size":
                    return
        summary = f"Weights are stored in half precision, and arithmetic stays in float32.{hindrance}{caveat}"
        stored = Candidate("16-bit weights only", source.finished(_stored_in_half(source.graph)), summary)
        stored.scores["kl"] = context.evaluate(stored).kl
        yield stored
