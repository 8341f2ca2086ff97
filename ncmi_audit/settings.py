"""Everything a user can state. Each field is at once a flag, a key of ncmi-audit.toml and an API keyword."""

import re
import shlex
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ncmi_audit.errors import AuditError, brief

CONFIG_NAME = "ncmi-audit.toml"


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


def _not_a_fraction(percent: float) -> float:
    if 0 < percent < 1:
        raise ValueError(f"this is in per cent, so write {100 * percent:g} for {percent:.0%}")
    return percent


Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Percent = Annotated[float, Field(ge=0, le=100)]
Side = Annotated[int, Field(gt=0, le=4096)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Means = Annotated[list[float], BeforeValidator(_as_list), AfterValidator(_per_channel)]
Deviations = Annotated[list[Positive], BeforeValidator(_as_list), AfterValidator(_per_channel)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_as_size)]


def option(text: str, metavar: str = "", default: Any = None) -> Any:
    return Field(default, description=text, title=metavar)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    def given(self) -> dict[str, Any]:
        """What was stated, as opposed to left at its default."""
        return {name: value for name, value in self if name in self.model_fields_set and value is not None}


class Preparation(Options):
    """How images reach a model and what its outputs mean. A model file may state these, so none can run code."""

    mean: Means | None = option("Subtracted from pixels in [0, 1]. Values on the 0-255 scale are recognised.", "R,G,B")
    std: Deviations | None = option("Divides the pixels after the mean is subtracted.", "R,G,B")
    size: Size | None = option("The model's input size.", "H,W")
    resize: Literal["crop", "stretch"] | None = option("Scale the shorter side and crop the centre, or stretch.")
    crop: Annotated[float, Field(ge=0.25, le=1)] | None = option("The share of the shorter side kept.", "FRACTION")
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = option("The resizing filter.")
    color: Literal["rgb", "bgr", "grey"] | None = option("The model's channels. Mean and std follow this order.")
    layout: Literal["chw", "hwc"] | None = option("Channels first or last.")
    outputs: Literal["logits", "probabilities"] | None = option("What the model's outputs are.")
    classes: list[str] | None = option("Class names in the order of the model's outputs, one a line.", "FILE")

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


class ModelEntry(ModelOptions):
    """One [[models]] table."""

    source: str
    name: str | None = None


class DataOptions(Options):
    data: Path | None = option("Labelled images: one split, or a root that holds several.", "PATH")
    split: str | None = option("The sign-off split. [default: val, validation, then test]", "NAME")
    labels: Path | None = option("A table of file names and labels for a folder of images.", "FILE")
    label_column: str | None = option("The column or array that holds the labels.", "NAME")
    image_column: str | None = option("The column or array that holds the images or their file names.", "NAME")
    slice_by: Names = option("Give error and NCMI for each value of these columns.", "COLUMN,...", [])
    skip_unreadable: bool = option("Leave out images that cannot be decoded, and count them.", default=False)
    limit: Count | None = option("Score a seeded sample of at most N images of each split.", "N")


class RunOptions(Options):
    probes: Names | None = option("The probes to run. [default: all that are installed]", "none|NAME,...")
    probe_samples: Count | None = option("Images to probe. [default: 1,000, fewer for costly models]", "N")
    pgd_steps: Count = option("PGD steps at each ε.", "N", 10)
    device: Literal["auto", "cpu", "cuda"] = option("Where models run.", default="auto")
    batch_size: Count | None = option("Images per batch when scoring. It halves if memory runs out.", "N")
    seed: Annotated[int, Field(ge=0, lt=2**31)] = option("Seeds every random choice.", "N", 0)
    out: Path | None = option("The report's folder. [default: reports/<model>-<time>]", "DIR")
    force: bool = option("Replace output files that ncmi-audit did not write.", default=False)


