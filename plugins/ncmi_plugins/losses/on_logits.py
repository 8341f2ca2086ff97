"""Losses that need only the logits."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional

from ncmi_audit.contracts import LossContext
from ncmi_audit.errors import AuditError
from ncmi_audit.toolkit import Centroids, CMICLoss, divergence
from ncmi_plugins.losses.base import BuiltInLoss


class CrossEntropy(BuiltInLoss):
    """Plain cross-entropy, with label smoothing if asked."""

    defaults: ClassVar = {"smoothing": 0.0}

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        return functional.cross_entropy(logits, labels, label_smoothing=min(1.0, self.constants["smoothing"]))


class Focal(BuiltInLoss):
    """Focal loss, −(1 − p_y)^γ ln p_y."""

    defaults: ClassVar = {"gamma": 2.0}

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        nll = functional.cross_entropy(logits, labels, reduction="none")
        doubt = (-(-nll).expm1()).clamp(min=1e-12)  # for γ < 1 the power has no slope at zero
        return (doubt ** self.constants["gamma"] * nll).mean()


class CMIC(BuiltInLoss):
    """CE + λ·CMI − β·Γ: tighten each class's outputs and push the classes apart."""

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        options = context.options
        lam, beta = (0.1, 0.05) if context.first_pass else (0.7, 0.4)
        lam, beta = lam if options.lam is None else options.lam, beta if options.beta is None else options.beta
        self.cmic = CMICLoss(context.outputs, lam, beta, options.target_ncmi)
        for logits, labels in context.first_pass() if context.first_pass else ():
            self.cmic.observe(logits, labels)

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        return self.cmic(logits, labels)

    def report(self) -> dict[str, Any]:
        lam = round(float(self.cmic.lam), 6)
        target = self.cmic.target_ncmi
        if target is None:
            return {"lam": lam, "beta": self.cmic.beta}
        return {"lam": lam, "beta": lam * target, "target_ncmi": target, "ncmi": float(self.cmic.ncmi)}


class MCMI(BuiltInLoss):
    """CE − λ·CMI with frozen centroids: makes a trained model a better teacher."""

    spreads_outputs = True

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        if context.first_pass is None:
            raise AuditError("MCMI takes its centroids from a trained model.", "Train with ce, then use finetune.")
        self.constants = {"lam": context.options.lam}
        self.centroids = Centroids(context.outputs, memory=10**9)
        for logits, labels in context.first_pass():
            self.centroids.to(logits.device).update(logits.softmax(1), labels)

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        log_p = logits.log_softmax(1)
        spread = divergence(log_p, self.centroids.log_of(labels))
        return functional.nll_loss(log_p, labels) - self.constants["lam"] * spread
