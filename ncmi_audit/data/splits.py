"""Finding the splits at a path, the one that signs off, and the training split beside it."""

import re
from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any

from ncmi_audit import registry
from ncmi_audit.contracts import Split, UnlabelledLoader
from ncmi_audit.data.names import spelled_like, with_tidy_columns
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.settings import Settings

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "validation", "valid", "dev", "eval")
TEST_NAMES = ("test", "testing")
SIGN_OFF_NAMES = VALIDATION_NAMES + TEST_NAMES
SPLIT_NAMES = TRAIN_NAMES + SIGN_OFF_NAMES
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db"}

Build = Callable[[str, str], Any]  # a plugin of a kind and name, with its options


def visible(name: str) -> bool:
    """False for what operating systems and notebooks leave behind."""
    return not name.startswith(".") and name.lower() not in _LITTER


def subfolders(path: Path) -> list[Path]:
    return sorted(child for child in path.iterdir() if visible(child.name) and child.is_dir())


def split_name(path: Path) -> str:
    """A folder's name; for a file, the split that its name mentions, else its stem."""
    if path.is_dir():
        return path.absolute().name if path.name != ".." else path.resolve().name
    return next((word for word in re.split(r"[^a-z]+", path.stem.lower()) if word in SPLIT_NAMES), path.stem)


def split_folders(path: Path) -> list[Path]:
    """A root's splits. A class that happens to be called `test` or `train` does not make a root."""
    folders = subfolders(path) if path.is_dir() else []
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    if len(named) == len(folders) or all(map(subfolders, named)):
        return named
    return named if len(named) > 1 and 2 * len(named) > len(folders) else []


def load_splits(path: Path, settings: Settings, build: Build) -> dict[str, Split]:
    if not path.exists():
        raise AuditError(f"There is nothing at {path}.", "Check the path to the labelled images.")
    splits: dict[str, Split] = {}
    for source in (not settings.labels and split_folders(path)) or [path]:
        name = registry.loader_for("datasets", source, methodcaller("accepts", source, settings))
        splits |= build("datasets", name).load(source, settings)
    if not splits or not all(splits.values()):
        raise AuditError(f"{path} holds no labelled images, or a split with none.", "Check the path.")
    return {name: with_tidy_columns(split) for name, split in splits.items()}


def load_unlabelled(path: Path, settings: Settings, build: Build) -> Split:
    def accepts(loader: object) -> bool:
        return isinstance(loader, UnlabelledLoader) and loader.accepts_unlabelled(path)

    if not path.exists():
        raise AuditError(f"There is nothing at {path}.", "Check the path to the unlabelled images.")
    try:
        name = registry.loader_for("datasets", path, accepts)
    except AuditError:
        raise AuditError(
            f"{path} cannot be read as unlabelled images.", "Give a folder of images, an .npz file or Parquet."
        ) from None
    if not (split := build("datasets", name).load_unlabelled(path, settings)):
        raise AuditError(f"{path} holds no images.", "Check the path.")
    return split


def in_step_with(audited: Split, other: Split) -> Split:
    """Another split of the same data, with its classes spelled as the audited one's."""
    if other.source != audited.source and (shared := set(audited.label_rows) & set(other.label_rows)):
        raise AuditError(
            f"The same rows, such as {min(shared)}, would label both {audited.source} and {other.source}: the two "
            "hold files of the same names.",
            "Give each split a label file of its own, or put the folder before each file name.",
        )
    return replace(other, classes=spelled_like(other.classes, audited.classes))


def require_columns(split: Split, names: list[str]) -> None:
    if missing := [name for name in names if name not in split.columns]:
        raise AuditError(
            f"{split.source} has no column {listing(missing)}.", "Columns come from a label file, Parquet or .npz."
        )


def choose_sign_off(splits: dict[str, Split], asked: str | None) -> str:
    names = {name.lower(): name for name in splits}
    for wanted in [asked.lower()] if asked else [*SIGN_OFF_NAMES, *(names if len(names) == 1 else [])]:
        if wanted in names:
            return names[wanted]
    problem = f"There is no split named {asked!r}." if asked else "No split is named val, validation or test."
    raise AuditError(problem, f"Pass --split with one of: {listing(splits)}.")


def train_name(splits: dict[str, Split]) -> str | None:
    return next((name for name in splits if name.lower() in TRAIN_NAMES), None)


def load_named(path: Path, names: tuple[str, ...], settings: Settings, build: Build) -> Split:
    # --labels describes --data; other images bring their own label file.
    splits = load_splits(path, settings.model_copy(update={"labels": None}), build)
    name = next((name for name in splits if name.lower() in names), None)
    if name is None and len(splits) > 1:
        raise AuditError(f"{path} holds {listing(splits)}, but no {names[0]} split.", "Point --train at one split.")
    return splits[name] if name else splits.popitem()[1]


def split_beside(path: Path, names: tuple[str, ...]) -> Path | None:
    """Where the split of one of these names next to an audited one is, if there is one."""
    parent = path.absolute().parent
    found = [
        sibling
        for sibling in sorted(parent.iterdir())
        if (sibling.is_dir() if path.is_dir() else sibling.suffix == path.suffix)
        and visible(sibling.name)
        and split_name(sibling).lower() in names
    ]
    if not found or any(sibling.samefile(path) for sibling in found):
        return None
    return parent if len(found) > 1 else found[0]  # several files are the shards of one split
