"""The per-sample table."""

import csv
import math
from pathlib import Path

import numpy as np

from ncmi_audit.analysis.probing import Probed
from ncmi_audit.scoring.scorer import Scored

_COLUMNS = ["model", "split", "file", "label", "predicted", "correct", "confidence", "cross_entropy", "distance"]
_CHUNK = 10_000


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell


def write_samples(path: Path, parts: list[tuple[str, Scored, Probed | None]]) -> None:
    """`parts` holds each split's name, a model's outputs on it, and its probes if it was probed."""

    def probe_columns(probed: Probed | None) -> dict[str, np.ndarray]:
        return {name: v for result in probed.results.values() for name, v in result.columns.items()} if probed else {}

    extra = list(dict.fromkeys(name for *_, probed in parts for name in probe_columns(probed)))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS + list(map(as_text, extra)))
        for split, scored, probed in parts:
            samples, ids, front = (
                scored.samples,
                scored.pixels.split.ids,
                [as_text(scored.subject.name), as_text(split)],
            )
            names, columns = list(map(as_text, scored.subject.output_names)), probe_columns(probed)
            probes = {
                index: [
                    "" if name not in columns or math.isnan(columns[name][row]) else f"{columns[name][row]:.6g}"
                    for name in extra
                ]
                for row, index in enumerate(probed.indices.tolist() if probed else [])
            }
            table = (samples.labels, samples.predicted, samples.confidence, samples.cross_entropy, samples.distance)
            for start in range(0, len(ids), _CHUNK):
                rows = zip(*(column[start : start + _CHUNK].tolist() for column in table), strict=True)
                writer.writerows(
                    [
                        *front,
                        as_text(ids[index]),
                        names[label],
                        names[predicted],
                        int(label == predicted),
                        *(f"{value + 0:.6g}" for value in values),
                        *probes.get(index, [""] * len(extra)),
                    ]
                    for index, (label, predicted, *values) in enumerate(rows, start)
                )
