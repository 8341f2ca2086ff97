"""Thresholds that keep a promise on new images, with 95 % confidence."""

import math

import numpy as np

from ncmi_audit.record import Coverage

_RISK = 0.05
_STEPS = 200
_STARTS = (0.0, 0.15, 0.5)  # of the way from the fewest images that could do to all


def _curve(confidence: np.ndarray, correct: np.ndarray, counts: np.ndarray) -> list[Coverage]:
    """At about these numbers of the surest images. Thresholds have six decimals, so that they can be copied exactly."""
    order = np.argsort(-confidence, kind="stable")
    hits = correct[order].cumsum()
    thresholds = np.unique(np.floor(confidence[order][counts - 1] * 1e6) / 1e6)[::-1]
    kept = np.searchsorted(-confidence[order], -thresholds, side="right")
    return [
        Coverage(threshold=threshold, coverage=count / len(order), accuracy=hits[count - 1] / count)
        for threshold, count in zip(thresholds, kept, strict=True)
        if count
    ]


def coverage_curve(confidence: np.ndarray, correct: np.ndarray) -> list[Coverage]:
    return _curve(confidence, correct, np.ceil(np.linspace(0.05, 1, 20) * len(correct) - 1e-9).astype(int))


def accuracy_threshold(confidence: np.ndarray, correct: np.ndarray, target: float) -> Coverage | None:
    """The lowest confidence above which accuracy reaches the target; None if these images cannot show one.

    Thresholds are tested in falling order until one fails, which spends no risk on the later ones. A few early
    mistakes could end that too soon, so it begins at three places, which share the risk.
    """
    from scipy.special import bdtr

    risk = _RISK / len(_STARTS)
    if (fewest := math.ceil(math.log(risk) / math.log(target))) > len(correct):
        return None
    curve = _curve(confidence, correct, np.linspace(fewest, len(correct), _STEPS).round().astype(int))
    counts = np.rint([point.coverage * len(correct) for point in curve]).astype(int)
    errors = np.rint([1 - point.accuracy for point in curve] * counts).astype(int)
    shown = [*(bdtr(errors, counts, 1 - target) <= risk), False]
    starts = (int(share * len(curve)) for share in _STARTS)
    reached = [shown.index(False, start) - 1 for start in starts if shown[start]]
    return curve[max(reached)] if reached else None


def recall_threshold(scores: np.ndarray, target: float) -> float | None:
    """From the scores of one class's images: the highest that the target share of new ones will reach."""
    from scipy.special import bdtr

    allowed = int((bdtr(np.arange(len(scores)), len(scores), 1 - target) <= _RISK).sum())
    if not allowed:
        return None
    exact = float(np.sort(scores)[allowed - 1])
    step = 10.0 ** (math.floor(math.log10(exact)) - 5) if exact > 1e-300 else 1
    return math.floor(exact / step) * step
