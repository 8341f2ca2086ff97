"""Zip and tar archives of folders, and WebDataset shards."""

import json
import tempfile
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.errors import AuditError, NoLabels, brief
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import name_key, shards_by_split, split_name, usable_splits, usual_split
from ncmi_plugins.datasets.files import CONTAINERS, IMAGE_SUFFIXES, METADATA, find_images, find_shards, tables_for
from ncmi_plugins.datasets.label_table import Images, labelled_by_table
from ncmi_plugins.datasets.labels import LABEL_NAMES, encode
from ncmi_plugins.datasets.members import SUFFIXES, Members, members

_TOP = PurePosixPath()


def _images(files: Members, folder: PurePosixPath = _TOP) -> list[PurePosixPath]:
    depth = len(folder.parts)
    return sorted(p for p in files if p.parts[:depth] == folder.parts and p.name.lower().endswith(IMAGE_SUFFIXES))


def _reader(files: Members, paths: list[PurePosixPath]) -> Callable[[int], bytes]:
    return lambda index: files[paths[index]]()


def _sample_label(files: Members, image: PurePosixPath, source: str, settings: Settings) -> object:
    """In a WebDataset, the files of a sample share their name up to its first dot."""
    key = image.with_name(image.name.partition(".")[0])
    wanted = [name_key(settings.label_column)] if settings.label_column else [*LABEL_NAMES, "cls"]
    try:
        if read := next(
            (files[path] for name in wanted if (path := key.with_name(f"{key.name}.{name}")) in files), None
        ):
            return read().decode("utf-8-sig")
        fields = json.loads(files.get(key.with_name(f"{key.name}.json"), lambda: b"{}")())
        return next((value for name, value in fields.items() if name_key(name) in wanted), None)
    except (ValueError, AttributeError, OSError) as error:
        raise AuditError(f"The label of {image} in {source} cannot be read: {brief(error)}", "Pack it again.") from None


def _web_dataset(shards: dict[Path, Members], settings: Settings) -> Split:
    ids = []
    readers = []
    raw = []
    for shard, files in shards.items():
        for image in _images(files):
            ids.append(f"{shard.name}/{image}" if len(shards) > 1 else str(image))
            readers.append(files[image])
            raw.append(_sample_label(files, image, str(shard), settings))
    source = str(next(iter(shards))) + f" and {len(shards) - 1} more" * (len(shards) > 1)
    return Split(source, ids, *encode(raw, source), lambda index: readers[index]())


def _by_table(archive: Path, files: Members, folder: PurePosixPath, tables: list, settings: Settings) -> dict:
    paths = _images(files, folder)
    beside = {
        path.parts[len(folder.parts) - 1].lower() for path in files if folder.parts and folder.parent in path.parents
    }
    others = set(filter(usual_split, beside)) - {folder.name.lower()}
    names = [str(path.relative_to(folder)) for path in paths]
    images = Images(str(archive / folder), folder.name, others, names, _reader(files, paths))
    if settings.labels:
        return labelled_by_table(images, {str(settings.labels): settings.labels}, settings)
    with tempfile.TemporaryDirectory() as scratch:
        copies = {str(archive / table): Path(scratch, f"{n}{table.suffix}") for n, table in enumerate(tables)}
        for table, copy in zip(tables, copies.values(), strict=True):
            copy.write_bytes(files[table]())
        try:
            return labelled_by_table(images, copies, settings)
        except AuditError as error:
            for shown, copy in copies.items():
                error.cause = error.cause.replace(str(copy), shown)
            raise


def _by_folders(archive: Path, files: Members, folder: PurePosixPath) -> Split:
    depth = len(folder.parts)
    every = _images(files, folder)
    paths = [path for path in every if len(path.parts) > depth + 1]
    if not paths:
        raise NoLabels(f"{archive / folder} has no class folders and no label file.", "Give one with --labels.")
    classes, labels = np.unique(
        [unicodedata.normalize("NFC", path.parts[depth]) for path in paths], return_inverse=True
    )
    findings = []
    if len(paths) < len(every):
        detail = f"{len(every) - len(paths):,} image(s) in {archive / folder} are in no class folder."
        findings.append(Finding(level="warning", title="Images with no label were left out", detail=detail))
    ids = [str(path.relative_to(folder)) for path in paths]
    return Split(str(archive / folder), ids, labels, classes.tolist(), _reader(files, paths), findings=findings)


def _subfolders(files: Members, folder: PurePosixPath) -> list[PurePosixPath]:
    """Those with images."""
    depth = len(folder.parts)
    return sorted({folder / path.parts[depth] for path in _images(files, folder) if len(path.parts) > depth + 1})


def _folder(archive: Path, files: Members, folder: PurePosixPath, name: str, settings: Settings) -> dict[str, Split]:
    """As the same folder would be read on disk. One that only wraps another is passed through."""
    inside, beside = ([path for path in files if path.parent == place] for place in (folder, folder.parent))
    tables = tables_for(folder.name or name, inside, beside if folder.parts else [])
    subfolders = _subfolders(files, folder)
    splits = {word: each for each in subfolders if (word := usual_split(each.name))}
    if splits and len(splits) == len(subfolders) and not settings.labels:
        loaders = {word: partial(_folder, archive, files, each, word, settings) for word, each in splits.items()}
        return usable_splits(loaders, settings)
    contained = not subfolders or (len(subfolders) == 1 and subfolders[0].name.lower() in (*CONTAINERS, folder.name))
    if settings.labels or (tables and (contained or any(table.name in METADATA for table in tables))):
        return {key or name: split for key, split in _by_table(archive, files, folder, tables, settings).items()}
    if len(subfolders) == 1 and len(_images(files, subfolders[0])) == len(_images(files, folder)):
        return _folder(archive, files, subfolders[0], name, settings)
    return {name: _by_folders(archive, files, folder)}


def _shards(name: str, paths: list[Path], settings: Settings) -> dict[str, Split]:
    shards = {path: members(path) for path in paths}
    first, files = next(iter(shards.items()))
    if not (images := _images(files)):
        raise AuditError(f"{first} holds no images.", "Check that it is the right archive.")
    if len(shards) > 1 or (not settings.labels and _sample_label(files, images[0], str(first), settings) is not None):
        return {name: _web_dataset(shards, settings)}
    return _folder(first, files, _TOP, name, settings)


def _archives(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.name.lower().endswith(SUFFIXES) else []
    return [] if any(find_images(path)) or find_shards(path, ".parquet") else find_shards(path, ".tar")


class ArchiveLoader:
    """A .zip or .tar of labelled images, or a folder of WebDataset shards."""

    def accepts(self, path: Path, settings: Settings) -> bool:
        return self.accepts_unlabelled(path) and not (settings.labels and path.is_dir())

    def accepts_unlabelled(self, path: Path) -> bool:
        return bool(_archives(path))

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        groups = {split_name(path): [path]} if path.is_file() else shards_by_split(_archives(path), path)
        return usable_splits(
            {name: partial(_shards, name, paths, settings) for name, paths in groups.items()}, settings
        )

    def load_unlabelled(self, path: Path, settings: Settings) -> Split:
        files = {
            PurePosixPath(shard.name * path.is_dir(), name): read
            for shard in _archives(path)
            for name, read in members(shard).items()
        }
        paths = _images(files)
        return Split.unlabelled(str(path), list(map(str, paths)), _reader(files, paths))
