"""From a column of raw labels to class indices, and from column names to the one that is meant."""

import re
from collections.abc import Sequence

import numpy as np

from ncmi_audit.contracts import Settings
from ncmi_audit.errors import AuditError, NoLabels, listing
from ncmi_audit.toolkit import class_key, name_key, usual_spellings, whole_number

LABEL_NAMES = ("label", "labels", "class", "class name", "category", "target", "targets", "y", "classes", "class id")


def multi_label(source: object, rows: Sequence[object]) -> AuditError:
    return AuditError(
        f"{source} is multi-label: it gives several classes for {listing(rows, 4)}.",
        "Only one class for each image can be audited. Keep one, or remove those rows.",
    )


def encode(values: Sequence[object], source: str) -> tuple[np.ndarray, list[str]]:
    """Indices, and the class names that they point into. −1 stands for no label, unless the classes are −1 and +1."""
    texts = ["" if value is None else str(value).strip() for value in values]
    signs = {text: re.sub(r"^\+?([-−]?1)([.,]0+)?$", r"\1", text).replace("−", "-") for text in set(texts)}
    missing = {"", "nan"} | ({"-1"} if set(signs.values()) - {"", "nan"} != {"-1", "1"} else set())
    if texts and set(signs.values()) <= missing:
        raise NoLabels(f"{source} has no labels.", "Give a split that has some.")
    if blank := [row + 1 for row, text in enumerate(texts) if signs[text] in missing]:
        raise AuditError(f"{source} has no label in row(s) {listing(blank)}.", "Label those images or remove them.")
    if several := [
        f"row {row + 1}" for row, text in enumerate(texts) if text[0] == "[" and re.match(r"\[.+,.+\]$", text)
    ]:
        raise multi_label(source, several)
    texts = [signs[text] if signs[text] in ("1", "-1") else text for text in texts]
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
    error = NoLabels if kind == "label" and not (asked or found) else AuditError
    raise error(cause, f"Pass --{kind}-column with one of: {listing(names, 20)}.")


def wanted_columns(names: Sequence[str], settings: Settings) -> dict[str, str]:
    """The slicing and grouping columns that are present: the user's spelling, and the file's."""
    asked = [*settings.slice_by, *filter(None, [settings.group_by])]
    return {wanted: name for wanted in asked if (name := named(names, wanted)) is not None}
