"""The per-sample table."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ncmi_audit.analysis.probing import Probed
from ncmi_audit.scoring.scorer import Scored

_COLUMNS = ["model", "split", "file", "label", "predicted", "correct", "confidence", "cross_entropy", "distance"]
_CHUNK = 10_000


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell


def _rows(split: str, scored: Scored, probe_columns: dict[str, np.ndarray], extra: list[str]) -> Iterator[list]:
    samples = scored.samples
    ids = scored.pixels.split.ids
    front = [as_text(scored.subject.name), as_text(split)]
    names = list(map(as_text, scored.subject.output_names))
    blank = np.full(len(ids), np.nan)
    table = [samples.labels, samples.predicted, samples.confidence, samples.cross_entropy, samples.distance]
    table += [probe_columns.get(name, blank) for name in extra]
    for start in range(0, len(ids), _CHUNK):
        rows = zip(*(column[start : start + _CHUNK].tolist() for column in table), strict=True)
        for index, (label, predicted, *values) in enumerate(rows, start):
            figures = ("" if math.isnan(value) else f"{value + 0:.6g}" for value in values)
            yield [*front, as_text(ids[index]), names[label], names[predicted], int(label == predicted), *figures]


def write_samples(path: Path, parts: list[tuple[str, Scored, Probed | None]]) -> None:
    """`parts` holds each split's name, a model's outputs on it, and its probes if it was probed."""

    extra = list(dict.fromkeys(name for *_, probed in parts if probed for name in probed.column_names()))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS + list(map(as_text, extra)))
        for split, scored, probed in parts:
            writer.writerows(_rows(split, scored, probed.columns(len(scored.labels)) if probed else {}, extra))
