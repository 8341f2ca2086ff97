"""Finding the splits at a path, the one that signs off, and the training split beside it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from ncmi_audit import registry
from ncmi_audit.contracts import Split, UnlabelledLoader
from ncmi_audit.data.names import spelled_like, tidied
from ncmi_audit.errors import AuditError, NoLabels, listing
from ncmi_audit.record import Finding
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
    return not name.startswith((".", "~$")) and name.lower() not in _LITTER


def subfolders(path: Path) -> list[Path]:
    return sorted(child for child in path.iterdir() if visible(child.name) and child.is_dir())


def split_name(path: Path) -> str:
    """A folder's name; for a file, the split that its name mentions, else its stem."""
    if path.is_dir():
        return path.absolute().name if path.name != ".." else path.resolve().name
    return next((word for word in re.split(r"[^a-z]+", path.stem.lower()) if word in SPLIT_NAMES), path.stem)


def usual_split(name: str) -> str | None:
    """The split that a folder of this name is, such as `Train`, `val_images` or `seg_test`."""
    core = re.sub(r"^(images|imgs|seg)[ _-]|[ _-]?(images|imgs|img|data|set)$", "", name.lower())
    return core if core in SPLIT_NAMES else None


def split_folders(path: Path) -> list[Path]:
    """A root's splits. A class that happens to be called `test` or `train` does not make a root."""
    folders = subfolders(path) if path.is_dir() else []
    named = [folder for folder in folders if usual_split(folder.name)]
    if len(named) == len(folders) or all(map(subfolders, named)):
        return named
    return named if len(named) > 1 and 2 * len(named) > len(folders) else []


def shards_by_split(shards: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """`test-00000-of-00002` and `test/0001` are of `test`. `test_clean-…` and `test_shifted-…` are two splits."""
    groups: dict[str, list[Path]] = {}
    for shard in shards:
        numbered = re.match(r"(.+?)-\d+-of-\d+", shard.stem) or re.match(r"(.*?)([-_.]?\d.*)?$", shard.stem)
        name = numbered[1].lower() if numbered else ""
        if shard.parent != root and re.match("|".join(SPLIT_NAMES), shard.parent.name.lower()):
            name = shard.parent.name.lower()
        elif "-of-" not in shard.stem and split_name(shard) not in SPLIT_NAMES:
            name = split_name(root)
        groups.setdefault(name, []).append(shard)
    plain = {name: split_name(Path(f"{name}.shard")) for name in groups}
    unique = {name: word for name, word in plain.items() if word in SPLIT_NAMES and [*plain.values()].count(word) == 1}
    return {unique.get(name, name): members for name, members in groups.items()}


def usable_splits(loaders: Mapping[str, Callable[[], dict[str, Split]]], settings: Settings) -> dict[str, Split]:
    """A split with no labels is left out, and so is a faulty one that neither signs off nor trains."""
    splits: dict[str, Split] = {}
    faults: dict[str, AuditError] = {}
    for name, load in loaders.items():
        try:
            splits |= load()
        except AuditError as error:
            faults[name.lower()] = error
    labelled = [*map(str.lower, splits), *(name for name, fault in faults.items() if not isinstance(fault, NoLabels))]
    sign_off = (settings.split or "").lower() or next((name for name in SIGN_OFF_NAMES if name in labelled), None)
    findings = []
    for name, fault in faults.items():
        spoils = not isinstance(fault, NoLabels) and (name in TRAIN_NAMES or sign_off is None)
        if spoils or name == sign_off or not splits:
            raise fault
        title = f"{name} has no labels, and was left out" if isinstance(fault, NoLabels) else f"{name} was left out"
        findings.append(Finding(level="warning", title=title, detail=fault.cause, action=fault.remedy))
    if findings:
        name, first = next(iter(splits.items()))
        splits[name] = replace(first, findings=first.findings + findings)
    return splits


def _load(source: Path, settings: Settings, build: Build, name: str | None = None) -> dict[str, Split]:
    """`name` is for a lone split."""
    try:
        loader = registry.loader_for("datasets", source, methodcaller("accepts", source, settings))
    except AuditError as error:
        if error.cause.startswith("No datasets") and source.is_dir() and any(source.iterdir()):
            raise NoLabels(f"{source} has no class folders and no label file. {error.cause}", error.remedy) from None
        raise
    splits = build("datasets", loader).load(source, settings)
    return {name: splits.popitem()[1]} if name and len(splits) == 1 else splits


def load_splits(path: Path, settings: Settings, build: Build) -> dict[str, Split]:
    if not path.exists():
        raise AuditError(f"There is nothing at {path}.", "Check the path to the labelled images.")
    folders = [] if settings.labels else split_folders(path)
    usual = [usual_split(folder.name) for folder in folders]
    names = [
        word if word and word != folder.name.lower() and usual.count(word) == 1 else folder.name
        for folder, word in zip(folders, usual, strict=True)
    ]
    loaders = {name: partial(_load, folder, settings, build, name) for name, folder in zip(names, folders, strict=True)}
    splits = usable_splits(loaders, settings) if loaders else _load(path, settings, build)
    if not splits or not all(splits.values()):
        raise AuditError(f"{path} holds no labelled images, or a split with none.", "Check the path.")
    return {name: tidied(split) for name, split in splits.items()}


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
        and usual_split(split_name(sibling)) in names
    ]
    if not found or any(sibling.samefile(path) for sibling in found):
        return None
    return parent if len(found) > 1 else found[0]  # several files are the shards of one split
