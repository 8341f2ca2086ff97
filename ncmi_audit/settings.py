"""The settings of a whole job. What belongs to a plugin is only carried here, for `plugin_options` to hand out."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PrivateAttr, TypeAdapter

from ncmi_audit.options import (
    Count,
    Fraction,
    ModelOptions,
    Names,
    Numbers,
    Options,
    Percent,
    Positive,
    TrainOptions,
    Weight,
    option,
)


def _not_a_fraction(percent: float) -> float:
    if 0 < percent < 1:
        raise ValueError(f"this is in per cent, so write {100 * percent:g} for {percent:.0%}")
    return percent


Target = Annotated[float, Field(gt=0, lt=100), AfterValidator(_not_a_fraction)]


def _as_tables(value: Any) -> Any:
    """A stage with no options of its own can be given by name alone."""
    stages = TypeAdapter(Names).validate_python(value) if isinstance(value, str) else value
    if not isinstance(stages, list | tuple):
        return stages
    return [{"name": stage} if isinstance(stage, str) else stage for stage in stages if stage != "none"]


def same_source(first: str, second: str) -> bool:
    return first == second or Path(first).resolve() == Path(second).resolve()


class ModelEntry(ModelOptions):
    """One [[models]] table."""

    source: str
    name: str | None = None


class StageEntry(Options):
    """One [[stages]] table. Its other keys are that stage's options."""

    model_config = ConfigDict(extra="allow")
    name: str


class DataOptions(Options):
    data: Path | None = option(
        "Labelled images: one split, or a root that holds several. For monitor, unlabelled ones.", "PATH"
    )
    reference: Path | None = option("Labelled images to learn from, while --data has no labels.", "PATH")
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
    target_accuracy: Target | None = option(
        "Find the confidence above which answers are this accurate, with 95 % confidence.", "PERCENT"
    )
    target_recall: Target | None = option(
        "For two classes: find each one's threshold for this recall. [default: --target-accuracy]", "PERCENT"
    )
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
    max_size_mb: Positive | None = option("Fail if the model's files are larger.", "MB")
    max_latency_ms: Positive | None = option("Fail if one image takes longer on this machine.", "MS")
    min_score: Numbers = option("Fail if a probe's score, as audit.json has it, is lower.", "PROBE.SCORE=X,...", {})
    max_score: Numbers = option("Fail if a probe's score is higher.", "PROBE.SCORE=X,...", {})

    @property
    def class_drop_limit(self) -> float:
        return min(100, max(10, 2 * (self.max_drop or 0))) if self.max_class_drop is None else self.max_class_drop

    @property
    def gated(self) -> bool:
        return bool(self.given().keys() & Gates.model_fields.keys())


class PipelineOptions(Options):
    stages: Annotated[list[StageEntry], BeforeValidator(_as_tables)] = option(
        "Stages to apply in order; the result is signed off. [default: the config's]", "none|NAME,...", []
    )
    train: Path | None = option("Training images. [default: the train split beside --data]", "PATH")
    unlabelled: Path | None = option("More training images, which the model labels itself.", "PATH")
    holdout: Fraction | None = option(
        "With no training images: audit this share of --data and train on the rest.", "FRACTION"
    )
    group_by: str | None = option("Keep each value of this column on one side of the holdout.", "COLUMN")
    output: Path | None = option("The model to write. [default: in the report's folder]", "FILE")
    goal: Literal["size", "latency"] = option("Picks among compressed candidates that keep accuracy.", default="size")
    calibration_samples: Count = option("Images that guide a compression's search.", "N", 256)
    resume: bool = option("Continue the same command from its last checkpoint.", default=False)


class Settings(ModelOptions, DataOptions, RunOptions, Gates, PipelineOptions):
    """A whole job. Model options at this level apply to each model that does not state its own."""

    models: list[ModelEntry] = Field(default_factory=list)
    _plugin_values: dict[str, Any] = PrivateAttr(default_factory=dict)
    _config: dict[str, Any] = PrivateAttr(default_factory=dict)
    _flags: frozenset[str] = frozenset()

    def stated_by(self, config: dict[str, Any], flags: dict[str, Any]) -> "Settings":
        """Remember where the values came from, and keep those that are for plugins."""
        self._config = config
        self._flags = frozenset(flags)
        self._plugin_values = {name: v for name, v in (config | flags).items() if name not in Settings.model_fields}
        return self

    def plugin_values(self) -> dict[str, Any]:
        return dict(self._plugin_values)

    def origin(self, name: str) -> str:
        in_config = name in self._config or any(name in table for table in self._config.get("models", []))
        return "config file" if in_config and name not in self._flags else "flags"

    def entry(self, source: str, **own: Any) -> ModelEntry:
        """The options of one model: its own over those for all models."""
        shared = {name: value for name, value in self.given().items() if name in ModelOptions.model_fields}
        return ModelEntry.model_validate(shared | own | {"source": source})

    def entries(self) -> list[ModelEntry]:
        return [self.entry(**model.given()) for model in self.models]

    def teacher_entry(self, training: TrainOptions) -> ModelEntry:
        """The flags for preprocessing describe the student; the teacher has its own table, or is worked out."""
        shared = {"arch": training.teacher_arch, "trust": self.trust, "classes": self.classes}
        return ModelEntry.model_validate(shared | table_of(self._config, training.teacher or ""))

    def stage_entries(self, names: list[str]) -> list[StageEntry]:
        """Each with the options of the config's next table of that name, if there is one."""
        tables = [StageEntry(**table) for table in self._config.get("stages", [])]
        entries = []
        for name in names:
            place = next((place for place, table in enumerate(tables) if table.name == name), None)
            entries.append(StageEntry(name=name) if place is None else tables.pop(place))
        return entries


def table_of(config: dict[str, Any], source: str) -> dict[str, Any]:
    """What the config says of one model."""
    tables = (table for table in config.get("models", []) if same_source(table["source"], source))
    return next(tables, {}) | {"source": source}
