"""A model, its loss and its teacher as one module from pixels to a loss, which is what DDP wraps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ncmi_audit.data.pixels import unit_pixels
from ncmi_audit.settings import Training
from ncmi_audit.subject.subject import Subject
from ncmi_audit.training.cmic import divergence


def distillation(student: Tensor, teacher: Tensor, temperature: float, teacher_only: bool) -> Tensor:
    """T²·KL(teacher at T ‖ student at T); or KL(teacher at T ‖ student), which is TTM."""
    target = (teacher / temperature).log_softmax(1).clamp(min=-1e4)
    if teacher_only:
        return divergence(target, student.log_softmax(1))
    return temperature**2 * divergence(target, (student / temperature).log_softmax(1))


class Teacher:
    """A subject that answers in the student's terms, seeing the same view through its own preprocessing."""

    def __init__(self, subject: Subject, order: Tensor | None = None) -> None:
        self.subject, self._order = subject, order

    def __call__(self, images: Tensor) -> Tensor:
        geometry = self.subject.recipe.geometry
        if geometry.grey and images.shape[1] == 3:
            images = (unit_pixels(images) * torch.tensor([0.299, 0.587, 0.114]).to(images.device).view(3, 1, 1)).sum(
                1, True
            )
        if images.shape[2:] != geometry.size:
            mode = "bicubic" if geometry.interpolation == "bicubic" else "bilinear"
            images = functional.interpolate(unit_pixels(images), geometry.size, mode=mode, antialias=True)
        logits = self.subject(images.expand(-1, 1 if geometry.grey else 3, -1, -1))
        return logits if self._order is None else logits[:, self._order]


class Objective(nn.Module):
    def __init__(self, student: Subject, network: nn.Module, head: nn.Linear | None, settings: Training) -> None:
        super().__init__()
        self.network = network
        self.loss: nn.Module = nn.Identity()
        self.autocast: torch.dtype | None = None
        self.temperature = settings.distil_temperature or 4.0
        self._student, self._settings = student, settings
        self._features: Tensor | None = None
        self._hook = head.register_forward_pre_hook(self._keep_features) if head is not None else None

    def _keep_features(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._features = inputs[0].flatten(1)

    def release(self) -> None:
        """Leave the network as it came."""
        if self._hook:
            self._hook.remove()

    def logits(self, images: Tensor) -> Tensor:
        return self._student.to_logits(self.network(self._student.normalise(images)))

    def forward(self, images: Tensor, labels: Tensor, taught: Tensor | None) -> Tensor:
        with torch.autocast(images.device.type, self.autocast, enabled=self.autocast is not None):
            logits = self.logits(images)
        value = self.loss(logits, labels, None if self._features is None else self._features.float())
        if taught is None:
            return value
        settings = self._settings
        weight = 1.0 if settings.distil_weight is None else settings.distil_weight
        return value + weight * distillation(logits, taught, self.temperature, settings.distil == "ttm")
