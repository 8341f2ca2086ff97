"""Whether confidence matches accuracy, and the temperature at which it comes closest."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.record import ReliabilityBin

BINS = 15
_RANGE = (1e-4, 1e4)


def reliability(confidence: np.ndarray, correct: np.ndarray) -> list[ReliabilityBin]:
    bins = np.clip(np.ceil(confidence * BINS).astype(int) - 1, 0, BINS - 1)
    totals = zip(np.bincount(bins), np.bincount(bins, confidence), np.bincount(bins, correct), strict=True)
    return [ReliabilityBin(confidence=sure / n, accuracy=hits / n, samples=n) for n, sure, hits in totals if n]


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The expected calibration error over equal-width bins."""
    return sum(b.samples * abs(b.confidence - b.accuracy) for b in reliability(confidence, correct)) / len(correct)


def fit_temperature(chunks: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> float | None:
    """The T that minimises the cross-entropy of logits / T, or None if no finite T does.

    Cross-entropy is convex in s = 1/T, with slope E[z] − z_y and curvature Var[z]: Newton's method inside a bracket.
    """
    low, high = _RANGE
    scale = 1.0
    for _ in range(40):
        slope = curvature = 0.0
        for logits, labels in chunks():
            z = (logits - logits.amax(1, keepdim=True)).clamp_(min=-1e9)
            p = (z * scale).softmax(1)
            true = z.gather(1, labels[:, None])[:, 0]
            mean = p.mul_(z).sum(1)
            counted = true > -1e9  # no temperature helps a true class with probability zero
            slope += float((mean - true)[counted].double().sum())
            curvature += float((torch.linalg.vecdot(p, z) - mean**2)[counted].double().sum())
        low, high = (low, scale) if slope > 0 else (scale, high)
        proposal = scale - slope / curvature if curvature > 0 else math.inf
        if abs(proposal - scale) < 1e-4 * scale:
            return 1 / proposal
        if high < 1.01 * _RANGE[0] or low > 0.99 * _RANGE[1]:
            break
        scale = proposal if low < proposal < high else min(max(math.sqrt(low * high), scale / 4), scale * 4)
    return None
