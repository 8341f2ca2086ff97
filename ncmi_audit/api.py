"""Auditing a live module from Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ncmi_audit import registry
from ncmi_audit.contracts import Split
from ncmi_audit.data.arrays import array_reader
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.job import start
from ncmi_audit.jobs.sign_off import Outcome, sign_off
from ncmi_audit.settings import DataOptions, Gates, ModelOptions, RunOptions, Settings, parse

_OPTIONS = {name for group in (ModelOptions, DataOptions, RunOptions, Gates) for name in group.model_fields} - {"data"}


def _as_split(dataset: Any, settings: Settings) -> tuple[Split, bool]:
    """The split, and whether its images are tensors that the dataset has already made ready for the model."""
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
        (read, None) if isinstance(first[0], Image.Image) else array_reader(read, len(labels), settings)
    )
    names = [str(name) for name in getattr(dataset, "classes", [])]
    if len(names) <= labels.max() or len(set(names)) < len(names) or getattr(dataset, "target_transform", None):
        names = list(map(str, range(labels.max() + 1)))
    ids = list(map(str, range(len(labels))))
    split = Split(type(dataset).__name__, ids, labels, names, reader, ordered=True, normalisation=normalisation)
    return split, torch.is_tensor(first[0]) and first[0].is_floating_point()


@contextmanager
def _borrowed(module: nn.Module) -> Iterator[None]:
    """The module goes back in the mode and on the device in which it came."""
    modes, home = {layer: layer.training for layer in module.modules()}, next(module.parameters(), None)
    device = None if home is None else home.device
    try:
        yield
    finally:
        module.to(device)
        for layer, mode in modes.items():
            layer.training = mode


def audit(
    model: nn.Module, dataset: Sequence[Any] | torch.utils.data.Dataset, name: str | None = None, **options: Any
) -> Outcome:
    """Audit `model` on a dataset of (image, label) pairs, and write the report.

    Float tensors reach the model as the dataset gives them, unless they are pixels in [0, 1] and `mean` and `std`
    are given. PIL images and arrays are treated as the command line treats files. `options` are the flags of
    `ncmi-audit run`, with underscores. Raises `AuditError` on input that cannot be used.
    """
    if unknown := options.keys() - _OPTIONS:
        raise AuditError(f"audit() has no option {min(unknown)}.", "Its options are the flags of `ncmi-audit run`.")
    settings = parse(Settings, options, "the call to audit()")
    split, ready = _as_split(dataset, settings)
    name, own = name or type(model).__name__, dict[str, Any]()
    if ready:
        shape = dataset[0][0].shape
        own = (
            {"size": shape[1:], "color": "grey" if shape[0] == 1 else "rgb"}
            if len(shape) == 3 and shape[0] in (1, 3)
            else {}
        )
        if not settings.mean:
            own |= {"mean": [0.0], "std": [1 / 255 if dataset[0][0].max() > 20 else 1.0]}
    entry = settings.entry(name, name=name, **own)
    command = f"ncmi_audit.audit(model, dataset{''.join(f', {key}={value!r}' for key, value in options.items())})"
    with _borrowed(model), start("run", command, settings, name, 1, {"data": split}) as job:
        job.images.fix()
        wrapped = registry.load("models", "pytorch")().wrap(model, entry, job.device)
        outcome = sign_off(job, job.adopt([wrapped], [entry]))
    assert outcome, "every process is its own leader here"
    return outcome
