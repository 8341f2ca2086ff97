"""The CMIC loss, as a plain module for any training loop."""

import torch
from torch import Tensor, nn

from ncmi_audit import distributed, limits
from ncmi_audit.errors import AuditError
from ncmi_audit.measures.accumulator import LOG_FLOOR
from ncmi_audit.measures.divergence import divergence


class Centroids(nn.Module):
    """Decayed sums of each class's outputs, the same on every rank. A class remembers about `memory` samples."""

    sums: Tensor

    def __init__(self, classes: int, memory: int = 100) -> None:
        super().__init__()
        limits.check_table(classes, classes)
        self.decay = 1 - 1 / memory
        # Uniform, with the weight of a single sample: the first real outputs soon outweigh it.
        self.register_buffer("sums", torch.full((classes, classes), 1 / classes))

    def log_of(self, labels: Tensor) -> Tensor:
        rows = self.sums[labels].clamp(min=1e-30)
        return rows.log() - rows.sum(1, keepdim=True).log()

    @torch.no_grad()
    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        # One overflowed mixed-precision step, which the scaler skips, must not poison the centroids for good.
        fresh = torch.zeros_like(self.sums).index_add_(0, labels, probabilities.nan_to_num(0))
        if distributed.active():
            torch.distributed.all_reduce(fresh)
        self.sums.mul_(self.decay ** fresh.sum(1, keepdim=True)).add_(fresh)


class CMICLoss(nn.Module):
    """CE + λ·CMI − β·Γ, called as `loss(logits, labels)`.

    The centroids update on each call in training mode; `observe` starts them from a trained model's outputs.

    Args:
        num_classes: The number of the model's outputs.
        lam: λ, the weight of the scatter within classes.
        beta: β, the weight of the distance between classes.
        target_ncmi: R. If given, λ is a Lagrange multiplier that rises while NCMI is above R, and β = λR.

    Raises:
        AuditError: λ or β is negative, or there are too many classes for the centroids to fit in memory.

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
        self.target_ncmi = target_ncmi
        self.register_buffer("lam", torch.tensor(float(lam)))
        self.register_buffer("running", torch.zeros(2))

    @property
    def ncmi(self) -> Tensor:
        """Floored NCMI over the last fifty or so training batches."""
        return self.running[0] / self.running[1].clamp(min=1e-12)

    def observe(self, logits: Tensor, labels: Tensor) -> None:
        self.to(logits.device).centroids.update(logits.detach().float().softmax(1), labels)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.lam.device != logits.device:
            self.to(logits.device)
        with torch.autocast(logits.device.type, enabled=False):
            log_p = logits.float().log_softmax(1).clamp(min=-1e30)
            p = log_p.exp()
            cmi = divergence(log_p, self.centroids.log_of(labels))
            pairs = (labels[:, None] != labels).float() / len(labels) ** 2
            # No gradient through ln P_k: with one, −β·Γ has no lower bound and training only inflates the logits.
            gamma = -(p * (pairs @ log_p.detach())).sum()
            lam = self.lam.clone()
            beta = self.beta if self.target_ncmi is None else lam * self.target_ncmi
            loss = nn.functional.nll_loss(log_p, labels) + lam * cmi - beta * gamma
            if self.training:
                with torch.no_grad():
                    self.centroids.update(p, labels)
                    self._track(torch.stack([cmi, -(p * (pairs @ log_p.clamp(min=LOG_FLOOR))).sum()]))
        return loss

    def _track(self, batch: Tensor) -> None:
        if distributed.active():
            torch.distributed.all_reduce(batch)
        self.running.lerp_(batch.nan_to_num(0), 0.02)
        if self.target_ncmi is not None:
            excess = (self.ncmi / self.target_ncmi - 1).clamp(-1, 1)
            self.lam.add_(0.02 * (self.lam + 0.1) * excess).clamp_(0, 10)
