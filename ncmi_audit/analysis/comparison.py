"""One model held against another on the same samples."""

from dataclasses import dataclass

import numpy as np

from ncmi_audit.measures.class_drops import ClassDrops, class_drops
from ncmi_audit.measures.per_sample import paired_ncmi_margin
from ncmi_audit.measures.statistics import mcnemar, paired_interval
from ncmi_audit.record import ClassMap, Comparison, Gallery, SplitScores, Table
from ncmi_audit.scoring.pictures import picture_of
from ncmi_audit.scoring.scorer import Scored

_CLASSES, _FLIPS = 10, 16


@dataclass
class Answers:
    """What a model said of each image: all that a baseline need give, and all that an earlier report keeps."""

    predicted: np.ndarray  # as the data's classes, since two models may order their outputs differently; −1 is unknown
    correct: np.ndarray
    confidence: np.ndarray
    cross_entropy: np.ndarray

    @classmethod
    def of(cls, scored: Scored) -> "Answers":
        samples = scored.samples
        classes = class_of_outputs(scored.pixels.split.classes, scored.subject.class_map, scored.subject.outputs)
        return cls(classes[samples.predicted], samples.correct, samples.confidence, samples.cross_entropy)


def class_of_outputs(classes: list[str], class_map: ClassMap, outputs: int) -> np.ndarray:
    """An output that is none of the classes gets a number of its own."""
    class_of = len(classes) + np.arange(outputs)
    for place, name in enumerate(classes):
        if name in class_map.outputs:
            class_of[class_map.outputs[name]] = place
    return class_of


def drops_by_class(first: Answers, other: Scored) -> ClassDrops:
    return class_drops(other.labels, first.correct, other.samples.correct)


def _hit_hardest(first: Answers, other: Scored) -> Table | None:
    drops = drops_by_class(first, other)
    names = other.subject.output_names
    rows = [
        [names[drops.labels[i]], drops.samples[i], drops.before[i], drops.after[i], -drops.drops[i]]
        for i in np.flatnonzero(drops.past(0))[:_CLASSES]
    ]
    if not rows:
        return None
    return Table(
        title="Classes hit hardest",
        note="The worst of many small samples: some of each drop is chance.",
        columns={
            "Class": "text",
            "Images": "count",
            "Recall before": "percent",
            "After": "percent",
            "Change": "points",
        },
        rows=rows,
    )


def _flips(first: Answers, other: Scored, broken: np.ndarray) -> Gallery | None:
    samples = other.samples
    names = other.subject.output_names
    harm = (samples.cross_entropy.clip(max=1e9) - first.cross_entropy)[broken]
    pictures = [
        picture_of(
            other,
            index,
            f"was: {names[samples.labels[index]]} ({first.confidence[index]:.0%})",
            f"now: {names[samples.predicted[index]]} ({samples.confidence[index]:.0%})",
        )
        for index in broken[np.argsort(-harm, kind="stable")[:_FLIPS]].tolist()
    ]
    return Gallery(title="Right before, wrong now", pictures=pictures) if pictures else None


def tightness(before: SplitScores, after: SplitScores, first: Scored, last: Scored) -> int:
    """1 if NCMI is lower beyond chance with each model at its own best temperature, where scale plays no part."""
    if before.ncmi_fitted is None or after.ncmi_fitted is None or before.ncmi is None or after.ncmi is None:
        return 0
    margin = max(0.01 * before.ncmi_fitted, paired_ncmi_margin(before, first.samples, after, last.samples))
    return int(after.ncmi_fitted < before.ncmi_fitted - margin) - int(after.ncmi_fitted > before.ncmi_fitted + margin)


def compare(first: Answers, other: Scored) -> Comparison:
    before = first.correct
    after = other.samples.correct
    broken = np.flatnonzero(before & ~after)
    fixed = int((after & ~before).sum())
    predicted = Answers.of(other).predicted
    changed = np.where(first.predicted < 0, np.isin(predicted, other.pixels.split.labels), first.predicted != predicted)
    return Comparison(
        change=(fixed - len(broken)) / len(before),
        change_interval=paired_interval(fixed, len(broken), len(before)),
        mcnemar_p=mcnemar(fixed, len(broken)),
        broken=len(broken),
        fixed=fixed,
        changed=int(changed.sum()),
        hit_hardest=_hit_hardest(first, other),
        flips=_flips(first, other, broken),
    )
