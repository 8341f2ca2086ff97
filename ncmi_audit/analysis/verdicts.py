"""The plain words at the top of the report."""

from typing import Literal

from ncmi_audit.analysis.comparison import compare
from ncmi_audit.errors import listing
from ncmi_audit.measures.per_sample import paired_ncmi_margin
from ncmi_audit.record import Audit, Comparison, ModelRecord, SplitScores, Verdict
from ncmi_audit.scoring.scorer import Scored

Tone = Literal["good", "neutral", "bad"]
_FASTER = 1.1  # less than this is within the noise of timing


def _change(paired: Comparison) -> str:
    low, high = paired.change_interval
    return f"{100 * paired.change:+.2f} points (95 % interval {100 * low:+.2f} to {100 * high:+.2f})".replace("-", "−")


def _direction(paired: Comparison) -> int:
    """1 or −1 where the change in top-1 is beyond chance."""
    return 0 if paired.mcnemar_p >= 0.05 else 1 if paired.change > 0 else -1


def _alone(audit: Audit) -> Verdict:
    model = audit.models[-1]
    scores = model.splits[audit.sign_off]
    low, high = scores.error_interval or (0, 1)
    headline = f"{model.name} is right on {1 - scores.error:.1%} of {scores.samples:,} images."
    detail = [f"On new images like these, expect {1 - high:.1%} to {1 - low:.1%}."]
    detail += [probe.summary for probe in model.probes.values() if probe.summary and probe.scores]
    grave = any(finding.level == "problem" for _, finding in audit.attention())
    return Verdict(tone="bad" if grave else "neutral", headline=headline, detail=detail)


def _field(audit: Audit) -> Verdict:
    first, *others = audit.models
    pairs = [(model, model.comparison) for model in others if model.comparison]
    accuracy = {model.name: 1 - model.splits[audit.sign_off].error for model in audit.models}
    if len(pairs) == 1:
        model, paired = pairs[0]
        how = ("less accurate than", "not measurably different from", "more accurate than")[_direction(paired) + 1]
        return Verdict(
            tone="bad" if _direction(paired) < 0 else "neutral",
            headline=f"{model.name} is {how} {first.name}.",
            detail=[_top1(first, model, audit.sign_off), *_cost(first, model)],
        )
    best, detail = max(accuracy, key=accuracy.__getitem__), []
    for direction, words in (
        (1, "More accurate than"),
        (0, "Not measurably different from"),
        (-1, "Less accurate than"),
    ):
        if names := [model.name for model, paired in pairs if _direction(paired) == direction]:
            detail.append(f"{words} the baseline, {first.name}: {listing(names, 6)}.")
    headline = f"{best} is the most accurate of {len(audit.models)} models, at {accuracy[best]:.1%}."
    return Verdict(tone="neutral", headline=headline, detail=detail)


def _top1(first: ModelRecord, model: ModelRecord, sign_off: str) -> str:
    assert model.comparison
    before, after = (1 - each.splits[sign_off].error for each in (first, model))
    return f"Top-1 goes from {before:.2%} to {after:.2%}: {_change(model.comparison)}."


def _ratios(first: ModelRecord, model: ModelRecord) -> tuple[float | None, float | None]:
    """Times smaller and times faster."""
    smaller = first.size_bytes / model.size_bytes if first.size_bytes and model.size_bytes else None
    return smaller, first.latency_ms / model.latency_ms if first.latency_ms and model.latency_ms else None


def _cost(first: ModelRecord, model: ModelRecord) -> list[str]:
    smaller, faster = _ratios(first, model)
    if not (smaller and faster):
        return []
    size = f"{smaller:.2f} times smaller" if smaller >= 1 else f"{1 / smaller:.2f} times larger"
    caveat = (
        " The two ran in different runtimes, which accounts for part of that." if first.runtime != model.runtime else ""
    )
    return [f"It is {size}, and runs at {faster:.2f} times the speed on this machine.{caveat}"]


def _compressed(audit: Audit) -> Verdict:
    first, model = audit.models[0], audit.models[-1]
    smaller, faster = _ratios(first, model)
    gain = f"{smaller:.1f} times smaller" if smaller and smaller > 1.05 else "no smaller"
    gain = f"{gain} and {faster:.1f} times faster" if faster and faster >= _FASTER else f"{gain}, not faster"
    detail = [_top1(first, model, audit.sign_off), *_cost(first, model), *(step.summary for step in audit.compression)]
    if not audit.passed:
        advice = (
            "Give training images with --train, compress less (--macs, --method fp16), or allow a larger --max-drop."
        )
        return Verdict(
            tone="bad", headline=f"Do not ship it: it misses a gate. It is {gain}.", detail=[*detail, advice]
        )
    if not all(gate.sure for gate in audit.gates):
        detail.append("There are too few images to be sure that the true figure is within the limit.")
        return Verdict(tone="neutral", headline=f"It meets the limit on these images, and is {gain}.", detail=detail)
    return Verdict(tone="good", headline=f"It keeps its accuracy within the limit, and is {gain}.", detail=detail)


