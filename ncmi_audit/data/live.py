"""A PyTorch dataset of (image, label) pairs as a split."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from ncmi_audit.contracts import Split
from ncmi_audit.data.arrays import array_reader
from ncmi_audit.errors import AuditError
from ncmi_audit.options import Preparation


def as_split(dataset: Any, stated: Preparation) -> Split:
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__") or not len(dataset):
        raise AuditError(
            "The dataset must have a length and be indexable.", "Give a map-style Dataset, not a DataLoader."
        )
    if not (isinstance(first := dataset[0], tuple | list) and len(first) >= 2):
        raise AuditError(f"The dataset's items are {type(first).__name__}.", "Each must be an (image, label) pair.")
    # `targets` saves decoding every image for its label, unless a transform changes the labels.
    known = None if getattr(dataset, "target_transform", None) else getattr(dataset, "targets", None)
    places = np.linspace(0, len(dataset) - 1, 8).astype(int).tolist()
    if known is None or len(known) != len(dataset) or any(int(known[i]) != int(dataset[i][1]) for i in places):
        known = [dataset[index][1] for index in range(len(dataset))]
    labels = np.array([int(label) for label in known])
    if labels.min() < 0:
        raise AuditError(f"The dataset has the label {labels.min()}.", "Labels are the model's output indices, from 0.")

    def read(index: int) -> Any:
        image = dataset[index][0]
        return image if isinstance(image, Image.Image) else np.asarray(image.cpu() if torch.is_tensor(image) else image)

    reader, normalisation = (
        (read, None) if isinstance(first[0], Image.Image) else array_reader(read, len(labels), stated)
    )
    names = [str(name) for name in getattr(dataset, "classes", [])]
    if len(names) <= labels.max() or len(set(names)) < len(names) or getattr(dataset, "target_transform", None):
        names = list(map(str, range(labels.max() + 1)))
    ids = list(map(str, range(len(labels))))
    return Split(type(dataset).__name__, ids, labels, names, reader, ordered=True, normalisation=normalisation)


def as_given(dataset: Any, stated: Preparation) -> dict[str, Any]:
    """The model options under which float tensors reach the model as the dataset gives them."""
    image = dataset[0][0]
    if not (torch.is_tensor(image) and image.is_floating_point()):
        return {}
    options: dict[str, Any] = {}
    if image.ndim == 3 and len(image) in (1, 3):
        options |= {"size": image.shape[1:], "color": "grey" if len(image) == 1 else "rgb"}
    if not stated.mean:
        options |= {"mean": [0.0], "std": [1 / 255 if image.max() > 20 else 1.0]}
    return options
