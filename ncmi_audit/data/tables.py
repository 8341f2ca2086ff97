"""Tables as spreadsheets and scripts save them. Every label file, class list and logit table comes this way."""

import csv
import io
import json
import re
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from ncmi_audit import limits
from ncmi_audit.errors import AuditError, brief, listing


def name_key(name: str) -> str:
    """Names are the same whatever their case, Unicode form, and spaces or underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def whole_number(text: str) -> int | None:
    """Spreadsheets and data frames write 3 as 3.0."""
    return int(match[1]) if (match := re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", text, re.ASCII)) else None


def read_text(path: Path) -> str:
    limits.check_size(path, limits.TEXT_BYTES, "Divide the table, or use Parquet for labels and .npz for logits.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise AuditError(f"{path} is not UTF-8 text.", 'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").')
    return re.sub(r"\Asep=.\n", "", text).rstrip("\x1a")


def _tidy(rows: Iterable[Iterable[str]]) -> Iterator[list[str]]:
    for row in rows:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield cells


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        text = text.replace("\t", " ")
    return _tidy(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))


def _cell(value: object) -> str:
    if isinstance(value, list):
        return _cell(value[0]) if len(value) == 1 else json.dumps(value) if value else ""
    return "" if value is None else str(value)


def _json_lines(path: Path) -> Iterator[list[str]]:
    """The keys come first, as headings."""
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            records += [dict(json.loads(line).items())] if line.strip() else []
        except (ValueError, AttributeError, RecursionError):
            raise AuditError(f"Line {number} of {path} is not a JSON object.", "Give one object a line.") from None
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > limits.JSON_KEYS:
        raise AuditError(f"{path} is past the limit of {limits.JSON_KEYS:,} different keys.", "Keep the labels alone.")
    yield keys
    yield from ([_cell(record.get(key)) for key in keys] for record in records)


def _sheet(path: Path) -> list[list[str]]:
    import openpyxl

    limits.check_size(path, limits.TEXT_BYTES, "Save it as CSV.")
    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, True, data_only=True)) as book,
        ):
            sheets = {}
            for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some writers state them wrongly
                sheets[sheet.title] = list(_tidy(map(_cell, row) for row in sheet.values))
    except AuditError:
        raise
    except Exception as error:  # openpyxl's errors share no base class
        raise AuditError(f"{path} cannot be read as a workbook: {brief(error)}", "Save it again, or as CSV.") from None
    tables = {title: rows for title, rows in sheets.items() if sum(len(row) > 1 for row in rows) > 1}
    if len(tables) > 1:
        raise AuditError(
            f"{path} has several sheets with tables: {listing(tables)}.", "Save the one that is meant alone."
        )
    return max((tables or sheets).values(), key=len, default=[])


def read_rows(path: Path, delimiters: str = "\t;,| ") -> Iterator[list[str]]:
    """The rows that are not blank, stripped. In text, the first delimiter that divides most of them counts."""
    if (suffix := path.suffix.lower()) in (".xlsx", ".jsonl"):
        yield from _sheet(path) if suffix == ".xlsx" else _tidy(_json_lines(path))
        return
    text = read_text(path)
    try:
        for delimiter in delimiters:
            head = list(islice(_rows(text[:2_000_000], delimiter), 200))
            if 2 * sum(len(row) > 1 for row in head) > len(head):
                break
        else:
            delimiter = delimiters[0]
        yield from _rows(text, delimiter)
    except csv.Error as error:
        raise AuditError(f"{path} is not a table: {brief(error)}", "Look for an unclosed quotation mark.") from None


def clean_path(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./")


class PathIndex:
    """Finds files named with more or fewer folders in front, in another case, or with no suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = [clean_path(path) for path in paths]
        self._exact = {path: index for index, path in enumerate(self._paths)}
        self.suffixes = tuple({"." + path.rpartition(".")[2].lower() for path in self._paths})
        self._by_stem: dict[str, list[int]] = {}
        for index, path in enumerate(self._paths):
            parts = self._parts(path)
            for depth in (1, 2):
                self._by_stem.setdefault("/".join(parts[-depth:]), []).append(index)

    @staticmethod
    def _parts(path: str) -> list[str]:
        return re.sub(r"\.[a-z][a-z0-9]{1,3}$", "", path.casefold()).split("/")

    def find(self, text: str) -> list[int]:
        """The best matches: one if the name is clear, several if it is ambiguous."""
        path = clean_path(text)
        if path in self._exact:
            return [self._exact[path]]
        parts = self._parts(path)
        near = self._by_stem.get("/".join(parts[-2:])) or self._by_stem.get(parts[-1], [])
        scores = Counter[int]()
        for index in set(near):
            other = self._parts(self._paths[index])
            shared = min(len(parts), len(other))
            if parts[-shared:] == other[-shared:]:
                scores[index] = 2 * shared + (self._paths[index][-4:].casefold() == path[-4:].casefold())
        return [index for index, score in scores.items() if score == max(scores.values())]
