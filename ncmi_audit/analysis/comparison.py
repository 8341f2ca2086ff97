"""One model held against another on the same samples."""

import numpy as np

from ncmi_audit.measures.statistics import mcnemar, paired_interval
from ncmi_audit.record import Comparison, Gallery, Table
from ncmi_audit.scoring.describe import picture_of
from ncmi_audit.scoring.scorer import Scored

_CLASSES, _FLIPS = 10, 16


def _predicted_classes(scored: Scored) -> np.ndarray:
    """Predictions as the data's classes, since two models may order their outputs differently."""
    classes, outputs = scored.pixels.split.classes, scored.subject.class_map.outputs
    class_of = len(classes) + np.arange(scored.subject.outputs)
    for place, name in enumerate(classes):
        if name in outputs:
            class_of[outputs[name]] = place
    return class_of[scored.samples.predicted]


def _hit_hardest(first: Scored, other: Scored) -> Table | None:
    sizes = np.bincount(other.labels)
    before, after = (np.bincount(other.labels, s.samples.correct) / sizes.clip(min=1) for s in (first, other))
    rows = [
        [other.subject.output_names[label], sizes[label], before[label], after[label], after[label] - before[label]]
        for label in np.argsort(after - before, kind="stable")[:_CLASSES]
        if after[label] < before[label]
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


def _flips(first: Scored, other: Scored, broken: np.ndarray) -> Gallery | None:
    samples, names = other.samples, other.subject.output_names
    harm = (samples.cross_entropy.clip(max=1e9) - first.samples.cross_entropy)[broken]
    pictures = [
        picture_of(
            other,
            index,
            f"was: {names[samples.labels[index]]} ({first.samples.confidence[index]:.0%})",
            f"now: {names[samples.predicted[index]]} ({samples.confidence[index]:.0%})",
        )
        for index in broken[np.argsort(-harm, kind="stable")[:_FLIPS]].tolist()
    ]
    return Gallery(title="Right before, wrong now", pictures=pictures) if pictures else None


def compare(first: Scored, other: Scored) -> Comparison:
    before, after = first.samples.correct, other.samples.correct
    broken, fixed = np.flatnonzero(before & ~after), int((after & ~before).sum())
    return Comparison(
        change=(fixed - len(broken)) / len(before),
        change_interval=paired_interval(fixed, len(broken), len(before)),
        mcnemar_p=mcnemar(fixed, len(broken)),
        broken=len(broken),
        fixed=fixed,
        changed=int((_predicted_classes(first) != _predicted_classes(other)).sum()),
        hit_hardest=_hit_hardest(first, other),
        flips=_flips(first, other, broken),
    )