class Gates(Options):
    max_drop: Percent | None = option("Fail if top-1 is more than this many points below the first model's.", "POINTS")
    max_class_drop: Percent | None = option(
        "Fail if a class's recall falls further, beyond chance. [default: twice --max-drop, at least 10]", "POINTS"
    )
    min_accuracy: Annotated[Percent, AfterValidator(_not_a_fraction)] | None = option(
        "Fail if top-1 is lower.", "PERCENT"
    )
    min_class_recall: Percent | None = option("Fail if any class's recall is lower.", "PERCENT")
    max_ncmi: Weight | None = option("Fail if NCMI, as estimated for unlimited images, is higher.", "NCMI")
    min_robust_accuracy: Percent | None = option("Fail if accuracy under attack at ε = 1/255 is lower.", "PERCENT")
    max_size_mb: Positive | None = option("Fail if the model's files are larger.", "MB")
    max_latency_ms: Positive | None = option("Fail if one image takes longer on this machine.", "MS")

    @property
    def class_drop_limit(self) -> float:
        return min(100, max(10, 2 * (self.max_drop or 0))) if self.max_class_drop is None else self.max_class_drop

    @property
    def gated(self) -> bool:
        return bool(self.given().keys() & Gates.model_fields.keys())


class Training(Options):
    train: Path | None = option("Training images. [default: the train split beside --data]", "PATH")
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = option(
        "With no training images: audit this share of --data and train on the rest.", "FRACTION"
    )
    group_by: str | None = option("Keep each value of this column on one side of the holdout.", "COLUMN")
    output: Path | None = option("The model to write. [default: in the report's folder]", "FILE")
    loss: str = option("The loss plugin.", "NAME", "cmic")
    lam: Weight | None = option("λ, the weight of CMI. [default: 0.1; 0.7 from scratch; 0.25 for mcmi]", "X")
    beta: Weight | None = option("β, the weight of Γ. [default: 0.05; 0.4 from scratch]", "X")
    target_ncmi: Positive | None = option("Adjust λ, with β = λR, until NCMI on training batches is R.", "R")
    loss_options: Annotated[dict[str, Weight], BeforeValidator(_as_pairs)] = option(
        "The other losses' constants.", "NAME=X,...", {}
    )
    teacher: str | None = option("Distil from this model as well. [default: the original, in finetune]", "MODEL")
    teacher_arch: str | None = option("As --arch, for the teacher.", "NAME")
    distil: Literal["classic", "ttm"] = option("Soften both models, or only the teacher.", default="classic")
    distil_temperature: Positive | None = option("[default: 4; 1 in finetune with no --teacher]", "T")
    distil_weight: Weight | None = option("The distillation term's weight; 0 turns it off. [default: 1]", "X")
    epochs: Positive | None = option("Passes over the training images. [default: 60 from scratch, else by steps]", "N")
    lr: Positive | None = option("The peak learning rate. [default: by the kind of model]", "X")
    weight_decay: Weight | None = option("Weight decay. [default: 5e-4 from scratch, else 0]", "X")
    train_batch_size: Annotated[int, Field(ge=2)] = option("Images per step, over all processes.", "N", 64)
    augment: Names | None = option("Augmentations. [default: those that suit the data]", "none|shift,zoom,flip")
    precision: Literal["auto", "fp32", "mixed"] = option("In training; auto is mixed on CUDA.", default="auto")
    control: bool = option("Also train with cross-entropy at equal budget and seed.", default=False)
    resume: bool = option("Continue the same command from its last checkpoint.", default=False)


class Compression(Options):
    method: Names = option("Compressors, applied in order.", "int8|fp16|prune,...", ["int8"])
    goal: Literal["size", "latency"] = option("Picks among the candidates that keep accuracy.", default="size")
    macs: Annotated[float, Field(gt=0, lt=1)] = option("The share of MACs that pruning keeps.", "FRACTION", 0.5)
    importance: Literal["taylor", "magnitude"] = option("How pruning ranks channels.", default="taylor")
    rank_by: Literal["kl", "ncmi", "top1"] = option("How int8 ranks layers for protection.", default="kl")
    calibration_samples: Count = option("Images that guide the search.", "N", 256)
    recover: Literal["auto", "never"] = option("Retrain where accuracy needs it and data allows.", default="auto")


