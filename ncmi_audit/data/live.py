"""A PyTorch dataset or DataLoader as a split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, default_collate

from ncmi_audit.contracts import Split
from ncmi_audit.data.arrays import array_reader
from ncmi_audit.data.names import distinct
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.options import Preparation

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "class", "fine_label")


def _key(item: Mapping, usual: tuple[str, ...], kind: str) -> str:
    if key := next((key for key in usual if key in item), None):
        return key
    raise AuditError(
        f"The dataset's items have the keys {listing(map(str, item))}, and none is the {kind}.",
        f"Name it one of {listing(usual)}, or give (image, label) pairs.",
    )


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return item[_key(item, _IMAGE_KEYS, "image")], item[_key(item, _LABEL_KEYS, "label")]
    if not (isinstance(item, tuple | list) and len(item) >= 2):
        raise AuditError(f"The dataset's items are {type(item).__name__}.", "Each must be an (image, label) pair.")
    return item[0], item[1]


def _unbatched(loader: DataLoader) -> Iterator[tuple[Any, Any]]:
    for images, labels in map(_pair, loader):
        yield from zip(images, labels, strict=True) if loader.batch_sampler is not None else [(images, labels)]


def _items(data: Any) -> Any:
    """Something indexable. What can only be iterated is read once, and held in memory."""
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", None)
        whole = type(sampler) in (SequentialSampler, RandomSampler) and data.collate_fn is default_collate
        return data.dataset if whole else list(_unbatched(data))
    if isinstance(data, IterableDataset) or (hasattr(data, "__iter__") and not hasattr(data, "__getitem__")):
        return list(data)
    if not hasattr(data, "__getitem__") or not hasattr(data, "__len__"):
        raise AuditError("The dataset can be neither indexed nor iterated.", "Give a Dataset, a DataLoader or a list.")
    return data


def _plain(label: Any) -> int | str:
    if isinstance(label, str):
        return label
    values = np.ravel(label.float().cpu() if torch.is_tensor(label) else label)
    if values.dtype.kind in "biuf":
        if len(values) == 1 and values[0] >= 0 and values[0] == int(values[0]):
            return int(values[0])
        if len(values) > 1 and np.isin(values, (0, 1)).all() and values.sum() == 1:
            return int(values.argmax())
    raise AuditError(
        f"The dataset has the label {listing(values.tolist())}.", "Labels are output indices from 0, one-hot, or names."
    )


def _labels(items: Any) -> list[int | str]:
    """`targets` saves decoding every image for its label, unless a transform changes the labels."""
    known = None if getattr(items, "target_transform", None) else getattr(items, "targets", None)
    places = np.linspace(0, len(items) - 1, 8).astype(int).tolist()
    if known is None or len(known) != len(items) or any(_plain(known[i]) != _plain(_pair(items[i])[1]) for i in places):
        known = [_pair(items[index])[1] for index in range(len(items))]
    return list(map(_plain, known))


def _classes(items: Any, labels: list[int | str]) -> tuple[np.ndarray, list[str], bool]:
    """Indices, the names that they point into, and whether those are in the order of the model's outputs."""
    if any(isinstance(label, str) for label in labels):
        names, indices = np.unique(list(map(str, labels)), return_inverse=True)
        return indices, names.tolist(), False
    indices = np.array(labels)
    features = getattr(items, "features", None)  # of a Hugging Face dataset
    typed = (getattr(features.get(key), "names", []) for key in _LABEL_KEYS) if isinstance(features, Mapping) else ()
    given = [str(name) for name in getattr(items, "classes", next(filter(None, typed), []))]
    if len(given) <= indices.max() or getattr(items, "target_transform", None):
        given = list(map(str, range(indices.max() + 1)))
    return indices, distinct(given), True


@dataclass
class Live:
    split: Split
    options: dict[str, Any]  # for the model, so that float tensors reach it as the dataset gives them


def as_split(data: Any, stated: Preparation) -> Live:
    if not len(items := _items(data)):
        raise AuditError("The dataset is empty.", "Give labelled images.")
    first, _ = _pair(items[0])
    labels, names, ordered = _classes(items, _labels(items))

    def read(index: int) -> Any:
        image, _ = _pair(items[index])
        if not torch.is_tensor(image):
            return image if isinstance(image, Image.Image) else np.asarray(image)
        return (image.float() if image.is_floating_point() else image).numpy(force=True)

    floats = torch.is_tensor(first) and first.is_floating_point()
    reader, undone = (read, None) if isinstance(first, Image.Image) else array_reader(read, len(labels), stated, floats)
    ids = list(map(str, range(len(labels))))
    split = Split(type(data).__name__, ids, labels, names, reader, ordered=ordered, normalisation=undone)
    if floats and first.ndim == 3 and len(first) in (1, 3):
        return Live(split, {"size": first.shape[1:], "color": "grey" if len(first) == 1 else "rgb"})
    return Live(split, {})
