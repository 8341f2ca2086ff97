"""From a column of raw labels to class indices, and from column names to the one that is meant."""

from collections.abc import Sequence

import numpy as np

from ncmi_audit.contracts import Settings
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.toolkit import class_key, name_key, usual_spellings, whole_number

LABEL_NAMES = ("label", "labels", "class", "class name", "category", "target", "targets", "y", "classes", "class id")


def encode(values: Sequence[object], source: str) -> tuple[np.ndarray, list[str]]:
    """Indices, and the class names that they point into."""
    texts = ["" if value is None else str(value).strip() for value in values]
    if blank := [row + 1 for row, text in enumerate(texts) if text in ("", "nan", "-1")]:
        raise AuditError(f"{source} has no label in row(s) {listing(blank)}.", "Label those images or remove them.")
    plain = {text: text if "." not in text or (n := whole_number(text)) is None else str(n) for text in set(texts)}
    usual = usual_spellings(map(plain.__getitem__, texts), class_key)
    classes = sorted(set(usual.values()))
    label_of = {name: label for label, name in enumerate(classes)}
    return np.array([label_of[usual[plain[text]]] for text in texts], np.int64), classes


def named(names: Sequence[str], wanted: str) -> str | None:
    return next((name for name in names if name_key(name) == name_key(wanted)), None)


def pick(kind: str, asked: str | None, likely: Sequence[str], names: Sequence[str], source: object) -> str:
    """The column asked for, else the only likely one."""
    found = [named(names, asked)] if asked else list(likely)
    if len(found) == 1 and found[0] is not None:
        return found[0]
    if asked:
        cause = f"{source} has no column {asked!r}."
    else:
        cause = (
            f"{source} has several {kind} columns: {listing(found)}."
            if found
            else f"{source} has no clear {kind} column."
        )
    raise AuditError(cause, f"Pass --{kind}-column with one of: {listing(names, 20)}.")


def wanted_columns(names: Sequence[str], settings: Settings) -> dict[str, str]:
    """The slicing and grouping columns that are present: the user's spelling, and the file's."""
    asked = [*settings.slice_by, *filter(None, [settings.group_by])]
    return {wanted: name for wanted in asked if (name := named(names, wanted)) is not None}
