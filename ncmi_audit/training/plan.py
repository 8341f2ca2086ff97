"""The defaults of training: how long, how fast, and with what care, for each kind of starting point."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import nn

from ncmi_audit.settings import Training

# From fresh weights; from a finished model; or from one that pruning has badly damaged.
Start = Literal["scratch", "trained", "damaged"]
_STEPS = {"trained": 400, "damaged": 1500}
_WARM_UP = 0.15


@dataclass(frozen=True)
class Plan:
    start: Start
    steps: int
    steps_per_epoch: int
    batch_size: int
    lr: float
    weight_decay: float

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch

    def rate(self, step: int) -> float:
        """One cycle: a linear rise, then half a cosine."""
        rise = max(1.0, _WARM_UP * self.steps)
        if step < rise:
            return self.lr * min(1.0, (step + 1) / rise)
        return self.lr * (1 + math.cos(math.pi * (step - rise) / (self.steps - rise))) / 2

    def marks(self) -> set[int]:
        """The steps after which the model is measured: each epoch's last, or more often in a short run."""
        every = self.steps_per_epoch if self.epochs >= 4 else max(1, self.steps // 6)
        return {*range(every, self.steps, every), self.steps}


def images_needed(settings: Training, start: Start) -> int | None:
    """Where the budget is in steps, a run sees only so many images of a huge set, and no more need be decoded."""
    return None if settings.epochs or start == "scratch" else _STEPS[start] * settings.train_batch_size


def make_plan(settings: Training, start: Start, module: nn.Module, samples: int) -> Plan:
    batch_size = min(settings.train_batch_size, samples)
    steps_per_epoch = samples // batch_size
    if settings.epochs or start == "scratch":
        steps = max(1, round((settings.epochs or 60) * steps_per_epoch))
    else:
        steps = min(_STEPS[start], 30 * steps_per_epoch)
    normalised = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules())
    # With batch norm frozen or folded away, nothing absorbs a large step.
    rates = {"scratch": 0.1 if normalised else 0.01, "trained": 2e-4, "damaged": 0.01}
    weight_decay = settings.weight_decay if settings.weight_decay is not None else 5e-4 * (start == "scratch")
    return Plan(start, steps, steps_per_epoch, batch_size, settings.lr or rates[start], weight_decay)