def _tightness(before: SplitScores, after: SplitScores, first: Scored, last: Scored) -> int:
    """1 if NCMI is lower beyond chance with each model at its own best temperature, where scale plays no part."""
    if before.ncmi_fitted is None or after.ncmi_fitted is None or before.ncmi is None or after.ncmi is None:
        return 0
    margin = max(0.01 * before.ncmi_fitted, paired_ncmi_margin(before, first.samples, after, last.samples))
    return int(after.ncmi_fitted < before.ncmi_fitted - margin) - int(after.ncmi_fitted > before.ncmi_fitted + margin)


def _rescaling(before: SplitScores, after: SplitScores) -> list[str]:
    if None in (before.ncmi, after.ncmi):
        return []
    lines = [
        f"NCMI goes from {before.ncmi:.4f} to {after.ncmi:.4f}, and calibration error from "
        f"{before.calibration_error:.1%} to {after.calibration_error:.1%}."
    ]
    if None not in (before.ncmi_fitted, after.ncmi_fitted):
        lines.append(
            f"Dividing the original's logits by {before.temperature:.2f} gives {before.ncmi_fitted:.4f} and "
            f"{before.calibration_error_fitted:.1%} with no training. At its own best temperature the new model gives "
            f"{after.ncmi_fitted:.4f} and {after.calibration_error_fitted:.1%}; only that difference is credited."
        )
    return lines


def _against_control(audit: Audit, scored: list[Scored]) -> list[str]:
    if len(audit.training) < 2:
        return []
    paired, (control, result) = compare(*scored[-2:]), (model.splits[audit.sign_off] for model in audit.models[-2:])
    effect = ("cost accuracy", "made no measurable difference to accuracy", "gained accuracy")[_direction(paired) + 1]
    line = (
        f"Against cross-entropy at equal budget and seed, {audit.training[-1].loss} itself {effect}: {_change(paired)}."
    )
    if None not in (control.ncmi_fitted, result.ncmi_fitted):
        line += f" NCMI at the best temperature is {result.ncmi_fitted:.4f}, against {control.ncmi_fitted:.4f}."
    return [f"{line} This is one seed."]


def _fine_tuned(audit: Audit, scored: list[Scored]) -> Verdict:
    first, model = audit.models[0], audit.models[-1]
    before, after, paired = first.splits[audit.sign_off], model.splits[audit.sign_off], model.comparison
    assert paired
    direction, tighter = _direction(paired), _tightness(before, after, scored[0], scored[-1])
    tone: Tone = "neutral"
    if direction < 0 or after.collapsed:
        tone, headline = "bad", "The fine-tuned model is worse. Keep the original."
    elif direction > 0:
        tone, headline = "good", "The fine-tuned model is better: it is more accurate."
    elif tighter > 0 and paired.change >= 0:
        tone, headline = "good", "The fine-tuned model is as accurate, and its classes are tighter."
    elif tighter < 0 and paired.change <= 0:
        tone, headline = "bad", "The fine-tuned model is worse: no more accurate, and looser. Keep the original."
    else:
        headline = "Fine-tuning made no clear gain. Keep the original."
    detail = [_top1(first, model, audit.sign_off), *_rescaling(before, after), *_against_control(audit, scored)]
    return Verdict(tone=tone, headline=headline, detail=detail)


def conclude(audit: Audit, scored: list[Scored]) -> Verdict:
    """`scored` holds each model's outputs on the sign-off split."""
    if audit.kind == "compress":
        return _compressed(audit)
    if audit.kind == "finetune":
        verdict = _fine_tuned(audit, scored)
    elif audit.kind == "train" or len(audit.models) == 1:
        verdict = _alone(audit)
        verdict.detail += _against_control(audit, scored)
    else:
        verdict = _field(audit)
    if failed := sum(not gate.passed for gate in audit.gates):
        verdict.tone = "bad"
        verdict.headline = f"{'A gate' if failed == 1 else f'{failed} gates'} failed. {verdict.headline}"
    return verdict
