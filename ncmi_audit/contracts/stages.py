"""Stages: the group `ncmi_audit.stages`. A stage turns a model into candidates, and the core chooses among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import Tensor, nn

from ncmi_audit.contracts.models import Model, Trainable
from ncmi_audit.contracts.subjects import Subject
from ncmi_audit.options import ModelOptions, Options, TrainOptions
from ncmi_audit.record import Audit, Exhibits, Finding, TrainingRecord, Verdict

if TYPE_CHECKING:  # only to spare the import
    from onnx import ModelProto


@dataclass
class Sample:
    """Labelled images, none of them in the sign-off split."""

    images: Tensor  # N×C×H×W pixels, uint8 or floats in [0, 1]
    labels: Tensor  # output indices


@dataclass
class Batch(Sample):
    clean: Tensor  # what a teacher is shown: the images after the usual augmentation, and before any transform


# It is given a training batch, the network from pixels to logits, and the step's random generator.
BatchTransform = Callable[[Batch, nn.Module, torch.Generator], Batch]


@dataclass(frozen=True)
class TrainConfig:
    """How a stage trains, where the user's options say nothing else. The rate rises and falls in one cycle.

    Example:
        TrainConfig(lr=2e-4, steps=400, train_batch_norm=False, average_weights=True, teacher_temperature=1)
    """

    lr: float  # the peak
    steps: int | None = None  # with both this and `epochs`, the shorter
    epochs: float = 30
    seconds: float | None = None  # the cycle is shortened to end by then
    batch_size: int = 64
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    weight_decay: float = 0.0
    train_batch_norm: bool = True  # else its statistics stay as they are, and dropout is off
    sharpness: float = 0.0  # ρ: take each gradient this far uphill (SAM, arXiv 2010.01412), at twice the cost
    average_weights: bool = False  # end with the mean of the weights over the run
    pretrained: bool = True  # false for fresh weights, whose outputs say nothing yet
    teacher_temperature: float | None = None  # at which the original teaches, if it is to
    transforms: Sequence[BatchTransform] = ()
    trial: bool = False  # a short run to compare settings: it never sees the selection images, and is not reported


@dataclass(eq=False)
class Candidate:
    """A model that a stage offers. Only the chosen one's summary, scores and exhibits reach the report."""

    name: str
    model: Trainable | ModelProto
    summary: str = ""
    scores: dict[str, float | None] = field(default_factory=dict)
    exhibits: Exhibits = field(default_factory=Exhibits)
    shares: dict[str, float] = field(default_factory=dict)  # more columns for the table of candidates, in per cent
    trained: bool = False  # it was fitted to training images, which would flatter it, so the selection split judges it
    favoured: bool = False  # it wins a tie in size and speed, if it changes next to no prediction
    control: bool = False  # it is audited beside the result, and never chosen


@dataclass(frozen=True)
class Degradation:
    """How a model's outputs differ from those of the model that the stage was given."""

    kl: float
    changed: float  # the share of predictions
    error: float
    cross_entropy: float
    drop: float  # in top-1
    ncmi: float | None
    ncmi_shift: float | None
    likely_drop: float  # in top-1 on new images: an estimate with less noise than `drop`
    margin: float  # what `likely_drop` may be short by
    passes: bool  # both together are within this stage's part of --max-drop, and no class is lost


@dataclass(frozen=True)
class Budget:
    """The size in bytes and the latency in milliseconds that a result must stay within. False if there is no limit."""

    size: float = math.inf
    latency: float = math.inf

    def __bool__(self) -> bool:
        return min(self.size, self.latency) < math.inf

    def excess(self, size: float, latency: float) -> float:
        """Above 1 for a model that does not fit."""
        return max(size / self.size, latency / self.latency)


