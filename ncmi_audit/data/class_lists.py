"""Reading a list of class names in the order of a model's outputs."""

import json
import re
from pathlib import Path
from typing import Any

from ncmi_audit.data.tables import name_key, read_rows, read_text, whole_number
from ncmi_audit.errors import AuditError, listing

_HEADING = re.compile(r"((class|label|category|index|idx|id|name|synset|wnid)(e?s)? ?)+|categories")


def names_in_order(value: Any) -> list[str] | None:
    """From a list, or a mapping between indices and names in either direction."""
    if isinstance(value, list | tuple):
        return [str(name[0] if isinstance(name, list) and name else name) for name in value]
    if not isinstance(value, dict):
        return None
    for pairs in (list(value.items()), [(index, name) for name, index in value.items()]):
        by_index = {whole_number(str(index)): name for index, name in pairs}
        for first in (0, 1):
            if set(by_index) == set(range(first, first + len(pairs))):
                return names_in_order([by_index[first + i] for i in range(len(pairs))])
    return None


def read_class_list(path: Path, outputs: int, known: list[str]) -> list[str]:
    """One name a line, a table of indices and names, or JSON. `known` are the data's class names."""
    if path.suffix.lower() == ".json":
        try:
            value = json.loads(read_text(path))
        except ValueError:
            value = None
        if not (names := names_in_order(value.get("id2label", value) if isinstance(value, dict) else value)):
            raise AuditError(f"{path} is not a JSON list or mapping of class names.", "Give one name a line.")
        return names
    keys = set(map(name_key, known))
    rows = list(read_rows(path, "\t;,"))
    if len(rows) == 1:
        return rows[0]
    rows = [[row[0].rstrip(",;"), *row[1:]] for row in rows if row[0].rstrip(",;") or len(row) > 1]
    spaced = [re.split(r"[:\s]\s*", row[0], maxsplit=1) for row in rows]
    if not keys & {name_key(row[0]) for row in rows} and all(
        row[1:] and re.fullmatch(r"n?\d+", row[0]) for row in spaced[-2:]
    ):
        rows = spaced  # `0 tench` or `n01440764 tench`

    # Only lines beyond the number of outputs can be titles, and only above the headings or the first known name.
    first_known = next((i for i, row in enumerate(rows) if keys & set(map(name_key, row))), 0)
    headings = [i for i, row in enumerate(rows[:5]) if _HEADING.fullmatch(name_key(row[-1]))]
    if headings and not keys & set(map(name_key, rows[headings[-1]])):
        rows = rows[headings[-1] + 1 :]
    elif first_known == len(rows) - outputs:
        rows = rows[first_known:]
    if not rows:
        raise AuditError(f"{path} names no classes.", "Give one name a line, in the order of the model's outputs.")

    columns = [[row[i] for row in rows] for i in range(min(map(len, rows)))]
    counting = [column for column in columns if names_in_order(dict.fromkeys(column, "")) == [""] * len(rows)]
    named = [column for column in columns if column not in counting] or columns
    names = max(named, key=lambda column: len(keys & set(map(name_key, column))))
    if counting and names is not counting[0]:
        return names_in_order(dict(zip(counting[0], names, strict=True))) or names
    if len(names) not in (outputs, outputs - (outputs == 1001)):
        raise AuditError(
            f"{path} has {len(names):,} lines ({listing(names, 4)}), but the model has {outputs:,} outputs.",
            "List every output once, in order, with no title or notes.",
        )
    return names
