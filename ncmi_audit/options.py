"""What a plugin declares its options with. Nothing here imports torch, so `--help` can list them at once.

Each field of an `Options` class is at once a flag, a key of ncmi-audit.toml and an API keyword.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from ncmi_audit.errors import AuditError


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part for part in re.split(r"[,;\s]+", value.strip("[]() ")) if part]
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [value] if isinstance(value, int | float) else value


def _as_size(value: Any) -> Any:
    sides = _as_list(value.replace("x", ",") if isinstance(value, str) else value)
    return list(sides) * 2 if isinstance(sides, list | tuple) and len(sides) == 1 else sides


def _as_pairs(value: Any) -> Any:
    return dict(pair.partition("=")[::2] for pair in _as_list(value)) if isinstance(value, str) else value


def _per_channel(values: list[float]) -> list[float]:
    if len(values) not in (1, 3):
        raise ValueError("give one number, or three as R,G,B")
    return values


Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Percent = Annotated[float, Field(ge=0, le=100)]
Side = Annotated[int, Field(gt=0, le=4096)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Means = Annotated[list[float], BeforeValidator(_as_list), AfterValidator(_per_channel)]
Deviations = Annotated[list[Positive], BeforeValidator(_as_list), AfterValidator(_per_channel)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_as_size)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Numbers = Annotated[dict[str, float], BeforeValidator(_as_pairs)]


def option(text: str, metavar: str = "", default: Any = None) -> Any:
    """Declare a field of an `Options` class.

    Args:
        text: The help.
        metavar: What the help shows for the value. One that ends in "..." makes the flag repeatable.
        default: The value where the user gives none.

    Example:
        sparsity: Fraction = option("The share of weights to set to zero.", "FRACTION", 0.3)
    """
    return Field(default, description=text, title=metavar)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class ScoreGate:
    """A limit on one of a probe's scores."""

    name: str  # in the report; it starts with min or max
    score: str
    limit: float
    what: str  # the score, in words
    advice: str = "Look at that probe's part of the report."
    percent: bool = False  # the score is a share of the probe images, and the limit is in per cent


class Options(BaseModel):
    """Subclass this for a plugin's options, and give every field a default with `option`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    def given(self) -> dict[str, Any]:
        """What was stated, as opposed to left at its default."""
        return {name: value for name, value in self if name in self.model_fields_set and value is not None}

    def gates(self) -> list[ScoreGate]:
        """For a probe's options: the limits that they set on its scores."""
        return []

    def alternatives(self) -> list[dict[str, Any]]:
        """For a loss's options: other values worth trying, for those that were not stated."""
        return []