class StageContext(Protocol):
    """What a stage may use. It never gives the sign-off split."""

    goal: Literal["size", "latency"]
    limit: float  # the part of --max-drop that this stage may spend, as a fraction
    budget: Budget  # from --max-size-mb and --max-latency-ms, allowing for what later stages will save
    device: torch.device
    can_train: bool  # there are training images
    training_images: int
    new_classes: bool  # an earlier stage has given the model other classes than it was trained on
    loss_options: Options | None  # those of the loss that the stage's options name

    @property
    def can_select(self) -> bool:
        """There are enough images to spare for a search among settings."""

    @property
    def given(self) -> Subject:
        """The model that the stage was given."""

    @property
    def original(self) -> Subject | None:
        """The model that the job began with; None from fresh weights."""

    def calibration(self) -> Sample:
        """A few training images from every class, for ranges and searches that train nothing."""

    def selection(self) -> Sample:
        """Images that no training has seen or will see, for choosing rates and the like."""

    def training(self, most: int, trial: bool = False) -> Iterator[Sample]:
        """Up to `most` training images from every class, in batches. For a `trial`, without the selection images."""

    def subject(self, model: Trainable | ModelProto) -> Subject:
        """Something that the stage has made, ready to run."""

    def evaluate(self, model: Candidate | Trainable | ModelProto, images: int | None = None) -> Degradation:
        """On the calibration images, or on that many of them. A trained candidate is run on the selection split."""

    def size(self, graph: ModelProto) -> int:
        """In bytes, as it would be written."""

    def latency(self, graph: ModelProto) -> float:
        """In milliseconds. A resumed job gets the same figure again, and so makes the same choices."""

    def open(self, source: str, options: ModelOptions) -> Model:
        """Another model, named as on the command line; `new:<classes>` gives fresh weights for `options.arch`."""

    def inner(self, graph: ModelProto, budget: Budget, limit: float) -> StageContext:
        """The context for another stage that this one runs on a graph of its own."""

    def fit(
        self,
        name: str,
        module: nn.Module,
        head: nn.Linear | None,
        config: TrainConfig,
        options: TrainOptions,
        loss_options: Options | None = None,
    ) -> TrainingRecord:
        """Train `module`, which takes the model's own input, in place. Raises `Diverged` if training breaks down."""

    def report(self, finding: Finding) -> None: ...


class Stage:
    """Subclass this and write `apply`. A stage that declares options is built with them.

    Example:
        class Retrain(Stage):
            needs_training = True

            def apply(self, model, context):
                copy = model.trainable()
                context.fit("retraining", copy.module, copy.head, TrainConfig(lr=1e-4, steps=200), self.options)
                yield Candidate("retrained", copy, trained=True)
    """

    compresses = False  # it is given the model as ONNX, yields graphs, and its candidates are chosen by --goal
    leaves = 1.0  # about this share of the bytes
    plans = False  # it spends the budget on accuracy, and the files of its best trade-offs are kept
    final = False  # no stage can work on its result, but one that `follows_any`
    follows_any = False
    max_drop: float | None = None  # the points that it may cost by default; with None, it must make nothing worse
    needs_training = False  # it cannot work without training images
    needs_selection = False  # it will ask for the selection split, which is then set aside before any training
    fresh = False  # it starts from the fresh weights of --arch, and so comes first
    replaces_classes = False  # it gives a trained model the data's classes, and so comes first
    for_other_classes: tuple[str, ...] = ()  # the stages to put before it if the data's classes are not the model's
    suggests: Mapping[str, Any] = MappingProxyType({})  # other plugins' options, where the user gives none
    has_control = False  # it will yield a control
    label = ""  # in the result's file name, if not the stage's own name
    advice: Mapping[str, str] = MappingProxyType({})  # by gate: what to change if that gate fails

    def __init__(self, options: Any = None) -> None:
        self.options = options

    def check(self, model: Subject) -> None:
        """Raise `Unsupported`, with the reason, if this stage cannot work on the model that the job begins with."""

    def apply(self, model: Subject, context: StageContext) -> Iterable[Candidate]:
        """Yield each candidate as soon as it is made: it then survives a later failure of this stage."""
        raise NotImplementedError

    def verdict(self, audit: Audit) -> Verdict | None:
        """What the finished audit shows of this stage's aim. With no headline, it only adds lines."""
        return None
