"""Training all of a model's weights, from a finished model or from fresh ones."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from types import MappingProxyType

from torch import nn

from ncmi_audit.contracts import Candidate, Stage, StageContext, Subject, Trainable, TrainConfig
from ncmi_audit.options import Options, TrainOptions
from ncmi_audit.record import Audit, TrainingRecord, Verdict
from ncmi_audit.toolkit import has_grouped_convolutions
from ncmi_plugins.stages.head import MOST_IMAGES, fit_head
from ncmi_plugins.stages.options import LearnOptions
from ncmi_plugins.stages.search import Search

# With batch norm frozen or folded away, nothing absorbs a large step. A small or shifted batch would spoil a finished
# model's statistics, and the mean of its weights cancels most of SGD's noise. The original teaches at T = 1: a hotter
# copy would pin every logit, and leave the loss nothing to do.
GENTLE = TrainConfig(lr=2e-4, steps=400, train_batch_norm=False, average_weights=True, teacher_temperature=1)
# A model that knows its training images by heart has no slope left to follow, but can still move to a flatter minimum.
_FLATTENING = TrainConfig(lr=2e-3, steps=1200, weight_decay=5e-4, sharpness=0.2, average_weights=True)
_BY_HEART, _OVERFIT_GAP = 0.03, 0.05  # in error
_TRANSFER = TrainConfig(lr=1e-4, steps=2000, epochs=10, batch_size=32, optimizer="adamw", weight_decay=0.05)


def _has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules())


def bears_new_statistics(module: nn.Module) -> bool:
    """Mobile networks lose more from new batch-norm statistics than they gain; plain ResNets gain."""
    return not has_grouped_convolutions(module)


def _needs_adamw(module: nn.Module) -> bool:
    """Transformers and their kin, told by their many linear layers, hardly learn under SGD."""
    return sum(isinstance(layer, nn.Linear) for layer in module.modules()) >= 8 and not _has_batch_norm(module)


def _overfitted(model: Subject, context: StageContext) -> bool:
    seen, unseen = (
        float((model(sample.images).argmax(1).cpu() != sample.labels).float().mean())
        for sample in (context.calibration(), context.selection())
    )
    return seen <= _BY_HEART and unseen - seen >= _OVERFIT_GAP


def _fit(
    context: StageContext, name: str, copy: Trainable, config: TrainConfig, options: TrainOptions, loss: Options | None
) -> TrainingRecord:
    """Sharpness-aware steps need batch norm, which an export has folded away."""
    with ExitStack() as stack:
        if config.sharpness and not _has_batch_norm(copy.module):
            from ncmi_plugins.onnx_graph.executor import GraphModule
            from ncmi_plugins.stages.lent_norm import batch_norm_lent

            if isinstance(copy.module, GraphModule):
                inputs = context.given.normalise(context.calibration().images[:128])
                stack.enter_context(batch_norm_lent(copy.module, inputs))
        return context.fit(name, copy.module, copy.head, config, options, loss)


class Learning(Stage):
    """A stage that trains all weights, beside a control if one is asked for."""

    options: LearnOptions
    needs_training = True

    def __init__(self, options: LearnOptions) -> None:
        super().__init__(options)
        self.has_control = options.control

    def check(self, model: Subject) -> None:
        model.trainable()

    def runs(
        self, model: Subject, context: StageContext, config: TrainConfig, loss_options: Options | None = None
    ) -> Iterator[Candidate]:
        """The control, if there is one, and then the result."""
        for control in [True, False] if self.options.control else [False]:
            options = self.options.model_copy(update={"loss": "ce", "loss_options": {}}) if control else self.options
            name = f"{model.name}-{self.label}" + "-control" * control
            copy = model.trainable()
            _fit(context, name, copy, config, options, loss_options)
            yield Candidate(name, copy, trained=True, control=control)


class FineTune(Learning):
    """Trains a finished model further: gently on its own classes, and in earnest on new ones or if it overfits."""

    label = "finetuned"
    for_other_classes = ("new-head",)
    advice = MappingProxyType({"other_classes": "If these are new classes, pass --new-head."})

    def _config(self, module: nn.Module, new_classes: bool) -> TrainConfig:
        if new_classes:
            return replace(_TRANSFER, train_batch_norm=bears_new_statistics(module))
        return replace(GENTLE, optimizer="adamw", lr=1e-5) if _needs_adamw(module) else GENTLE

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        @cache
        def head_for_trials() -> dict:
            """The model's own has seen the selection images."""
            copy = model.trainable()
            fit_head(model, copy, context.training(MOST_IMAGES, trial=True))
            return copy.module.state_dict()

        def start() -> Trainable:
            copy = model.trainable()
            if context.new_classes:
                copy.module.load_state_dict(head_for_trials())
            return copy

        module = model.trainable().module
        config = self._config(module, context.new_classes)
        search = Search(start, partial(_fit, context), context, config, self.options)
        if not search.possible:
            yield from self.runs(model, context, config)
            return
        if config is GENTLE and not self.options.lr and bears_new_statistics(module) and _overfitted(model, context):
            flattening = Search(start, partial(_fit, context), context, _FLATTENING, self.options)
            if flattening.gains():
                search, config = flattening, _FLATTENING
        best = search.run()
        summary = search.summary(best)
        table = search.table(best)
        tuned = self.runs(model, context, replace(config, lr=best.lr), search.loss_options(best))
        for candidate in tuned if best.lr else [Candidate("not tuned", model.trainable())]:
            candidate.summary = summary
            candidate.exhibits.tables = [table]
            yield candidate

    def verdict(self, audit: Audit) -> Verdict | None:
        result = audit.with_role("result")[0]
        paired = result.comparison
        if not paired or paired.direction < 0 or audit.stages[-1].method != "finetune":
            return None
        if audit.stages[0].method == "new-head":
            accuracy = f"On its new classes the model is right on {1 - result.splits[audit.sign_off].error:.1%}"
            if paired.direction > 0:
                return Verdict(
                    tone="good",
                    headline=f"{accuracy}: {100 * paired.change:.1f} points more than with a new head alone.",
                )
            return Verdict(tone="neutral", headline=f"{accuracy}, about as with a new head alone.")
        if paired.direction > 0 or (paired.tighter > 0 and paired.change >= 0):
            return None
        line = (
            "A converged model seldom gains from more of the same images. These do gain: `ncmi-audit calibrate` for "
            "its probabilities, --harden corruptions,attack for its robustness, and new training images."
        )
        return Verdict(tone="neutral", headline="", detail=[line])


class Train(Learning):
    """Trains --arch from fresh weights."""

    fresh = True

    def __init__(self, options: LearnOptions) -> None:
        super().__init__(options)
        self.label = options.loss

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        module = model.trainable().module
        config = TrainConfig(
            lr=0.1 if _has_batch_norm(module) else 0.01, epochs=60, weight_decay=5e-4, pretrained=False
        )
        if _needs_adamw(module):
            config = replace(config, optimizer="adamw", lr=5e-4, weight_decay=0.05)
        return self.runs(model, context, config)
