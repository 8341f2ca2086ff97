"""The tables with a row for each image."""

import csv
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from ncmi_audit.analysis.drift_exhibits import Predictions
from ncmi_audit.analysis.probing import Probed
from ncmi_audit.scoring.scorer import Scored

_COLUMNS = ["model", "split", "file", "label", "predicted", "correct", "confidence", "cross_entropy", "distance"]
_LAST_COLUMNS = ["suspect_label", "checksum"]
_CHUNK = 10_000


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell


def _figure(value: float) -> str:
    return "" if math.isnan(value) else f"{value + 0:.6g}"


@dataclass
class Rows:
    """One model on one split."""

    split: str
    scored: Scored
    checksum: Callable[[int], str] | None = None
    probed: Probed | None = None
    suspect: np.ndarray | None = None

    def cells(self, extra: list[str]) -> Iterator[list]:
        scored = self.scored
        samples = scored.samples
        ids = scored.pixels.split.ids
        front = [as_text(scored.subject.name), as_text(self.split)]
        names = list(map(as_text, scored.subject.output_names))
        probe_columns = self.probed.columns(len(ids)) if self.probed else {}
        suspect = np.zeros(len(ids), bool) if self.suspect is None else self.suspect
        table = [
            suspect,
            samples.labels,
            samples.predicted,
            samples.confidence,
            samples.cross_entropy,
            samples.distance,
        ]
        table += [probe_columns.get(name, np.full(len(ids), np.nan)) for name in extra]
        for start in range(0, len(ids), _CHUNK):
            rows = zip(*(column[start : start + _CHUNK].tolist() for column in table), strict=True)
            for index, (doubted, label, predicted, *values) in enumerate(rows, start):
                answer = [names[label], names[predicted], int(label == predicted), *map(_figure, values)]
                last = [names[predicted] * doubted, self.checksum(index) if self.checksum else ""]
                yield [*front, as_text(ids[index]), *answer, *last]


def _write(path: Path, headings: list[str], rows: Iterable[list]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(chain([headings], rows))


def write_samples(path: Path, parts: list[Rows]) -> None:
    extra = list(dict.fromkeys(name for part in parts if part.probed for name in part.probed.column_names()))
    _write(
        path, [*_COLUMNS, *map(as_text, extra), *_LAST_COLUMNS], (row for part in parts for row in part.cells(extra))
    )


def write_predictions(path: Path, ids: Sequence[str], names: list[str], found: Predictions) -> None:
    columns = zip(ids, found.predicted, found.confidence, found.distance, strict=True)
    rows = ([as_text(name), as_text(names[output]), *map(_figure, values)] for name, output, *values in columns)
    _write(path, ["file", "predicted", "confidence", "distance"], rows)
