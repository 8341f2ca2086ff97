"""NumPy archives of images and labels."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.errors import AuditError
from ncmi_audit.toolkit import SPLIT_NAMES, archive_rows, array_reader, read_archive, split_name, usable_splits
from ncmi_plugins.datasets.labels import LABEL_NAMES, encode, multi_label, pick, wanted_columns

_IMAGE_NAMES = ("x", "images", "image", "imgs", "data", "arr_0")
_CLASS_NAMES = ("classes", "class_names", "label_names", "target_names")
_ID_NAMES = ("ids", "files", "filenames", "paths")


def _images(source: str, arrays: dict[str, np.ndarray], settings: Settings) -> np.ndarray:
    likely = [name for name in arrays if name.lower() in _IMAGE_NAMES] or [n for n, a in arrays.items() if a.ndim > 2]
    return arrays[pick("image", settings.image_column, likely, list(arrays), source)]


def _ids(arrays: dict[str, np.ndarray], count: int) -> list[str]:
    given = (arrays[name].astype(str).tolist() for name in _ID_NAMES if len(arrays.get(name, ())) == count)
    return next(given, None) or list(map(str, range(count)))


def _split(source: str, arrays: dict[str, np.ndarray], names: list[str] | None, settings: Settings) -> Split:
    images = _images(source, arrays, settings)
    likely = [name for name in arrays if name.lower() in (*LABEL_NAMES, "arr_1")]
    raw = arrays[pick("label", settings.label_column, likely, list(arrays), source)]
    if raw.ndim == 2 and (raw.shape[1] == 1 or (np.isin(raw, (0, 1)).all() and (raw.sum(1) == 1).all())):
        raw = raw[:, 0] if raw.shape[1] == 1 else raw.argmax(1)
    if raw.ndim == 2 and np.isin(raw, (0, 1)).all() and (several := raw.sum(1) > 1).any():
        raise multi_label(source, [f"row {row + 1}" for row in np.flatnonzero(several)])
    if raw.ndim != 1 or images.ndim < 2 or len(raw) != len(images) or not len(raw):
        raise AuditError(
            f"{source} has images of shape {images.shape} and labels of shape {raw.shape}.", "Give one label per image."
        )
    labels, classes = encode(raw.astype(int if raw.dtype == bool else raw.dtype).astype(str).tolist(), source)
    ordered = False
    if names and all(name.isdigit() for name in classes):
        labels = raw.astype(np.int64)
        classes = names
        ordered = True
        if labels.max() >= len(names):
            raise AuditError(f"{source} has the label {labels.max()} but {len(names)} class names.", "Count from 0.")
    read, normalisation = array_reader(archive_rows(images), len(images), settings)
    per_image = [name for name, array in arrays.items() if array.shape == raw.shape]
    columns = {
        wanted: arrays[name].astype(str).tolist() for wanted, name in wanted_columns(per_image, settings).items()
    }
    return Split(source, _ids(arrays, len(raw)), labels, classes, read, ordered, columns, normalisation)


class NpzLoader:
    """An .npz file of `images` and `labels` (or `x_test`, `y_test` and so on), with optional `classes`."""

    def accepts(self, path: Path, settings: Settings) -> bool:
        return self.accepts_unlabelled(path)

    def accepts_unlabelled(self, path: Path) -> bool:
        return path.suffix.lower() == ".npz" and path.is_file()

    def load_unlabelled(self, path: Path, settings: Settings) -> Split:
        arrays = read_archive(path)
        images = _images(str(path), arrays, settings)
        read, _ = array_reader(archive_rows(images), len(images), settings)
        return Split.unlabelled(str(path), _ids(arrays, len(images)), read)

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        arrays = read_archive(path)
        name_lists = [key for key in _CLASS_NAMES if key in arrays and key != settings.label_column]
        names = [arrays.pop(key).astype(str).tolist() for key in name_lists]
        groups: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            words = re.split(r"[_-]", key)
            split = next((word for word in words if word.lower() in SPLIT_NAMES), "")
            groups.setdefault(split.lower(), {})["_".join(word for word in words if word != split)] = array
        shared = groups.pop("", {})
        groups = groups or {split_name(path): shared}

        def named(name: str) -> dict[str, Split]:
            return {name: _split(str(path), groups[name], names[0] if names else None, settings)}

        return usable_splits({name: partial(named, name) for name in groups}, settings)
