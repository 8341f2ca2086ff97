"""The typed record of an audit. `audit.json` is this, and the page is drawn from nothing else."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

SCHEMA_VERSION = 1
DETECTED = "tried on the data"  # the origin of a setting that nothing stated


def _finite(value: Any) -> Any:
    """A figure that is infinite or undefined is null."""
    return value if value is None or isinstance(value, str) or math.isfinite(value) else None


Number = Annotated[float | None, BeforeValidator(_finite)]
Interval = tuple[float, float] | None
Role = Literal["original", "control", "result"]
Format = Literal["text", "count", "percent", "points", "number", "size"]


class Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Finding(Part):
    level: Literal["problem", "warning", "note"]
    title: str
    detail: str = ""
    action: str = ""
    topic: str = ""  # if a command mends such findings, it is added to the action


class Table(Part):
    title: str
    note: str = ""
    columns: dict[str, Format]
    rows: list[list[str | Number]]


class Series(Part):
    name: str = ""
    x: list[Number]
    y: list[Number]
    labels: list[str] = []
    sizes: list[float] = []
    line: bool = True
    named: bool = True  # else its points show their labels only on hover
    guide: bool = False  # a dashed reference line


class Chart(Part):
    title: str
    note: str = ""
    x_label: str
    y_label: str
    x_format: Format = "number"
    y_format: Format = "number"
    log_x: bool = False
    log_y: bool = False
    series: list[Series]


class Picture(Part):
    # Nothing but an inline image may stand here: the page must make no request.
    images: list[Annotated[str, Field(pattern=r"^data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+$")]]
    caption: list[str]


class Gallery(Part):
    title: str
    note: str = ""
    pictures: list[Picture]


class Exhibits(Part):
    """Whatever a plugin wants shown, as data."""

    charts: list[Chart] = []
    tables: list[Table] = []
    galleries: list[Gallery] = []


class Measures(Part):
    samples: int
    error: float
    error_interval: Interval = None
    top5_error: Number = None
    expected_error: Number = None
    cross_entropy: Number = None  # also the bound on the expected error
    error_bound: Number = None  # outputs × cross-entropy
    cmi: Number = None
    cmi_bias: Number = None
    gamma: Number = None
    ncmi: Number = None
    ncmi_interval: Interval = None
    gamma_exact: Number = None
    ncmi_exact: Number = None
    ncmi_fitted: Number = None
    calibration_error: Number = None


class ClassScores(Measures):
    name: str
    output: int
    precision: Number
    recall: float
    confused_with: str | None
    leans_to: list[tuple[str, float]]


class Confusion(Part):
    label: str
    predicted: str
    count: int
    share: float


class ReliabilityBin(Part):
    confidence: float
    accuracy: float
    samples: int


class Example(Part):
    """An image that the page shows when its class, or its confusion, is chosen."""

    label: str
    predicted: str
    picture: Picture


class Suspects(Part):
    """Images whose label may well be wrong. They are scored like any other."""

    count: int
    error_without: Number
    calibration_error_without: Number
    noisy: bool  # there are many, and they are spread over the classes as slips in labelling are
    gallery: Gallery | None = None


class Coverage(Part):
    """Of the images with at least this confidence."""

    threshold: float
    coverage: float
    accuracy: float


class RecallThreshold(Part):
    name: str
    threshold: Number  # on that class's probability; null if there are too few images to promise the recall
    recall: Number = None
    precision: Number = None
    flagged: Number = None  # the share of all images


class Deferral(Part):
    """When to ask a person. Each threshold keeps its promise on new images with 95 % confidence."""

    curve: list[Coverage]
    target_accuracy: Number = None
    threshold: Coverage | None = None
    target_recall: Number = None
    recalls: list[RecallThreshold] = []


class SplitScores(Measures):
    temperature: Number
    calibration_error_fitted: Number
    mean_confidence: float
    balanced_accuracy: float
    roc_auc: Number
    balance_factor: float
    collapsed: bool
    classes: list[ClassScores]
    confusions: list[Confusion]
    reliability: list[ReliabilityBin]
    worst: Gallery | None = None
    slices: dict[str, dict[str, Measures]] = {}
    examples: list[Example] = []
    suspects: Suspects | None = None
    deferral: Deferral | None = None


class Coefficients(Part):
    predictor: str
    pearson: Number = None
    pearson_interval: Interval = None
    spearman: Number = None
    spearman_interval: Interval = None


class Correlation(Part):
    across: Literal["classes", "conditions", "samples", "models"]
    outcome: str
    n: int
    ncmi: Coefficients | None = None
    rival: Coefficients | None = None
    reading: str
    chart: Chart | None = None


class ProbeRecord(Exhibits):
    title: str
    summary: str = ""
    samples: int
    classes: int | None = None  # among those samples
    scores: dict[str, Number] = {}


class Comparison(Part):
    """One model held against the first. `change` is in top-1 accuracy: negative is worse."""

    change: float
    change_interval: tuple[float, float]
    mcnemar_p: float
    broken: int
    fixed: int
    changed: int
    hit_hardest: Table | None
    flips: Gallery | None
    tighter: int = 0  # 1 or −1 where NCMI, with each model at its best temperature, is lower or higher beyond chance

    @property
    def direction(self) -> int:
        """1 or −1 where the change in top-1 is beyond chance."""
        return 0 if self.mcnemar_p >= 0.05 else 1 if self.change > 0 else -1


class Trial(Part):
    recipe: str
    samples: int
    cross_entropy: Number
    error: float


class Preprocessing(Part):
    settings: dict[str, Any]
    origins: dict[str, str]
    description: str
    flags: str
    trials: list[Trial] = []

    @property
    def worked_out(self) -> bool:
        return self.origins.get("mean") == DETECTED


class ClassMap(Part):
    method: str
    outputs: dict[str, int]


class FileRecord(Part):
    path: str
    bytes: int
    sha256: str


class Drift(Exhibits):
    """A model on unlabelled images, held against the sign-off split."""

    source: str
    samples: int
    estimated_error: Number  # null where it cannot be told
    error_interval: tuple[float, float]
    reference_error: float
    change: Literal["none", "mix", "accuracy", "unclear"]
    signal: str  # that gave the estimate
    drifted_classes: list[str] = []


class ModelRecord(Part):
    name: str
    role: Role  # results are gated, and held against the first model
    parent: str | None = None  # the name of the model that it was made from
    source: str
    format: str
    runtime: str
    device: str
    execution_provider: str | None
    files: list[FileRecord]
    outputs: int
    size_bytes: int | None
    parameters: int | None
    macs: int | None
    latency_ms: Number = None
    costs_of: str | None = None  # what size, MACs and latency were measured on, if not on the model as given
    preprocessing: Preprocessing
    class_map: ClassMap
    splits: dict[str, SplitScores]
    probes: dict[str, ProbeRecord] = {}
    correlations: list[Correlation] = []
    comparison: Comparison | None = None
    drift: Drift | None = None
    findings: list[Finding] = []


class DataRecord(Part):
    source: str
    samples: int
    classes: int
    skipped: list[str] = []
    left_out: int = 0  # images, by --limit or as unreadable
    classes_left_out: list[str] = []  # that have images, none of which was scored
    classes_without_images: list[str] = []
    also_in_train: int | None = None


class Gate(Part):
    model: str
    name: str
    limit: Number = None
    value: Number = None
    passed: bool
    sure: bool = True  # false where more images could change the result
    text: str
    advice: str = ""


class Epoch(Part):
    epoch: float
    error: float
    cmi: Number
    gamma: Number
    ncmi: Number
    triangle: list[tuple[float, float, float]] = []


class TrainingRecord(Part):
    name: str
    loss: str
    settings: dict[str, Any]
    samples: int
    steps: int
    seconds: Number = None
    monitored: int
    history: list[Epoch]
    triangle_classes: list[str]
    triangle_labels: list[int]
    reached: dict[str, Number] = {}


class StageRecord(Exhibits):
    method: str  # the stage's name
    place: int = 0  # in the order of the job's stages
    options: dict[str, Any] = {}  # those that were stated
    summary: str
    scores: dict[str, Number] = {}


class Release(Part):
    """One point of the trend over earlier reports."""

    name: str
    folder: str  # empty for a model of this report
    created: str
    error: float
    ncmi: Number
    calibration_error: Number
    size_bytes: int | None


class Recommendation(Part):
    model: str
    text: str


class Verdict(Part):
    tone: Literal["good", "neutral", "bad"]
    headline: str
    detail: list[str] = []


def _with_roles(models: list[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    """The first release told a model's role by its place in the list."""
    made = kind != "run"
    has_original = len(models) > 1 and kind != "train"
    roles = ["control" if made else "result"] * (len(models) - 1) + ["result"]
    if has_original:
        roles[0] = "original"
    parents = [None, *[models[0]["name"] if made and has_original else None] * (len(models) - 1)]
    return [
        {"role": role, "parent": parent} | model for role, parent, model in zip(roles, parents, models, strict=True)
    ]


