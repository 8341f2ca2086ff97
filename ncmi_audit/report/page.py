"""The page, drawn from the record and nothing else."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ncmi_audit.record import (
    Audit,
    Chart,
    Deferral,
    Exhibits,
    Format,
    Release,
    Series,
    SplitScores,
    Table,
    TrainingRecord,
)
from ncmi_audit.report import charts, formats

# Field, name, format, and what it means.
MEASURES: list[tuple[str, str, Format, str]] = [
    ("error", "Top-1 error", "percent", "The share of images whose best guess is wrong."),
    ("top5_error", "Top-5 error", "percent", "The share whose label is not among the five best guesses."),
    ("balanced_accuracy", "Balanced accuracy", "percent", "Mean recall, with every class counting alike."),
    ("roc_auc", "ROC AUC", "number", "How often an image of one class outranks one of the other."),
    ("expected_error", "Expected error", "percent", "The error if the answer were drawn from the probabilities."),
    ("cross_entropy", "Cross-entropy", "number", "Mean surprise at the label, in nats. It bounds the expected error."),
    ("error_bound", "Outputs × cross-entropy", "number", "A bound on top-1 error; above 1 it says nothing."),
    (
        "ncmi",
        "NCMI",
        "number",
        "CMI over Γ. Lower is better, but only if error is no higher. "
        "It reads low on few images; the interval is for unlimited ones.",
    ),
    ("cmi", "CMI", "number", "How far outputs scatter around their class's centroid. Lower is tighter."),
    ("cmi_bias", "CMI's small-sample bias", "number", "About how far CMI reads below its value on unlimited images."),
    ("gamma", "Γ", "number", "How far the classes lie apart, with log-probabilities floored at −10."),
    (
        "ncmi_exact",
        "Exact NCMI",
        "number",
        "With no floor. It falls as logits grow, so it reflects the training recipe.",
    ),
    ("gamma_exact", "Exact Γ", "number", "The separation with no floor."),
    (
        "temperature",
        "Best temperature",
        "number",
        "The divisor of the logits that minimises cross-entropy on this split.",
    ),
    ("ncmi_fitted", "NCMI at that temperature", "number", "Rescaling the logits cannot change this one."),
    (
        "calibration_error",
        "Calibration error",
        "percent",
        "The mean gap between confidence and accuracy, over 15 bins.",
    ),
    ("calibration_error_fitted", "… at that temperature", "percent", "What rescaling alone would leave."),
    ("balance_factor", "Balance factor", "number", "1 − Σπ² over the class shares. Γ is proportional to it."),
]


def _reliability(scores: SplitScores) -> Chart:
    bins = scores.reliability
    curve = Series(
        x=[b.confidence for b in bins], y=[b.accuracy for b in bins], labels=[f"{b.samples:,} images" for b in bins]
    )
    return Chart(
        title="Reliability",
        note="Below the dashed line the model is surer than it should be.",
        x_label="confidence",
        y_label="accuracy",
        x_format="percent",
        y_format="percent",
        series=[curve, Series(x=[0, 1], y=[0, 1], guide=True)],
    )


def _coverage(deferral: Deferral) -> Chart:
    curve = deferral.curve
    labels = [f"confidence of {point.threshold:.4g} or more" for point in curve]
    series = [Series(x=[point.coverage for point in curve], y=[point.accuracy for point in curve], labels=labels)]
    if point := deferral.threshold:
        series.append(
            Series(name="the threshold", x=[point.coverage], y=[point.accuracy], sizes=[1], line=False, named=False)
        )
    if target := deferral.target_accuracy:
        series.append(Series(name="the target", x=[0, 1], y=[target, target], guide=True))
    return Chart(
        title="Accuracy against coverage",
        note="The model answers for its surest images, and a person for the rest.",
        x_label="share of images that the model answers",
        y_label="accuracy on those",
        x_format="percent",
        y_format="percent",
        series=series,
    )


def _trend(releases: list[Release]) -> Exhibits:
    line = Series(
        x=list(range(1, len(releases) + 1)),
        y=[1 - release.error for release in releases],
        labels=[f"{release.name}, {release.created[:10]}" for release in releases],
    )
    chart = Chart(
        title="Top-1 by release",
        x_label="release",
        y_label="top-1",
        x_format="count",
        y_format="percent",
        series=[line],
    )
    table = Table(
        title="Releases",
        columns={"Model": "text", "Audited": "text", "Top-1": "percent", "NCMI": "number", "Size": "size"},
        rows=[
            [each.name, each.created[:10] if each.folder else "now", 1 - each.error, each.ncmi, each.size_bytes]
            for each in releases
        ],
    )
    return Exhibits(charts=[chart], tables=[table])


def _learning(runs: list[TrainingRecord]) -> list[Chart]:
    return [
        Chart(
            title=f"{name} by epoch",
            x_label="epoch",
            y_label=name,
            y_format="percent" if field == "error" else "number",
            series=[
                Series(
                    name=run.name * (len(runs) > 1),
                    x=[e.epoch for e in run.history],
                    y=[getattr(e, field) for e in run.history],
                )
                for run in runs
            ],
        )
        for field, name in (("error", "Error"), ("ncmi", "NCMI"), ("cmi", "CMI"), ("gamma", "Γ"))
    ]


@cache
def _environment() -> Environment:
    """It keeps the compiled templates."""
    environment = Environment(
        loader=PackageLoader("ncmi_audit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {name: getattr(formats, name) for name in ("show", "span", "coefficient", "short", "status")}
    environment.globals |= {name: getattr(charts, name) for name in ("draw", "draw_triangle", "frames")}
    environment.globals |= {
        "MEASURES": MEASURES,
        "reliability": _reliability,
        "learning": _learning,
        "coverage": _coverage,
        "trend": _trend,
    }
    return environment


def render(audit: Audit) -> str:
    style, script = (
        (files(__package__) / "templates" / name).read_text(encoding="utf-8") for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        _environment()
        .get_template("page.html")
        .render(audit=audit, style=Markup(style), script=Markup(script), digest=digest)
    )
