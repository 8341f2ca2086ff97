"""What the page shows of unlabelled images: the signals, the classes that drifted, and the strangest images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.analysis.drift import Estimate, Estimator
from ncmi_audit.data.images import thumbnail
from ncmi_audit.data.pixels import Pixels
from ncmi_audit.record import Chart, Gallery, Picture, Series, Table
from ncmi_audit.scoring.scorer import Scored
from ncmi_audit.scoring.store import joined

_SHOWN = 24
_LEAST_RATIO, _LEAST_FALL = 1.25, 0.03  # in a class's share, and in its mean confidence


@dataclass
class Predictions:
    predicted: np.ndarray
    confidence: np.ndarray
    distance: np.ndarray  # KL to the nearest centroid of the reference

    @classmethod
    def of(cls, chunks: Iterable[Tensor], reference: Scored) -> "Predictions":
        centroids = reference.sums.centroids().clamp(min=1e-30).log().float().cpu()

        def figures(logits: Tensor) -> Tensor:
            log_p = logits.log_softmax(1).clamp(min=-1e4)
            p = log_p.exp()
            distance = (p * log_p).sum(1) - (p @ centroids.T).amax(1)
            return torch.stack([logits.argmax(1), p.amax(1), distance.clamp(min=0)], 1)

        predicted, confidence, distance = joined(map(figures, chunks), 3).T
        return cls(predicted.astype(np.int64), confidence, distance)


def signal_exhibits(estimator: Estimator, estimate: Estimate) -> tuple[Chart, Table]:
    links = estimator.links
    best = min(links, key=lambda name: links[name].gap)
    link = links[best]
    value = estimate.values[best]
    ends = [min(value, *link.values), max(value, *link.values)]
    chart = Chart(
        title="What the signal says of error",
        x_label=best,
        y_label="error",
        y_format="percent",
        series=[
            Series(name="the reference, corrupted", x=link.values.tolist(), y=link.errors.tolist(), line=False),
            Series(
                name="the unlabelled images", x=[value], y=[link.error_at(value)], sizes=[1], line=False, named=False
            ),
            Series(x=list(ends), y=list(map(link.error_at, ends)), guide=True),
        ],
    )
    table = Table(
        title="Signals",
        note="A gap is the mean miss on a kind of corruption that the line was not fitted on. Each signal takes any "
        "change in the mix of classes for a change in error.",
        columns={
            "Signal": "text",
            "Gap": "percent",
            "Reference": "number",
            "Now": "number",
            "Error that it implies": "percent",
        },
        rows=[
            [name, each.gap, each.values[0], estimate.values[name], each.error_at(estimate.values[name])]
            for name, each in sorted(links.items(), key=lambda pair: pair[1].gap)
        ],
    )
    return chart, table


def drifted_classes(reference: Scored, now: Predictions) -> Table:
    """By predicted class: those whose share or confidence has moved beyond chance, allowing for their number."""
    from scipy.special import ndtri

    names = reference.subject.output_names
    sides = (reference.samples, now)
    counts = np.array([np.bincount(side.predicted, minlength=len(names)) for side in sides])
    totals = counts.sum(1, keepdims=True)
    shares = counts / totals
    sums = np.array([np.bincount(side.predicted, side.confidence, len(names)) for side in sides])
    confidence = sums / counts.clip(min=1)
    pooled = counts.sum(0) / totals.sum()
    critical = -ndtri(0.05 / (4 * np.count_nonzero(pooled)))
    share_z = np.abs(shares[1] - shares[0]) / np.sqrt(pooled * (1 - pooled) * (1 / totals).sum() + 1e-18)
    fall = confidence[0] - confidence[1]
    spread = max(side.confidence.std() for side in sides) * np.sqrt((1 / counts.clip(min=1)).sum(0)) + 1e-9
    moved = (share_z > critical) & (shares.max(0) > _LEAST_RATIO * shares.min(0))
    doubted = (fall / spread > critical) & (fall > _LEAST_FALL) & (counts.min(0) >= 5)
    rows: list[list[str | float | None]] = []
    for output in sorted(np.flatnonzero(moved | doubted), key=lambda each: -max(share_z[each], (fall / spread)[each])):
        words = ["more often" if shares[1, output] > shares[0, output] else "less often"] * int(moved[output])
        sure = [each[output] if count[output] else None for each, count in zip(confidence, counts, strict=True)]
        rows.append([names[output], ", ".join(words + ["less sure"] * int(doubted[output])), *shares[:, output], *sure])
    return Table(
        title="Classes that drifted",
        note="By the model's answer, and beyond chance.",
        columns={
            "Class": "text",
            "Change": "text",
            "Share before": "percent",
            "Share now": "percent",
            "Confidence before": "percent",
            "Confidence now": "percent",
        },
        rows=rows,
    )


def strangest(pixels: Pixels, now: Predictions, names: list[str]) -> Gallery:
    pictures = [
        Picture(
            images=[thumbnail(pixels.one(index))],
            caption=[f"model: {names[now.predicted[index]]} ({now.confidence[index]:.0%})", pixels.split.ids[index]],
        )
        for index in np.argsort(-now.distance, kind="stable")[:_SHOWN].tolist()
    ]
    note = "Their outputs lie farthest from every class's centroid on the reference."
    return Gallery(title="Least like any class", note=note, pictures=pictures)
