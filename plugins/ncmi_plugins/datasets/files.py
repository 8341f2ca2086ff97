"""Finding and reading image files, for the loaders that work on folders."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from ncmi_audit import limits
from ncmi_audit.errors import AuditError
from ncmi_audit.toolkit import FORMATS, visible

# Formats that cannot be decoded are here too, so that such files are reported and not silently passed over.
_IMAGE_SUFFIXES = tuple(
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
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_OTHER_SUFFIXES = (*TABLE_SUFFIXES, ".xml", ".json", ".md", ".parquet", ".npz")


def _is_image(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    if name.endswith(_IMAGE_SUFFIXES):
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


def label_tables(folder: Path) -> list[Path]:
    """The tables that could label a folder: those in it, else those beside it that bear its name or `labels`."""

    def tables(place: Path) -> list[Path]:
        found = (path for path in place.iterdir() if path.suffix.lower() in TABLE_SUFFIXES and visible(path.name))
        return sorted(path for path in found if not path.stem.lower().startswith(("readme", "licen", "attribution")))

    name = folder.absolute().name.lower()
    beside = tables(folder.absolute().parent)
    named = [path for path in beside if name in path.stem.lower()]
    return tables(folder) or named or [path for path in beside if path.stem.lower() == "labels"]


def has_class_folders(folder: Path) -> bool:
    """Images in subfolders, unless a lone subfolder is only a container that a table labels."""
    folders = [path for path in folder.iterdir() if visible(path.name) and path.is_dir()]
    filled = [path for path in folders if any(find_images(path))]
    if len(filled) == 1 and filled[0].name.lower() in ("images", "imgs", "img", "data"):
        return not label_tables(folder)
    return bool(filled)
