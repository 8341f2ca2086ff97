"""A folder of images and a table that labels them."""

from pathlib import Path

import numpy as np

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import SPLIT_NAMES, PathIndex, clean_path, name_key, read_rows, split_name
from ncmi_plugins.datasets.files import (
    TABLE_SUFFIXES,
    as_text,
    file_reader,
    find_images,
    has_class_folders,
    label_tables,
)
from ncmi_plugins.datasets.labels import LABEL_NAMES, encode, named, pick, wanted_columns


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

    def __init__(self, path: Path, index: PathIndex, settings: Settings) -> None:
        rows = list(read_rows(path))
        if settings.image_column:
            headings = next((row for row in rows[:20] if named(row, settings.image_column)), rows[0] if rows else [])
            column: int | None = headings.index(pick("image", settings.image_column, [], headings, path))
        else:
            column = _file_column(rows, index)
        if column is None:
            raise AuditError(
                f"No column of {path} names an image in the folder.", "Check that the two belong together."
            )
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
        self.names = [name or f"column {i + 1}" for i, name in enumerate(self.headings or [""] * width)]

    def keep_rows_for(self, folder: Path) -> list[int]:
        """Drop the rows that name files of another split. Returns the numbers of those that stay."""
        own = folder.absolute()
        names = self.column(self.names[self.file_column])
        beside = [path for path in own.parent.iterdir() if path.name.lower() in SPLIT_NAMES and path.is_dir()]
        others = {path.name.lower() for path in beside if not (path.samefile(own) or (own / path.name).is_dir())}
        folders = (set(clean_path(name).lower().split("/")[:-1]) for name in names)
        kept = [row for row, parts in enumerate(folders) if own.name.lower() in parts or not parts & others]
        if names and not kept:
            raise AuditError(
                f"{self.path} labels another split, not {folder}: it lists {listing(names, 2)}.",
                f"Put a label file for {folder} into that folder.",
            )
        self.rows = [self.rows[row] for row in kept]
        return kept

    def column(self, name: str) -> list[str]:
        place = self.names.index(name)
        return [row[place] if len(row) > place else "" for row in self.rows]

    def label_column(self, asked: str | None) -> str:
        row_numbers = ([str(i + first) for i in range(len(self.rows))] for first in (0, 1))
        others = [name for place, name in enumerate(self.names) if place != self.file_column and any(self.column(name))]
        if len(others) > 1 and self.column(others[0]) in row_numbers:  # a data frame's index
            others = others[1:]
        likely = [name for name in self.names if name_key(name) in LABEL_NAMES] or others
        asked = f"column {asked}" if asked and asked.isdigit() and not self.headings else asked
        return pick("label", asked, likely, self.names, self.path)


def _locate(path: Path, settings: Settings) -> tuple[Path, list[Path]]:
    """The folder of images, and the tables that might label it."""
    if path.is_dir():
        return path, [settings.labels] if settings.labels else label_tables(path)
    namesake = path.with_suffix("")
    return namesake if namesake.is_dir() else path.parent, [path]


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


class LabelFileLoader:
    """A folder of images with a CSV, TSV or `name index` file of labels."""

    def accepts(self, path: Path, settings: Settings) -> bool:
        if not path.is_dir():
            return path.suffix.lower() in TABLE_SUFFIXES
        return bool(settings.labels or (not has_class_folders(path) and any(find_images(path)) and label_tables(path)))

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        folder, tables = _locate(path, settings)
        files = list(find_images(folder))
        index = PathIndex(map(as_text, files))
        if len(tables) > 1:
            tables = [table for table in tables if _file_column(list(read_rows(table)), index) is not None] or tables
        if len(tables) > 1:
            raise AuditError(f"Several files could label {path}: {listing(tables)}.", "Choose one with --labels.")
        table = LabelTable(tables[0], index, settings)
        label_column = table.label_column(settings.label_column)
        numbers = table.keep_rows_for(folder)
        place = table.path.resolve()
        labels, classes = encode(table.column(label_column), f"The data of {table.path}")
        row_of, repeated = _match_files(table, labels, index)
        findings = []
        if repeated:
            detail = f"{table.path} lists {listing(repeated)} more than once. Each was scored once."
            findings.append(Finding(level="warning", title="Some files are repeated", detail=detail))
        if unlisted := [as_text(name) for i, name in enumerate(files) if i not in row_of]:
            detail = f"{table.path} does not list {len(unlisted):,} image(s): {listing(unlisted)}."
            findings.append(Finding(level="warning", title="Images with no label were left out", detail=detail))

        # In the order that class folders would give, so that seeded samples are the same too.
        order = sorted(row_of, key=lambda image: (labels[row_of[image]], files[image]))
        rows = np.array([row_of[image] for image in order], int)
        paths = [files[image] for image in order]
        columns = {wanted: table.column(name) for wanted, name in wanted_columns(table.names, settings).items()}
        whole = Split(
            f"{folder} with {table.path.name}",
            list(map(as_text, paths)),
            labels[rows],
            classes,
            file_reader(folder, paths),
            columns={name: [values[row] for row in rows] for name, values in columns.items()},
            findings=findings,
            label_rows=[f"entry {numbers[row] + 1} of {place}" for row in rows],
        )
        if heading := named(table.names, "split"):
            parts = np.array([value.lower() for value in table.column(heading)])[rows]
            if set(parts) <= set(SPLIT_NAMES):
                return {str(name): whole.take(np.flatnonzero(parts == name)) for name in np.unique(parts)}
        return {as_text(split_name(path)): whole}
