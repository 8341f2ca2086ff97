"""What a stage is given: images, training and evaluation."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from ncmi_audit.analysis.candidates import CandidateEvaluator, Evaluated
from ncmi_audit.contracts import Budget, Candidate, Degradation, Model, Sample, Trainable, TrainConfig
from ncmi_audit.data.pixels import Pixels, batched
from ncmi_audit.files import replacing
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.steps import Step
from ncmi_audit.jobs.train import train_module
from ncmi_audit.options import ModelOptions, Options, TrainOptions
from ncmi_audit.record import Finding, TrainingRecord
from ncmi_audit.settings import ModelEntry
from ncmi_audit.subject import metadata
from ncmi_audit.subject.subject import Subject
from ncmi_audit.timing import latencies

if TYPE_CHECKING:
    from onnx import ModelProto

_LATENCY_MARGIN = 0.93  # the sign-off times the result again
_CALLS_FOR_A_RATIO = 25  # in each turn
_SIZE_MARGIN = 300  # bytes, for a temperature


def _budget(job: Job, step: Step) -> Budget:
    size = 1e6 * (job.settings.max_size_mb or math.inf)
    latency = _LATENCY_MARGIN * (job.settings.max_latency_ms or math.inf)
    if not step.later:
        return Budget(size, latency)
    return Budget(max(1, size - _SIZE_MARGIN) / math.prod(stage.leaves for stage in step.later), latency)


class Context:
    """The `StageContext` of one stage."""

    def __init__(self, job: Job, step: Step, model: Subject, original: Subject | None) -> None:
        self._job = job
        self._step = step
        self.given = model
        self._evaluators: dict[bool, CandidateEvaluator] = {}
        self._known: dict[tuple[Candidate, bool], Degradation] = {}
        self.original = original
        self.new_classes = job.new_classes
        self.loss_options = step.loss_options
        self.goal = job.settings.goal
        self.budget = _budget(job, step)
        self.device = job.device
        self.training_images = len(job.images.train or ())
        self.can_train = self.training_images > 0
        # An earlier stage that may cost accuracy has spent part of the limit already.
        self.limit = (job.settings.max_drop or 0) / 100 / (2 if job.accuracy_spent else 1)

    def _sample(self, pixels: Pixels) -> Sample:
        return Sample(pixels.batch(range(len(pixels.split))), torch.from_numpy(self.given.labels(pixels.split)))

    @cached_property
    def _calibration(self) -> Sample:
        return self._sample(self._job.spare.calibration(self.given.recipe.geometry))

    @cached_property
    def _selection(self) -> Sample:
        return self._sample(self._job.spare.selection(self.given.recipe.geometry))

    def calibration(self) -> Sample:
        return self._calibration

    def selection(self) -> Sample:
        return self._selection

    @property
    def can_select(self) -> bool:
        return self._job.spare.can_select()

    def training(self, most: int, trial: bool = False) -> Iterator[Sample]:
        pixels = self._job.spare.training(self.given.recipe.geometry, most, trial)
        labels = torch.from_numpy(self.given.labels(pixels.split))
        parts = batched(np.arange(len(labels)), self.given.batch_size)
        for indices, images in zip(parts, pixels.stream(parts), strict=True):
            yield Sample(images, labels[indices])

    def subject(self, model: Trainable | ModelProto) -> Subject:
        return self._job.derive(self.given, model)

    def open(self, source: str, options: ModelOptions) -> Model:
        stated = {"source": source, "trust": self._job.settings.trust} | options.given()
        return self._job.open_model(ModelEntry.model_validate(stated))

    def inner(self, graph: ModelProto, budget: Budget, limit: float) -> Context:
        context = Context(self._job, self._step, self.subject(graph), self.original)
        context.budget = budget
        context.limit = limit
        context._calibration = self._calibration
        return context

    def size(self, graph: ModelProto) -> int:
        return metadata.stamped_size(graph, self.given.preparation())

    @cached_property
    def _given_latency(self) -> float:
        return latencies([self.given.model.bare_call(self.given.example)])[0]

    def _timed(self, model: Trainable | ModelProto) -> float:
        """In turns with the given model, so that a busy moment does not count against it."""
        calls = [each.model.bare_call(each.example) for each in (self.given, self.subject(model))]
        given, own = latencies(calls, most=_CALLS_FOR_A_RATIO)
        return self._given_latency * own / given

    def latency(self, graph: ModelProto) -> float:
        job = self._job
        digest = hashlib.sha256(graph.SerializeToString()).hexdigest()[:16]
        path = job.workspace.checkpoints / f"{digest}.latency"
        if digest not in job.latencies:
            known = job.settings.resume and path.exists()
            job.latencies[digest] = float(path.read_text()) if known else self._timed(graph)
            if self.budget.latency < math.inf:
                with replacing(path) as partial:
                    partial.write_text(repr(job.latencies[digest]))
                job.checkpoints.append(path)
        return job.latencies[digest]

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
            self._job, self._step, self.given, self.original, name, module, head, config, options, loss_options
        )

    def evaluator(self, on_selection: bool) -> CandidateEvaluator:
        if on_selection not in self._evaluators:
            sample = self.selection() if on_selection else self.calibration()
            class_limit = self._job.settings.class_drop_limit / 100
            self._evaluators[on_selection] = CandidateEvaluator(
                self.given, sample, self.limit, class_limit, on_selection
            )
        return self._evaluators[on_selection]

    def _degradation(self, candidate: Candidate, on_selection: bool) -> Degradation:
        if (candidate, on_selection) not in self._known:
            subject = self._job.derive(self.given, candidate.model)
            self._known[candidate, on_selection] = self.evaluator(on_selection).degradation(subject)
        return self._known[candidate, on_selection]

    def evaluate(self, model: Candidate | Trainable | ModelProto, images: int | None = None) -> Degradation:
        if isinstance(model, Candidate):
            return self._degradation(model, model.trained)
        return self.evaluator(on_selection=False).degradation(self._job.derive(self.given, model), images)

    def usable(self, candidate: Candidate) -> bool:
        return not candidate.control and (self._step.stage.max_drop is None or self.evaluate(candidate).passes)

    def as_given(self, on_selection: bool) -> Evaluated:
        return Evaluated(None, self.evaluator(on_selection).unchanged(), self.given.size_bytes, self._given_latency)

    def evaluated(self, candidate: Candidate, on_selection: bool) -> Evaluated:
        model = candidate.model
        degradation = self._degradation(candidate, on_selection)
        if isinstance(model, Trainable):
            return Evaluated(candidate, degradation, self.subject(model).size_bytes, self._timed(model))
        return Evaluated(candidate, degradation, self.size(model), self.latency(model))
