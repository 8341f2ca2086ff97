"""The limits that a result must meet. They alone decide the headline, the exit status and what reaches --output."""

import re
from dataclasses import dataclass, field

import numpy as np

from ncmi_audit.errors import AuditError, listing
from ncmi_audit.measures.class_drops import ClassDrops
from ncmi_audit.measures.statistics import wilson_interval
from ncmi_audit.options import ScoreGate, flag
from ncmi_audit.record import (
    Comparison,
    DataRecord,
    Drift,
    Finding,
    Gate,
    Interval,
    ModelRecord,
    ProbeRecord,
    SplitScores,
)
from ncmi_audit.settings import Gates, Settings

_SLACK = 1e-9  # a drop of exactly the limit passes, whatever the rounding
_NEGLIGIBLE = 0.01  # the share of a split that may be left out before luck in the sample matters


def check_possible(settings: Settings, has_baseline: bool) -> list[Finding]:
    """A gate that could not be judged must not pass in silence, nor be found only after the work."""
    findings = []
    cause = "holds a model against a baseline, but there is one model."
    for name in ("max_drop", "max_class_drop"):
        if getattr(settings, name) is None or has_baseline:
            continue
        if settings.origin(name) == "flags":
            raise AuditError(f"{flag(name)} {cause}", "Give the baseline first.")
        # A config serves every command, and has it for `compress`.
        findings.append(Finding(level="warning", title=f"The config's {name} was not applied", detail=f"It {cause}"))
    return findings


@dataclass
class Evidence:
    """What is known of one result."""

    model: ModelRecord
    scores: SplitScores
    data: DataRecord
    output_names: list[str]
    drops: ClassDrops | None  # against the baseline, if there is one
    made: bool  # by this job, and so gated even where no gate was asked for
    must_not_be_worse: bool
    may_loosen: bool = False  # its loss aims at a higher NCMI
    advice: dict[str, str] = field(default_factory=dict)  # by gate, from whatever made the model
    failure: AuditError | None = None  # of a stage that was to follow


@dataclass
class Reading:
    """One gate's figure, before asking whether the images behind it suffice."""

    value: float | None
    passed: bool
    sure: bool
    text: str


def _figure(value: float, unit: str) -> str:
    return f"{round(value, 2 if unit in (' points', ' %') else 4) + 0:g}".replace("-", "−")


def _against(name: str, limit: float, what: str, unit: str, value: float | None, interval: Interval = None) -> Reading:
    least = name.startswith("min")
    bound = f"the {'minimum' if least else 'limit'} is {limit:g}{unit}"
    if value is None:
        return Reading(None, False, True, f"{what} is unknown; {bound}.")
    sure = not (interval and interval[0] < limit < interval[1])
    span = f" (95 % interval {_figure(interval[0], unit)} to {_figure(interval[1], unit)})" if interval else ""
    doubt = "" if sure else " The interval straddles it: too few to tell."
    text = f"{what} is {_figure(value, unit)}{unit}{span}; {bound}.{doubt}".replace(" 1 points", " 1 point")
    return Reading(value, value >= limit - _SLACK if least else value <= limit + _SLACK, sure, text)


def _percent(share: float | None, samples: int) -> tuple[float | None, Interval]:
    if share is None:
        return None, None
    low, high = wilson_interval(share * samples, samples)
    return 100 * share, (100 * low, 100 * high)


def _class_drop(drops: ClassDrops, names: list[str], limit: float) -> Reading:
    def named(chosen: np.ndarray) -> str:
        classes = (
            f"{names[drops.labels[i]]} ({drops.before[i]:.0%} to {drops.after[i]:.0%} of {drops.samples[i]:,} images)"
            for i in np.flatnonzero(chosen)
        )
        return listing(classes, 3)

    lost = drops.lost(limit / 100)
    doubtful = drops.doubtful(limit / 100)
    if lost.any():
        text = f"Recall falls by more than {limit:g} points, beyond chance, for {named(lost)}."
        return Reading(100 * drops.drops[lost][0], False, True, text)
    text = f"No class's recall falls by more than {limit:g} points beyond chance."
    if doubtful.any():
        text += f" It falls that far for {named(doubtful)}: too few to tell."
    return Reading(100 * drops.drops[0], True, not doubtful.any(), text)


