"""What a plugin must provide, and what it is given. There are five kinds, each an entry-point group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ncmi_audit.errors import Unsupported
from ncmi_audit.record import CompressionRecord, Exhibits, Finding, Measures
from ncmi_audit.settings import ModelOptions, Preparation, Settings, Training

if TYPE_CHECKING:
    from onnx import ModelProto

    from ncmi_audit.scoring.scorer import Scored
    from ncmi_audit.subject.subject import Subject

# Datasets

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
        )


@runtime_checkable
class DatasetLoader(Protocol):
    def accepts(self, path: Path, settings: Settings) -> bool: ...

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        """The splits at `path`, by name."""


# Models


@dataclass
class ModelFacts:
    """What a model knows of itself. None leaves a thing to be worked out from the data."""

    format: str
    runtime: str
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    execution_provider: str | None = None
    files: list[Path] = field(default_factory=list)
    size_bytes: int | None = None  # for a model with no files
    parameters: int | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None  # the only size it takes
    usual_size: tuple[int, int] | None = None  # a size worth trying
    layouts: tuple[Literal["chw", "hwc"], ...] = ("chw",)
    input_range: tuple[int, int] | None = None  # for integer input
    stated: dict[str, Preparation] = field(default_factory=dict)  # by origin, the most trusted first
    findings: list[Finding] = field(default_factory=list)


@dataclass
class Trainable:
    """A private copy of a model. `save` writes the module's present weights, with what is needed to use them."""

    module: nn.Module
    head: nn.Linear | None  # the last linear layer, whose input some losses need
    suffixes: tuple[str, ...]  # of the files that `save` can write, the usual one first
    save: Callable[[Path, Preparation], None]


@runtime_checkable
class Model(Protocol):
    """Subclass this and write `__call__`. The other methods are optional; each `example` is a real input batch."""

    facts: ModelFacts

    def __call__(self, inputs: Tensor) -> Tensor:
        """N×C scores for a float32 batch that is already normalised, laid out and on `facts.device`."""
        raise NotImplementedError

    def macs(self, example: Tensor) -> int | None:
        """Multiply-accumulate operations for one image."""
        return None

    def bare_call(self, example: Tensor) -> Callable[[], object]:
        """Runs one image and waits for the result, with as little else as can be: this is what latency times."""
        image = example[:1].to(self.facts.device)
        return torch.no_grad()(lambda: self(image).cpu())

    def differentiable(self, example: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
        raise Unsupported(f"a model in {self.facts.format} format gives no gradients")

    def trainable(self, example: Tensor) -> Trainable:
        raise Unsupported(f"a model in {self.facts.format} format has no weights to train")

    def to_onnx(self, example: Tensor) -> ModelProto:
        raise Unsupported(f"a model in {self.facts.format} format has no ONNX form")


@runtime_checkable
class SavedOutputs(Protocol):
    """A model that ran elsewhere: it is asked by sample id and never shown an image."""

    def lookup(self, ids: Sequence[str]) -> Tensor: ...


@runtime_checkable
class ModelLoader(Protocol):
    """`source` is what the user typed. `train` asks for fresh weights as `new:<number of classes>`."""

    def accepts(self, source: str) -> bool: ...

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model: ...


# Probes


@dataclass
class ProbeContext:
    subject: Subject  # call it with floats in [0, 1] for the real runtime's logits
    images: Tensor  # the seeded subset that all models share: N×C×H×W floats in [0, 1], on the CPU
    labels: Tensor  # output indices
    logits: Tensor  # of the clean images
    scored: Scored  # the whole sign-off split
    baseline: Subject | None  # the first model, if this is a later one that takes the same images
    settings: Settings


@dataclass
class ProbeResult:
    """Data, never HTML. The host draws it, and relates `failures` and `conditions` to NCMI."""

    title: str
    summary: str = ""
    exhibits: Exhibits = field(default_factory=Exhibits)
    scores: dict[str, float | None] = field(default_factory=dict)  # those named *_accuracy are compared across models
    failures: dict[str, np.ndarray] = field(default_factory=dict)  # per image, the share of trials it got wrong
    conditions: dict[str, Measures] = field(default_factory=dict)
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # per image, for the CSV; NaN is left blank
    findings: list[Finding] = field(default_factory=list)


@runtime_checkable
class Probe(Protocol):
    def run(self, context: ProbeContext) -> ProbeResult:
        """May raise `Unsupported`: the audit then goes on, and says why the probe is missing."""


# Losses


@dataclass
class LossContext:
    settings: Training
    outputs: int
    head: nn.Linear | None
    # One pass of the starting model over training images, as (logits, labels). None when training from scratch.
    first_pass: Callable[[], Iterable[tuple[Tensor, Tensor]]] | None


@runtime_checkable
class Loss(Protocol):
    """An `nn.Module` built from a `LossContext`. Its parameters are trained, and its state is checkpointed."""

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        """All in float32. `features` is the head's input, where there is a head."""

    def finish(self) -> None:
        """Bring the head into its test-time form. Called before the model is measured or saved."""

    def report(self) -> dict[str, Any]:
        """The constants in use and any values reached, for the record."""


# Compressors


@dataclass
class CompressionContext:
    graph: ModelProto  # the model so far, which the compressor may change
    inputs: Tensor  # calibration images, as the model takes them; none is in the sign-off split
    labels: Tensor
    reference: Tensor  # the original's logits on them
    to_logits: Callable[[Tensor], Tensor]  # turns a graph's raw scores into logits
    options: ModelOptions
    settings: Settings
    max_drop: float  # as a fraction
    max_class_drop: float
    # Trains a module in place against the original; None with no training data. The flag says that it is badly
    # damaged, as by pruning, and needs the larger budget and rate.
    recover: Callable[[nn.Module, nn.Linear | None, bool], None] | None


@dataclass
class Compressed:
    graph: ModelProto
    record: CompressionRecord
    findings: list[Finding] = field(default_factory=list)
    advice: dict[str, str] = field(default_factory=dict)  # by gate: what to change if it fails


@runtime_checkable
class Compressor(Protocol):
    """One whose result cannot be compressed further says so with the attribute `final = True`."""

    def compress(self, context: CompressionContext) -> Compressed: ...
