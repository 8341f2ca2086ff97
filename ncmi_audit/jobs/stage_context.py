"""What a stage is given: images, training and evaluation. It is also where the stage's candidate is chosen."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from ncmi_audit.analysis.candidates import CandidateEvaluator, Evaluated, choose, exhibits
from ncmi_audit.contracts import Candidate, Degradation, Sample, Trainable, TrainConfig
from ncmi_audit.data.pixels import Pixels, batched
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.steps import Step
from ncmi_audit.jobs.train import train_module
from ncmi_audit.options import Options, TrainOptions
from ncmi_audit.record import Exhibits, Finding, StageRecord, TrainingRecord
from ncmi_audit.subject.subject import Subject
from ncmi_audit.timing import latencies

if TYPE_CHECKING:
    from onnx import ModelProto


class Context:
    """The `StageContext` of one stage."""

    def __init__(self, job: Job, step: Step, model: Subject, original: Subject | None) -> None:
        self._job = job
        self._step = step
        self._model = model
        self._evaluators: dict[bool, CandidateEvaluator] = {}
        self._known: dict[tuple[Candidate, bool], Degradation] = {}
        self.original = original
        self.new_classes = job.new_classes
        self.loss_options = step.loss_options
        self.goal = job.settings.goal
        self.can_train = job.images.train is not None
        # An earlier stage that may cost accuracy has spent part of the limit already.
        self.limit = (job.settings.max_drop or 0) / 100 / (2 if job.accuracy_spent else 1)

    def _sample(self, pixels: Pixels) -> Sample:
        return Sample(pixels.batch(range(len(pixels.split))), torch.from_numpy(self._model.labels(pixels.split)))

    @cached_property
    def _calibration(self) -> Sample:
        return self._sample(self._job.spare.calibration(self._model.recipe.geometry))

    @cached_property
    def _selection(self) -> Sample:
        return self._sample(self._job.spare.selection(self._model.recipe.geometry))

    def calibration(self) -> Sample:
        return self._calibration

    def selection(self) -> Sample:
        return self._selection

    @property
    def can_select(self) -> bool:
        return self._job.spare.can_select()

    def training(self, most: int, trial: bool = False) -> Iterator[Sample]:
        pixels = self._job.spare.training(self._model.recipe.geometry, most, trial)
        labels = torch.from_numpy(self._model.labels(pixels.split))
        parts = batched(np.arange(len(labels)), self._model.batch_size)
        for indices, images in zip(parts, pixels.stream(parts), strict=True):
            yield Sample(images, labels[indices])

    def subject(self, model: Trainable | ModelProto) -> Subject:
        return self._job.derive(self._model, model)

    def report(self, finding: Finding) -> None:
        self._job.findings.append(finding)

    def fit(
        self,
        name: str,
        module: nn.Module,
        head: nn.Linear | None,
        config: TrainConfig,
        options: TrainOptions,
        loss_options: Options | None = None,
    ) -> TrainingRecord:
        return train_module(
            self._job, self._step, self._model, self.original, name, module, head, config, options, loss_options
        )

    def _evaluator(self, on_selection: bool) -> CandidateEvaluator:
        if on_selection not in self._evaluators:
            sample = self.selection() if on_selection else self.calibration()
            class_limit = self._job.settings.class_drop_limit / 100
            self._evaluators[on_selection] = CandidateEvaluator(self._model, sample, self.limit, class_limit)
        return self._evaluators[on_selection]

    def _degradation(self, candidate: Candidate, on_selection: bool) -> Degradation:
        if (candidate, on_selection) not in self._known:
            subject = self._job.derive(self._model, candidate.model)
            self._known[candidate, on_selection] = self._evaluator(on_selection).degradation(subject)
        return self._known[candidate, on_selection]

    def evaluate(self, model: Candidate | Trainable | ModelProto, images: int | None = None) -> Degradation:
        if isinstance(model, Candidate):
            return self._degradation(model, model.trained)
        return self._evaluator(on_selection=False).degradation(self._job.derive(self._model, model), images)

    def usable(self, candidate: Candidate) -> bool:
        return not candidate.control and (self._step.stage.max_drop is None or self.evaluate(candidate).passes)

    def _compare(self, candidates: list[Candidate]) -> tuple[Candidate, Exhibits]:
        """All are judged on the same images, and timed in turns."""
        compresses = self._step.stage.compresses
        on_selection = len(candidates) > 1 and (not compresses or any(each.trained for each in candidates))
        evaluator = self._evaluator(on_selection)
        subjects = [self._model, *(self._job.derive(self._model, each.model) for each in candidates)]
        times = latencies([subject.model.bare_call(subject.example) for subject in subjects])
        degradations = [evaluator.unchanged(), *(self._degradation(each, on_selection) for each in candidates)]
        given, *rows = map(Evaluated, [None, *candidates], degradations, [s.size_bytes for s in subjects], times)
        goal = self.goal if compresses else "accuracy"
        best = rows[self._job.ranks.decide(lambda: rows.index(choose(rows, goal, self.limit)))]
        if compresses and len(rows) > 1 and not best.degradation.passes:
            detail = f"None of the candidates of {self._step.name} stayed within the limit, so the closest was taken."
            self.report(Finding(level="note", title="No candidate passed the search", detail=detail))
        assert best.candidate
        images = f"{len(evaluator.sample.labels):,} {'selection' if on_selection else 'calibration'} images"
        return best.candidate, exhibits(given, rows, best, images, self.limit if compresses else None)

    def choose(self, candidates: list[Candidate]) -> Candidate:
        """The one to go on with. The stage's part of the record is written too."""
        job = self._job
        stage = self._step.stage
        compared = stage.compresses or len(candidates) > 1
        chosen, tried = self._compare(candidates) if compared else (candidates[0], Exhibits())
        record = StageRecord(
            method=self._step.name,
            place=len(job.tuning) + len(job.compression),
            options=stage.options.model_dump(mode="json", exclude_unset=True) if stage.options else {},
            summary=chosen.summary,
            scores=chosen.scores,
            charts=tried.charts + chosen.exhibits.charts,
            tables=tried.tables + chosen.exhibits.tables,
            galleries=chosen.exhibits.galleries,
        )
        (job.compression if stage.compresses else job.tuning).append(record)
        job.new_classes |= stage.replaces_classes
        job.accuracy_spent |= stage.max_drop is not None
        return chosen
