"""How NCMI relates to error and robustness, always beside a plainer predictor."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ncmi_audit.analysis.probing import Probed
from ncmi_audit.data.sampling import members_by_value
from ncmi_audit.measures.statistics import FEWEST_POINTS, correlate
from ncmi_audit.record import Chart, Coefficients, Correlation, Interval, ModelRecord, Series, SplitScores
from ncmi_audit.scoring.scorer import Scored

Across = Literal["classes", "conditions", "samples", "models"]
Values = Sequence[float | None] | np.ndarray


def _clear(interval: Interval) -> bool:
    return interval is not None and interval[0] * interval[1] > 0


def _reading(across: str, outcome: str, n: int, own: Coefficients | None, rival: Coefficients | None) -> str:
    """In words, from the ranks alone: a second test would find twice as many links in noise."""
    if own is None:
        if n < FEWEST_POINTS:
            return f"Too few {across} for a coefficient: there are {n}, and it takes {FEWEST_POINTS}."
        return f"There is no coefficient, because one of the two does not vary across these {n:,} {across}."
    if not (own.spearman and own.spearman_interval and _clear(own.spearman_interval)):
        text = f"These {n:,} {across} show no clear link between {own.predictor} and {outcome}."
        return f"{text} They do for plain {rival.predictor}." if rival and _clear(rival.spearman_interval) else text
    weakest, strongest = sorted(map(abs, own.spearman_interval))
    strength = "strongly" if abs(own.spearman) >= 0.7 else "moderately" if abs(own.spearman) >= 0.4 else "weakly"
    text = f"Higher {own.predictor} goes {strength} with {'higher' if own.spearman > 0 else 'lower'} {outcome}."
    if rival is None:
        return text
    if (theirs := abs(rival.spearman or 0)) < weakest:
        return f"{text} It predicts that better than {rival.predictor} does."
    return f"{text} Plain {rival.predictor} predicts it {'better' if theirs > strongest else 'about as well'}."


def relate(
    across: Across, outcome: str, y: Values, x: Values, rival: Values, labels: Sequence[str] | None = None
) -> Correlation:
    """Points with an undefined value are left out. With `labels`, there is a chart."""
    names = ("distance", "lack of confidence") if across == "samples" else ("NCMI", "cross-entropy")
    xs, ys, rivals = (np.array(values, float) for values in (x, y, rival))
    kept = np.isfinite(xs) & np.isfinite(ys)
    own = correlate(names[0], xs[kept], ys[kept])
    other = correlate(names[1], rivals[kept], ys[kept]) if own else None
    chart = None
    if labels is not None and kept.sum() > 1:
        shown = [label for label, keep in zip(labels, kept, strict=True) if keep]
        points = Series(x=xs[kept].tolist(), y=ys[kept].tolist(), labels=shown, line=False)
        title = f"NCMI and {outcome}, across {across}"
        chart = Chart(title=title, x_label="NCMI", y_label=outcome, y_format="percent", series=[points])
    reading = _reading(across, outcome, int(kept.sum()), own, other)
    return Correlation(
        across=across, outcome=outcome, n=kept.sum(), ncmi=own, rival=other, reading=reading, chart=chart
    )


def _mean(values: np.ndarray) -> float | None:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else None


def within_model(scores: SplitScores, scored: Scored, probed: Probed) -> list[Correlation]:
    def by_class(outcome: str, y: Values) -> Correlation:
        ncmi, loss, names = zip(*((c.ncmi, c.cross_entropy, c.name) for c in scores.classes), strict=True)
        return relate("classes", outcome, y, ncmi, loss, names)

    found = [by_class("error", [c.error for c in scores.classes])]
    samples = scored.samples
    indices = probed.indices
    for result in probed.results.values():
        members = members_by_value(scored.labels[indices])
        right = samples.correct[indices]
        for outcome, failed in result.failures.items():
            found.append(by_class(outcome, [_mean(failed[members.get(c.output, [])]) for c in scores.classes]))
            # Only an image that starts out right can flip.
            flips = np.where(right, failed, np.nan)
            found.append(relate("samples", outcome, flips, samples.distance[indices], -samples.confidence[indices]))
        if result.conditions:
            error, ncmi, loss = zip(
                *((m.error, m.ncmi, m.cross_entropy) for m in result.conditions.values()), strict=True
            )
            found.append(relate("conditions", "error", error, ncmi, loss, list(result.conditions)))
    return sorted(found, key=lambda correlation: ("classes", "conditions", "samples").index(correlation.across))


def across_models(models: list[ModelRecord], sign_off: str) -> list[Correlation]:
    """A collapsed model's NCMI is near zero for the wrong reason, so it is drawn but not counted."""
    if len(models) < 2:
        return []
    scores = [model.splits[sign_off] for model in models]
    outcomes: dict[str, list[float | None]] = {"error": [split.error for split in scores]}
    for place, model in enumerate(models):
        for name, value in (pair for probe in model.probes.values() for pair in probe.scores.items()):
            if name.endswith("_accuracy") and name != "clean_accuracy":
                outcomes.setdefault(name.replace("_", " "), [None] * len(models))[place] = value
    found = []
    for outcome, y in outcomes.items():
        counted = [None if split.collapsed else split.ncmi for split in scores]
        correlation = relate("models", outcome, y, counted, [split.cross_entropy for split in scores])
        series = []
        for collapsed in sorted({split.collapsed for split in scores}):
            places = [place for place, split in enumerate(scores) if split.collapsed == collapsed]
            series.append(
                Series(
                    name="collapsed, not counted" if collapsed else "",
                    x=[scores[place].ncmi for place in places],
                    y=[y[place] for place in places],
                    labels=[models[place].name for place in places],
                    sizes=[models[place].parameters or 0 for place in places],
                    line=False,
                )
            )
        correlation.chart = Chart(
            title=f"NCMI and {outcome}, across models",
            note="A bubble's area follows the parameter count.",
            x_label="NCMI",
            y_label=outcome,
            y_format="percent",
            series=series,
        )
        found.append(correlation)
    return found
