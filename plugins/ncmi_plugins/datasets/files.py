"""Finding and reading image files, for the loaders that work on folders."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePath
from typing import TypeVar

from PIL import Image

from ncmi_audit import limits
from ncmi_audit.errors import AuditError
from ncmi_audit.toolkit import FORMATS, name_key, read_rows, subfolders, usual_split, visible
from ncmi_plugins.datasets.labels import LABEL_NAMES

# Formats that cannot be decoded are here too, so that such files are reported and not silently passed over.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in [
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "png",
        "webp",
        "bmp",
        "gif",
        "tif",
        "tiff",
        "ppm",
        "pgm",
        "pbm",
        "pnm",
        "avif",
        "jp2",
        "heic",
        "heif",
        "jxl",
        "dcm",
    ]
)
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl")
METADATA = ("metadata.csv", "metadata.jsonl")
CONTAINERS = ("images", "imgs", "img", "data")
T = TypeVar("T", bound=PurePath)
_OTHER_SUFFIXES = (*TABLE_SUFFIXES, ".xml", ".json", ".md", ".parquet", ".npz", ".zip", ".tar")


def _is_image(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return entry.is_file() or not Path(entry).exists()  # a dangling link is reported when it is read
    if name.endswith(_OTHER_SUFFIXES) or not entry.is_file():
        return False
    try:
        with Image.open(entry.path, formats=FORMATS):
            return True
    except (OSError, ValueError):
        return False
    except Image.DecompressionBombError:
        return True


def find_images(folder: Path, seen: set[Path] | None = None, prefix: str = "") -> Iterator[str]:
    """Paths relative to `folder`, in order. Links are followed, but no folder in `seen` is entered, and none twice."""
    seen = set() if seen is None else seen
    seen.add(folder.resolve())
    entries = sorted((entry for entry in os.scandir(folder) if visible(entry.name)), key=lambda entry: entry.name)
    for entry in sorted(entries, key=lambda entry: entry.is_symlink() and os.path.isdir(entry)):  # noqa: PTH112
        try:
            is_folder = entry.is_dir()
            is_image = not entry.is_dir() and _is_image(entry)
        except OSError:  # a link to itself
            continue
        if is_image:
            yield prefix + entry.name
        elif is_folder and (real := Path(entry).resolve()) not in seen and not folder.resolve().is_relative_to(real):
            yield from find_images(Path(entry), seen, f"{prefix}{entry.name}/")


def as_text(name: str) -> str:
    """A file name that is not valid Unicode must still be fit to print and store."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def file_reader(folder: Path, paths: list[str]) -> Callable[[int], bytes]:
    root = f"{folder}{os.sep}"

    def read(index: int) -> bytes:
        with open(root + paths[index], "rb", buffering=0) as file:  # noqa: PTH123  a Path costs as much as the read
            if os.fstat(file.fileno()).st_size > limits.IMAGE_BYTES:
                raise AuditError(
                    f"{paths[index]} is past the limit of {limits.IMAGE_BYTES // limits.MIB} MiB for an image.",
                    "Scale it down or remove it.",
                )
            return file.readall()

    return read


def may_label(name: str) -> bool:
    """Of a file's name. A competition's sample submission looks like labels, and is none."""
    name = name.lower()
    aside = name.startswith(("readme", "licen", "attribution")) or "submission" in name
    return name.endswith(TABLE_SUFFIXES) and visible(name) and not aside


def tables_for(folder_name: str, inside: Iterable[T], beside: Iterable[T]) -> list[T]:
    """Of the files in a folder and beside it, those that could label it: its own, else those that bear its name."""
    own, others = (sorted(path for path in paths if may_label(path.name)) for paths in (inside, beside))
    name = usual_split(folder_name) or folder_name.lower()
    named = [path for path in others if name in path.stem.lower()]
    return own or named or [path for path in others if path.stem.lower() == "labels"]


def label_tables(folder: Path) -> list[Path]:
    return tables_for(folder.absolute().name, folder.iterdir(), folder.absolute().parent.iterdir())


def _labelled_by_metadata(folder: Path) -> bool:
    """Hugging Face's metadata file wins over the names of subfolders, if it has labels."""
    tables = (path for name in METADATA if (path := folder / name).is_file())
    return any(name_key(heading) in LABEL_NAMES for table in tables for heading in next(read_rows(table), []))


def has_class_folders(folder: Path) -> bool:
    """Images in subfolders, unless those are only containers for what a table labels."""
    filled = list(islice((path for path in subfolders(folder) if any(find_images(path))), 2))
    if not filled or _labelled_by_metadata(folder):
        return False
    if len(filled) == 1 and filled[0].name.lower() in (*CONTAINERS, folder.absolute().name.lower()):
        return not (label_tables(folder) or _shallow(folder, ".parquet"))
    return True


def _shallow(folder: Path, suffix: str) -> list[Path]:
    found = (
        sorted(file for file in place.glob(f"*{suffix}") if visible(file.name)) for place in (folder, folder / "data")
    )
    return next(filter(None, found), [])


def find_shards(path: Path, suffix: str) -> list[Path]:
    """The file itself, or those of a dataset's repository, which may lie up to three folders down."""
    if not path.is_dir():
        return [path] if path.name.lower().endswith(suffix) else []
    if has_class_folders(path):
        return []
    found = (sorted(path.glob(f"{'*/' * depth}*{suffix}")) for depth in range(4))
    shown = ([file for file in files if all(map(visible, file.relative_to(path).parts))] for files in found)
    return next(filter(None, shown), [])
