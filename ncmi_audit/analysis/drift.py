"""Estimating error on unlabelled images.

The reference is corrupted in several ways, and a line is fitted from each signal to the error that follows. The one
that best predicts a kind of corruption that it was not fitted on is used. Every signal also moves when only the mix of
classes does, so that explanation is tested first.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.measures.shift_signals import CONFIDENCE, class_mix, signals
from ncmi_audit.measures.statistics import Z95

_SLIGHT = 0.01  # a fall in mean confidence that says nothing
_HARM = 0.06  # a rise in error that must not be taken for a change of mix
_NEW_MIX = 0.1  # of the images would have to change class, beyond chance
Change = Literal["none", "mix", "accuracy", "unclear"]


@dataclass
class Link:
    """From one signal to error."""

    values: np.ndarray  # under each condition, the clean one first
    errors: np.ndarray
    misses: np.ndarray  # by a line fitted on the other kinds

    @classmethod
    def fitted(cls, values: np.ndarray, errors: np.ndarray, kinds: np.ndarray) -> "Link":
        misses = np.zeros(len(values))
        for kind in np.unique(kinds[1:]):
            held = kinds == kind
            misses[held] = _line(values[~held], errors[~held], values[held]) - errors[held]
        return cls(values, errors, misses[1:])

    @property
    def gap(self) -> float:
        return float(np.abs(self.misses).mean())

    @property
    def margin(self) -> float:
        return Z95 * float(np.sqrt(np.square(self.misses).mean()))

    def error_at(self, value: float) -> float:
        return float(_line(self.values, self.errors, np.array(value)))


def _line(values: np.ndarray, errors: np.ndarray, at: np.ndarray) -> np.ndarray:
    centred = values - values.mean()
    slope = centred @ errors / max(centred @ centred, 1e-18)
    return (errors.mean() + slope * (at - values.mean())).clip(0, 1)


@dataclass
class Reweighted:
    """The reference, with the classes in the shares that best explain some images."""

    error: float
    margin: float
    explains: bool  # their confidence is no lower than that mix would give
    new_mix: bool
    mix: Tensor


@dataclass
class Estimate:
    error: float | None
    interval: tuple[float, float]
    change: Change
    signal: str
    values: dict[str, float]  # of each signal on the images


class Estimator:
    """All logits are at the reference's best temperature. `shifted` holds a kind of corruption, and the logits of the
    reference's `rows` under it. Signals depend on the number of images, so each is taken on `size` at a time."""

    def __init__(
        self, logits: Tensor, labels: Tensor, rows: Tensor, shifted: Iterable[tuple[str, Tensor]], size: int
    ) -> None:
        self._size = size
        self._classes, self._labels = labels.unique(return_inverse=True)
        self._shares = self._labels.bincount().double() / len(labels)
        reference = _log_probabilities(logits)
        self._confidence = reference.amax(1).exp()
        self._wrong = (logits.argmax(1) != labels).double()
        self._own_mix = self._mix(reference)
        self.reference_error = float(self._wrong.mean())
        self._signals = signals(reference, self.reference_error)
        kinds = []
        values = []
        errors = []
        self._disguised: list[tuple[Reweighted, float]] = []  # corruptions that a mix explains, and what each cost
        for kind, own in chain([("", logits[rows])], shifted):
            log_p = _log_probabilities(own)
            kinds.append(kind)
            values.append(self._values(log_p))
            errors.append(float((own.argmax(1) != labels[rows]).double().mean()))
            if (mixed := self._reweighted(log_p)).explains:
                self._disguised.append((mixed, errors[-1] - errors[0]))
        self.links = {
            name: Link.fitted(np.array([each[name] for each in values]), np.array(errors), np.array(kinds))
            for name in self._signals
        }

    def _values(self, log_p: Tensor) -> dict[str, float]:
        order = torch.randperm(len(log_p), generator=torch.Generator().manual_seed(0))
        parts = [log_p[part] for part in order.split(self._size) if len(part) == self._size]
        return {name: float(np.mean([signal(part) for part in parts])) for name, signal in self._signals.items()}

    def _mix(self, log_p: Tensor) -> Tensor:
        return class_mix(log_p[:, self._classes].softmax(1), self._shares)

    def _reweighted(self, log_p: Tensor) -> Reweighted:
        mix = self._mix(log_p)
        chance = float((self._shares * (1 / len(log_p) + 1 / len(self._labels))).sqrt().sum()) * 0.6
        new_mix = float((mix - self._own_mix).abs().sum()) / 2 > _NEW_MIX + chance
        weights = (mix / self._shares)[self._labels] if new_mix else torch.ones_like(self._wrong)
        weights = weights / weights.sum()
        noise = math.sqrt(1 / len(log_p) + float(weights.square().sum()))
        confidence = log_p.amax(1).exp()
        fall = float(weights @ self._confidence - confidence.mean())
        error = float(weights @ self._wrong)
        explains = abs(fall) <= _SLIGHT + 2.5 * noise * float(self._confidence.std())
        return Reweighted(error, Z95 * noise * math.sqrt(max(error, 0.01) * (1 - error)), explains, new_mix, mix)

    def _alike(self, one: Reweighted, other: Reweighted) -> bool:
        if not (one.new_mix and other.new_mix):
            return one.new_mix == other.new_mix
        return bool((one.mix - other.mix).abs().sum() < (one.mix - self._own_mix).abs().sum())

    def estimate(self, logits: Tensor) -> Estimate:
        log_p = _log_probabilities(logits)
        values = self._values(log_p)
        mixed = self._reweighted(log_p)
        fooled = max((harm for other, harm in self._disguised if self._alike(mixed, other)), default=0)
        if mixed.explains and fooled <= _HARM:
            interval = _within(mixed.error - mixed.margin, mixed.error + max(mixed.margin, fooled))
            change: Change = "mix" if mixed.new_mix else "none"
            return Estimate(mixed.error, interval, change, "the reference's error on these classes", values)
        best = min(self.links, key=lambda name: self.links[name].gap)
        link = self.links[best]
        error = link.error_at(values[best])
        margin = math.hypot(link.margin, Z95 * math.sqrt(max(error, 0.01) * (1 - error) / self._size))
        # Confidence is the signal that the mix moves least, so it shows when the best one is being misled.
        steady = self.links[CONFIDENCE]
        other = steady.error_at(values[CONFIDENCE])
        misled = abs(error - other) > float(np.abs(link.misses - steady.misses).max()) + margin
        if mixed.new_mix and (mixed.explains or misled):
            low = min(error - margin, other - steady.margin, mixed.error)
            return Estimate(None, _within(low, max(error + margin, other + steady.margin)), "unclear", best, values)
        change = "accuracy" if error - margin / 2 > self.reference_error else "none"
        return Estimate(error, _within(error - margin, error + margin), change, best, values)


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits.double().nan_to_num(0, 1e4, -1e4).log_softmax(1)


def _within(low: float, high: float) -> tuple[float, float]:
    return max(0.0, low), min(1.0, high)
