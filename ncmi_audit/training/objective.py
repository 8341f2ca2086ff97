"""What is trained, as a function from pixels to logits, and the terms of its loss."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ncmi_audit.contracts import Batch
from ncmi_audit.data.pixels import unit_pixels
from ncmi_audit.devices import autocast
from ncmi_audit.errors import Unsupported
from ncmi_audit.measures.divergence import divergence
from ncmi_audit.subject.subject import Subject
from ncmi_audit.training.networks import autocast_for


def distillation(student: Tensor, teacher: Tensor, temperature: float, teacher_only: bool) -> Tensor:
    """T²·KL(teacher at T ‖ student at T); or KL(teacher at T ‖ student), which is TTM."""
    target = (teacher / temperature).log_softmax(1).clamp(min=-1e4)
    if teacher_only:
        return divergence(target, student.log_softmax(1))
    return temperature**2 * divergence(target, (student / temperature).log_softmax(1))


def in_training_precision(
    subject: Subject, precision: str, device: torch.device, student_dtype: torch.dtype | None
) -> Callable[[Tensor], Tensor]:
    """From pixels to logits. ONNX Runtime has no quick half precision, so a float graph moves to torch for it."""
    if not subject.is_onnx:
        return autocast(subject.device, student_dtype)(subject)
    if not autocast_for(precision, device, nn.Identity()):
        return subject
    with suppress(Unsupported):
        network = subject.trainable().module
        if dtype := autocast_for(precision, device, network):
            return autocast(device, dtype)(Classifier(subject, network, None).to(device).eval())
    return subject


@dataclass
class Teacher:
    """A subject that answers in the student's terms, seeing the same view through its own preprocessing."""

    subject: Subject
    logits: Callable[[Tensor], Tensor]
    order: Tensor | None = None  # of its outputs, where it is not the student's

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        geometry = self.subject.recipe.geometry
        if geometry.grey and images.shape[1] == 3:
            luma = torch.tensor([0.299, 0.587, 0.114], device=images.device).view(3, 1, 1)
            images = (unit_pixels(images) * luma).sum(1, keepdim=True)
        if images.shape[2:] != geometry.size:
            mode = "bicubic" if geometry.interpolation == "bicubic" else "bilinear"
            images = functional.interpolate(unit_pixels(images), geometry.size, mode=mode, antialias=True)
        logits = self.logits(images.expand(-1, 1 if geometry.grey else 3, -1, -1))
        return logits if self.order is None else logits[:, self.order]


class Classifier(nn.Module):
    """A network behind a subject's preprocessing. `features` is the head's input in the latest call."""

    def __init__(self, subject: Subject, network: nn.Module, head: nn.Linear | None) -> None:
        super().__init__()
        self.network = network
        self.features: Tensor | None = None
        self._subject = subject
        self._head = [head] if head is not None else []  # in a list, since it belongs to the network

    def _keep_features(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self.features = inputs[0].flatten(1).float()

    def keeping_features(self) -> AbstractContextManager[object]:
        return self._head[0].register_forward_pre_hook(self._keep_features) if self._head else nullcontext()

    def forward(self, images: Tensor) -> Tensor:
        return self._subject.to_logits(self.network(self._subject.normalise(images)))


@dataclass
class TaughtBatch(Batch):
    taught: Tensor  # the teacher's logits


@dataclass
class Distillation:
    teacher: Teacher
    temperature: float
    weight: float
    teacher_only: bool

    def teach(self, batch: Batch, *_: object) -> TaughtBatch:
        """The last transform: a teacher may run in another runtime, which no recorded step could hold."""
        return TaughtBatch(batch.images, batch.labels, batch.clean, self.teacher(batch.clean).to(batch.images.device))

    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        assert isinstance(batch, TaughtBatch)
        return self.weight * distillation(logits, batch.taught, self.temperature, self.teacher_only)


class Objective(nn.Module):
    """A loss plugin's value, or plain cross-entropy, plus any other terms."""

    def __init__(
        self,
        loss: nn.Module | None,
        features: Callable[[], Tensor | None],
        terms: Sequence[Callable[[Tensor, Batch], Tensor]],
    ) -> None:
        super().__init__()
        self.loss = loss
        self._features = features
        self._terms = terms

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.loss is None:
            value = functional.cross_entropy(logits, batch.labels)
        else:
            value = self.loss(logits, batch.labels, self._features())
        return sum((term(logits, batch) for term in self._terms), value)
