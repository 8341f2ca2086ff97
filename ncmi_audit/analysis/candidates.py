"""Judging a stage's candidates against the model that it was given, and choosing one."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts import Budget, Candidate, Degradation, Sample, Subject
from ncmi_audit.measures.accumulator import measure
from ncmi_audit.measures.divergence import divergence
from ncmi_audit.measures.statistics import paired_interval, standard_error

# Noise on a calibrated model's logits costs about KL/2 of top-1, and a third of that again is kept in hand.
_DROP_PER_KL, _MARGIN_PER_KL = 1 / 2, 1 / 6
_CLASS_NOISE = 0.4  # how far harmless noise can move the probability of one borderline image
_SAME = 1.1  # sizes or latencies this close count as equal
_CALL_MS = 0.03  # and so do latencies that differ by no more than the cost of a call


def _class_drop(before: Tensor, after: Tensor, labels: Tensor) -> float:
    """The most that any class's mean probability falls, less what its few images leave to chance.

    A mean over all images hides a rare class. Probabilities show its loss on fewer images than recall does.
    """
    lost = (before.softmax(1) - after.softmax(1)).gather(1, labels[:, None])[:, 0]
    counts = labels.bincount()
    drops = labels.bincount(lost) / counts - _CLASS_NOISE / counts.sqrt()
    return float(drops[counts > 0].max())


def _blurred_drops(before: Tensor, after: Tensor, labels: Tensor) -> np.ndarray:
    """Right or wrong, blurred across the decision boundary: the mean is nearly the drop in top-1, with less noise."""

    def lead(logits: Tensor) -> Tensor:
        return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)

    top = before.topk(2).values
    blur = max(1e-6, 0.1 * float((top[:, 0] - top[:, 1]).median()))
    return ((lead(before) / blur).sigmoid() - (lead(after) / blur).sigmoid()).numpy()


def _decisive_kl(before: Tensor, after: Tensor) -> np.ndarray:
    """Each image's KL over its two likeliest classes and the rest as one. Shifts within the rest change no answer."""
    top = before.topk(2).indices

    def three(logits: Tensor) -> Tensor:
        scores = logits.double().log_softmax(1)
        return torch.cat([scores.gather(1, top), scores.scatter(1, top, -1e4).logsumexp(1, keepdim=True)], 1)

    return (three(before).exp() * (three(before) - three(after))).sum(1).numpy()


class CandidateEvaluator:
    """`limit` and `class_limit` are the drops in top-1 and in a class's recall that are allowed, as fractions.

    Only `unseen` images, which no model was trained on, can show a drop themselves. On others, KL stands for it.
    """

    def __init__(self, given: Subject, sample: Sample, limit: float, class_limit: float, unseen: bool) -> None:
        self.sample = sample
        self._unseen = unseen
        self._limit = limit
        self._class_limit = class_limit
        self._before = given(sample.images).cpu().clamp(min=-1e4)
        # A part of the sample must not be a few of its classes.
        self._order = torch.randperm(len(sample.labels), generator=torch.Generator().manual_seed(0))

    def unchanged(self) -> Degradation:
        return self._compare(self._before, self._before, self.sample.labels)

    def degradation(self, model: Subject, images: int | None = None) -> Degradation:
        rows = self._order[:images]
        after = model(self.sample.images[rows]).cpu().nan_to_num(0, 1e4, -1e4)
        return self._compare(self._before[rows], after, self.sample.labels[rows])

    def _compare(self, before: Tensor, after: Tensor, labels: Tensor) -> Degradation:
        was_right = before.argmax(1) == labels
        is_right = after.argmax(1) == labels
        old = measure(before, labels)
        new = measure(after, labels)
        kl = max(0.0, float(divergence(before.double().log_softmax(1), after.double().log_softmax(1))))
        # Top-1 on a few hundred images is too coarse for a limit of a point, so it can only veto.
        least_drop, _ = paired_interval(
            int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum()), len(labels)
        )
        vetoed = least_drop > self._limit or _class_drop(before, after, labels) > self._class_limit
        estimates = [(_DROP_PER_KL * kl, _MARGIN_PER_KL * kl)]
        if self._unseen:
            drops = _DROP_PER_KL * _decisive_kl(before, after)
            estimates.append((float(drops.mean()), 2 * standard_error(drops)))
            drops = _blurred_drops(before, after, labels)  # retraining moves the outputs far, and not at random
            estimates.append((float(drops.mean()), standard_error(drops) + 1 / len(drops)))
        likely_drop, margin = min(estimates, key=sum)
        return Degradation(
            kl=kl,
            changed=float((before.argmax(1) != after.argmax(1)).double().mean()),
            error=new.error,
            cross_entropy=new.cross_entropy or 0.0,
            drop=new.error - old.error,
            ncmi=new.ncmi,
            ncmi_shift=None if new.ncmi is None or old.ncmi is None else abs(new.ncmi - old.ncmi),
            likely_drop=likely_drop,
            margin=margin,
            passes=likely_drop + margin <= self._limit and not vetoed,
        )


@dataclass(eq=False)
class Evaluated:
    candidate: Candidate | None  # None for the model that the stage was given
    degradation: Degradation
    size: int
    latency: float
    file: str = ""  # where it was kept

    @property
    def name(self) -> str:
        return self.candidate.name if self.candidate else "as given"


def _quickest(rows: list[Evaluated]) -> list[Evaluated]:
    fastest = min(row.latency for row in rows)
    return [row for row in rows if row.latency <= _SAME * fastest + _CALL_MS]


def _likely_drop(row: Evaluated) -> float:
    return row.degradation.likely_drop


def most_accurate(rows: list[Evaluated], limit: float) -> Evaluated:
    """The fastest of those that the images cannot tell from the best."""
    rows = [row for row in rows if row.degradation.passes] or rows
    best = min(rows, key=_likely_drop).degradation
    slack = max(limit / 4, best.margin / 2)
    return min(_quickest([row for row in rows if _likely_drop(row) <= best.likely_drop + slack]), key=_likely_drop)


def cheapest(rows: list[Evaluated], goal: str, limit: float) -> Evaluated:
    """Among those that pass: size if it is the goal, then speed, then KL. If none does, the closest."""
    passing = [row for row in rows if row.degradation.passes]
    if not passing:
        return min(rows, key=_likely_drop)
    if goal == "size":
        smallest = min(row.size for row in passing)
        passing = [row for row in passing if row.size <= _SAME * smallest]
    quick = _quickest(passing)
    favoured = [
        row for row in quick if row.candidate and row.candidate.favoured and row.degradation.changed <= limit / 2
    ]
    return min(favoured or quick, key=lambda row: row.degradation.kl)


def fitting(rows: list[Evaluated], budget: Budget) -> list[Evaluated]:
    return [row for row in rows if budget.excess(row.size, row.latency) <= 1]


def nearest(rows: list[Evaluated], budget: Budget) -> Evaluated:
    return min(rows, key=lambda row: budget.excess(row.size, row.latency))


def front(rows: list[Evaluated]) -> list[Evaluated]:
    """Those that no more accurate candidate matches in both size and latency."""
    found: list[Evaluated] = []
    for row in sorted(rows, key=lambda row: (not row.degradation.passes, _likely_drop(row))):
        if not any(other.size <= 1.02 * row.size and other in _quickest([other, row]) for other in found):
            found.append(row)
    return found