class Audit(Part):
    schema_version: int = SCHEMA_VERSION
    kind: str  # the command
    created: str
    command: str
    settings: dict[str, Any]
    seed: int
    processes: int
    versions: dict[str, str]
    sign_off: str
    data: dict[str, DataRecord]
    models: list[ModelRecord]
    verdict: Verdict | None = None
    findings: list[Finding] = []
    correlations: list[Correlation] = []
    gates: list[Gate] = []
    training: list[TrainingRecord] = []
    tuning: list[StageRecord] = []  # the stages that do not compress
    compression: list[StageRecord] = []
    output: str | None = None
    recommendation: Recommendation | None = None
    releases: list[Release] = []

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, values: Any) -> Any:
        models = values.get("models") if isinstance(values, dict) else None
        if models and isinstance(models[0], dict) and "role" not in models[0]:
            return values | {"models": _with_roles(models, values["kind"])}
        return values

    @property
    def stages(self) -> list[StageRecord]:
        return sorted([*self.tuning, *self.compression], key=lambda stage: stage.place)

    def with_role(self, role: Role) -> list[ModelRecord]:
        return [model for model in self.models if model.role == role]

    @property
    def passed(self) -> bool:
        """The one rule: the headline, the exit status and the delivery to --output all follow from it."""
        return all(gate.passed for gate in self.gates)

    @property
    def focus(self) -> ModelRecord:
        """The model that the report is mainly about."""
        named = (model for model in self.models if self.recommendation and model.name == self.recommendation.model)
        return next(named, self.models[-1])

    def ranked(self) -> list[ModelRecord]:
        """Those that pass first, and then by accuracy."""
        return sorted(self.models, key=lambda model: (bool(self.failed(model)), model.splits[self.sign_off].error))

    def failed(self, model: ModelRecord) -> list[Gate]:
        return [gate for gate in self.gates if gate.model == model.name and not gate.passed]

    def attention(self) -> list[tuple[str, Finding]]:
        """Every finding, gravest first, with its model's name where there are several models."""
        several = len(self.models) > 1
        models = sorted(self.models, key=lambda model: model is not self.focus)
        found = [("", finding) for finding in self.findings]
        found += [(model.name if several else "", finding) for model in models for finding in model.findings]
        return sorted(found, key=lambda pair: ("problem", "warning", "note").index(pair[1].level))
