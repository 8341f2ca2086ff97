"""The one training loop. Each step's batch and random draws follow from (seed, step), so resuming is exact."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ncmi_audit.contracts import Batch, TrainConfig
from ncmi_audit.distributed import Ranks
from ncmi_audit.errors import Diverged
from ncmi_audit.progress import say, track
from ncmi_audit.record import Epoch
from ncmi_audit.training.checkpoint import Checkpoint
from ncmi_audit.training.muon import Muon

_CHECK_EVERY = 20  # steps; reading the loss makes the host wait for the device
_SAVE_EVERY = 60.0  # seconds
_CLIP = 5.0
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


def _optimizer(weights: list[Tensor], config: TrainConfig) -> torch.optim.Optimizer:
    if config.optimizer == "muon":
        return Muon(weights, config.lr, config.weight_decay)
    if config.optimizer == "adamw":
        return torch.optim.AdamW(weights, config.lr, weight_decay=config.weight_decay, fused=True)
    return torch.optim.SGD(weights, config.lr, 0.9, nesterov=True, weight_decay=config.weight_decay, foreach=True)


class _BatchLoss(nn.Module):
    """The network and its objective as one module, which is what DDP wraps."""

    def __init__(self, module: nn.Module, objective: nn.Module, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.module = module
        self.objective = objective
        self.autocast = autocast

    def forward(self, batch: Batch) -> Tensor:
        with torch.autocast(batch.images.device.type, self.autocast, enabled=self.autocast is not None):
            logits = self.module(batch.images)
        return self.objective(logits, batch)


class _Trainer:
    def __init__(self, module: nn.Module, objective: nn.Module, config: TrainConfig, run: Run) -> None:
        assert config.steps, "the caller turns epochs into steps"
        self.config = config
        self.steps = config.steps
        self.run = run
        self.whole = _BatchLoss(module, objective, run.autocast).to(run.device)
        self.weights: list[Tensor] = [weight for weight in self.whole.parameters() if weight.requires_grad]
        self.optimizer = _optimizer(self.weights, config)
        self.scaler = torch.amp.GradScaler(run.device.type, enabled=run.autocast == torch.float16)
        self.average = [weight.detach().clone() for weight in self.weights] if config.average_weights else []
        self.done = 0
        self.seconds = 0.0  # spent on the steps that are done
        self.history: list[Epoch] = []

    def backward(self, batch_loss: nn.Module, batch: Batch) -> Tensor:
        loss = batch_loss(batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        return loss

    @torch.no_grad()
    def backward_from_uphill(self, batch_loss: nn.Module, batch: Batch) -> None:
        """Running statistics are put back too, since they must describe the weights that stay."""
        slopes = {weight: weight.grad for weight in self.weights if weight.grad is not None}
        length = nn.utils.get_total_norm(list(slopes.values())).clamp(min=1e-12)
        before = [(tensor, tensor.clone()) for tensor in (*slopes, *self.whole.buffers())]
        for weight, slope in slopes.items():
            weight.add_(slope * (self.config.sharpness / length))
        with torch.enable_grad():
            self.backward(batch_loss, batch)
        for tensor, value in before:
            tensor.copy_(value)

    def step(self, batch_loss: nn.Module, batch: Batch) -> Tensor:
        run = self.run
        generator = torch.manual_seed(hash((run.seed, self.done, run.ranks.rank)) % 2**63)  # dropout draws from it too
        images = batch.images.to(run.device, non_blocking=True)
        batch = Batch(images, batch.labels.to(run.device, non_blocking=True), images)
        self.whole.train()
        self.whole.module.train(self.config.train_batch_norm)
        for transform in self.config.transforms:
            batch = transform(batch, self.whole.module, generator)
        for group in self.optimizer.param_groups:
            group["lr"] = self.config.lr * one_cycle(self.done, self.steps)
        loss = self.backward(batch_loss, batch)
        if self.config.sharpness:
            self.backward_from_uphill(batch_loss, batch)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.weights, _CLIP, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.done += 1
        if self.average:
            with torch.no_grad():
                torch._foreach_lerp_(self.average, self.weights, 2 / (self.done + 1))  # later steps count for more
        return loss.detach()

    @torch.no_grad()
    def finish_weights(self) -> None:
        for weight, mean in zip(self.weights, self.average, strict=False):
            weight.copy_(mean)
        if self.run.ranks.count > 1:  # each rank's batch-norm statistics have seen one batch of its own
            for buffer in self.whole.module.buffers():
                torch.distributed.broadcast(buffer, 0)

    def observe(self) -> None:
        if self.run.observe:
            self.history.append(self.run.observe(self.done, self.history))

    def save(self) -> None:
        if self.run.checkpoint and self.run.ranks.leads:
            state = {name: getattr(self, name).state_dict() for name in ("whole", "optimizer", "scaler")}
            history = [epoch.model_dump() for epoch in self.history]
            state |= {name: getattr(self, name) for name in _PROGRESS}
            self.run.checkpoint.save(state | {"average": self.average, "history": history})

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("whole", "optimizer", "scaler"):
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

    def train(self, batches: Batches) -> None:
        batch_loss: nn.Module = self.whole
        if self.run.ranks.count > 1:
            batch_loss = nn.parallel.DistributedDataParallel(batch_loss, find_unused_parameters=True)
        saved = time.monotonic()
        began = saved - self.seconds
        remaining = takewhile(lambda _: self.done < self.steps, batches(self.done))
        for batch in track(remaining, f"Training {self.run.name}", self.steps - self.done):
            loss = self.step(batch_loss, batch)
            self.keep_time(time.monotonic() - began)
            if self.done % _CHECK_EVERY == 0 and not self.scaler.is_enabled() and not loss.isfinite():
                raise diverged("the loss is no longer finite", self.done, self.config)
            if self.done == self.steps:
                self.finish_weights()
            due = self.done == self.steps or self.done % self.run.observe_every == 0
            if due:
                self.observe()
            if due or time.monotonic() - saved > _SAVE_EVERY:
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
    trainer.train(batches)
    trainer.whole.eval().cpu()
    return trainer.history