def _estimated_accuracy(drift: Drift, limit: float) -> Reading:
    """Where it cannot be estimated, only the worst end of its interval can pass."""
    interval = 100 - 100 * drift.error_interval[1], 100 - 100 * drift.error_interval[0]
    if drift.estimated_error is None:
        return _against("min_accuracy", limit, "The least that top-1 may be", " %", interval[0], interval)
    return _against("min_accuracy", limit, "Estimated top-1", " %", 100 - 100 * drift.estimated_error, interval)


def _read(name: str, limit: float, evidence: Evidence) -> Reading | None:
    """None for a gate that needs a baseline, where there is none."""
    model = evidence.model
    scores = evidence.scores
    match name:
        case "max_drop" if model.comparison:
            low, high = model.comparison.change_interval
            drop = 0.0 - 100 * model.comparison.change
            reading = _against(name, limit, "The drop in top-1", " points", drop, (-100 * high, -100 * low))
            if drop < 0:
                gain = _against(name, limit, "The gain in top-1", " points", -drop, (100 * low, 100 * high)).text
                reading.text = (
                    f"{gain.partition(';')[0]}; the limit on a drop is{reading.text.partition('limit is')[2]}"
                )
            return reading
        case "max_class_drop" if evidence.drops:
            return _class_drop(evidence.drops, evidence.output_names, limit)
        case "min_accuracy" if model.drift:
            return _estimated_accuracy(model.drift, limit)
        case "min_accuracy":
            return _against(name, limit, "Top-1", " %", *_percent(1 - scores.error, scores.samples))
        case "min_class_recall":
            weakest = min(scores.classes, key=lambda c: c.recall)
            what = f"Recall of {weakest.name}, the lowest,"
            return _against(name, limit, what, " %", *_percent(weakest.recall, weakest.samples))
        case "max_ncmi" if scores.ncmi_interval:
            # The plain figure falls as images are taken away, and the middle of its interval does not.
            what = f"NCMI reads {scores.ncmi:.4f} on these images. The estimate for unlimited images"
            return _against(name, limit, what, "", sum(scores.ncmi_interval) / 2, scores.ncmi_interval)
        case "max_ncmi":
            return _against(name, limit, "NCMI", "", None)
        case "max_size_mb":
            return _against(name, limit, "Size", " MB", model.size_bytes and model.size_bytes / 1e6)
        case "max_latency_ms":
            return _against(name, limit, "Latency", " ms", model.latency_ms)
    return None


def _read_score(gate: ScoreGate, probe: ProbeRecord | None) -> Reading:
    score = probe.scores.get(gate.score) if probe else None
    if gate.percent:
        return _against(gate.name, gate.limit, gate.what, " %", *_percent(score, probe.samples if probe else 0))
    reading = _against(gate.name, gate.limit, gate.what, "", score)
    if probe and gate.score not in probe.scores:
        reading.text += f" That probe's scores are: {listing(probe.scores) or 'none'}."
    return reading


_ADVICE = {
    "max_drop": "Look at the images that went from right to wrong, or allow a larger --max-drop.",
    "max_class_drop": "Look at that class's mistakes and give it more training images, or raise --max-class-drop.",
    "min_accuracy": "Check the preprocessing and the worst samples; then it needs more training or a larger model.",
    "min_class_recall": "Check that class's labels among the worst samples, and add training images for it.",
    "max_ncmi": "Look at the classes with the highest NCMI. More images a class narrow the interval.",
    "max_size_mb": "Make it smaller with `ncmi-audit compress`, or allow a larger --max-size-mb.",
    "max_latency_ms": "Time it on an idle machine like your target, or try `ncmi-audit compress --goal latency`.",
}
_PER_CLASS, _NOT_FROM_IMAGES = ("max_class_drop", "min_class_recall"), ("max_size_mb", "max_latency_ms")
_SCORE_ALL = "Score the whole split: leave --limit out, and repair unreadable images."
_COLLAPSE_ADVICE = "Check its preprocessing and class order, and how it was trained or compressed."


def _classes_without_images(evidence: Evidence) -> list[str]:
    """Those that the data names; and the model's own, unless the data is plainly for only a part of them."""
    seen = {c.output for c in evidence.scores.classes}
    unseen = [name for output, name in enumerate(evidence.output_names) if output not in seen]
    named = [name for name in unseen if not re.fullmatch(r"output \d+|_*background_*", name, re.I)]
    return evidence.data.classes_without_images or (named if len(seen) > len(unseen) else [])


