"""Losses on f, the input of the last linear layer."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ncmi_audit.contracts import LossContext
from ncmi_audit.errors import AuditError
from ncmi_plugins.losses.base import BuiltInLoss


class FeatureLoss(BuiltInLoss):
    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        if context.head is None:
            raise AuditError(
                f"The loss {context.settings.loss} works on the input of a final linear layer, and this model "
                "has none.",
                "Use cmic, ce, focal or mcmi.",
            )
        self._head = (context.head,)  # in a tuple, since it belongs to the network and not to this module

    @property
    def head(self) -> nn.Linear:
        return self._head[0]


class Center(FeatureLoss):
    """Center loss: CE + (w/2)·mean ‖f − c_y‖², with learned centres."""

    defaults: ClassVar = {"weight": 0.01}

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.centres = nn.Parameter(torch.zeros(context.outputs, self.head.in_features))

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor) -> Tensor:
        weight = self.constants["weight"]
        centres = self.centres[labels]
        # The centres' gradient is freed of w, or with a small w they would hardly move.
        centres = centres.detach() + (centres - centres.detach()) / max(weight, 1e-12)
        return functional.cross_entropy(logits, labels) + weight / 2 * (features - centres).square().sum(1).mean()


class LGM(FeatureLoss):
    """Large-margin Gaussian mixture loss, whose class means are the rows of the head."""

    defaults: ClassVar = {"alpha": 0.1, "weight": 0.1}

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        if self.head.bias is None or self.head.out_features != context.outputs:
            raise AuditError(
                "L-GM needs a final linear layer with a bias and an output per class.", "Use another loss."
            )

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor) -> Tensor:
        means = self.head.weight
        distances = (features.square().sum(1, True) + means.square().sum(1)) / 2 - features @ means.T
        margins = 1 + self.constants["alpha"] * functional.one_hot(labels, len(means))
        own = distances.gather(1, labels[:, None]).mean()
        return functional.cross_entropy(-distances * margins, labels) + self.constants["weight"] * own

    @torch.no_grad()
    def finish(self) -> None:
        """−½‖f − μ‖² is μ·f − ½‖μ‖², but for a term that all classes share."""
        self.head.bias.copy_(-self.head.weight.square().sum(1) / 2)


class OPL(FeatureLoss):
    """Orthogonal projection loss: CE + w·[(1 − s) + γ·d], on cosines within (s) and between (d) classes."""

    defaults: ClassVar = {"weight": 1.0, "gamma": 0.5}

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor) -> Tensor:
        unit = functional.normalize(features, dim=1, eps=1e-6)
        cosines = unit @ unit.T
        between = labels[:, None] != labels
        within = (~between).fill_diagonal_(False)
        slack = ((1 - cosines) * within).sum() / within.sum().clamp(min=1)
        overlap = (cosines.abs() * between).sum() / between.sum().clamp(min=1)
        penalty = slack + self.constants["gamma"] * overlap
        return functional.cross_entropy(logits, labels) + self.constants["weight"] * penalty
