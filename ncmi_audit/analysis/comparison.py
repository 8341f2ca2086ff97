"""One model held against another on the same samples."""

import numpy as np

from ncmi_audit.measures.class_drops import ClassDrops, class_drops
from ncmi_audit.measures.per_sample import paired_ncmi_margin
from ncmi_audit.measures.statistics import mcnemar, paired_interval
from ncmi_audit.record import Comparison, Gallery, SplitScores, Table
from ncmi_audit.scoring.describe import picture_of
from ncmi_audit.scoring.scorer import Scored

_CLASSES, _FLIPS = 10, 16


def _predicted_classes(scored: Scored) -> np.ndarray:
    """Predictions as the data's classes, since two models may order their outputs differently."""
    classes = scored.pixels.split.classes
    outputs = scored.subject.class_map.outputs
    class_of = len(classes) + np.arange(scored.subject.outputs)
    for place, name in enumerate(classes):
        if name in outputs:
            class_of[outputs[name]] = place
    return class_of[scored.samples.predicted]


def drops_by_class(first: Scored, other: Scored) -> ClassDrops:
    return class_drops(other.labels, first.samples.correct, other.samples.correct)


def _hit_hardest(first: Scored, other: Scored) -> Table | None:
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


def _flips(first: Scored, other: Scored, broken: np.ndarray) -> Gallery | None:
    samples = other.samples
    names = other.subject.output_names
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


def tightness(before: SplitScores, after: SplitScores, first: Scored, last: Scored) -> int:
    """1 if NCMI is lower beyond chance with each model at its own best temperature, where scale plays no part."""
    if before.ncmi_fitted is None or after.ncmi_fitted is None or before.ncmi is None or after.ncmi is None:
        return 0
    margin = max(0.01 * before.ncmi_fitted, paired_ncmi_margin(before, first.samples, after, last.samples))
    return int(after.ncmi_fitted < before.ncmi_fitted - margin) - int(after.ncmi_fitted > before.ncmi_fitted + margin)


def compare(first: Scored, other: Scored) -> Comparison:
    before = first.samples.correct
    after = other.samples.correct
    broken = np.flatnonzero(before & ~after)
    fixed = int((after & ~before).sum())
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
