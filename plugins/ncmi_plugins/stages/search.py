"""Choosing a fine-tune's learning rate and loss weights by short trials on the selection split."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.nn import functional

from ncmi_audit.contracts import Diverged, StageContext, Trainable, TrainConfig, TrainOptions
from ncmi_audit.options import Options
from ncmi_audit.record import Table, TrainingRecord
from ncmi_audit.toolkit import fit_temperature, standard_error

_RATE_FACTORS = (1 / 3, 3)
_SHARE_OF_THE_RUN = 1 / 3


@dataclass
class Trial:
    lr: float
    changes: dict[str, Any] = field(default_factory=dict)  # to the loss's options
    constants: dict[str, Any] = field(default_factory=dict)  # as the loss reported them
    nll: np.ndarray | None = None  # of each selection image at the best temperature; None if training diverged
    correct: np.ndarray | None = None

    def lead_over(self, other: "Trial") -> float:
        """In cross-entropy, less its standard error: a setting must earn its place over the usual one."""
        if self.nll is None or other.nll is None:
            return -np.inf if self.nll is None else np.inf
        gain = other.nll - self.nll
        return float(gain.mean()) - standard_error(gain)

    def describe(self) -> str:
        return ", ".join(f"{name} {value:.3g}" for name, value in self.constants.items()) if self.lr else "no tuning"


class Search:
    """First the rate, then the loss's weights at that rate. What the user stated is left alone."""

    def __init__(
        self,
        start: Callable[[], Trainable],
        fit: Callable[[str, Trainable, TrainConfig, TrainOptions, Options | None], TrainingRecord],
        context: StageContext,
        config: TrainConfig,
        options: TrainOptions,
    ) -> None:
        self._start = start
        self._fit = fit
        self._context = context
        self._config = config
        self._options = options
        self._rates = [] if options.lr else [config.lr * factor for factor in _RATE_FACTORS]
        self._changes = context.loss_options.alternatives() if context.loss_options else []
        self.trials: list[Trial] = []

    @property
    def possible(self) -> bool:
        return bool(self._rates or self._changes) and self._context.can_select

    def loss_options(self, trial: Trial) -> Options | None:
        given = self._context.loss_options
        return given and given.model_copy(update=trial.changes)

    def _try(self, trial: Trial) -> Trial:
        config = self._config
        steps = config.steps and round(config.steps * _SHARE_OF_THE_RUN)
        config = replace(config, lr=trial.lr, steps=steps, epochs=config.epochs * _SHARE_OF_THE_RUN, trial=True)
        epochs = self._options.epochs and self._options.epochs * _SHARE_OF_THE_RUN
        options = self._options.model_copy(update={"epochs": epochs})
        self.trials.append(trial)
        copy = self._start()
        try:
            name = f"trial {len(self.trials)}"
            record = self._fit(name, copy, config, options, self.loss_options(trial))
        except Diverged:
            return trial
        trial.constants = {"lr": record.settings["lr"], **record.reached}
        return self._score(trial, copy)

    def _score(self, trial: Trial, copy: Trainable) -> Trial:
        sample = self._context.selection()
        logits = self._context.subject(copy)(sample.images).cpu().clamp(min=-1e4)
        temperature = fit_temperature(lambda: [(logits, sample.labels)]) or 1.0
        trial.nll = functional.cross_entropy(logits / temperature, sample.labels, reduction="none").numpy()
        trial.correct = (logits.argmax(1) == sample.labels).numpy()
        return trial

    def _best(self, holder: Trial, rivals: list[Trial]) -> Trial:
        best = max(map(self._try, rivals), key=lambda rival: rival.lead_over(holder), default=holder)
        return best if best.lead_over(holder) > 0 else holder

    @cached_property
    def _usual(self) -> Trial:
        return self._try(Trial(self._config.lr))

    @cached_property
    def _untuned(self) -> Trial:
        self.trials.append(trial := self._score(Trial(0.0), self._start()))
        return trial

    def gains(self) -> bool:
        """Whether a trial of the usual settings beats the model as it is."""
        return self._usual.lead_over(self._untuned) > 0

    def run(self) -> Trial:
        """A rate of zero means that a new head does best with no tuning at all."""
        best = self._best(self._usual, [Trial(rate) for rate in self._rates])
        best = self._best(best, [Trial(best.lr, changes) for changes in self._changes])
        if not (self._rates and self._context.new_classes):
            return best
        return self._untuned if self._untuned.lead_over(best) > 0 else best

    def summary(self, chosen: Trial) -> str:
        text = f"After {len(self.trials)} short trials, the choice was: {chosen.describe() or 'the defaults'}."
        if self._config.sharpness and self._options.sharpness != 0:
            text = f"The model knew its training images by heart, so it took sharpness-aware steps. {text}"
        plain = next((trial for trial in self.trials if trial.changes and not any(trial.changes.values())), None)
        if not chosen.lr or chosen.correct is None or plain is None or plain.correct is None:
            return text
        if plain is chosen:
            return f"{text} The {self._options.loss} loss added nothing, and was turned off."
        gain = 100 * (chosen.correct.astype(float) - plain.correct)
        figures = f"{gain.mean():+.1f} ± {2 * standard_error(gain):.1f}".replace("-", "−")
        return f"{text} There, the {self._options.loss} loss changed top-1 by {figures} points from cross-entropy."

    def table(self, chosen: Trial) -> Table:
        rows: list[list[str | float | None]] = []
        for trial in self.trials:
            if trial.nll is None or trial.correct is None:
                rows.append([f"lr {trial.lr:g}", "diverged", None, None])
            else:
                rows.append([trial.describe(), "chosen" * (trial is chosen), trial.correct.mean(), trial.nll.mean()])
        return Table(
            title="Settings tried",
            note=f"Each ran for a third of the time, and was scored on {len(self._context.selection().labels):,} "
            "selection images. The first stands unless another beats its cross-entropy by a standard error.",
            columns={
                "Settings": "text",
                "Status": "text",
                "Top-1": "percent",
                "Cross-entropy at best temperature": "number",
            },
            rows=rows,
        )