def _shortfall(name: str, limit: float, sure: bool, evidence: Evidence) -> tuple[str, str] | None:
    """Why the images that were scored cannot pass this gate, and what to do."""
    data = evidence.data
    waived = name == "max_class_drop" and limit == 100
    if name in _NOT_FROM_IMAGES or waived:
        return None
    if data.classes_left_out:
        advice = _SCORE_ALL if data.left_out else "Hold out more, or give training images with --train."
        return f"no image of {listing(data.classes_left_out, 4)} was scored", advice
    if name in _PER_CLASS and (empty := _classes_without_images(evidence)):
        waiver = "pass --max-class-drop 100" if name == "max_class_drop" else "leave this gate out"
        return f"there is no image of {listing(empty, 4)}", f"Add images of every class, or {waiver}."
    if not sure and data.left_out > _NEGLIGIBLE * (data.samples + data.left_out):
        return f"{data.left_out:,} images were left out, and could change the result", _SCORE_ALL
    return None


def _limit_gate(name: str, limit: float, reading: Reading, advice: str, evidence: Evidence) -> Gate:
    gate = Gate(model=evidence.model.name, name=name, limit=limit, **vars(reading))
    if evidence.scores.collapsed:
        gate.passed = False
        gate.advice = evidence.advice.get("not_collapsed", _COLLAPSE_ADVICE)
        gate.text += " But it has collapsed, and so fails every gate."
    elif not gate.passed:
        by_luck = evidence.data.left_out and not gate.sure
        gate.advice = _SCORE_ALL if by_luck else evidence.advice.get(name, advice)
        suspects = evidence.scores.suspects
        if name in ("min_accuracy", "min_class_recall") and suspects and suspects.noisy and not evidence.model.drift:
            gate.advice = f"Mend the labels first: {suspects.count:,} of them look wrong, and count against the model."
    elif shortfall := _shortfall(name, limit, gate.sure, evidence):
        gate.passed = False
        gate.sure = False
        gate.advice = shortfall[1]
        gate.text += f" It cannot pass, because {shortfall[0]}."
    return gate


def _worse(paired: Comparison, may_loosen: bool) -> str | None:
    if paired.direction < 0:
        return f"It is less accurate than the original, by {-100 * paired.change:.2f} points and beyond chance."
    if paired.tighter < 0 and paired.change <= 0 and not may_loosen:
        return "It is no more accurate than the original, and its classes are looser."
    return None


def judge(evidence: Evidence, gates: Gates, score_gates: list[tuple[str, ScoreGate]]) -> list[Gate]:
    """The gates that were asked for, then any failure of those that hold for every model that a job makes."""
    limits = {name: getattr(gates, name) for name in _ADVICE}
    if gates.max_drop is not None or evidence.must_not_be_worse:
        limits["max_class_drop"] = gates.class_drop_limit
    found = []
    for name, limit in limits.items():
        if limit is not None and (reading := _read(name, limit, evidence)):
            found.append(_limit_gate(name, limit, reading, _ADVICE[name], evidence))
    for probe, gate in score_gates:
        reading = _read_score(gate, evidence.model.probes.get(probe))
        found.append(_limit_gate(gate.name, gate.limit, reading, gate.advice, evidence))
    model = evidence.model
    scores = evidence.scores
    if evidence.made and scores.collapsed:
        text = f"It has collapsed: balanced accuracy is {scores.balanced_accuracy:.1%}, near chance."
        advice = evidence.advice.get("not_collapsed", _COLLAPSE_ADVICE)
        found.append(Gate(model=model.name, name="not_collapsed", passed=False, text=text, advice=advice))
    elif evidence.must_not_be_worse and model.comparison and (worse := _worse(model.comparison, evidence.may_loosen)):
        advice = "Keep the original. Check the training labels, or try a lower --lr."
        found.append(Gate(model=model.name, name="not_worse", passed=False, text=worse, advice=advice))
    if failure := evidence.failure:
        text = f"{failure.cause} This model is what the stages before it made."
        found.append(Gate(model=model.name, name="all_stages_ran", passed=False, text=text, advice=failure.remedy))
    return found
