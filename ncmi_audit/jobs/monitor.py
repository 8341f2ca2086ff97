"""`monitor`: a model on unlabelled images, held against a labelled reference."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ncmi_audit import registry
from ncmi_audit.analysis.drift import Estimator
from ncmi_audit.analysis.drift_exhibits import Predictions, drifted_classes, signal_exhibits, strangest
from ncmi_audit.contracts import ShiftProbe
from ncmi_audit.data.pixels import Pixels, UnreadableImage, unreadable
from ncmi_audit.data.sampling import proportional_subset
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.job import Job, Request, model_name, start
from ncmi_audit.jobs.publish import Outcome
from ncmi_audit.jobs.samples_csv import write_predictions
from ncmi_audit.jobs.sign_off import Lineup, sign_off
from ncmi_audit.jobs.workspace import PREDICTIONS, check_replaceable
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.progress import track
from ncmi_audit.record import Drift, Finding
from ncmi_audit.scoring.scorer import Scored, logits_of
from ncmi_audit.settings import Gates

_FEWEST = 30
_CORRUPTED, _MAC_BUDGET, _PIXEL_BUDGET = (200, 1500), 2.5e11, 2**28
_HELD_CELLS = 2**23  # of logits, for each set of images
_ALARMS = {"accuracy": "Accuracy seems to have fallen", "unclear": "The images have changed, at an unknown cost"}
_ADVICE = "Label a random sample of these images, and audit the model on it with `ncmi-audit run`."


def _shift_probes(job: Job) -> list[ShiftProbe]:
    probes = []
    for name in registry.installed("probes"):
        with suppress(AuditError):
            probes += [job.plugins.build("probes", name)] if hasattr(registry.load("probes", name), "shifts") else []
    if not probes:
        raise AuditError("No installed probe can corrupt the reference.", "Install ncmi-audit again.")
    return probes


def estimator_for(job: Job, reference: Scored, temperature: float, images: int) -> Estimator:
    subject = reference.subject
    seed = job.settings.seed
    held = proportional_subset(reference.labels, max(_CORRUPTED[1], _HELD_CELLS // subject.outputs), seed)
    affordable = min(
        np.clip(_MAC_BUDGET / (subject.macs or 1), *_CORRUPTED), _PIXEL_BUDGET / subject.example[0].numel()
    )
    rows = proportional_subset(
        reference.labels[held], job.settings.probe_samples or max(_FEWEST, int(affordable)), seed
    )
    pixels = reference.pixels.batch(held[rows])

    def shifted() -> Iterator[tuple[str, Tensor]]:
        shifts = (shift for probe in _shift_probes(job) for shift in probe.shifts(subject, pixels, seed))
        for kind, logits in track(shifts, "Corrupting the reference"):
            yield kind, logits.cpu() / temperature

    labels = torch.from_numpy(reference.labels[held])
    logits = reference.store.take(held) / temperature
    return Estimator(logits, labels, torch.from_numpy(rows), shifted(), min(len(rows), images))


def _drift(job: Job, pixels: Pixels, reference: Scored, temperature: float | None) -> Drift:
    subject = reference.subject
    count = len(pixels.split)
    temperature = temperature or 1.0
    store = logits_of(subject, pixels, range(count), job.workspace.scratch)
    now = Predictions.of((logits for logits, _ in store.chunks(pixels.split.labels, torch.device("cpu"))), reference)
    write_predictions(job.workspace.staging / PREDICTIONS, pixels.split.ids, subject.output_names, now)
    estimator = estimator_for(job, reference, temperature, count)
    rows = proportional_subset(
        pixels.split.labels, max(_CORRUPTED[1], _HELD_CELLS // subject.outputs), job.settings.seed
    )
    estimate = estimator.estimate(store.take(rows) / temperature)
    chart, signals = signal_exhibits(estimator, estimate)
    classes = drifted_classes(reference, now)
    if title := _ALARMS.get(estimate.change):
        detail = "The images least like any class, below, often show what has changed."
        action = f"{_ADVICE} If accuracy has fallen, add such images to the training set and fine-tune."
        job.findings.append(Finding(level="warning", title=title, detail=detail, action=action))
    return Drift(
        source=pixels.split.source,
        samples=count,
        estimated_error=estimate.error,
        error_interval=estimate.interval,
        reference_error=1 - reference.samples.correct.mean(),
        change=estimate.change,
        signal=estimate.signal,
        drifted_classes=[str(row[0]) for row in classes.rows],
        charts=[chart],
        tables=[signals, *[classes] * bool(classes.rows)],
        galleries=[strangest(pixels, now, subject.output_names)],
    )


def _on_the_reference(request: Request) -> tuple[Request, Path]:
    """The job audits the reference, under no gate but the one on the estimate."""
    settings = request.settings
    if not (settings.data and settings.reference):
        raise AuditError(
            "Monitoring takes two sets of images.", "Pass --data with the new ones, and --reference with labelled ones."
        )
    unused: dict[str, object] = dict.fromkeys(Gates.model_fields.keys() - {"min_accuracy"}) | {
        "min_score": {},
        "max_score": {},
    }
    own = {"data": settings.reference, "unlabelled": settings.data, "probes": ["none"], "limit": None}
    return replace(request, settings=settings.model_copy(update=unused | own)), settings.data


def monitor(request: Request) -> Outcome | None:
    limit = request.settings.limit
    request, path = _on_the_reference(request)
    if not (entries := request.settings.entries()):
        raise AuditError("No model was given.", "Name one, or list it in the config.")
    plugins = PluginOptions(request.settings)
    with start(request, plugins, f"{model_name(entries[0])}-monitor", has_baseline=False) as job:
        check_replaceable(job.workspace.folder / PREDICTIONS, job.settings.force or not job.workspace.named_by_user)
        split = job.images.load_unlabelled(path)
        split = job.images.readable(
            split.source, split.take(proportional_subset(split.labels, limit or len(split), job.settings.seed))
        )
        job.images.fix()
        for each in (split, job.images.audited):
            if len(each) < _FEWEST:
                raise AuditError(f"{each.source} has only {len(each)} images.", f"An estimate takes {_FEWEST} or more.")
        subject = job.load(entries[0])
        if not subject.takes_images:
            raise AuditError(f"{entries[0].source} cannot be run on new images.", "Give the model itself.")
        job.advice["min_accuracy"] = _ADVICE
        drift = partial(_drift, job, Pixels(split, subject.recipe.geometry))
        try:
            return sign_off(job, Lineup(None, results=[subject], drift=drift))
        except UnreadableImage as error:
            if error.split_source != split.source:
                raise
            raise UnreadableImage([str(path / split.ids[index]) for index in unreadable(split)]) from None
