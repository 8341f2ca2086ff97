"""What in a model's scores needs attention, and why any figure is missing."""

from collections.abc import Iterator
from statistics import median

from ncmi_audit.errors import listing
from ncmi_audit.record import Finding, SplitScores

_MANY_OUTPUTS = 10_000


def _swapped(scores: SplitScores) -> Iterator[Finding]:
    recall = {c.name: c.recall for c in scores.classes}
    moves = [
        f"{c.label} → {c.predicted}"
        for c in scores.confusions
        if c.share >= 0.7 and c.count >= 8 and recall[c.label] < 0.05
    ]
    if moves and median(recall.values()) > 0.5:
        yield Finding(
            level="problem",
            title="Some classes are nearly always taken for one other",
            detail=f"{listing(moves)}. NCMI cannot see this: it is the same whatever the classes are called.",
            action="Check those labels, and the order of the model's outputs (--classes).",
        )


def _noisy_labels(scores: SplitScores) -> Iterator[Finding]:
    if (suspects := scores.suspects) and suspects.noisy:
        yield Finding(
            level="warning",
            title=f"About {suspects.count / scores.samples:.0%} of the labels look wrong",
            detail=f"For {suspects.count:,} images a slip in labelling is a likely cause of the disagreement. "
            f"Without them error would be {suspects.error_without:.1%}, not {scores.error:.1%}. Every figure here "
            "includes them.",
            action="Check the suspect labels below and in samples.csv, correct the wrong ones, and audit again.",
        )


def _weak_classes(scores: SplitScores) -> Iterator[Finding]:
    margin = scores.error + min(0.1, max(0.02, scores.error))
    weak = [c for c in scores.classes if c.error_interval and c.error_interval[0] > margin and c.samples >= 5]
    weak.sort(key=lambda c: c.recall)
    if weak:
        named = (f"{c.name} ({c.recall:.0%} right, most often taken for {c.confused_with})" for c in weak)
        yield Finding(
            level="warning",
            title="One class is much weaker than the rest"
            if len(weak) == 1
            else f"{len(weak)} classes are much weaker than the rest",
            detail=f"{listing(named, 3)}.",
            action="Choose them under Classes and mistakes to check their labels, then add training images for them.",
        )


def _weak_slices(scores: SplitScores) -> Iterator[Finding]:
    for column, groups in scores.slices.items():
        weak = [
            f"{value} ({1 - m.error:.0%} right)"
            for value, m in sorted(groups.items(), key=lambda pair: -pair[1].error)
            if m.error_interval and m.error_interval[0] > scores.error + 0.02 and m.samples >= 5
        ]
        if weak:
            yield Finding(
                level="warning",
                title=f"Accuracy depends on {column}",
                detail=f"Against {1 - scores.error:.0%} overall: {listing(weak, 4)}.",
                action="Sign off for those groups separately, or add training images from them.",
            )


def _calibration(scores: SplitScores) -> Iterator[Finding]:
    error = scores.calibration_error or 0
    fitted = scores.calibration_error_fitted
    # A calibrated model still shows about this much on a finite sample.
    explained = scores.suspects and scores.suspects.noisy and (scores.suspects.calibration_error_without or 0) <= 0.05
    if not explained and error > 0.05 and error > 1.5 / scores.samples**0.5:
        mends = scores.temperature and fitted is not None and fitted < 0.7 * error
        yield Finding(
            level="warning",
            title=f"The model is {'over' if scores.mean_confidence > 1 - scores.error else 'under'}-confident",
            detail=f"Its mean confidence is {scores.mean_confidence:.0%}, and it is right "
            f"{1 - scores.error:.0%} of the time.",
            action=f"If you use its probabilities, divide the logits by about {scores.temperature:.2f}: calibration "
            f"error falls from {error:.1%} to {fitted:.1%} here, and no prediction changes."
            if mends
            else "Do not read its outputs as probabilities.",
            topic="calibration" if mends else "",
        )


def _caveats(scores: SplitScores, outputs: int) -> Iterator[Finding]:
    classes, typical = len(scores.classes), median(c.samples for c in scores.classes)
    if scores.balance_factor < 0.8 * (1 - 1 / classes):
        yield Finding(
            level="warning",
            title="The classes are imbalanced",
            detail=f"Top-1 is {1 - scores.error:.1%}, and balanced accuracy {scores.balanced_accuracy:.1%}. Γ carries "
            f"the factor 1 − Σπ² = {scores.balance_factor:.3f} ({1 - 1 / classes:.3f} if balanced), which raises NCMI.",
            action="Go by balanced accuracy and by per-class NCMI, which is free of that factor.",
        )
    if scores.ncmi is not None and typical < 25:
        yield Finding(
            level="note",
            title="NCMI reads low on classes this small",
            detail=f"A typical class has {typical:g} images. Compare NCMI only between models scored on these "
            "same images.",
        )
    if outputs > _MANY_OUTPUTS:
        yield Finding(
            level="note",
            title="Γ is saturated",
            detail=f"With {outputs:,} outputs the floor of −10 on log-probabilities nears ln(1/C), so Γ hardly varies "
            "and NCMI follows CMI alone. Read exact NCMI beside it.",
        )


def for_sign_off(scores: SplitScores, outputs: int) -> list[Finding]:
    if scores.collapsed:
        collapse = Finding(
            level="problem",
            title="The model has collapsed: it is near chance",
            detail=f"Balanced accuracy is {scores.balanced_accuracy:.1%}. Outputs that ignore the input give "
            "a low NCMI, "
            "so ignore that figure.",
            action="Do not ship it. Check its preprocessing; if it was quantised, use `ncmi-audit compress` instead.",
        )
        return [collapse]
    checks = (
        _swapped(scores),
        _noisy_labels(scores),
        _weak_classes(scores),
        _weak_slices(scores),
        _calibration(scores),
        _caveats(scores, outputs),
    )
    return [finding for check in checks for finding in check]


def for_undefined(splits: dict[str, SplitScores], outputs: int) -> list[Finding]:
    """Each null in the record has its reason here."""
    reasons: dict[tuple[str, str], list[str]] = {}
    for name, scores in splits.items():
        lone = sum(c.samples == 1 for c in scores.classes)
        found = {
            ("NCMI is undefined", "There is only one class, and Γ compares classes"): len(scores.classes) == 1,
            ("NCMI is undefined", "Each class has one image, which is its own centroid"): scores.cmi is None,
            ("NCMI is undefined", "Γ is zero: every output is the same certain class"): len(scores.classes) > 1
            and scores.gamma is None,
            ("Some classes have no NCMI", "A class with one image is its own centroid"): 0 < lone < len(scores.classes),
            ("Some figures are infinite", "The model gives probabilities of exactly zero, so exact Γ, exact NCMI or "
             "cross-entropy is left out; the floored measures stand"): scores.cross_entropy is None
            or (scores.gamma is not None and scores.gamma_exact is None),
            ("No temperature could be fitted", "No finite one minimises cross-entropy, as when the model is never "
             "wrong or knows nothing"): scores.temperature is None,
            ("Top-5 error is undefined", "The model has five outputs or fewer"): outputs <= 5,
        }  # fmt: skip
        for reason in filter(found.get, found):
            reasons.setdefault(reason, []).append(name)
    return [
        Finding(
            level="warning" if title == "NCMI is undefined" else "note",
            title=title,
            detail=f"{why}." if len(names) == len(splits) else f"{why} (in {listing(names)}).",
        )
        for (title, why), names in reasons.items()
    ]
