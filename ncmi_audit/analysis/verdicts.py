"""The plain words at the top of the report."""

from typing import Literal

from ncmi_audit.analysis.comparison import Answers, compare
from ncmi_audit.errors import listing
from ncmi_audit.options import flag
from ncmi_audit.record import Audit, Comparison, Drift, ModelRecord, SplitScores, Verdict
from ncmi_audit.scoring.scorer import Scored

Tone = Literal["good", "neutral", "bad"]
_HOW = ("less accurate than", "not measurably different from", "more accurate than")
_FASTER = 1.1  # less than this is within the noise of timing


def _change(paired: Comparison) -> str:
    low, high = paired.change_interval
    return f"{100 * paired.change:+.2f} points (95 % interval {100 * low:+.2f} to {100 * high:+.2f})".replace("-", "−")


def _alone(audit: Audit) -> Verdict:
    (model,) = audit.with_role("result")
    scores = model.splits[audit.sign_off]
    low, high = scores.error_interval or (0, 1)
    headline = f"{model.name} is right on {1 - scores.error:.1%} of {scores.samples:,} images."
    detail = [f"On new images like these, expect {1 - high:.1%} to {1 - low:.1%}."]
    detail += [probe.summary for probe in model.probes.values() if probe.summary and probe.scores]
    if scores.collapsed:
        headline = f"{model.name} has collapsed: it is right on {1 - scores.error:.1%} of {scores.samples:,} images."
    return Verdict(tone="neutral", headline=headline, detail=detail)


def _monitored(model: ModelRecord, drift: Drift, passed: bool) -> Verdict:
    low, high = drift.error_interval
    span = f"{1 - high:.0%} to {1 - low:.0%}"
    images = f"{drift.samples:,} unlabelled images"
    reference = f"On the reference it is right on {1 - drift.reference_error:.1%}."
    if drift.estimated_error is None:
        headline = f"The accuracy of {model.name} on {images} cannot be told."
        cause = "The mix of classes may have changed as well as the images, and without labels the two look alike."
        detail = [cause, f"Top-1 could be anywhere from {span}. {reference}"]
    else:
        words = {
            "none": "as on the reference",
            "mix": "only the mix of classes has changed",
            "accuracy": "it has fallen",
        }
        headline = f"{model.name} is right on about {1 - drift.estimated_error:.0%} of {images}: {words[drift.change]}."
        detail = [f"Expect {span}, going by {drift.signal}. {reference}"]
    if drift.drifted_classes:
        detail.append(f"Classes that drifted: {listing(drift.drifted_classes, 6)}.")
    if not passed:
        return Verdict(
            tone="bad", headline=f"Do not rely on {model.name}: it fails its gate.", detail=[headline, *detail]
        )
    return Verdict(tone="good" if drift.change in ("none", "mix") else "neutral", headline=headline, detail=detail)


def _decisions(scores: SplitScores) -> list[str]:
    lines = []
    if scores.suspects and scores.suspects.noisy:
        lines.append(
            f"{scores.suspects.count:,} labels look wrong. Without those images it is right on "
            f"{1 - (scores.suspects.error_without or 0):.1%}."
        )
    if (deferral := scores.deferral) and deferral.target_accuracy:
        target = f"{100 * deferral.target_accuracy:g}%"
        if not (point := deferral.threshold):
            lines.append(f"On these images, no confidence threshold can promise {target} accuracy.")
        elif point.coverage == 1:
            lines.append(f"It reaches {target} accuracy with no image sent to review.")
        else:
            lines.append(
                f"For {target} accuracy, accept answers with a confidence of at least {point.threshold:.6g}, and send "
                f"the other {1 - point.coverage:.1%} of images to review."
            )
    return lines


def _field(audit: Audit) -> Verdict:
    first, *others = audit.models
    pairs = [(model, model.comparison) for model in others if model.comparison]
    accuracy = {model.name: 1 - model.splits[audit.sign_off].error for model in audit.models}
    if len(pairs) == 1:
        model, paired = pairs[0]
        how = _HOW[paired.direction + 1]
        return Verdict(
            tone="neutral",
            headline=f"{model.name} is {how} {first.name}.",
            detail=[_top1(first, model, audit.sign_off), *_cost(first, model)],
        )
    best = max(accuracy, key=accuracy.__getitem__)
    detail = []
    for direction, words in (
        (1, "More accurate than"),
        (0, "Not measurably different from"),
        (-1, "Less accurate than"),
    ):
        if names := [model.name for model, paired in pairs if paired.direction == direction]:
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
    line = f"It is {size}, and runs at {faster:.2f} times the speed on this machine."
    if first.costs_of:
        return [f"{line} Both figures are against {first.costs_of}."]
    if first.runtime != model.runtime:
        return [f"{line} The two ran in different runtimes, which accounts for part of that."]
    return [line]