class Settings(ModelOptions, DataOptions, RunOptions, Gates, Training, Compression):
    """A whole job. Model options at this level apply to each model that does not state its own."""

    models: list[ModelEntry] = []
    _from_config: frozenset[str] = frozenset()
    _teacher_table: dict[str, Any] = {}

    def origin(self, name: str) -> str:
        return "config file" if name in self._from_config else "flags"

    def entry(self, source: str, **own: Any) -> ModelEntry:
        """The options of one model: its own over those for all models."""
        shared = {name: value for name, value in self.given().items() if name in ModelOptions.model_fields}
        return ModelEntry.model_validate(shared | own | {"source": source})

    def teacher_entry(self) -> ModelEntry:
        """The flags for preprocessing describe the student; the teacher has its own table, or is worked out."""
        shared = {"arch": self.teacher_arch, "trust": self.trust, "classes": self.classes, "source": self.teacher}
        return ModelEntry.model_validate(shared | self._teacher_table)

    def entries(self) -> list[ModelEntry]:
        return [self.entry(**model.given()) for model in self.models]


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


_PATH_KEYS = {
    "data",
    "labels",
    "out",
    "train",
    "output",
    "classes",
    "source",
    "teacher",
    "arch",
    "teacher_arch",
    "preprocess",
}


def _anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Keys may be spelled as flags are, and paths are relative to the config file."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in _PATH_KEYS & values.keys():
        text = values[key]
        if not isinstance(text, str) or re.match(r"\w{2,}:", text) or (key.endswith("arch") and ".py:" not in text):
            continue
        if re.search(r"[\x00-\x1f]", text):
            raise AuditError(
                f"In the config, {key} = {text!r}: inside double quotes TOML reads a backslash as an escape.",
                "Write the path with forward slashes or in single quotes.",
            )
        values[key] = str(folder / Path(text.replace("\\", "/")).expanduser())
    return values


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = _anchored(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise AuditError(
            f"The config {path} cannot be read: {brief(error)}",
            "Save it as TOML in UTF-8, and write paths with forward slashes or in single quotes.",
        ) from None
    if isinstance(models := values.get("models"), list):
        values["models"] = [_anchored(m if isinstance(m, dict) else {"source": m}, path.parent) for m in models]
    return parse(Settings, values, str(path)).model_dump(exclude_unset=True)


def same_source(first: str, second: str) -> bool:
    return first == second or Path(first).resolve() == Path(second).resolve()


def table_of(config: dict[str, Any], source: str) -> dict[str, Any]:
    """What the config says of one model."""
    tables = (table for table in config.get("models", []) if same_source(table["source"], source))
    return next(tables, {}) | {"source": source}


def combine(config: dict[str, Any], flags: dict[str, Any], sources: Sequence[str] = ()) -> Settings:
    """Flags win over the config, its [[models]] tables included. `sources` replace the config's list of models."""
    tables = [table_of(config, source) for source in sources] or config.get("models", [])
    models = [{name: value for name, value in table.items() if name not in flags} for table in tables]
    settings = parse(Settings, config | flags | {"models": models}, "the options")
    settings._from_config = frozenset(set(config).union(*models) - set(flags))
    settings._teacher_table = table_of(config, settings.teacher) if settings.teacher else {}
    return settings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def command_line(name: str, sources: Sequence[str], flags: dict[str, Any]) -> str:
    texts = {key: ",".join(map(str, value)) if isinstance(value, list) else str(value) for key, value in flags.items()}
    pairs = ([flag(key)] if flags[key] is True else [flag(key), text] for key, text in texts.items())
    return shlex.join(["ncmi-audit", name, *sources, *(word for pair in pairs for word in pair)])
