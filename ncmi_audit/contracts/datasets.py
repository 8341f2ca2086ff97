"""Datasets: the group `ncmi_audit.datasets`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from PIL import Image

from ncmi_audit.options import Preparation
from ncmi_audit.record import Finding
from ncmi_audit.settings import Settings

# An encoded file, a PIL image, or an H×W or H×W×C array of uint8 or of floats in [0, 1].
RawImage: TypeAlias = bytes | Image.Image | np.ndarray


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images. `labels` index `classes`, which may name classes that have no image here."""

    source: str
    ids: Sequence[str]
    labels: np.ndarray
    classes: list[str]
    read: Callable[[int], RawImage]  # called from several threads
    ordered: bool = False  # the source itself states the order of `classes`
    columns: dict[str, Sequence[str]] = field(default_factory=dict)  # those that slice_by and group_by name
    normalisation: Preparation | None = None  # the mean and std that `read` undid, if the source had applied them
    findings: list[Finding] = field(default_factory=list)
    label_rows: Sequence[str] = ()  # where a table gave the labels: for each image, the table and its row
    places: np.ndarray | None = None  # set by the core: where each image stood before any was left out

    @classmethod
    def unlabelled(cls, source: str, ids: Sequence[str], read: Callable[[int], RawImage]) -> Split:
        return cls(source, ids, np.zeros(len(ids), np.int64), ["unlabelled"], read)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> Split:
        return replace(
            self,
            ids=[self.ids[i] for i in indices],
            labels=self.labels[indices],
            read=lambda i: self.read(int(indices[i])),
            columns={name: [values[i] for i in indices] for name, values in self.columns.items()},
            label_rows=self.label_rows and [self.label_rows[i] for i in indices],
            places=None if self.places is None else self.places[indices],
        )


@runtime_checkable
class DatasetLoader(Protocol):
    """Reads labelled images. Exactly one installed loader must accept a path; bad input raises `AuditError`."""

    def accepts(self, path: Path, settings: Settings) -> bool: ...

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        """The splits at `path`, by name."""


@runtime_checkable
class UnlabelledLoader(Protocol):
    """A dataset loader that also reads images with no labels, and passes over any that there are."""

    def accepts_unlabelled(self, path: Path) -> bool: ...

    def load_unlabelled(self, path: Path, settings: Settings) -> Split:
        """Made by `Split.unlabelled`."""
