"""Training all of a model's weights, from a finished model or from fresh ones."""

from collections.abc import Iterator

from torch import nn

from ncmi_audit.contracts import Candidate, Stage, StageContext, Subject, TrainConfig
from ncmi_plugins.stages.options import LearnOptions

# With batch norm frozen or folded away, nothing absorbs a large step. A small or shifted batch would spoil a finished
# model's statistics, and the mean of its weights cancels most of SGD's noise. The original teaches at T = 1: a hotter
# copy would pin every logit, and leave the loss nothing to do.
GENTLE = TrainConfig(lr=2e-4, steps=400, train_batch_norm=False, average_weights=True, teacher_temperature=1)


class _Learning(Stage):
    options: LearnOptions
    needs_training = True

    def __init__(self, options: LearnOptions) -> None:
        super().__init__(options)
        self.has_control = options.control

    def config(self, module: nn.Module) -> TrainConfig:
        raise NotImplementedError

    def check(self, model: Subject) -> None:
        model.trainable()

    def _trained(self, model: Subject, context: StageContext, control: bool) -> Candidate:
        options = self.options.model_copy(update={"loss": "ce", "loss_options": {}}) if control else self.options
        name = f"{model.name}-{self.label}" + "-control" * control
        copy = model.trainable()
        context.fit(name, copy.module, copy.head, self.config(copy.module), options)
        return Candidate(name, copy, trained=True, control=control)

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        if self.options.control:
            yield self._trained(model, context, control=True)
        yield self._trained(model, context, control=False)


class FineTune(_Learning):
    """Trains a finished model a little further."""

    label = "finetuned"

    def config(self, module: nn.Module) -> TrainConfig:
        return GENTLE


class Train(_Learning):
    """Trains --arch from fresh weights."""

    fresh = True

    def __init__(self, options: LearnOptions) -> None:
        super().__init__(options)
        self.label = options.loss

    def config(self, module: nn.Module) -> TrainConfig:
        normalised = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules())
        return TrainConfig(lr=0.1 if normalised else 0.01, epochs=60, weight_decay=5e-4, pretrained=False)
