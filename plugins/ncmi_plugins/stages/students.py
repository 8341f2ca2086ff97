"""A student network that takes the teacher's input and gives its outputs."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.nn import functional

from ncmi_audit.contracts import AuditError, Model, ModelOptions, Sample, StageContext, Subject, TrainConfig
from ncmi_audit.record import Finding
from ncmi_plugins.onnx_graph.export import export
from ncmi_plugins.onnx_graph.graft import grafted
from ncmi_plugins.onnx_graph.runtime import Runner
from ncmi_plugins.stages.head import features_of, head_of
from ncmi_plugins.stages.learn import bears_new_statistics
from ncmi_plugins.stages.trainee import Trainee

_PRETRAINED = TrainConfig(lr=3e-4, steps=3000, optimizer="adamw", weight_decay=0.05, teacher_temperature=4)
_FRESH = replace(_PRETRAINED, lr=4e-3, steps=20_000, epochs=60, pretrained=False)
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_SMALLEST_SIDE = 112  # a network made for photos sees too little of a smaller image
_HEAD_IMAGES = 5000


@dataclass(frozen=True)
class Known:
    name: str
    weights: int  # before the head
    features: int


# Pretrained in timm, the most capable first.
KNOWN = [
    Known("resnet18.a1_in1k", 11_180_000, 512),
    Known("efficientnet_b0.ra_in1k", 4_010_000, 1280),
    Known("mobilenetv3_small_100.lamb_in1k", 1_520_000, 1024),
    Known("mobilenetv3_small_050.lamb_in1k", 570_000, 1024),
]


def _channels(values: list[float] | None, default: float) -> Tensor:
    return torch.tensor(values or [default]).view(-1, 1, 1)


class Student(nn.Module):
    """Undoes the teacher's preprocessing, and applies the network's own."""

    gain: Tensor
    offset: Tensor

    def __init__(self, network: nn.Module, teacher: Subject, own: tuple[list, list], size: tuple[int, int]) -> None:
        super().__init__()
        self.network = network
        self._fed = teacher.preparation()
        self._size = size
        self._probabilities = teacher.probabilities
        step = -1 if self._fed.color == "bgr" else 1
        mean = _channels(self._fed.mean and self._fed.mean[::step], 0)
        std = _channels(self._fed.std and self._fed.std[::step], 1)
        own_mean, own_std = (_channels(values, 1).expand(3, 1, 1) for values in own)
        self.register_buffer("gain", std / own_std)
        self.register_buffer("offset", (mean - own_mean) / own_std)

    def adapted(self, inputs: Tensor) -> Tensor:
        x = inputs.permute(0, 3, 1, 2) if self._fed.layout == "hwc" else inputs
        x = (x[:, [2, 1, 0]] if self._fed.color == "bgr" else x) * self.gain + self.offset
        return x if self._size == self._fed.size else functional.interpolate(x, self._size, mode="bilinear")

    def forward(self, inputs: Tensor) -> Tensor:
        scores = self.network(self.adapted(inputs))
        if not self._probabilities:
            return scores
        return scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(1)


class _AsInTheGraph(nn.Module):
    """With the type and shape of the graph's input, and the shape of its scores."""

    def __init__(self, student: nn.Module, image: torch.Size, scores: tuple[int, ...]) -> None:
        super().__init__()
        self.student = student
        self._image = image
        self._scores = scores

    def forward(self, fed: Tensor) -> Tensor:
        scores = self.student(fed.float() if fed.shape[1:] == self._image else fed.float().reshape(-1, *self._image))
        return scores if scores.shape[1:] == self._scores else scores.reshape(-1, *self._scores)


def _open(name: str, context: StageContext, size: tuple[int, int], outputs: int) -> tuple[Model, bool]:
    """The network, and whether it has been trained."""
    if Path(name).exists():
        return context.open(name, ModelOptions()), True
    if ".py:" not in name and not name.startswith("builtin:"):
        try:
            return context.open(name if ":" in name else f"timm:{name}", ModelOptions(size=_enlarged(size))), True
        except AuditError as error:
            if "." in name:  # a tag asks for those very weights
                raise
            detail = f"{error.cause.rstrip('.')}. It starts from fresh ones, and needs far more training."
            context.report(Finding(level="note", title="The student has no pretrained weights", detail=detail))
    return context.open(f"new:{outputs}", ModelOptions(arch=name, size=size)), False


def _enlarged(size: tuple[int, int]) -> tuple[int, int]:
    factor = max(1, _SMALLEST_SIDE / min(size))
    return round(factor * size[0]), round(factor * size[1])


@torch.no_grad()
def _fit_head(teacher: Subject, context: StageContext, student: Student, head: nn.Linear, outputs: int) -> None:
    """Ridge regression on the teacher's logits, unless the student knows the classes already."""
    batches = (Sample(part.images, teacher(part.images).cpu()) for part in context.training(_HEAD_IMAGES))
    features, logits = map(torch.from_numpy, features_of(teacher, student, head, batches))
    if head.out_features == outputs and (head(features).argmax(1) == logits.argmax(1)).float().mean() > 0.5:
        return
    logits = logits.maximum(logits.amax(1, keepdim=True) - 30)
    logits = logits[:, 1:] - logits[:, :1] if outputs == 1 else logits - logits.mean(1, keepdim=True)
    centre = features.mean(0) * (head.bias is not None)
    gram = (features - centre).T @ (features - centre)
    gram.diagonal().add_(0.1 * gram.diagonal().mean() + 1e-6)
    head.out_features = outputs
    head.weight = nn.Parameter(torch.linalg.solve(gram, (features - centre).T @ logits).T.contiguous())
    if head.bias is not None:
        head.bias = nn.Parameter(logits.mean(0) - head.weight @ centre)


def student_of(teacher: Subject, context: StageContext, name: str) -> Trainee:
    original = teacher.model.to_onnx(teacher.example)
    runner = Runner(original, teacher.entry.output_name)
    scores = next(runner.observe([runner.scores], teacher.example))[runner.scores].shape[1:]
    outputs = runner(teacher.example).shape[1]
    size = teacher.preparation().size
    assert size
    model, pretrained = _open(name, context, size, outputs)
    stated = list(model.facts.stated.values())
    own = next(((each.mean, each.std) for each in stated if each.mean and each.std), _IMAGENET)
    if Path(name).exists():
        size = model.facts.size or next((each.size for each in stated if each.size), size)
    elif pretrained:
        size = _enlarged(size)
    copy = model.trainable(torch.rand(4, 3, *size, generator=torch.Generator().manual_seed(0)))
    student = Student(copy.module, teacher, own, size)
    if pretrained:
        _fit_head(teacher, context, student, head_of(copy), outputs)

    def graph() -> ModelProto:
        network = export(_AsInTheGraph(student, teacher.example.shape[1:], scores), runner.feed(teacher.example))
        return grafted(original, runner.scores, network)

    short = Path(name).name.rpartition(":")[2]
    summary = f"It was distilled into {short}, from {'pretrained' if pretrained else 'fresh'} weights."
    config = replace(_PRETRAINED, train_batch_norm=bears_new_statistics(student)) if pretrained else _FRESH
    trainee = Trainee(short.partition(".")[0], summary, student, copy.head, config, graph)
    trainee.graph()  # one that cannot be exported is refused before it is trained
    return trainee
