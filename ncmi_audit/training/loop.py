"""The one training loop. Each step's batch and random draws follow from (seed, step), so resuming is exact."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ncmi_audit import registry
from ncmi_audit.contracts import Loss, LossContext
from ncmi_audit.data.pixels import Pixels, batched
from ncmi_audit.data.sampling import balanced_subset
from ncmi_audit.distributed import Ranks
from ncmi_audit.errors import AuditError, Diverged
from ncmi_audit.progress import say, track
from ncmi_audit.record import Epoch, TrainingRecord
from ncmi_audit.settings import Settings
from ncmi_audit.subject.subject import Subject
from ncmi_audit.training import augment
from ncmi_audit.training.checkpoint import Checkpoint
from ncmi_audit.training.monitor import Monitor
from ncmi_audit.training.objective import Objective, Teacher
from ncmi_audit.training.plan import Start, make_plan

_CHECK_EVERY = 20  # steps; reading the loss makes the host wait for the device
_SAVE_EVERY = 60.0  # seconds
_CLIP = 5.0


@dataclass
class Course:
    """Everything about a training run but the network."""

    name: str
    student: Subject  # its preprocessing and class map
    pixels: Pixels
    settings: Settings
    start: Start
    teacher: Teacher | None
    device: torch.device
    ranks: Ranks


class Trainer:
    def __init__(self, network: nn.Module, head: nn.Linear | None, course: Course, checkpoint: Checkpoint) -> None:
        self.course, self.checkpoint = course, checkpoint
        settings, device = course.settings, course.device
        self.labels = course.student.labels(course.pixels.split)
        self.plan = make_plan(settings, course.start, network, len(self.labels))
        if self.plan.batch_size < 2 * course.ranks.count:
            raise AuditError("A batch needs two images for each process.", "Raise --train-batch-size, or add images.")
        self.objective = Objective(course.student, network.to(device), head, settings)
        self.monitor = Monitor(course.pixels, self.labels, self.predict, settings.seed)
        trained = course.start != "scratch"
        self.augmentations = course.ranks.decide(
            lambda: augment.choose(
                settings.augment, self.monitor.images, course.pixels.split.classes, self._accuracy if trained else None
            )
        )
        torch.manual_seed(settings.seed)
        context = LossContext(settings, course.student.outputs, head, self._first_pass if trained else None)
        loss = registry.load("losses", settings.loss)(context)
        self.loss: Loss = loss
        self.objective.loss = loss.to(device)
        if settings.precision == "mixed" or (settings.precision == "auto" and device.type == "cuda"):
            half_only = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
            self.objective.autocast = torch.float16 if half_only else torch.bfloat16
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.objective.autocast == torch.float16)
        self.weights: list[Tensor] = [weight for weight in self.objective.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.SGD(
            self.weights, self.plan.lr, momentum=0.9, nesterov=True, weight_decay=self.plan.weight_decay, foreach=True
        )
        # A short run from a finished model keeps the mean of its weights, which cancels most of SGD's noise.
        self.average = [weight.detach().clone() for weight in self.weights] if course.start == "trained" else []
        self.done, self.history = 0, list[Epoch]()

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        self.objective.eval()
        parts = images.split(self.plan.batch_size)
        return torch.cat([self.objective.logits(part.to(self.course.device)) for part in parts]).cpu()

    def _accuracy(self, images: Tensor) -> float:
        """Of the undamaged model, where the network itself no longer works."""
        damaged = self.course.start == "damaged"
        logits = self.course.student(images).cpu() if damaged else self.predict(images)
        return float((logits.argmax(1) == self.monitor.labels).float().mean())

    def _first_pass(self) -> Iterator[tuple[Tensor, Tensor]]:
        size = min(30 * len(np.unique(self.labels)), 10 * self.plan.steps * self.plan.batch_size, 10_000)
        parts = batched(balanced_subset(self.labels, size, self.course.settings.seed), 256)
        for indices, images in zip(parts, self.course.pixels.stream(parts), strict=True):
            yield (
                self.predict(images).to(self.course.device),
                torch.from_numpy(self.labels[indices]).to(self.course.device),
            )

    def _batches(self, first: int) -> Iterator[np.ndarray]:
        """This rank's share of each remaining step's images."""
        plan, ranks, order = self.plan, self.course.ranks, np.empty(0, int)
        for step in range(first, plan.steps):
            epoch, place = divmod(step, plan.steps_per_epoch)
            if place == 0 or step == first:
                order = np.random.default_rng([self.course.settings.seed, epoch]).permutation(len(self.labels))
            yield order[place * plan.batch_size : (place + 1) * plan.batch_size][ranks.rank :: ranks.count]

    def step(self, objective: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        course = self.course
        seed = hash((course.settings.seed, self.done, course.ranks.rank)) % 2**63
        generator = torch.manual_seed(seed)  # dropout draws from it too
        images = augment.augment(images.to(course.device, non_blocking=True), self.augmentations, generator)
        taught = course.teacher(images).to(course.device) if course.teacher else None
        # A finished model keeps its batch-norm statistics: a small or shifted batch would spoil them.
        self.objective.network.train(course.start != "trained")
        self.objective.loss.train()
        for group in self.optimizer.param_groups:
            group["lr"] = self.plan.rate(self.done)
        value = objective(images, labels.to(course.device, non_blocking=True), taught)
        self.optimizer.zero_grad()
        self.scaler.scale(value).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.weights, _CLIP, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.done += 1
        if self.average:
            with torch.no_grad():
                torch._foreach_lerp_(self.average, self.weights, 2 / (self.done + 1))  # later steps count for more
        return value.detach()

    def _diverged(self, symptom: str) -> Diverged:
        return Diverged(
            f"Training diverged by step {self.done} of {self.plan.steps}: {symptom}. The peak learning rate is "
            f"{self.plan.lr:g} and the loss is {self.course.settings.loss}.",
            "Lower --lr, or the loss's weights (--lam, --beta).",
        )

    def _observe(self) -> None:
        self.loss.finish()
        if (epoch := self.monitor.observe(self.done / self.plan.steps_per_epoch)) is None:
            raise self._diverged("the model's outputs are no longer finite")
        chance = 1 - 1 / len(self.monitor.labels.unique())
        if (
            self.course.start == "trained"
            and self.history
            and self.history[0].error < chance / 2 < 0.9 * chance < epoch.error
        ):
            raise self._diverged(f"error on training images rose from {self.history[0].error:.0%} to {epoch.error:.0%}")
        self.history.append(epoch)

    def _save(self) -> None:
        if not self.course.ranks.leads:
            return
        state = {
            "objective": self.objective.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "average": self.average,
            "done": self.done,
            "history": [epoch.model_dump() for epoch in self.history],
        }
        self.checkpoint.save(state)

    def _resume(self) -> None:
        if (state := self.course.ranks.decide(lambda: self.checkpoint.load(self.course.name))) is None:
            return
        self.objective.load_state_dict(state["objective"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        self.average = [weight.to(self.course.device) for weight in state["average"]]
        self.done, self.history = state["done"], [Epoch(**epoch) for epoch in state["history"]]
        say(f"Resuming {self.course.name} at step {self.done} of {self.plan.steps}.")

    def _train(self) -> None:
        course, marks, saved = self.course, self.plan.marks(), time.monotonic()
        objective: nn.Module = self.objective
        if course.ranks.count > 1:
            objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
        images = course.pixels.stream(self._batches(self.done), pinned=course.device.type == "cuda")
        steps = zip(self._batches(self.done), images, strict=True)
        for indices, batch in track(steps, f"Training {course.name}", self.plan.steps - self.done):
            value = self.step(objective, batch, torch.from_numpy(self.labels[indices]))
            if self.done % _CHECK_EVERY == 0 and not self.scaler.is_enabled() and not value.isfinite():
                raise self._diverged("the loss is no longer finite")
            if self.done == self.plan.steps:
                self._settle_weights()
            if self.done in marks:
                self._observe()
            if self.done in marks or time.monotonic() - saved > _SAVE_EVERY:
                self._save()
                saved = time.monotonic()

    @torch.no_grad()
    def _settle_weights(self) -> None:
        for weight, mean in zip(self.weights, self.average, strict=False):
            weight.copy_(mean)
        if self.course.ranks.count > 1:  # each rank's batch-norm statistics have seen one batch of its own
            for buffer in self.objective.network.buffers():
                torch.distributed.broadcast(buffer, 0)

    def run(self) -> TrainingRecord:
        """Train the network in place, and leave it on the CPU in eval mode."""
        course, plan = self.course, self.plan
        if course.settings.resume:
            self._resume()
        if not self.history:
            self._observe()
        self._train()
        self.objective.release()
        self.objective.eval().cpu()
        used = {"lr": plan.lr, "weight_decay": plan.weight_decay, "batch_size": plan.batch_size, "epochs": plan.epochs}
        used_too = {
            "augment": self.augmentations,
            "precision": str(self.objective.autocast or torch.float32).removeprefix("torch."),
            "teacher": course.teacher.subject.name if course.teacher else None,
            "distil_temperature": self.objective.temperature if course.teacher else None,
        }
        return TrainingRecord(
            name=course.name,
            loss=course.settings.loss,
            settings=used | used_too,
            samples=len(self.labels),
            steps=plan.steps,
            monitored=len(self.monitor.labels),
            history=self.history,
            triangle_classes=[course.student.output_names[label] for label in self.monitor.corners],
            triangle_labels=self.monitor.corner_labels,
            reached=self.loss.report(),
        )
