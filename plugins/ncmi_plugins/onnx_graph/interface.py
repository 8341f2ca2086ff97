"""What a classifier's graph takes, and which of its tensors holds the class scores."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto
from torch import Tensor

from ncmi_audit import limits
from ncmi_audit.errors import AuditError, listing
from ncmi_plugins.onnx_graph.surgery import attributes, producers, real_inputs

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}
_SCORE_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8, TensorProto.INT8)
_CARRIERS = {
    "Identity",
    "Cast",
    "Reshape",
    "Flatten",
    "Squeeze",
    "QuantizeLinear",
    "DequantizeLinear",
    "ZipMap",
    "Dropout",
}
_SQUASHERS = {"Softmax", "LogSoftmax", "Sigmoid"}


def declared_shape(value: ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


@dataclass(frozen=True)
class ImageInput:
    name: str
    dtype: torch.dtype
    shape: list[int | None]

    @classmethod
    def of(cls, graph: GraphProto) -> "ImageInput":
        inputs = real_inputs(graph)
        if len(inputs) != 1:
            names = listing(value.name for value in inputs)
            raise AuditError(
                f"The model has {len(inputs)} inputs ({names}).", "Export it with the image as its only input."
            )
        dtype = DTYPES.get(inputs[0].type.tensor_type.elem_type)
        shape = declared_shape(inputs[0])
        if dtype is None or len(shape) not in (0, 2, 3, 4):
            raise AuditError(
                f"The input {inputs[0].name}, of shape {shape}, is not a batch of images.",
                "Export the model to take N×C×H×W, N×H×W×C or flat pixels.",
            )
        image = cls(inputs[0].name, dtype, shape)
        longest = 0 if image.flat else max(filter(None, shape[1:]), default=0)
        if longest > limits.INPUT_SIDE or math.prod(side or 1 for side in shape) > 3 * limits.INPUT_SIDE**2:
            raise AuditError(
                f"The input shape {shape} is past the limit of {limits.INPUT_SIDE} pixels a side.", "Export it smaller."
            )
        return image

    @property
    def flat(self) -> bool:
        """All pixels lie along one axis, whatever axes of length one there are besides."""
        sides = self.shape[1:]
        return len(sides) == 1 or (None not in sides and sum(side != 1 for side in sides) == 1 and sides != [3, 1, 1])

    @property
    def integer_range(self) -> tuple[int, int] | None:
        return None if self.dtype.is_floating_point else (-128, 127) if self.dtype == torch.int8 else (0, 255)

    def picture(self) -> tuple[tuple[Literal["chw", "hwc"], ...], int | None, tuple[int, int] | None]:
        """The possible layouts, and the channels and size where they are fixed."""
        sides = self.shape[1:]
        if self.flat or not sides:
            return ("hwc", "chw") if sides else ("chw", "hwc"), None, None
        first, *_, last = sides = [1, *sides] if len(sides) == 2 else sides
        if first not in (1, 3, None) and last not in (1, 3, None):
            raise AuditError(
                f"The input shape {self.shape} has no axis of 1 or 3 channels.", "Only grey and RGB are supported."
            )
        channels_last = first not in (1, 3) and last in (1, 3)
        channels, height, width = (sides[2], *sides[:2]) if channels_last else sides
        layouts: tuple[Literal["chw", "hwc"], ...] = (
            ("hwc",) if channels_last else ("chw",) if channels else ("chw", "hwc")
        )
        return layouts, channels, (height, width) if height and width else None

    def square_side(self) -> int | None:
        """For a flat input: the side of the grey or colour square that has so many values."""
        length = math.prod(side or 0 for side in self.shape[1:]) if self.flat else 0
        return next((side for c in (1, 3) if length and (side := math.isqrt(length // c)) ** 2 * c == length), None)

    def fit(self, inputs: Tensor) -> Tensor:
        """A four-dimensional batch in the declared rank."""
        if self.flat:
            return inputs.reshape(len(inputs), *(1 if side == 1 else -1 for side in self.shape[1:]))
        return inputs.squeeze(1) if len(self.shape) == 3 and inputs.ndim == 4 else inputs


def before_softmax(name: str, made_by: dict[str, NodeProto]) -> str:
    """Logits hold what probabilities lose to rounding, so the tensor before a final Softmax is the one to read."""
    best = name
    while node := made_by.get(name):
        if node.op_type == "ZipMap" or node.op_type in _SQUASHERS:
            best = node.input[0]
        elif node.op_type not in _CARRIERS and not (node.op_type == "Log" and best == name):
            break
        name = node.input[0]
    return best


def score_tensor(graph: GraphProto, asked: str | None) -> str:
    made_by = producers(graph)

    def plausible(value: ValueInfoProto) -> bool:
        if value.type.HasField("sequence_type"):
            return value.name in made_by and made_by[value.name].op_type == "ZipMap"
        wide = [side for side in declared_shape(value)[1:] if side not in (1, None)]
        return value.type.tensor_type.elem_type in (0, *_SCORE_TYPES) and len(wide) <= 1

    outputs = {value.name: value for value in graph.output}
    shown = listing(f"{name} {declared_shape(value)}" for name, value in outputs.items())
    if asked and asked not in outputs:
        raise AuditError(f"The model has no output {asked!r}.", f"Its outputs are: {shown}.")
    candidates = [outputs[asked]] if asked else list(filter(plausible, graph.output))
    candidates = [value for value in candidates if len(declared_shape(value)) != 1] or candidates
    tensors = {before_softmax(value.name, made_by) for value in candidates}
    if not tensors or (not asked and any(node.op_type == "NonMaxSuppression" for node in graph.node)):
        raise AuditError(
            f"No output holds one score per class: {shown}. The model may be a detector or a segmenter.",
            "Only image classifiers can be audited.",
        )
    if len(tensors) > 1:
        raise AuditError(f"Several outputs could be the class scores: {shown}.", "Choose one with --output-name.")
    return tensors.pop()


def listed_labels(graph: GraphProto) -> list[str] | None:
    """The class labels that scikit-learn's converters put in the graph."""
    for node in reversed(graph.node):
        for name, labels in attributes(node).items() if node.domain == "ai.onnx.ml" else ():
            if name.startswith("classlabels_") and labels:
                return [label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in labels]
    return None


def as_rows(scores: Tensor, images: int) -> Tensor:
    """N×C from N, C, N×C×1×1 and the like. Other shapes are left for the caller to refuse."""
    if scores.ndim == 1 and len(scores) % images == 0:
        return scores.reshape(images, -1)
    return scores.flatten(1) if scores.ndim > 2 and scores[0].numel() == max(scores.shape[1:]) else scores