def _compressed(audit: Audit) -> Verdict:
    (first,) = audit.with_role("original")
    (model,) = audit.with_role("result")
    smaller, faster = _ratios(first, model)
    gain = f"{smaller:.1f} times smaller" if smaller and smaller > 1.05 else "no smaller"
    gain = f"{gain} and {faster:.1f} times faster" if faster and faster >= _FASTER else f"{gain}, not faster"
    detail = [
        _top1(first, model, audit.sign_off),
        *_cost(first, model),
        *(stage.summary for stage in audit.stages if stage.summary),
    ]
    if audit.passed and (unsure := [flag(gate.name) for gate in audit.gates if not gate.sure]):
        detail.append(f"There are too few images to be sure that it meets {listing(unsure)}.")
        return Verdict(tone="neutral", headline=f"It meets the limit on these images, and is {gain}.", detail=detail)
    return Verdict(tone="good", headline=f"It keeps its accuracy within the limit, and is {gain}.", detail=detail)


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
    places = {model.role: place for place, model in enumerate(audit.models)}
    if "control" not in places:
        return []
    paired = compare(Answers.of(scored[places["control"]]), scored[places["result"]])
    control, result = (audit.with_role(role)[0].splits[audit.sign_off] for role in ("control", "result"))
    effect = ("cost accuracy", "made no measurable difference to accuracy", "gained accuracy")[paired.direction + 1]
    line = f"Against cross-entropy at equal budget and seed, the loss itself {effect}: {_change(paired)}."
    if None not in (control.ncmi_fitted, result.ncmi_fitted):
        line += f" NCMI at the best temperature is {result.ncmi_fitted:.4f}, against {control.ncmi_fitted:.4f}."
    return [f"{line} This is one seed."]


def _improved(audit: Audit, scored: list[Scored]) -> Verdict:
    (first,) = audit.with_role("original")
    (model,) = audit.with_role("result")
    before = first.splits[audit.sign_off]
    after = model.splits[audit.sign_off]
    paired = model.comparison
    assert paired
    tone: Tone = "neutral"
    new = "The fine-tuned model" if audit.training else "The new model"
    if paired.direction > 0:
        tone = "good"
        headline = f"{new} is better: it is more accurate."
    elif paired.tighter > 0 and paired.change >= 0:
        tone = "good"
        headline = f"{new} is as accurate, and its classes are tighter."
    elif paired.direction < 0:
        headline = f"{new} is {-100 * paired.change:.1f} points less accurate, which is within the limit."
    else:
        headline = f"{new} makes no clear gain, and costs no measurable accuracy."
    detail = [_top1(first, model, audit.sign_off), *(stage.summary for stage in audit.stages if stage.summary)]
    detail += [
        *(_rescaling(before, after) if audit.training and not paired.direction else ()),
        *_against_control(audit, scored),
    ]
    return Verdict(tone=tone, headline=headline, detail=detail)


def _refusal(audit: Audit) -> str:
    failed = [gate for gate in audit.gates if not gate.passed]
    models = list(dict.fromkeys(gate.model for gate in failed))
    names = {gate.name for gate in failed}
    if len(models) > 1:
        return f"Do not ship {listing(models, 4)}: each fails a gate."
    (model,) = (model for model in audit.models if model.name == models[0])
    if model.splits[audit.sign_off].collapsed:
        reason = "it has collapsed"
    elif "all_stages_ran" in names:
        reason = "a stage did not finish"
    elif "not_worse" in names:
        reason = "it is worse than the original"
    elif any(gate.name == "max_class_drop" and gate.sure for gate in failed):
        reason = "it has lost much of a class"
    elif not any(gate.sure for gate in failed):
        reason = "these images do not show that it meets its gates"
    else:
        reason = "it fails a gate" if len(failed) == 1 else f"it fails {len(failed)} gates"
    return f"Do not ship {model.name}: {reason}."


def _student(audit: Audit) -> Verdict:
    (teacher,) = audit.with_role("original")
    (student,) = audit.with_role("result")
    assert student.comparison
    how = _HOW[student.comparison.direction + 1]
    detail = [_top1(teacher, student, audit.sign_off), *_cost(teacher, student)]
    return Verdict(tone="neutral", headline=f"{student.name} is {how} its teacher, {teacher.name}.", detail=detail)


def _with_aims(verdict: Verdict, aims: list[Verdict], keep_headline: bool) -> Verdict:
    """The last stage with a headline of its own has the last word."""
    leader = None if keep_headline else next((aim for aim in reversed(aims) if aim.headline), None)
    lines = [line for aim in aims for line in ([] if aim is leader else [aim.headline]) + aim.detail if line]
    first, *rest = verdict.detail
    return (leader or verdict).model_copy(update={"detail": [first, *lines, *rest]})


def conclude(audit: Audit, scored: list[Scored], aims: list[Verdict | None]) -> Verdict:
    """`scored` holds each model's outputs on the sign-off split, and `aims` what each stage says of the result.

    The tone is bad exactly when a gate failed.
    """
    if drift := audit.focus.drift:
        return _monitored(audit.focus, drift, audit.passed)
    made = any(model.parent for model in audit.models)
    if made:
        verdict = _compressed(audit) if audit.compression else _improved(audit, scored)
        verdict = _with_aims(verdict, list(filter(None, aims)), bool(audit.compression) or not audit.passed)
    elif audit.stages or len(audit.models) == 1:
        verdict = _student(audit) if audit.with_role("original") else _alone(audit)
        verdict.detail += _against_control(audit, scored)
    else:
        verdict = _field(audit)
    verdict.detail += [audit.recommendation.text] if audit.recommendation else []
    whose = f"{audit.focus.name}: " * bool(audit.recommendation)
    verdict.detail += [whose + line for line in _decisions(audit.focus.splits[audit.sign_off])]
    if not audit.passed:
        facts = [] if made else [verdict.headline]
        return Verdict(tone="bad", headline=_refusal(audit), detail=facts + verdict.detail)
    if verdict.tone == "bad" or any(finding.level == "problem" for _, finding in audit.attention()):
        verdict.tone = "neutral"
    if audit.gates and not audit.stages:
        verdict.headline = f"Every gate passed. {verdict.headline}"
    return verdict
