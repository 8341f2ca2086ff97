"""Judging a stage's candidates against the model that it was given, and choosing one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ncmi_audit.contracts import Candidate, Degradation, Sample, Subject
from ncmi_audit.measures.accumulator import measure
from ncmi_audit.measures.divergence import divergence
from ncmi_audit.measures.statistics import paired_interval
from ncmi_audit.record import Chart, Exhibits, Format, Series, Table

# Noise on a calibrated model's logits costs about KL/2 of top-1. A quarter of the limit is kept in hand.
_KL_PER_DROP = 2 * 0.75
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


class CandidateEvaluator:
    """`limit` and `class_limit` are the drops in top-1 and in a class's recall that are allowed, as fractions."""

    def __init__(self, given: Subject, sample: Sample, limit: float, class_limit: float) -> None:
        self.sample = sample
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
        return Degradation(
            kl=kl,
            changed=float((before.argmax(1) != after.argmax(1)).double().mean()),
            error=new.error,
            cross_entropy=new.cross_entropy or 0.0,
            drop=new.error - old.error,
            ncmi=new.ncmi,
            ncmi_shift=None if new.ncmi is None or old.ncmi is None else abs(new.ncmi - old.ncmi),
            passes=kl <= _KL_PER_DROP * self._limit and not vetoed,
        )


@dataclass(eq=False)
class Evaluated:
    candidate: Candidate | None  # None for the model that the stage was given
    degradation: Degradation
    size: int
    latency: float

    @property
    def name(self) -> str:
        return self.candidate.name if self.candidate else "as given"


def choose(rows: list[Evaluated], goal: str, limit: float) -> Evaluated:
    """For accuracy, the most accurate. Else, among those that pass: size if it is the goal, then speed, then KL."""
    if goal == "accuracy":
        return min(rows, key=lambda row: (row.degradation.error, row.degradation.cross_entropy))
    passing = [row for row in rows if row.degradation.passes]
    if not passing:
        return min(rows, key=lambda row: row.degradation.kl)
    if goal == "size":
        smallest = min(row.size for row in passing)
        passing = [row for row in passing if row.size <= _SAME * smallest]
    fastest = min(row.latency for row in passing)
    quick = [row for row in passing if row.latency <= _SAME * fastest + _CALL_MS]
    favoured = [
        row for row in quick if row.candidate and row.candidate.favoured and row.degradation.changed <= limit / 2
    ]
    return min(favoured or quick, key=lambda row: row.degradation.kl)


def _chart(given: Evaluated, status: dict[Evaluated, str]) -> Chart:
    series = []
    for name in ("passes", "too lossy", "chosen"):
        if rows := [row for row in status if status[row] == name]:
            kl = [max(row.degradation.kl, 1e-8) for row in rows]
            labels = [row.name for row in rows]
            series.append(Series(name=name, x=list(kl), y=[row.latency for row in rows], labels=labels, line=False))
    span = [x for each in series for x in each.x if x]
    series.append(Series(name="as given", x=[min(span), max(span)], y=[given.latency] * 2, guide=True))
    return Chart(
        title="Damage and latency", x_label="KL from the given model", y_label="latency, ms", log_x=True, series=series
    )


def exhibits(given: Evaluated, rows: list[Evaluated], chosen: Evaluated, images: str, limit: float | None) -> Exhibits:
    """With a `limit`, the candidates were held to it."""
    status = {row: "" if limit is None else "passes" if row.degradation.passes else "too lossy" for row in rows}
    status[chosen] = "chosen"
    shares = {row: row.candidate.shares if row.candidate else {} for row in (given, *rows)}
    extra: dict[str, Format] = {name: "percent" for own in shares.values() for name in own}
    note = f"On {images}, none of them in the sign-off split; latency is for one image."
    if limit is not None and len(rows) > 1:
        note += f" A candidate passes if its KL from the given model is at most {_KL_PER_DROP * limit:.3g}"
        note += ", and it loses no class."
    columns: dict[str, Format] = {"Candidate": "text", "Status": "text", "Size": "size", "Latency, ms": "number"}
    table = Table(
        title="Candidates",
        note=note,
        columns={
            **columns,
            **extra,
            "Error": "percent",
            "NCMI": "number",
            "KL": "number",
            "Predictions changed": "percent",
        },
        rows=[
            [
                *(row.name, status.get(row, ""), row.size, row.latency),
                *map(shares[row].get, extra),
                *(row.degradation.error, row.degradation.ncmi, row.degradation.kl, row.degradation.changed),
            ]
            for row in (given, *rows)
        ],
    )
    return Exhibits(charts=[_chart(given, status)] if limit is not None and len(rows) > 2 else [], tables=[table])
