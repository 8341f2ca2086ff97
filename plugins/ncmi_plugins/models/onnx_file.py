"""ONNX files, scored by ONNX Runtime: the engine they ship on."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ncmi_audit.contracts import Model, ModelFacts, Trainable
from ncmi_audit.errors import Unsupported
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import metadata
from ncmi_plugins.models.stated import CLASS_KEYS, from_properties, from_sidecars, refuse_lfs_pointer

if TYPE_CHECKING:
    from onnx import ModelProto

    from ncmi_plugins.onnx_graph.executor import GraphModule


class OnnxModel(Model):
    def __init__(self, source: Path | ModelProto, options: ModelOptions, device: torch.device) -> None:
        from ncmi_plugins.onnx_graph import files, installation, interface, runtime, surgery

        self.proto, paths = files.read_model(source) if isinstance(source, Path) else (source, [])
        self._options = options
        origin = str(source) if paths else "the graph"
        self.runner = runtime.Runner(self.proto, options.output_name, device)
        graph = self.proto.graph
        image = self.runner.input
        layouts, channels, size = image.picture()
        properties = {entry.key: entry.value for entry in self.proto.metadata_props}
        own = properties.pop(metadata.KEY, None)
        stated = {"ONNX metadata": metadata.decode(own, origin)[0] if own else from_properties(properties, origin)}
        if labels := interface.listed_labels(graph):
            stated["the graph's class labels"] = Preparation(classes=labels)
        self.quantised = surgery.is_quantised(graph)
        side = image.square_side()
        if size:  # the graph's own shape outranks any note on it
            stated = {name: each.model_copy(update={"size": None}) for name, each in stated.items()}
        findings = installation.clashes()
        self.facts = ModelFacts(
            format="ONNX",
            runtime=f"ONNX Runtime {runtime.ort.__version__}",
            device=self.runner.device,
            execution_provider=self.runner.provider,
            files=paths,
            size_bytes=None if paths else self.proto.ByteSize(),
            parameters=_count_parameters(self.proto),
            channels=channels,
            size=size,
            usual_size=(side, side) if side else None,
            layouts=layouts,
            input_range=image.integer_range,
            stated=stated | (from_sidecars(source.parent, findings) if isinstance(source, Path) else {}),
            findings=findings,
        )
        self._wanted = device
        self._stand_in: GraphModule | None = None

    def _stand_in_for_runtime(self, example: Tensor) -> None:
        """Torch has the GPU and ONNX Runtime does not: a float graph can still use it, once parity is shown."""
        device, self._wanted = self._wanted, self.facts.device
        try:
            if self.quantised or any(tensor.data_type == tensor.FLOAT16 for tensor in self.proto.graph.initializer):
                raise Unsupported("only ONNX Runtime gives the exact outputs of a quantised or half-precision graph")
            self._stand_in = self._executor(example, device)
        except Unsupported as reason:
            detail = f"ONNX Runtime could not use CUDA, and torch cannot stand in: {reason.cause}."
            self.facts.findings.append(Finding(level="note", title="This model ran on the CPU", detail=detail))
            return
        self._wanted = self.facts.device = device
        self.facts.runtime = f"the torch executor, PyTorch {torch.__version__}"
        self.facts.execution_provider = None
        detail = (
            "ONNX Runtime could not use CUDA, so the graph ran in torch, after giving ONNX Runtime's "
            "outputs on real images."
        )
        self.facts.findings.append(Finding(level="note", title="Scored through the torch executor", detail=detail))

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._wanted != self.facts.device:
            self._stand_in_for_runtime(inputs)
        return self._stand_in(inputs.to(self.facts.device)) if self._stand_in else self.runner(inputs)

    def _executor(self, example: Tensor, device: torch.device) -> GraphModule:
        from ncmi_plugins.onnx_graph.executor import executor_for

        return executor_for(self.runner, example, device)

    def macs(self, example: Tensor) -> int | None:
        return sum(count for _, _, count in self.runner.layer_macs(example)) or None

    def bare_call(self, example: Tensor) -> Callable[[], object]:
        return super().bare_call(example) if self._stand_in else self.runner.bare_call(example)

    def differentiable(self, example: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
        return self._executor(example, device).requires_grad_(False)

    def trainable(self, example: Tensor) -> Trainable:
        if self.quantised:
            raise Unsupported("its weights are quantised", "Fine-tune the float original, then compress it.")
        module = self._executor(example, torch.device("cpu"))

        outputs = module.head.out_features if module.head else None

        def written() -> ModelProto:
            model = module.written_into(self.proto)
            if outputs and module.head and module.head.out_features != outputs:
                _declare_classes(model, outputs, module.head.out_features)
            return model

        def save(path: Path, preparation: Preparation) -> None:
            model = written()
            metadata.stamp(model, preparation)
            path.write_bytes(model.SerializeToString())

        def as_model(device: torch.device) -> Model:
            return OnnxModel(written(), self._options, device)

        return Trainable(module, module.head, (".onnx",), save, as_model)

    def to_onnx(self, example: Tensor) -> ModelProto:
        from ncmi_plugins.onnx_graph.surgery import copy

        return copy(self.proto)


def _declare_classes(model: ModelProto, before: int, after: int) -> None:
    """For a graph with a new head: its outputs have another width, and other tools' lists of classes are stale."""
    from ncmi_plugins.onnx_graph.surgery import refill

    del model.graph.value_info[:]
    for output in model.graph.output:
        for axis in output.type.tensor_type.shape.dim[1:]:
            if axis.dim_value == before:
                axis.dim_value = after
    refill(model.metadata_props, (entry for entry in model.metadata_props if entry.key.lower() not in CLASS_KEYS))


def _count_parameters(model: ModelProto) -> int | None:
    """Weights, leaving out shapes and the scales and zero points of quantisation."""
    graph = model.graph
    widened = {node.output[0] for node in graph.node if node.op_type == "Cast"} - {value.name for value in graph.output}
    scales = {
        name
        for node in graph.node
        if node.op_type.endswith("uantizeLinear") or (node.op_type == "Mul" and node.input[0] in widened)
        for name in node.input[1:]
    }
    tensors = [t for t in graph.initializer if t.name not in scales] + [
        n.attribute[0].t for n in graph.node if n.op_type == "Constant"
    ]
    return sum(math.prod(t.dims) for t in tensors if t.dims and t.data_type != t.INT64) or None


class OnnxLoader:
    """An .onnx file, with its weights inside or beside it."""

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".onnx")

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model:
        refuse_lfs_pointer(Path(source))
        return OnnxModel(Path(source), options, device)

    def accepts_object(self, model: object) -> bool:
        return type(model).__name__ == "ModelProto"  # by name, to spare the import

    def wrap(self, model: ModelProto, options: ModelOptions, device: torch.device) -> Model:
        return OnnxModel(model, options, device)
