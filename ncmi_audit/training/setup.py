"""From a subject, its training images and a stage's wishes to one call of `fit`, and the record of it."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from ncmi_audit import registry
from ncmi_audit.contracts import Batch, LossContext, TrainConfig
from ncmi_audit.data.crops import RandomCrops, larger_than_input
from ncmi_audit.data.pixels import Pixels, batched
from ncmi_audit.data.resident import resident
from ncmi_audit.data.sampling import balanced_subset
from ncmi_audit.devices import autocast
from ncmi_audit.errors import AuditError
from ncmi_audit.options import Options, TrainOptions
from ncmi_audit.record import Epoch, TrainingRecord
from ncmi_audit.subject.subject import Subject
from ncmi_audit.training import augment
from ncmi_audit.training.loop import Run, diverged, fit
from ncmi_audit.training.monitor import Monitor
from ncmi_audit.training.objective import Classifier, Distillation, Objective, in_training_precision

_SGD_OVER_ADAMW = 30
_SMALL_SET = 2000
_BETWEEN_LOOKS = 300  # images, at the fewest
_EXPLODED = 1e4
_JUDGED = 500  # images on which augmentations are tried


def overridden(config: TrainConfig, options: TrainOptions) -> TrainConfig:
    """The user's options win over the stage's."""
    if options.optimizer and (options.optimizer == "sgd") != (config.optimizer == "sgd"):  # its rates are far higher
        config = replace(config, lr=config.lr * _SGD_OVER_ADAMW ** (1 if options.optimizer == "sgd" else -1))
    config = replace(
        config,
        lr=options.lr or config.lr,
        optimizer=options.optimizer or config.optimizer,
        weight_decay=config.weight_decay if options.weight_decay is None else options.weight_decay,
        sharpness=config.sharpness if options.sharpness is None else options.sharpness,
        batch_size=options.train_batch_size or config.batch_size,
    )
    return replace(config, epochs=options.epochs, steps=None) if options.epochs else config


@dataclass
class TrainingTask:
    """Everything about a training run but the network."""

    student: Subject  # gives the preprocessing and the class map
    pixels: Pixels
    config: TrainConfig
    options: TrainOptions
    loss_options: Options | None
    distillation: Distillation | None
    run: Run
    judged: dict[tuple, list[str]] = field(default_factory=dict)  # augmentations, as other runs of `student` chose


class _Session:
    def __init__(self, network: nn.Module, head: nn.Linear | None, task: TrainingTask) -> None:
        self.task = task
        self.labels = task.student.labels(task.pixels.split)
        batch_size = min(task.config.batch_size, len(self.labels))
        if batch_size < 2 * task.run.ranks.count:
            raise AuditError("A batch needs two images for each process.", "Raise --train-batch-size, or add images.")
        self.steps_per_epoch = len(self.labels) // batch_size
        self.steps = max(1, round(task.config.epochs * self.steps_per_epoch))
        self.steps = min(self.steps, task.config.steps or self.steps)
        self.config = replace(task.config, steps=self.steps, batch_size=batch_size)
        self.classifier = Classifier(task.student, network, head).to(task.run.device)
        between = self.observe_every() * batch_size
        self.monitor = Monitor(task.pixels, self.labels, self.predict, task.run.seed, between)
        self.has_photos = larger_than_input(task.pixels)
        self.augmentations = task.run.ranks.decide(self._choose_augmentations)
        # Where the files hold more than the model is shown, crops are taken from them, and not from the batch.
        self.crops = (
            RandomCrops(task.pixels, task.run.seed) if self.has_photos and "zoom" in self.augmentations else None
        )
        torch.manual_seed(task.run.seed)
        first_pass = self._first_pass if self.config.pretrained else None
        context = LossContext(task.options, task.student.outputs, head, first_pass, task.loss_options)
        self.loss = registry.load("losses", task.options.loss)(context) if task.options.loss else None

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        run = self.task.run
        self.classifier.eval()
        with autocast(run.device, run.autocast):
            return torch.cat(
                [self.classifier(part.to(run.device)) for part in images.split(self.config.batch_size)]
            ).cpu()

    def _choose_augmentations(self) -> list[str]:
        """A search's trials all ask the same question, and it takes three passes over the images to answer."""
        task = self.task
        indices = balanced_subset(self.labels, _JUDGED, task.run.seed)
        if not self.config.pretrained or task.options.augment is not None:
            return self._augmentations_for(indices, None)
        split = task.pixels.split
        question = task.run.autocast, split.source, *(split.ids[index] for index in indices)
        if question not in task.judged:
            # By the model that the stage was given, since the network itself may be damaged.
            judge = in_training_precision(task.student, task.options.precision, task.run.device, task.run.autocast)
            task.judged[question] = self._augmentations_for(indices, judge)
        return task.judged[question]

    def _augmentations_for(self, indices: np.ndarray, judge: Callable[[Tensor], Tensor] | None) -> list[str]:
        task = self.task
        images = task.pixels.batch(indices).to(task.run.device)
        labels = torch.from_numpy(self.labels[indices])
        return augment.choose(task.options.augment, images, labels, task.pixels.split.classes, judge, self.has_photos)

    def augment(self, batch: Batch, _: nn.Module, generator: torch.Generator) -> Batch:
        names = [name for name in self.augmentations if not (self.crops and name == "zoom")]
        images = augment.augment(batch.images, names, generator)
        return Batch(images, batch.labels, images)

    def _first_pass(self) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.task.run.device
        size = min(30 * len(np.unique(self.labels)), 10 * self.steps * self.config.batch_size, 10_000)
        parts = batched(balanced_subset(self.labels, size, self.task.run.seed), 256)
        for indices, images in zip(parts, self.task.pixels.stream(parts), strict=True):
            yield self.predict(images).to(device), torch.from_numpy(self.labels[indices]).to(device)

    def _indices(self, first: int) -> Iterator[np.ndarray]:
        """This rank's share of each remaining step's images."""
        run = self.task.run
        size = self.config.batch_size
        order = np.empty(0, int)
        for step in range(first, self.steps):
            epoch, place = divmod(step, self.steps_per_epoch)
            if place == 0 or step == first:
                order = np.random.default_rng([run.seed, epoch]).permutation(len(self.labels))
            yield order[place * size : (place + 1) * size][run.ranks.rank :: run.ranks.count]

    @cached_property
    def _resident(self) -> Tensor | None:
        run = self.task.run
        seen = self.steps * self.config.batch_size
        if self.crops or run.device.type != "cuda" or 2 * seen < len(self.labels):
            return None
        room = torch.cuda.mem_get_info(run.device)[0] // 4
        return resident(self.task.pixels, run.device, room, run.ranks)

    def batches(self, first: int) -> Iterator[Batch]:
        draws = self._indices(first)
        if self.crops:
            draws = (indices + step * len(self.labels) for step, indices in enumerate(draws, first))
        if (table := self._resident) is not None:
            stream: Iterator[Tensor] = (
                table[torch.from_numpy(part).to(table.device, non_blocking=True)] for part in draws
            )
        else:
            stream = (self.crops or self.task.pixels).stream(draws, pinned=self.task.run.device.type == "cuda")
        for indices, images in zip(self._indices(first), stream, strict=True):
            yield Batch(images, torch.from_numpy(self.labels[indices]), images)

    def observe_every(self) -> int:
        """Each epoch, but more often in a short run, and less often where an epoch costs little more than a look."""
        epochs = self.steps / self.steps_per_epoch
        if self.config.trial:
            return self.steps
        fewest = math.ceil(_BETWEEN_LOOKS / self.config.batch_size)
        if epochs < 4:
            return max(fewest, self.steps // 6)
        apart = math.ceil(epochs / 10) if len(self.labels) < _SMALL_SET else 1
        return self.steps_per_epoch * max(apart, math.ceil(fewest / self.steps_per_epoch))

    def observe(self, step: int, history: list[Epoch]) -> Epoch:
        if self.loss:
            self.loss.finish()
        epoch = self.monitor.observe(step / self.steps_per_epoch)
        if epoch is None:
            raise diverged("the model's outputs are no longer finite", step, self.config)
        chance = 1 - 1 / len(self.monitor.labels.unique())
        # While batch norm's statistics lag behind the weights, a healthy network can score at chance.
        if not history or self.config.train_batch_norm:
            return epoch
        if self.monitor.growth > _EXPLODED:
            raise diverged(f"its logits have grown {self.monitor.growth:.0g} times", step, self.config)
        if history[0].error < chance / 2 < 0.9 * chance < epoch.error:
            symptom = f"error on training images rose from {history[0].error:.0%} to {epoch.error:.0%}"
            raise diverged(symptom, step, self.config)
        return epoch

    def record(self, history: list[Epoch], seconds: float) -> TrainingRecord:
        task = self.task
        teaching = task.distillation
        steps = round(history[-1].epoch * self.steps_per_epoch)  # fewer than planned, if time ran out
        settings = {
            "optimizer": self.config.optimizer,
            "lr": self.config.lr,
            "weight_decay": self.config.weight_decay,
            "sharpness": self.config.sharpness or None,
            "batch_size": self.config.batch_size,
            "epochs": steps / self.steps_per_epoch,
            "augment": self.augmentations,
            "precision": str(task.run.autocast or torch.float32).removeprefix("torch."),
            "teacher": teaching.teacher.subject.name if teaching else None,
            "distil_temperature": teaching.temperature if teaching else None,
        }
        return TrainingRecord(
            name=task.run.name,
            loss=task.options.loss or "cross-entropy",
            settings=settings,
            samples=len(self.labels),
            steps=steps,
            seconds=seconds,
            monitored=len(self.monitor.labels),
            history=history,
            triangle_classes=[task.student.output_names[label] for label in self.monitor.corners],
            triangle_labels=self.monitor.corner_labels,
            reached=self.loss.report() if self.loss else {},
        )


def train(network: nn.Module, head: nn.Linear | None, task: TrainingTask) -> TrainingRecord:
    """Train the network in place, and leave it on the CPU in eval mode."""
    session = _Session(network, head, task)
    features = partial(getattr, session.classifier, "features")
    objective = Objective(session.loss, features, [task.distillation] if task.distillation else [])
    teaching = [task.distillation.teach] if task.distillation else []
    config = replace(session.config, transforms=[session.augment, *session.config.transforms, *teaching])
    replayable = session.loss is None or getattr(session.loss, "replayable", False)
    run = replace(task.run, observe=session.observe, observe_every=session.observe_every(), replayable=replayable)
    began = time.perf_counter()
    with session.classifier.keeping_features():
        history = fit(session.classifier, session.batches, objective, config, run)
    return session.record(history, time.perf_counter() - began)
