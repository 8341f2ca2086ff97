"""Outputs saved from any runtime, standing in for the model that gave them."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts import Model, ModelFacts
from ncmi_audit.errors import AuditError, Unsupported, listing
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import PathIndex, name_key, read_archive, read_rows
from ncmi_plugins.models.stated import refuse_lfs_pointer

_NAME_KEYS = ("files", "filenames", "file_names", "names", "paths", "ids")
_CLASS_KEYS = ("classes", "class_names")
_NOT_SCORES = {"label", "target", "class", "prediction", "predicted", "pred", "index", "id", "", "unnamed: 0"}
_SCORE_STEM = re.compile(r"(logits?|scores?|prob(abilit(y|ies)|a|s)?|p|class|outputs?|out|y)?[ _.-]?")
_MEASUREMENT = re.compile(
    r"\b(latency|elapsed|duration|timestamp|confidence|entropy|ms)\b|^(time|loss|correct|fold|epoch)$"
)
_LAYOUT = "Give each row a file name and then one score per class."
Contents = tuple[list[str], np.ndarray, list[str] | None]


def _from_npz(path: Path, options: ModelOptions) -> Contents:
    arrays = read_archive(path)
    tables = [key for key, array in arrays.items() if array.ndim == 2 and array.dtype.kind in "fiu"]
    wanted = options.output_name or ("logits" if "logits" in tables or len(tables) != 1 else tables[0])
    texts = [key for key, array in arrays.items() if array.dtype.kind in "US" and key not in _CLASS_KEYS]
    names = next((key for key in _NAME_KEYS if key in arrays), texts[0] if len(texts) == 1 else None)
    if wanted not in tables or names is None or len(arrays[names]) != len(arrays[wanted]):
        raise AuditError(
            f"{path} holds {listing(f'{key} {array.shape}' for key, array in arrays.items())}.",
            "Save numpy.savez(path, files=names, logits=scores), with a row of scores for each name.",
        )
    classes = next((arrays[key].astype(str).tolist() for key in _CLASS_KEYS if key in arrays), None)
    return (
        [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in arrays[names].tolist()],
        arrays[wanted],
        classes,
    )


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        negative = re.fullmatch(
            r"\((\d*[.,]?\d+)\)|(\d*[.,]?\d+)-", cell
        )  # as a spreadsheet's accounting format has it
        return -float((negative[1] or negative[2]).replace(",", ".")) if negative else None


def _columns(rows: list[list[str]]) -> tuple[int, list[int], bool]:
    """The column of file names, those of scores, and whether the first row is headings."""
    first = rows[0]
    body = rows[1:200]
    places = range(len(first))
    texts = [p for p in places if any(row[p] for row in body) and all(_number(row[p]) is None for row in body)]
    key = max(texts, key=lambda p: (len({row[p] for row in body}), "." in body[0][p]), default=0)
    numeric = [place for place in places if place != key and place not in texts]
    after = [place for place in numeric if place > key]
    counted = bool(after) and [first[place] for place in after] == list(map(str, range(len(after))))
    headed = counted or any(_number(first[place]) is None for place in numeric)
    # With no headings to tell by, a number before the file name is a row index.
    return key, [p for p in numeric if name_key(first[p]) not in _NOT_SCORES] if headed else after or numeric, headed


def _strays(headings: list[str]) -> list[str]:
    """Beside a numbered run of headings, all others; else those that name a measurement."""
    stems = Counter(match[1] for heading in headings if (match := re.fullmatch(r"(.*?)\d+", heading)))
    stem, count = max(stems.items(), key=lambda pair: pair[1], default=("", 0))
    if count > 1 and _SCORE_STEM.fullmatch(stem.lower()):
        return [heading for heading in headings if not re.fullmatch(rf"{re.escape(stem)}\d+", heading)]
    return [heading for heading in headings if _MEASUREMENT.search(name_key(heading))]


def _from_table(path: Path, findings: list[Finding]) -> Contents:
    rows = list(read_rows(path))
    width = max(map(len, rows), default=0)
    notes = [row for row in rows if len(row) < min(2, width) or (len(row) < width and _number(row[-1]) is None)]
    rows = [row for row in rows if row not in notes]
    if width < 2 or len(rows) < 2:
        raise AuditError(f"{path} is not a table of scores.", _LAYOUT)
    if ragged := [row[0] for row in rows if len(row) != width]:
        raise AuditError(f"In {path}, some rows have fewer cells than others: {listing(ragged)}.", _LAYOUT)
    first = rows[0]
    key, columns, headed = _columns(rows)
    if headed and (strays := _strays([first[column] for column in columns])):
        columns = [column for column in columns if first[column] not in strays]
        detail = f"{listing(strays)} in {path} were not taken for class scores."
        findings.append(Finding(level="note", title="Some columns were left out", detail=detail))
    if not columns:
        raise AuditError(f"{path} has no column of scores.", _LAYOUT)
    numbered = {column: re.fullmatch(r"(.*?)(\d+)", first[column].lower()) for column in columns}
    if headed and all(match and _SCORE_STEM.fullmatch(match[1]) for match in numbered.values()):
        columns.sort(key=lambda column: int(numbered[column][2]))  # type: ignore[index]
    rows = [row for row in rows if not (headed and row == first)]
    scores = np.empty((len(rows), len(columns)), np.float32)
    for place, row in enumerate(rows):
        if None in (values := [_number(row[column]) for column in columns]):
            raise AuditError(
                f"In {path}, the row of {row[key]} has {row[columns[values.index(None)]]!r} for a score.", _LAYOUT
            )
        scores[place] = values
    headings = [first[column] for column in columns]
    generic = len({re.sub(r"\d+$", "", heading) for heading in headings}) == 1 and headings == sorted(
        headings, key=lambda h: (len(h), h)
    )
    return [row[key] for row in rows], scores, headings if headed and not generic else None


class SavedLogits(Model):
    def __init__(self, path: Path, options: ModelOptions) -> None:
        self._path = path
        findings: list[Finding] = []
        contents = _from_npz(path, options) if path.suffix.lower() == ".npz" else _from_table(path, findings)
        names, self._scores, classes = contents
        if len(set(names)) < len(names):
            distinct, counts = np.unique(names, return_counts=True)
            raise AuditError(
                f"{path} repeats {listing(distinct[counts > 1])}.", "Name each file once, with its folder if need be."
            )
        self._index = PathIndex(names)
        self._claimed: dict[int, str] = {}
        stated = {path.name: Preparation(classes=classes)} if classes else {}
        self.facts = ModelFacts(
            format="saved logits", runtime="saved elsewhere", files=[path], stated=stated, findings=findings
        )

    def __call__(self, inputs: Tensor) -> Tensor:
        raise Unsupported("saved logits cannot be run on new images")

    def lookup(self, ids: Sequence[str]) -> Tensor:
        found = [self._index.find(name) for name in ids]
        if strays := [name for name, rows in zip(ids, found, strict=True) if len(rows) != 1]:
            raise AuditError(
                f"{self._path} has no row, or several, for {listing(strays)}.", "Key the rows by path within the split."
            )
        for name, (row,) in zip(ids, found, strict=True):
            if self._claimed.setdefault(row, name) != name:
                raise AuditError(
                    f"One row of {self._path} matches both {self._claimed[row]} and {name}.",
                    "Key the rows by path within the split.",
                )
        return torch.from_numpy(self._scores[[row for (row,) in found]].astype(np.float32))


class SavedLogitsLoader:
    """An .npz or CSV file of logits or probabilities, keyed by file name."""

    def accepts(self, source: str) -> bool:
        return source.lower().endswith((".npz", ".csv", ".tsv"))

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model:
        refuse_lfs_pointer(Path(source))
        return SavedLogits(Path(source), options)