class Preparation(Options):
    """How images reach a model and what its outputs mean. A model file may state these, so none can run code."""

    mean: Means | None = option("Subtracted from pixels in [0, 1]. Values on the 0-255 scale are recognised.", "R,G,B")
    std: Deviations | None = option("Divides the pixels after the mean is subtracted.", "R,G,B")
    size: Size | None = option("The model's input size.", "H,W")
    resize: Literal["crop", "stretch", "squash", "border"] | None = option(
        "Before a centre crop, scale the shorter side, both (squash) or the longer (border). Or only stretch."
    )
    crop: Annotated[float, Field(ge=0.25, le=2)] | None = option("The share of the scaled side kept.", "FRACTION")
    crop_offset: Literal["nearest", "down"] | None = option("How the crop's margin is rounded; down in transformers.")
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = option("The resizing filter.")
    color: Literal["rgb", "bgr", "grey"] | None = option("The model's channels. Mean and std follow this order.")
    bit_depth: Annotated[int, Field(ge=1, le=32)] | None = option(
        "The bits in use, in images deeper than 8. [default: from the brightest]", "N"
    )
    layout: Literal["chw", "hwc"] | None = option("Channels first or last.")
    outputs: Literal["logits", "probabilities"] | None = option("What the model's outputs are.")
    classes: list[str] | None = option("Class names in the order of the model's outputs, one a line.", "FILE")
    _worked_out: bool = PrivateAttr(default=False)

    @property
    def worked_out(self) -> bool:
        """Nobody stated the mean and std: an earlier job found them by trial."""
        return self._worked_out

    def marked(self, worked_out: bool) -> Self:
        self._worked_out = worked_out
        return self

    @model_validator(mode="after")
    def _mean_comes_with_std(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("mean and std go together: give both (a mean of 0 or a std of 1 changes nothing)")
        return self


class ModelOptions(Preparation):
    classes: list[str] | Path | None = Preparation.model_fields["classes"]  # type: ignore[assignment]
    arch: str | None = option("For PyTorch weights: a built-in, torchvision or timm name, or file.py:function.", "NAME")
    preprocess: str | None = option("Your own preprocessing, from a PIL image to an array.", "FILE.py:FUNCTION")
    output_name: str | None = option("The output that holds the class scores, where there are several.", "NAME")
    trust: bool = option("Allow model files that can run code when loaded.", default=False)


class TrainOptions(Options):
    """The base for the options of a stage that trains. They override the stage's own `TrainConfig`."""

    loss: str | None = option("The loss plugin. [default: plain cross-entropy]", "NAME")
    loss_options: Annotated[dict[str, Weight], BeforeValidator(_as_pairs)] = option(
        "The constants of a loss that has no flags of its own.", "NAME=X,...", {}
    )
    teacher: str | None = option("Distil from this model as well. [default: the original, if there is one]", "MODEL")
    teacher_arch: str | None = option("As --arch, for the teacher.", "NAME")
    distil: Literal["classic", "ttm"] = option("Soften both models, or only the teacher.", default="classic")
    distil_temperature: Positive | None = option("[default: 4; 1 where a model teaches its own fine-tune]", "T")
    distil_weight: Weight | None = option(
        "The distillation term's weight; 0 turns it off. [default: 1; 4 in hardening]", "X"
    )
    epochs: Positive | None = option("Passes over the training images. [default: by the kind of training]", "N")
    lr: Positive | None = option("The peak learning rate. [default: by the kind of model]", "X")
    optimizer: Literal["sgd", "adamw", "muon"] | None = option("[default: by the kind of model and of training]")
    sharpness: Weight | None = option("Take sharpness-aware steps of this radius, such as 0.1, at twice the cost.", "X")
    weight_decay: Weight | None = option("Weight decay. [default: by the kind of training]", "X")
    train_batch_size: Annotated[int, Field(ge=2)] | None = option(
        "Images per step, over all processes. [default: 64; 32 for new classes and hardening]", "N"
    )
    augment: Names | None = option("Augmentations. [default: those that suit the data]", "none|shift,zoom,flip")
    precision: Literal["auto", "fp32", "mixed"] = option(
        "In training; auto is mixed where the hardware gains.", default="auto"
    )


@dataclass(frozen=True)
class Preset:
    """A command that runs some stages and signs off the result. Register it in the group `ncmi_audit.commands`."""

    help: str
    stages: Callable[[Any], list[str]]  # the stages' names, from its own options
    offers: Callable[[str], bool]  # whether the options of a stage are among the command's flags
    options: type[Options] = Options
    takes_model: bool = True
    takes_reference: bool = False
    without: tuple[str, ...] = ("stages",)  # the core's settings that are not among its flags
    with_a_budget: Mapping[str, Any] = field(default_factory=dict)  # its defaults under a limit on size or latency
    mends: Mapping[str, str] = field(default_factory=dict)  # by a finding's topic, the flags with which it is mended


AnyOptions = TypeVar("AnyOptions", bound=Options)


def parse(kind: type[AnyOptions], values: dict[str, Any], origin: str) -> AnyOptions:
    try:
        return kind(**values)
    except ValidationError as error:
        faults = {}
        for fault in error.errors():
            where = ".".join(str(part) for part in fault["loc"]).replace("_", "-")
            unknown = fault["type"] == "extra_forbidden"
            faults[where] = "there is no such setting" if unknown else fault["msg"].removeprefix("Value error, ")
        text = "; ".join(f"{where}: {message}" if where else message for where, message in faults.items())
        raise AuditError(f"In {origin}: {text}.", "`ncmi-audit COMMAND --help` lists the settings.") from None
