"""A table that labels images, wherever those lie."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.errors import AuditError, NoLabels, listing
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import SPLIT_NAMES, PathIndex, clean_path, name_key, read_rows
from ncmi_plugins.datasets.labels import LABEL_NAMES, encode, multi_label, named, pick, wanted_columns


@lru_cache(64)
def _mark(cell: str) -> bool | None:
    """A cell of a one-hot table; None if it is neither 0 nor 1."""
    if cell.lower() in ("", "true", "false"):
        return cell.lower() == "true"
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return None


@dataclass
class Images:
    """The images of one folder, on disk or in an archive."""

    source: str
    name: str  # the folder's own
    other_splits: set[str]  # the folders beside it, in lower case
    files: list[str]
    read: Callable[[int], bytes]


def _file_column(rows: list[list[str]], index: PathIndex) -> int | None:
    """The column that names the most different images; whole names count for more than bare stems."""
    head = rows[:500]

    def worth(column: int) -> float:
        cells = {row[column] for row in head if len(row) > column}
        return sum(1 + 0.1 * ("." in cell) for cell in cells if index.find(cell))

    best = max(range(max(map(len, head), default=0)), key=worth, default=None)
    return best if best is not None and worth(best) else None


class LabelTable:
    """The rows below any title and headings."""

    def __init__(self, file: Path, path: str, index: PathIndex, settings: Settings) -> None:
        rows = list(read_rows(file))
        if settings.image_column:
            headings = next((row for row in rows[:20] if named(row, settings.image_column)), rows[0] if rows else [])
            column: int | None = headings.index(pick("image", settings.image_column, [], headings, path))
        else:
            column = _file_column(rows, index)
        if column is None:
            raise NoLabels(f"No column of {path} names an image in the folder.", "Check that the two belong together.")
        self.path = path
        self.file_column = column

        def is_data(row: list[str]) -> bool:
            # A file that is missing is still data, and is reported.
            cell = row[column] if len(row) > column else ""
            return bool(cell and index.find(cell)) or (len(row) > 1 and cell.lower().endswith(index.suffixes))

        start = next((i for i, row in enumerate(rows) if is_data(row)), len(rows))
        width = max(map(len, rows[start:]), default=0)
        above = [row for row in rows[:start] if len(row) > max(1, column)]
        self.headings = max(reversed(above), key=len, default=[])
        # Headings repeat where files were joined, and a lone cell that names no image is a note.
        self.rows = [row for row in rows[start:] if row != self.headings and (len(row) > 1 or is_data(row))]
        if self.headings and width > len(self.headings):
            ragged = next(row for row in self.rows if len(row) == width)
            raise AuditError(
                f"In {path}, the row {listing(ragged)} has more cells than there are headings.",
                "Put quotation marks around cells that hold the separator.",
            )
        # Roboflow has a column for the images that nobody has labelled.
        if unlabelled := named(self.headings, "unlabeled"):
            place = self.headings.index(unlabelled)
            self.rows = [row for row in self.rows if not _mark("".join(row[place : place + 1]))]
        self.names = [name or f"column {i + 1}" for i, name in enumerate(self.headings or [""] * width)]

    def keep_rows_for(self, images: Images) -> list[int]:
        """Drop the rows that name files of another split. Returns the numbers of those that stay."""
        names = self.column(self.names[self.file_column])
        folders = (set(clean_path(name).lower().split("/")[:-1]) for name in names)
        own = images.name.lower()
        kept = [row for row, parts in enumerate(folders) if own in parts or not parts & images.other_splits]
        if names and not kept:
            raise NoLabels(
                f"{self.path} labels another split, not {images.source}: it lists {listing(names, 2)}.",
                f"Put a label file for {images.source} into that folder.",
            )
        self.rows = [self.rows[row] for row in kept]
        return kept

    def column(self, name: str) -> list[str]:
        place = self.names.index(name)
        return [row[place] if len(row) > place else "" for row in self.rows]

    def label_columns(self, settings: Settings) -> list[str]:
        """One; or for a one-hot table, one for each class."""
        asked = settings.label_column
        row_numbers = ([str(i + first) for i in range(len(self.rows))] for first in (0, 1))
        others = [name for place, name in enumerate(self.names) if place != self.file_column]
        filled = [name for name in others if any(self.column(name))]
        if len(filled) > 1 and self.column(filled[0]) in row_numbers:  # a data frame's index
            others.remove(filled.pop(0))
        likely = [name for name in self.names if name_key(name) in LABEL_NAMES]
        aside = {*wanted_columns(self.names, settings).values(), named(self.names, "unlabeled")}
        marked = {name: sum(_mark(cell) is not None for cell in self.column(name)) for name in others}
        binary = [name for name in others if name not in aside and marked[name] > 0.8 * len(self.rows)]
        if self.headings and len(set(binary) & set(filled)) > 1 and not (asked or likely):
            return [name for name in binary if name in self.headings]
        asked = f"column {asked}" if asked and asked.isdigit() and not self.headings else asked
        return [pick("label", asked, likely or filled, self.names, self.path)]

    def labels(self, columns: list[str]) -> Sequence[str]:
        if len(columns) == 1:
            return self.column(columns[0])
        files = np.array(self.column(self.names[self.file_column]))
        for name in columns:
            if stray := next(
                (pair for pair in zip(files, self.column(name), strict=True) if _mark(pair[1]) is None), None
            ):
                cause = f"In {self.path}, the row of {stray[0]} has {stray[1]!r} under {name}."
                raise AuditError(
                    cause, "Give 0 or 1 for each class, or name the one column of labels with --label-column."
                )
        marks = np.array([list(map(_mark, self.column(name))) for name in columns], bool).T
        if (several := marks.sum(1) > 1).any():
            raise multi_label(self.path, files[several].tolist())
        return [columns[row.argmax()] if row.any() else "" for row in marks]


def _match_files(table: LabelTable, labels: np.ndarray, index: PathIndex) -> tuple[dict[int, int], list[str]]:
    """The row of each image, and the names that are listed more than once with the same label."""
    row_of: dict[int, int] = {}
    missing, unclear, conflicting, repeated = (list[str]() for _ in range(4))
    for row, name in enumerate(table.column(table.names[table.file_column])):
        found = index.find(name)
        if len(found) != 1:
            (unclear if found else missing).append(name or "(blank)")
        elif found[0] in row_of:
            (repeated if labels[row] == labels[row_of[found[0]]] else conflicting).append(name)
        else:
            row_of[found[0]] = row
    faults = {
        "are missing": missing,
        "could each be several files": unclear,
        "are repeated with another label": conflicting,
    }
    if causes := [f"{len(names):,} file(s) {fault}: {listing(names)}." for fault, names in faults.items() if names]:
        causes += [f"Also repeated: {listing(repeated)}."] if repeated else []
        raise AuditError(f"In {table.path}, {' '.join(causes)}", "Correct or remove those rows.")
    return row_of, repeated


def _choose(tables: dict[str, Path], images: Images, index: PathIndex) -> tuple[str, Path]:
    if len(tables) > 1:
        fitting = {
            name: path for name, path in tables.items() if _file_column(list(read_rows(path)), index) is not None
        }
        tables = fitting or tables
    if len(tables) > 1:
        raise AuditError(f"Several files could label {images.source}: {listing(tables)}.", "Choose one with --labels.")
    return next(iter(tables.items()))


def labelled_by_table(images: Images, tables: dict[str, Path], settings: Settings) -> dict[str | None, Split]:
    """`tables` are the files that might label them, by the name to show. A lone split comes under None."""
    files = images.files
    index = PathIndex(files)
    shown, path = _choose(tables, images, index)
    table = LabelTable(path, shown, index, settings)
    label_columns = table.label_columns(settings)
    numbers = table.keep_rows_for(images)
    labels, classes = encode(table.labels(label_columns), f"The data of {shown}")
    if len(label_columns) > 1:  # a class with no image has its column all the same
        known = sorted(label_columns)
        labels = np.array([known.index(named(known, name) or name) for name in classes])[labels]
        classes = known
    row_of, repeated = _match_files(table, labels, index)
    findings = []
    if repeated:
        detail = f"{shown} lists {listing(repeated)} more than once. Each was scored once."
        findings.append(Finding(level="warning", title="Some files are repeated", detail=detail))
    if unlisted := [name for i, name in enumerate(files) if i not in row_of]:
        detail = f"{shown} gives no label for {len(unlisted):,} image(s): {listing(unlisted)}."
        findings.append(Finding(level="warning", title="Images with no label were left out", detail=detail))

    # In the order that class folders would give, so that seeded samples are the same too.
    order = sorted(row_of, key=lambda image: (labels[row_of[image]], files[image]))
    rows = np.array([row_of[image] for image in order], int)
    columns = {wanted: table.column(name) for wanted, name in wanted_columns(table.names, settings).items()}
    place = path.resolve() if Path(shown).exists() else shown
    whole = Split(
        f"{images.source} with {Path(shown).name}",
        [files[image] for image in order],
        labels[rows],
        classes,
        lambda row: images.read(order[row]),
        columns={name: [values[row] for row in rows] for name, values in columns.items()},
        findings=findings,
        label_rows=[f"entry {numbers[row] + 1} of {place}" for row in rows],
    )
    if heading := named(table.names, "split"):
        parts = np.array([value.lower() for value in table.column(heading)])[rows]
        if set(parts) <= set(SPLIT_NAMES):
            return {str(name): whole.take(np.flatnonzero(parts == name)) for name in np.unique(parts)}
    return {None: whole}
