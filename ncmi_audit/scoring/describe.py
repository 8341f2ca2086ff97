"""From a scored split to its part of the record."""

import numpy as np
import torch

from ncmi_audit import limits
from ncmi_audit.data.sampling import members_by_value
from ncmi_audit.errors import AuditError
from ncmi_audit.measures.accumulator import NCMIAccumulator
from ncmi_audit.measures.calibration import calibration_error, fit_temperature, reliability
from ncmi_audit.measures.per_sample import class_ncmi_interval, ncmi_interval
from ncmi_audit.record import ClassScores, Confusion, Measures, SplitScores
from ncmi_audit.scoring.scorer import Scored
from ncmi_audit.subject.trials import balanced_accuracy, near_chance

_CONFUSIONS = 200


def _at_temperature(
    scored: Scored, temperature: float | None
) -> tuple[float | None, dict[int, float | None], float | None]:
    """NCMI, NCMI by class, and the calibration error, with the logits divided by the temperature."""
    if temperature is None:
        return None, {}, None
    sums = NCMIAccumulator(scored.sums.classes.tolist(), trusted=True)
    confidence = np.empty(len(scored.labels))
    done = 0
    for logits, labels in scored.chunks():
        sums.update(logits / temperature, labels)
        confidence[done : done + len(labels)] = (logits / temperature).softmax(1).amax(1).cpu().numpy()
        done += len(labels)
    by_class = {label: measures.ncmi for label, measures in sums.per_class().items()}
    return sums.compute().ncmi, by_class, calibration_error(confidence, scored.samples.correct)


def _confusions(scored: Scored) -> list[Confusion]:
    """Every pair that occurs, the most frequent first."""
    samples = scored.samples
    names = scored.subject.output_names
    pairs = (samples.labels * len(names) + samples.predicted)[~samples.correct]
    pairs, counts = np.unique(pairs, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    sizes = np.bincount(samples.labels)
    labels, predicted = np.divmod(pairs[order], len(names))
    # The most frequent pairs overall, and each class's own most frequent.
    kept = np.union1d(np.arange(min(_CONFUSIONS, len(order))), np.unique(labels, return_index=True)[1])
    return [
        Confusion(label=names[label], predicted=names[other], count=count, share=count / sizes[label])
        for label, other, count in zip(labels[kept], predicted[kept], counts[order][kept], strict=True)
    ]


def _classes(scored: Scored, fitted: dict[int, float | None], confusions: list[Confusion]) -> list[ClassScores]:
    samples = scored.samples
    names = scored.subject.output_names
    members = members_by_value(samples.labels)
    correct = samples.correct
    called = np.bincount(samples.predicted, minlength=len(names))
    rival = {confusion.label: confusion.predicted for confusion in reversed(confusions)}
    classes = []
    for label, measures in scored.sums.per_class().items():
        own = members[label]
        measures.ncmi_interval = class_ncmi_interval(measures, samples, own)
        measures.ncmi_fitted = fitted.get(label)
        measures.calibration_error = calibration_error(samples.confidence[own], correct[own])
        if measures.cmi is not None:
            measures.cmi_bias = measures.cmi - float(samples.jackknife[own].mean())
        classes.append(
            ClassScores(
                **dict(measures),
                name=names[label],
                output=label,
                precision=correct[own].sum() / called[label] if called[label] else None,
                recall=1 - measures.error,
                confused_with=rival.get(names[label]),
                leans_to=scored.leanings[label],
            )
        )
    return classes


def _slices(scored: Scored, column: str) -> dict[str, Measures]:
    groups = members_by_value(np.array([value or "(blank)" for value in scored.pixels.split.columns[column]]))
    slices = {}
    for value, members in groups.items():
        sums = NCMIAccumulator(np.unique(scored.labels[members]).tolist(), trusted=True)
        for part in np.array_split(members, -(-len(members) // 256)):
            sums.update(scored.store.take(part), torch.from_numpy(scored.labels[part]))
        slices[value] = sums.compute()
    return slices


def check_slices(column: str, values: list[str]) -> None:
    if (count := len(set(values))) > limits.SLICES:
        raise AuditError(f"The column {column} has {count:,} values; the limit is {limits.SLICES:,}.", "Group them.")


def describe(scored: Scored, slice_by: list[str]) -> SplitScores:
    measures = scored.sums.compute()
    samples = scored.samples
    # With no mistake to pull the other way, cross-entropy falls for ever as the temperature does.
    temperature = fit_temperature(scored.chunks) if measures.error else None
    measures.ncmi_fitted, fitted_by_class, fitted_calibration = _at_temperature(scored, temperature)
    measures.ncmi_interval = ncmi_interval(measures, samples)
    measures.calibration_error = calibration_error(samples.confidence, samples.correct)
    if measures.cmi is not None:
        measures.cmi_bias = measures.cmi - float(samples.jackknife.mean())
    shares = (scored.sums.counts / measures.samples).cpu().numpy()
    roc_auc = None
    if scored.subject.outputs == 2 and len(shares) == 2:
        from sklearn.metrics import roc_auc_score

        roc_auc = roc_auc_score(samples.labels, samples.margin.clip(-1e30, 1e30))
    confusions = _confusions(scored)
    return SplitScores(
        **dict(measures),
        temperature=temperature,
        calibration_error_fitted=fitted_calibration,
        mean_confidence=samples.confidence.mean(),
        balanced_accuracy=balanced_accuracy(samples.labels, samples.predicted),
        roc_auc=roc_auc,
        balance_factor=1 - (shares**2).sum(),
        collapsed=len(shares) > 1 and near_chance(samples.labels, samples.predicted, scored.subject.outputs),
        classes=_classes(scored, fitted_by_class, confusions),
        confusions=confusions,
        reliability=reliability(samples.confidence, samples.correct),
        slices={name: _slices(scored, name) for name in slice_by if name in scored.pixels.split.columns},
    )
