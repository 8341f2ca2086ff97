"""One subfolder per class."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import SPLIT_NAMES, spelled_like, split_name, subfolders
from ncmi_plugins.datasets.files import as_text, file_reader, find_images, find_shards, has_class_folders


def _class_name(folder: Path) -> str:
    """Case is kept: folders `a` and `A` were made on purpose."""
    return " ".join(unicodedata.normalize("NFC", as_text(folder.name)).split())


def _sibling_classes(path: Path, own: set[str]) -> set[str]:
    """A class missing here must not shift the later ones, and the splits next door know of it."""
    names: set[str] = set()
    for sibling in (path.absolute().parent / name for split in SPLIT_NAMES for name in (split, split.title())):
        if os.access(sibling, os.R_OK) and sibling.is_dir():
            theirs = set(spelled_like(set(map(_class_name, subfolders(sibling))), own))
            names |= theirs if 2 * len(theirs & own) > len(own) else set()
    return names


class FolderLoader:
    """Images in one subfolder per class."""

    def accepts(self, path: Path, settings: Settings) -> bool:
        return path.is_dir() and not settings.labels and has_class_folders(path)

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        # A link to the split itself, or a second name for a class's folder, is no class.
        by_place = {f.resolve(): f for f in sorted(subfolders(path), key=lambda f: not f.is_symlink())}
        folders = sorted(f for place, f in by_place.items() if not path.resolve().is_relative_to(place))
        own = set(map(_class_name, folders))
        classes = sorted(own | _sibling_classes(path, own))
        label_of = {name: label for label, name in enumerate(classes)}
        paths = []
        labels = []
        seen = set(by_place)
        for folder in folders:
            found = list(find_images(folder, seen, f"{folder.name}/"))
            paths += found
            labels += [label_of[_class_name(folder)]] * len(found)
        findings = []
        if loose := list(find_images(path, seen)):
            detail = f"{len(loose):,} image(s) in {path}, such as {as_text(loose[0])}, are in no class folder."
            findings.append(Finding(level="warning", title="Images with no label were left out", detail=detail))
        ids = list(map(as_text, paths))
        split = Split(str(path), ids, np.array(labels), classes, file_reader(path, paths), findings=findings)
        return {as_text(split_name(path)): split}

    def accepts_unlabelled(self, path: Path) -> bool:
        return path.is_dir() and any(find_images(path)) and not find_shards(path, ".parquet")

    def load_unlabelled(self, path: Path, settings: Settings) -> Split:
        paths = list(find_images(path))
        return Split.unlabelled(str(path), list(map(as_text, paths)), file_reader(path, paths))
