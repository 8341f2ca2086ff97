"""What a scored split says about its labels, and about when to ask a person."""

import numpy as np
import torch

from ncmi_audit.data.sampling import proportional_subset
from ncmi_audit.measures.calibration import calibration_error
from ncmi_audit.measures.label_noise import SUSPECT, fit_label_noise
from ncmi_audit.measures.thresholds import accuracy_threshold, coverage_curve, recall_threshold
from ncmi_audit.record import Deferral, Gallery, RecallThreshold, Suspects
from ncmi_audit.scoring.pictures import picture_of
from ncmi_audit.scoring.scorer import Scored
from ncmi_audit.scoring.store import joined
from ncmi_audit.settings import RunOptions

_FITTED_CELLS, _FITTED_ROWS = 2**20, (1000, 5000)
_FEWEST = 50  # images, to tell a slip from a mistake
_SHOWN = 24
_NOISY, _FEWEST_NOISY = 0.02, 8


def suspicion(scored: Scored) -> np.ndarray:
    """For each image, the chance that its label is wrong. It is zero where the model agrees with the label."""
    labels = scored.labels
    classes = len(scored.sums.classes)
    wrong = ~scored.samples.correct
    if classes < 2 or len(labels) < _FEWEST or wrong.mean() > 0.9 * (1 - 1 / classes) or not wrong.any():
        return np.zeros(len(labels))
    rows = proportional_subset(labels, int(np.clip(_FITTED_CELLS // scored.subject.outputs, *_FITTED_ROWS)), 0)
    noise = fit_label_noise(scored.store.take(rows), torch.from_numpy(labels[rows]), classes)
    return wrong * joined(noise.posterior(*chunk) for chunk in scored.chunks())


def _like_slips(scored: Scored, suspect: np.ndarray) -> bool:
    """A model that has lost a class, or is fed wrongly, is also sure and wrong. But it errs from or towards a few."""
    if suspect.mean() < _NOISY or suspect.sum() < _FEWEST_NOISY:
        return False
    samples = scored.samples
    shares = np.bincount(samples.labels, minlength=samples.outputs) / len(suspect)
    for side in (samples.labels[suspect], samples.predicted[suspect]):
        if (np.bincount(side, minlength=samples.outputs) / len(side) - shares).max() > 0.3:
            return False
    return True


def suspects(scored: Scored, chances: np.ndarray) -> Suspects:
    samples = scored.samples
    names = scored.subject.output_names
    suspect = chances > SUSPECT
    pictures = [
        picture_of(
            scored, index, f"label: {names[samples.labels[index]]}", f"likelier: {names[samples.predicted[index]]}"
        )
        for index in np.argsort(-chances, kind="stable")[: min(_SHOWN, suspect.sum())].tolist()
    ]
    note = "The likeliest first. samples.csv marks them all. No label was changed, and all were scored."
    return Suspects(
        count=suspect.sum(),
        error_without=1 - samples.correct[~suspect].mean(),
        calibration_error_without=calibration_error(samples.confidence[~suspect], samples.correct[~suspect]),
        noisy=_like_slips(scored, suspect),
        gallery=Gallery(title="Suspect labels", note=note, pictures=pictures) if pictures else None,
    )


def _for_recall(scored: Scored, output: int, target: float) -> RecallThreshold:
    margin = scored.samples.margin * (1 if output else -1)
    probability = torch.from_numpy(margin).sigmoid().numpy()
    own = scored.labels == output
    name = scored.subject.output_names[output]
    if (threshold := recall_threshold(probability[own], target)) is None:
        return RecallThreshold(name=name, threshold=None)
    flagged = probability >= threshold
    return RecallThreshold(
        name=name,
        threshold=threshold,
        recall=flagged[own].mean(),
        precision=own[flagged].mean(),
        flagged=flagged.mean(),
    )


def deferral(scored: Scored, settings: RunOptions) -> Deferral:
    samples = scored.samples
    found = Deferral(curve=coverage_curve(samples.confidence, samples.correct))
    if settings.target_accuracy:
        found.target_accuracy = settings.target_accuracy / 100
        found.threshold = accuracy_threshold(samples.confidence, samples.correct, found.target_accuracy)
    if (recall := settings.target_recall or settings.target_accuracy) and scored.subject.outputs == 2:
        found.target_recall = recall / 100
        found.recalls = [_for_recall(scored, output, recall / 100) for output in (0, 1)]
    return found
