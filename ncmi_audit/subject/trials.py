"""Trying recipes and class maps on a seeded sample, to let the evidence choose."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts import Split
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import Indices, Pixels
from ncmi_audit.measures.statistics import standard_error
from ncmi_audit.record import ClassMap, Trial
from ncmi_audit.subject.subject import Subject, Tried

FIRST, MOST = 64, 2048
_GLANCES = (16, 32)  # enough to be rid of recipes that are far off
_RACE_PIXELS = 128 * 224**2  # past this, and a quarter of the split, only a close race goes on
_FIT_MATTERS = 1.5  # times the cross-entropy
_ROOM = 2**27  # bytes of decoded images, for each of the geometries
_KEPT_LOGITS = 2**19  # for each subject
_WORTH_KEEPING = 0.02  # of the split
_WORST_LOSS = 100.0  # what a probability of zero, or a NaN, costs a recipe


@dataclass(frozen=True)
class RecipeCandidate:
    subject: Subject
    mapping: int


def _but_for_the_fit(candidate: RecipeCandidate) -> tuple:
    recipe = candidate.subject.recipe
    return recipe.name, recipe.bgr, recipe.layout, recipe.geometry.shape, candidate.mapping


class Trials:
    """Each subject sees the same images in the same order, and none of them twice."""

    def __init__(self, split: Split, maps: list[ClassMap], seed: int) -> None:
        self._split = split
        self._drawn = np.random.default_rng(seed).permutation(len(split))[:MOST]
        self.sample = split.take(self._drawn)
        self.maps = maps
        self._quarter = len(split) // 4
        self.labels = np.array([[m.outputs.get(name, 0) for name in split.classes] for m in maps])[
            :, self.sample.labels
        ]
        self._pixels: dict[Geometry, Pixels] = {}
        self._losses: dict[Subject, np.ndarray] = {}  # maps × images
        self._predicted: dict[Subject, np.ndarray] = {}
        self._kept = defaultdict[Subject, list[Tensor]](list)

    def sizes(self, most: int = MOST) -> Iterator[int]:
        size = FIRST
        most = min(most, len(self.sample))
        while size < most:
            yield size
            size *= 2
        yield most

    def candidates(self, subjects: list[Subject]) -> list[RecipeCandidate]:
        return [RecipeCandidate(subject, index) for subject in subjects for index in range(len(self.maps))]

    def seen(self, subject: Subject) -> int:
        return len(self._predicted.get(subject, ()))

    def _logits(self, subject: Subject, images: Indices) -> Iterator[Tensor]:
        geometry = subject.recipe.geometry
        pixels = self._pixels.setdefault(geometry, Pixels(self.sample, geometry, keep=True, room=_ROOM))
        return subject.stream(pixels, images)

    def extend(self, subject: Subject, size: int) -> None:
        for logits in self._logits(subject, range(self.seen(subject), min(size, len(self.sample)))):
            self._record(subject, logits.cpu())
            if self.seen(subject) * subject.outputs <= _KEPT_LOGITS:
                self._kept[subject].extend(logits)

    def tried(self, subject: Subject) -> Tried | None:
        """Its logits so far, if they spare scoring enough work."""
        logits = dict(zip(self._drawn.tolist(), self._kept[subject], strict=False))
        return Tried(self._split, logits) if len(logits) >= _WORTH_KEEPING * len(self._split) else None

    def _record(self, subject: Subject, logits: Tensor) -> None:
        start = self.seen(subject)
        labels = torch.from_numpy(self.labels[:, start : start + len(logits)])
        losses = (-logits.log_softmax(1).gather(1, labels.T).T).nan_to_num(_WORST_LOSS).clamp(max=_WORST_LOSS)
        self._losses[subject] = np.hstack([self._losses.get(subject, np.empty((len(self.maps), 0))), losses.numpy()])
        self._predicted[subject] = np.hstack([self._predicted.get(subject, np.empty(0, int)), logits.argmax(1).numpy()])

    def losses(self, candidate: RecipeCandidate, size: int) -> np.ndarray:
        self.extend(candidate.subject, size)
        return self._losses[candidate.subject][candidate.mapping, :size]

    def outcomes(self, candidate: RecipeCandidate, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Labels and predictions."""
        self.extend(candidate.subject, size)
        return self.labels[candidate.mapping, :size], self._predicted[candidate.subject][:size]

    def correct(self, candidate: RecipeCandidate, size: int) -> np.ndarray:
        return np.equal(*self.outcomes(candidate, size)).astype(float)

    def mends(self, subject: Subject, holder: RecipeCandidate) -> int:
        """How many of the holder's first mistakes it gets right. It can lead by no more, and need see no others."""
        wrong = np.flatnonzero(self.correct(holder, FIRST) == 0)
        predicted = [label for logits in self._logits(subject, wrong) for label in logits.argmax(1).tolist()]
        return int(np.equal(predicted, self.labels[holder.mapping, wrong]).sum())

    def behind(self, candidate: RecipeCandidate, leader: RecipeCandidate, size: int, errors: float = 3) -> bool:
        gap = self.losses(candidate, size) - self.losses(leader, size)
        return bool(gap.mean() > errors * standard_error(gap))

    def _loss(self, candidate: RecipeCandidate, size: int) -> float:
        return round(float(self.losses(candidate, size).mean()), 6)

    def _errors(self, candidate: RecipeCandidate, leader: RecipeCandidate, size: int) -> float:
        """The standard errors by which it may trail. Another class map costs no passes, and so gets every chance."""
        if size < FIRST:
            return 4
        affordable = max(self._quarter, _RACE_PIXELS // math.prod(candidate.subject.recipe.geometry.size))
        return 1.25 if 2 * size > affordable and candidate.subject is not leader.subject else 3

    def _heat(self, candidates: list[RecipeCandidate]) -> RecipeCandidate:
        """The sample doubles, and those that are behind drop out."""
        for size in (*(glance for glance in _GLANCES if glance < len(self.sample)), *self.sizes()):
            leader = min(candidates, key=lambda candidate: self._loss(candidate, size))
            candidates = [c for c in candidates if not self.behind(c, leader, size, self._errors(c, leader, size))]
            if len(candidates) == 1:
                break
        return leader

    def race(self, candidates: list[RecipeCandidate]) -> RecipeCandidate:
        """The lowest raw cross-entropy. Only the winner under the usual crop tries other ways of fitting the picture.

        If those matter much, that first heat was no fair test, and all race.
        """
        geometries = [candidate.subject.recipe.geometry for candidate in candidates]
        usual = {geometry.shape: geometry for geometry in reversed(geometries)}.values()
        first = self._heat([each for each in candidates if each.subject.recipe.geometry in usual])
        later = [each for each in candidates if each.subject.recipe.geometry not in usual]
        winner = self._heat([first, *(each for each in later if _but_for_the_fit(each) == _but_for_the_fit(first))])
        unfair = self._loss(first, FIRST) > _FIT_MATTERS * self._loss(winner, FIRST) or self.near_chance(winner, FIRST)
        return self._heat(candidates) if later and unfair else winner

    def gains(self, challenger: RecipeCandidate, holder: RecipeCandidate, points: float) -> float | None:
        """The challenger's lead in accuracy, if it is real and at least `points`."""
        for size in self.sizes(512):
            lead = self.correct(challenger, size) - self.correct(holder, size)
            if lead.mean() + 2 * standard_error(lead) < points:
                return None
            if lead.mean() >= points and lead.mean() > 3 * standard_error(lead):
                return float(lead.mean())
        return None

    def copies(self, subject: Subject, original: Subject) -> bool:
        """Whether it has nearly the original's loss on each image, as a compressed copy does and no other model."""
        if subject.outputs != original.outputs:
            return False
        own, theirs = (self.losses(RecipeCandidate(each, 0), FIRST) for each in (subject, original))
        return bool(np.abs(own - theirs).mean() <= 0.2 * theirs.mean())

    def beats(self, challenger: RecipeCandidate, holder: RecipeCandidate) -> bool:
        """Clearly, in cross-entropy. The sample grows only while the challenger leads."""
        if any(self.behind(challenger, holder, glance, errors=1.5) for glance in _GLANCES):
            return False
        for size in self.sizes(512):
            if self.behind(holder, challenger, size):
                return True
            gap = self.losses(challenger, size) - self.losses(holder, size)
            if gap.mean() >= standard_error(gap) / 2 or not gap.any():
                return False
        return False

    def near_chance(self, candidate: RecipeCandidate, most: int = MOST) -> bool:
        outputs = candidate.subject.outputs
        return all(near_chance(*self.outcomes(candidate, size), outputs) for size in self.sizes(most))

    def trial(self, candidate: RecipeCandidate) -> Trial:
        size = self.seen(candidate.subject)
        method = f"; {self.maps[candidate.mapping].method}" if len(self.maps) > 1 else ""
        return Trial(
            recipe=(candidate.subject.recipe.describe() if candidate.subject.takes_images else "as saved") + method,
            samples=size,
            cross_entropy=self.losses(candidate, size).mean(),
            error=1 - self.correct(candidate, size).mean(),
        )


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    counts = np.bincount(labels)
    return float(np.mean(np.bincount(labels, predicted == labels)[counts > 0] / counts[counts > 0]))


def near_chance(labels: np.ndarray, predicted: np.ndarray, outputs: int) -> bool:
    """Judged on balanced accuracy, which always naming the largest class does not raise."""
    present = np.unique(labels)
    chance = np.isin(predicted, present).mean() / len(present) if len(present) > 1 else 1 / outputs
    margin = max(0.1 * (1 - chance), 2 * math.sqrt(chance * (1 - chance) / len(labels)))
    return bool(balanced_accuracy(labels, predicted) <= min(chance + margin, (1 + chance) / 2))


def fit_permutation(labels: np.ndarray, predicted: np.ndarray) -> tuple[dict[int, int], float]:
    """The relabelling that best fits the predictions, and its balanced accuracy on images it was not fitted to."""
    from scipy.optimize import linear_sum_assignment

    classes, rows = np.unique(labels, return_inverse=True)
    outputs = np.union1d(classes, predicted)
    columns = np.searchsorted(outputs, predicted)

    def fit(part: slice) -> np.ndarray:
        counts = 1e-3 * (classes[:, None] == outputs)  # with no evidence, a class stays where it is
        np.add.at(counts, (rows[part], columns[part]), 1)
        return linear_sum_assignment(counts / counts.sum(1, keepdims=True).clip(min=1), maximize=True)[1]

    hits = np.empty(len(labels), bool)
    for this, other in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
        hits[this] = fit(other)[rows[this]] == columns[this]
    mapping = dict(zip(classes.tolist(), outputs[fit(slice(None))].tolist(), strict=True))
    return mapping, balanced_accuracy(labels, np.where(hits, labels, -1))
