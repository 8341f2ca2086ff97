"""Auditing, fine-tuning and compressing from Python."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import nn

from ncmi_audit import registry
from ncmi_audit.config import combine
from ncmi_audit.contracts import Split
from ncmi_audit.data.live import as_split
from ncmi_audit.distributed import alone
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.dispatch import execute
from ncmi_audit.jobs.job import Request
from ncmi_audit.jobs.publish import Outcome
from ncmi_audit.settings import ModelEntry, Settings

Location: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = Sequence[Any] | torch.utils.data.Dataset | torch.utils.data.DataLoader | Location


@contextmanager
def _borrowed(module: nn.Module) -> Iterator[None]:
    """The module goes back in the mode and on the device in which it came."""
    modes = {layer: layer.training for layer in module.modules()}
    home = next(module.parameters(), None)
    device = None if home is None else home.device
    try:
        yield
    finally:
        module.to(device)
        for layer, mode in modes.items():
            layer.training = mode


def _is_location(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _check_names(function: str, options: dict[str, Any]) -> None:
    known = {*Settings.model_fields, *registry.plugin_fields()}
    if unknown := options.keys() - (known - {"data", "models"}):
        raise AuditError(f"{function}() has no option {min(unknown)}.", "Its options are the command's flags.")


def _live_splits(data: Data, train: Data | None, settings: Settings) -> tuple[dict[str, Split], dict[str, Any]]:
    """With the model options that they call for."""
    live = None if _is_location(data) else as_split(data, settings)
    splits = {"data": live.split} if live else {}
    if train is not None and not _is_location(train):
        audited = splits.get("data")
        # Both must have the same normalisation undone, even where it was inferred.
        splits["train"] = training = as_split(train, (audited and audited.normalisation) or settings).split
        if audited and audited.ordered and training.ordered:  # in both, a label is an output index
            names = max(audited.classes, training.classes, key=len)
            splits = {name: replace(split, classes=names) for name, split in splits.items()}
    return splits, live.options if live else {}


def _call(
    function: str, kind: str, model: nn.Module | Location, data: Data, name: str | None, options: dict[str, Any]
) -> Outcome:
    _check_names(function, options)
    train = options.pop("train", None)
    flags = {key: value for key, value in options.items() if value is not None}
    flags |= {key: value for key, value in (("data", data), ("train", train)) if _is_location(value)}
    settings = combine({}, flags if _is_location(data) else flags | {"split": "data"})
    splits, own = _live_splits(data, train, settings)
    live = None if _is_location(model) else model
    source = (name or type(model).__name__) if live is not None else str(model)
    settings.models = [ModelEntry(source=source, name=name or (source if live is not None else None), **own)]
    stated = "".join(f", {key}={value!r}" for key, value in options.items())
    with alone(), _borrowed(live) if isinstance(live, nn.Module) else nullcontext():
        outcome = execute(Request(kind, f"ncmi_audit.{function}(model, dataset{stated})", settings, live, splits))
    assert outcome, "every process is its own leader here"
    return outcome


def audit(model: nn.Module | Location, dataset: Data, name: str | None = None, **options: Any) -> Outcome:
    """Audit a model on labelled images, and write the report.

    Args:
        model: A module, which comes back unchanged; or a path or hub name, as the command line takes.
        dataset: A dataset or DataLoader of (image, label) pairs or dicts, or a path as for `--data`. Float tensors
            reach the model as the dataset gives them, unless they are pixels and `mean` and `std` are given. PIL
            images and arrays are treated as files are.
        name: The model's name in the report.
        **options: The flags of `ncmi-audit run`, with underscores. With `stages`, a list of names or of tables such
            as `{"name": ..., "lr": 0.01}`, they are applied and the result is audited too.

    Returns:
        The audit and the report's folder. A failed gate raises nothing: see `outcome.audit.passed`.

    Raises:
        AuditError: The model, the data or an option cannot be used.

    Example:
        outcome = ncmi_audit.audit(model, dataset, min_accuracy=90)
        print(outcome.audit.passed, outcome.folder / "report.html")
    """
    return _call("audit", "run", model, dataset, name, options)


def finetune(
    model: nn.Module | Location, dataset: Data, train: Data | None = None, name: str | None = None, **options: Any
) -> Outcome:
    """Fine-tune a copy of a model, write it, and audit it against the original.

    Args:
        model: A module, which comes back unchanged; or a path or hub name.
        dataset: The images that sign it off, as for `audit`.
        train: The training images, likewise. Each is read once and then augmented here, so give it the same
            transform as `dataset`. It can be left out with `holdout`, or where a train split lies beside a path.
        name: The original's name in the report.
        **options: The flags of `ncmi-audit finetune`, with underscores.

    Returns:
        The audit, the report's folder, and as `model` a copy of the module with new weights, or for an ONNX file the
        new `onnx.ModelProto`. It is returned even if it must not ship, so check `outcome.audit.passed`.

    Raises:
        AuditError: The model, the data or an option cannot be used, or training diverged.

    Example:
        outcome = ncmi_audit.finetune(model, val_set, train_set, epochs=2)
        better = outcome.model if outcome.audit.passed else model
    """
    return _call("finetune", "finetune", model, dataset, name, options | {"train": train})


def compress(
    model: nn.Module | Location, dataset: Data, train: Data | None = None, name: str | None = None, **options: Any
) -> Outcome:
    """Make a smaller ONNX model, write it, and sign it off against the original.

    Args:
        model: A module, which comes back unchanged; or a path or hub name.
        dataset: The images that sign it off, as for `audit`.
        train: Images to calibrate and retrain on. With none, a part of `dataset` is set aside.
        name: The original's name in the report.
        **options: The flags of `ncmi-audit compress`, with underscores.

    Returns:
        The audit, the report's folder, and as `model` the `onnx.ModelProto`. It is returned even if it must not ship,
        so check `outcome.audit.passed`; only then is `output` written.

    Raises:
        AuditError: The model, the data or an option cannot be used, or a stage cannot work on this model.

    Example:
        outcome = ncmi_audit.compress("model.onnx", "val/", max_drop=0.5, output="small.onnx")
        assert outcome.audit.passed
    """
    return _call("compress", "compress", model, dataset, name, options | {"train": train})
