"""The CMIC loss, as a plain module for any training loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ncmi_audit import distributed, limits
from ncmi_audit.errors import AuditError
from ncmi_audit.measures.accumulator import LOG_FLOOR, NOT_LOGITS, like_probabilities

_IGNORED = -100


def _only_moving(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Running sums follow a module to its device, but not to half precision."""
    return lambda tensor: moved if (moved := fn(tensor)).dtype == tensor.dtype else tensor.to(moved.device)


class Centroids(nn.Module):
    """Decayed sums of each class's outputs, the same on every rank. A class remembers about `memory` samples."""

    sums: Tensor

    def __init__(self, classes: int, memory: int = 100) -> None:
        super().__init__()
        limits.check_table(classes, classes)
        self.decay = 1 - 1 / memory
        # Uniform, with the weight of a single sample: the first real outputs soon outweigh it.
        self.register_buffer("sums", torch.full((classes, classes), 1 / classes))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return super()._apply(_only_moving(fn), recurse)

    def log_of(self, labels: Tensor) -> Tensor:
        """For class indices; for N×C soft labels, the mixture of the logs."""
        rows = (self.sums if labels.ndim > 1 else self.sums[labels]).clamp(min=1e-30)
        logs = rows.log() - rows.sum(1, keepdim=True).log()
        return labels @ logs if labels.ndim > 1 else logs

    @torch.no_grad()
    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        # One overflowed mixed-precision step, which the scaler skips, must not poison the centroids for good.
        probabilities = probabilities.nan_to_num(0)
        if labels.ndim > 1:
            fresh = labels.T @ probabilities
        else:
            fresh = torch.zeros_like(self.sums).index_add_(0, labels, probabilities)
        if distributed.active():
            torch.distributed.all_reduce(fresh)
        self.sums.mul_(self.decay ** fresh.sum(1, keepdim=True)).add_(fresh)


def _as_rows(logits: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """From any form that cross-entropy takes: N×C logits, N indices or N×C soft labels, and which rows count."""
    shapes = f"Got logits of shape {tuple(logits.shape)} and {labels.dtype} labels of shape {tuple(labels.shape)}."
    soft = labels.shape == logits.shape
    if logits.ndim == 1:
        logits = logits[None]
        labels = labels[None]
    indexed = not labels.is_floating_point() and labels.numel() * classes == logits.numel()
    if logits.shape[1:2] != (classes,) or not (soft or indexed):
        raise AuditError(shapes, f"Give N×{classes} logits, with N whole class indices or N×{classes} probabilities.")
    logits = logits.movedim(1, -1).reshape(-1, classes).float()
    if soft:
        return logits, labels.movedim(1, -1).reshape(-1, classes).to(logits), logits.new_ones(len(logits))
    labels = labels.flatten().to(logits.device, torch.int64)
    counted = labels != _IGNORED
    if labels.is_cpu and ((labels < 0) & counted | (labels >= classes)).any():  # a GPU would have to be waited for
        raise AuditError("Some labels are not among the classes.", f"Labels run from 0 to {classes - 1}, or are −100.")
    return logits, labels * counted, counted.float()


class CMICLoss(nn.Module):
    """CE + λ·CMI − β·Γ, called as `loss(logits, labels)` with whatever `nn.CrossEntropyLoss` takes.

    The centroids update on each call in training mode; `observe` starts them from a trained model's outputs.

    Args:
        num_classes: The number of the model's outputs.
        lam: λ, the weight of the scatter within classes.
        beta: β, the weight of the distance between classes.
        target_ncmi: R. If given, λ is a Lagrange multiplier that rises while NCMI is above R, and β = λR.

    Raises:
        AuditError: λ or β is negative, or there are too many classes for the centroids to fit in memory. From a
            call, for labels that do not fit the logits, or probabilities in place of logits.

    Example:
        criterion = CMICLoss(100, lam=0.7, beta=0.4)
        criterion(model(images), labels).backward()
    """

    lam: Tensor
    running: Tensor  # decayed sums of CMI and of floored Γ

    def __init__(
        self, num_classes: int, lam: float = 0.1, beta: float = 0.05, target_ncmi: float | None = None
    ) -> None:
        super().__init__()
        if lam < 0 or beta < 0:
            raise AuditError("λ and β cannot be negative.", "The loss is CE + λ·CMI − β·Γ.")
        self.centroids = Centroids(num_classes)
        self.beta = beta
        self._called = False
        self.target_ncmi = target_ncmi
        self.register_buffer("lam", torch.tensor(float(lam)))
        self.register_buffer("running", torch.zeros(2))

    @property
    def ncmi(self) -> Tensor:
        """Floored NCMI over the last fifty or so training batches."""
        return self.running[0] / self.running[1].clamp(min=1e-12)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return super()._apply(_only_moving(fn), recurse)

    def observe(self, logits: Tensor, labels: Tensor) -> None:
        logits, labels, counted = _as_rows(logits.detach(), labels, len(self.centroids.sums))
        self.to(logits.device).centroids.update(logits.softmax(1) * counted[:, None], labels)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.lam.device != logits.device:
            self.to(logits.device)
        with torch.autocast(logits.device.type, enabled=False):
            logits, labels, counted = _as_rows(logits, labels, len(self.centroids.sums))
            if not self._called and len(logits) > 1 and like_probabilities(logits).all():
                raise AuditError(*NOT_LOGITS)
            self._called = True
            shares = counted / counted.sum().clamp(min=1)
            log_p = logits.log_softmax(1).clamp(min=-1e30)
            p = log_p.exp()
            cmi = shares @ (p * (log_p - self.centroids.log_of(labels))).sum(1)
            differ = 1 - labels @ labels.T if labels.ndim > 1 else labels[:, None] != labels
            pairs = differ * shares[:, None] * shares
            # No gradient through ln P_k: with one, −β·Γ has no lower bound and training only inflates the logits.
            gamma = -(p * (pairs @ log_p.detach())).sum()
            lam = self.lam.clone()
            beta = self.beta if self.target_ncmi is None else lam * self.target_ncmi
            likelihood = (labels * log_p).sum(1) if labels.ndim > 1 else log_p.gather(1, labels[:, None])[:, 0]
            loss = -(shares @ likelihood) + lam * cmi - beta * gamma
            if self.training:
                with torch.no_grad():
                    self.centroids.update(p * counted[:, None], labels)
                    self._track(torch.stack([cmi, -(p * (pairs @ log_p.clamp(min=LOG_FLOOR))).sum()]))
        return loss

    def _track(self, batch: Tensor) -> None:
        if distributed.active():
            torch.distributed.all_reduce(batch)
        self.running.lerp_(batch.nan_to_num(0), 0.02)
        if self.target_ncmi is not None:
            excess = (self.ncmi / self.target_ncmi - 1).clamp(-1, 1)
            self.lam.add_(0.02 * (self.lam + 0.1) * excess).clamp_(0, 10)
