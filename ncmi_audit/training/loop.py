"""The one training loop. Each step's batch and random draws follow from (seed, step), so resuming is exact."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ncmi_audit.contracts import Batch, TrainConfig
from ncmi_audit.devices import fast_arithmetic
from ncmi_audit.distributed import Ranks
from ncmi_audit.errors import Diverged
from ncmi_audit.progress import say, track
from ncmi_audit.record import Epoch
from ncmi_audit.training.checkpoint import Checkpoint
from ncmi_audit.training.replay import CudaRecorder, Replay, recordable
from ncmi_audit.training.update import BatchLoss, CompiledUpdate, MixedPrecision, Update

_CHECK_EVERY = 20  # steps; reading the loss makes the host wait for the device
_SAVE_EVERY = 30.0  # seconds
_STATISTICS_STEPS = 50
_WORTH_COMPILING = 50_000  # steps
_WARM_UP = 0.15
_PROGRESS = ("done", "steps", "seconds")

Batches = Callable[[int], Iterable[Batch]]  # this rank's part of each step, from a given step on


@dataclass
class Run:
    """Where and how a run takes place, as opposed to what it does to the weights."""

    name: str = "the model"
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    autocast: torch.dtype | None = None
    ranks: Ranks = field(default_factory=Ranks)
    checkpoint: Checkpoint | None = None
    resume: bool = False
    replayable: bool = False  # the objective keeps all of its state in tensors
    observe: Callable[[int, list[Epoch]], Epoch] | None = None  # from the step and the history so far
    observe_every: int = 1


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak rate: a linear rise, then half a cosine."""
    rise = max(1.0, _WARM_UP * steps)
    if step < rise:
        return min(1.0, (step + 1) / rise)
    return (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2


def diverged(symptom: str, step: int, config: TrainConfig) -> Diverged:
    return Diverged(
        f"Training diverged by step {step} of {config.steps}: {symptom}. The peak learning rate is {config.lr:g}.",
        "Lower --lr, or the loss's weights.",
    )


class _Trainer:
    def __init__(self, module: nn.Module, objective: nn.Module, config: TrainConfig, run: Run) -> None:
        assert config.steps, "the caller turns epochs into steps"
        self.config = config
        self.steps = config.steps
        self.run = run
        self.network = MixedPrecision(module, run.autocast) if run.autocast else module
        self.whole = BatchLoss(self.network, objective).to(run.device)
        self.scale_loss = run.autocast == torch.float16
        self.update = Update(self.whole, config, run.device, self.scale_loss)
        self.average = [weight.detach().clone() for weight in self.update.weights] if config.average_weights else []
        self.done = 0
        self.seconds = 0.0  # spent on the steps that are done
        self.history: list[Epoch] = []

    def enter_training_mode(self) -> None:
        self.whole.train()
        self.network.train(self.config.train_batch_norm)

    def prepared(self, batch: Batch, step: int) -> Batch:
        run = self.run
        seed = hash((run.seed, step, run.ranks.rank)) % 2**63
        generator = torch.default_generator.manual_seed(seed)  # dropout draws from the device's own
        if run.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        images = batch.images.to(run.device, non_blocking=True)
        batch = Batch(images, batch.labels.to(run.device, non_blocking=True), images)
        for transform in self.config.transforms:
            batch = transform(batch, self.network, generator)
        return batch

    def step(self, update: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        self.update.rate.fill_(self.config.lr * one_cycle(self.done, self.steps))
        loss = update(self.prepared(batch, self.done))
        self.done += 1
        if self.average:
            with torch.no_grad():  # later steps count for more
                torch._foreach_lerp_(self.average, self.update.weights, 2 / (self.done + 1))
        return loss

    @torch.no_grad()
    def finish_weights(self, batches: Batches) -> None:
        for weight, mean in zip(self.update.weights, self.average, strict=False):
            weight.copy_(mean)
        if self.average and self.config.train_batch_norm:  # its statistics describe the last weights, not the mean
            first = islice(batches(0), _STATISTICS_STEPS)
            update_bn((self.prepared(batch, step).images for step, batch in enumerate(first)), self.network)
        if self.run.ranks.count > 1:  # each rank's batch-norm statistics have seen one batch of its own
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)

    def observe(self) -> None:
        if self.run.observe:
            self.history.append(self.run.observe(self.done, self.history))
        self.enter_training_mode()

    def save(self) -> None:
        if self.run.checkpoint and self.run.ranks.leads:
            state = {name: getattr(self, name).state_dict() for name in ("whole", "update")}
            history = [epoch.model_dump() for epoch in self.history]
            state |= {name: getattr(self, name) for name in _PROGRESS}
            self.run.checkpoint.save(state | {"average": self.average, "history": history})

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("whole", "update"):
            getattr(self, name).load_state_dict(state[name])
        self.average = [weight.to(self.run.device) for weight in state["average"]]
        for name in _PROGRESS:
            setattr(self, name, state[name])
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        say(f"Resuming {self.run.name} at step {self.done} of {self.steps}.")

    def keep_time(self, spent: float) -> None:
        """At the pace so far, move the end of the cycle to where the time will run out."""
        self.seconds = spent
        if self.config.seconds and self.config.steps and self.done < self.steps:
            affordable = int(self.done * self.config.seconds / spent)
            self.steps = min(self.config.steps, max(self.done + 1, affordable))

    def fastest_update(self) -> Callable[[Batch], Tensor]:
        run = self.run
        if run.ranks.count > 1:
            self.update.batch_loss = nn.parallel.DistributedDataParallel(self.whole, find_unused_parameters=True)
        elif run.device.type == "cuda" and run.replayable and not self.scale_loss:
            long = self.steps - self.done >= _WORTH_COMPILING and not self.config.seconds
            update = CompiledUpdate(self.update, self.whole) if long else self.update
            return Replay(update, self.update.state, CudaRecorder())
        return self.update

    def train(self, batches: Batches) -> None:
        update = self.fastest_update()
        self.enter_training_mode()
        saved = time.monotonic()
        began = saved - self.seconds
        remaining = takewhile(lambda _: self.done < self.steps, batches(self.done))
        for batch in track(remaining, f"Training {self.run.name}", self.steps - self.done):
            loss = self.step(update, batch)
            self.keep_time(time.monotonic() - began)
            if self.done % _CHECK_EVERY == 0 and not self.scale_loss and not loss.isfinite():
                raise diverged("the loss is no longer finite", self.done, self.config)
            if self.done == self.steps:
                self.finish_weights(batches)
            if self.done == self.steps or self.done % self.run.observe_every == 0:
                self.observe()
            if self.done == self.steps or time.monotonic() - saved > _SAVE_EVERY:
                self.save()
                saved = time.monotonic()


def fit(module: nn.Module, batches: Batches, objective: nn.Module, config: TrainConfig, run: Run) -> list[Epoch]:
    """Train `module` in place for `config.steps` steps, and leave it on the CPU in eval mode.

    `objective(logits, batch)` gives the loss, and its own parameters are trained too. Returns what `run.observe` saw.
    """
    trainer = _Trainer(module, objective, config, run)
    checkpoint = run.checkpoint
    if checkpoint and run.resume and (state := run.ranks.decide(lambda: checkpoint.load(run.name))):
        trainer.restore(state)
    else:
        trainer.observe()
    with recordable(run.device), fast_arithmetic(run.device) if run.autocast else nullcontext():
        trainer.train(batches)
    trainer.whole.eval().cpu()
    return trainer.history
