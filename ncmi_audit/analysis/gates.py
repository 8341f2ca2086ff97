"""The limits that a model must meet. With several models, the first is the yardstick and the others are gated."""

from collections.abc import Iterator

from ncmi_audit.errors import AuditError
from ncmi_audit.measures.statistics import wilson_interval
from ncmi_audit.record import Finding, Gate, Interval, ModelRecord
from ncmi_audit.settings import Settings

_SLACK = 1e-9  # a drop of exactly the limit passes, whatever the rounding


def check_possible(settings: Settings, models: int, probes: list[str]) -> list[Finding]:
    """A gate that could not be judged must not pass in silence, nor be found only after the work."""
    if settings.min_robust_accuracy is not None and "adversarial" not in probes:
        raise AuditError("--min-robust-accuracy needs the adversarial probe.", "Add it to --probes.")
    if settings.max_drop is None or models > 1:
        return []
    cause = "holds a model against a baseline, but there is one model."
    if settings.origin("max_drop") == "flags":
        raise AuditError(f"--max-drop {cause}", "Give the baseline first.")
    # A config serves every command, and has it for `compress`.
    return [Finding(level="warning", title="The config's max_drop was not applied", detail=f"It {cause}")]


def _gate(model: str, name: str, limit: float, value: float | None, what: str, unit: str, interval: Interval) -> Gate:
    least = name.startswith("min")
    bound = f"the {'minimum' if least else 'limit'} is {limit:g}{unit}"
    if value is None:
        return Gate(model=model, name=name, limit=limit, value=None, passed=False, text=f"{what} is unknown; {bound}.")
    sure = not (interval and interval[0] < limit < interval[1])
    digits = 2 if unit in (" points", " %") else 4
    figures = [f"{round(figure, digits) + 0:g}".replace("-", "−") for figure in (value, *(interval or ()))]
    text = f"{what} is {figures[0]}{unit}" + (f" (95 % interval {figures[1]} to {figures[2]})" if interval else "")
    text = f"{text}; {bound}." + ("" if sure else " The interval straddles it: too few to tell.")
    passed = value >= limit - _SLACK if least else value <= limit + _SLACK
    return Gate(
        model=model,
        name=name,
        limit=limit,
        value=value,
        passed=passed,
        sure=sure,
        text=text.replace(" 1 points", " 1 point"),
    )


def _percent(share: float | None, samples: int) -> tuple[float | None, Interval]:
    if share is None:
        return None, None
    low, high = wilson_interval(share * samples, samples)
    return 100 * share, (100 * low, 100 * high)


def _gates(model: ModelRecord, sign_off: str, settings: Settings) -> Iterator[Gate]:
    scores, attack = model.splits[sign_off], model.probes.get("adversarial")
    weakest = min(scores.classes, key=lambda c: c.recall)
    figures: dict[str, tuple[str, str, float | None, Interval]] = {}
    if paired := model.comparison:
        low, high = paired.change_interval
        figures["max_drop"] = ("The drop in top-1", " points", 0.0 - 100 * paired.change, (-100 * high, -100 * low))
    robust = _percent(attack.scores.get("robust_accuracy"), attack.samples) if attack else (None, None)
    figures |= {
        "min_class_recall": (
            f"Recall of {weakest.name}, the lowest,",
            " %",
            *_percent(weakest.recall, weakest.samples),
        ),
        # A collapsed model's NCMI is low for the wrong reason.
        "max_ncmi": ("NCMI of a collapsed model", "", None, None)
        if scores.collapsed
        else ("NCMI", "", scores.ncmi, scores.ncmi_interval),
        "min_robust_accuracy": ("Accuracy under a gradient attack at ε = 1/255", " %", *robust),
        "max_size_mb": ("Size", " MB", model.size_bytes and model.size_bytes / 1e6, None),
        "max_latency_ms": ("Latency", " ms", model.latency_ms, None),
    }
    for name, (what, unit, value, interval) in figures.items():
        if (limit := getattr(settings, name)) is not None:
            yield _gate(model.name, name, limit, value, what, unit, interval)


def judge(models: list[ModelRecord], sign_off: str, settings: Settings) -> list[Gate]:
    return [gate for model in models[1:] or models for gate in _gates(model, sign_off, settings)]
