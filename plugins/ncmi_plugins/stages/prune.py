"""Structured pruning to a share of the MACs, the size or the latency, then recovery."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ncmi_audit.contracts import Batch, Budget, Candidate, StageContext, Subject, TrainConfig
from ncmi_audit.errors import Diverged, Unsupported, brief
from ncmi_audit.record import Exhibits, Finding, Table
from ncmi_audit.toolkit import has_grouped_convolutions, unit_pixels
from ncmi_plugins.onnx_graph.executor import executor_for
from ncmi_plugins.stages.float_graph import Compressor, FloatGraph
from ncmi_plugins.stages.lent_norm import batch_norm_lent
from ncmi_plugins.stages.options import PruneOptions
from ncmi_plugins.stages.thinning import Aim, Pruner
from ncmi_plugins.stages.trainee import Trainee


def _mixup(batch: Batch, _: nn.Module, generator: torch.Generator) -> Batch:
    """Up to half of another image shows through each. The teacher sees the blend too, and says what it now holds."""
    images = unit_pixels(batch.images)
    shares = torch.rand(len(images), 1, 1, 1, generator=generator).to(images.device, non_blocking=True) / 2
    images = torch.lerp(images, images.roll(1, 0), shares)
    return Batch(images, batch.labels, images)


_RECOVERY = TrainConfig(lr=0.01, steps=1500, teacher_temperature=4)
_WITHOUT_BATCH_NORM = replace(_RECOVERY, optimizer="adamw", lr=1e-4)
# Muon moves all weights at one pace. That learns more, but a large network forgets more under it on few images.
_WITH_MIXUP = replace(_RECOVERY, optimizer="muon", lr=1e-3, weight_decay=0.05, transforms=[_mixup])
# A small network has little to spare, so it has more to learn again. Its steps are cheap, Muon's too.
_LONG = replace(_RECOVERY, optimizer="muon", lr=3e-3, weight_decay=0.05, steps=3000, batch_size=128)
_MANY_PER_CLASS = 200
_SMALL_MACS, _SMALL_WEIGHTS = 1e8, 1e6
_NOT_RETRAINED = Finding(
    level="warning",
    title="The pruned model was not retrained",
    detail="Pruning without recovery nearly always loses much accuracy.",
    action="Give training images with --train, --unlabelled or --holdout.",
)
_ADVICE = dict.fromkeys(
    ("max_drop", "max_class_drop", "min_accuracy"), "Keep more with a larger --macs, or retrain for more --epochs."
) | dict.fromkeys(("max_size_mb", "max_latency_ms"), "Leave --method out, and the planner will aim at the limit.")


def _description(pruner: Pruner) -> tuple[str, dict[str, float | None], Exhibits]:
    channels = pruner.channels
    gone = {name for block in pruner.dropped for name in block.tensors}
    widths = {name: 0 if name in gone else channels.width(name) for name in channels.first_widths}
    rows: list[list[str | float | None]] = [
        [name, before, widths[name]] for name, before in channels.first_widths.items() if widths[name] < before
    ]
    table = Table(title="Channels", columns={"Layer's output": "text", "Before": "count", "After": "count"}, rows=rows)
    macs_kept = pruner.total("MACs") / pruner.first_macs
    blocks = f", dropped {len(pruner.dropped)} residual block(s)" * bool(pruner.dropped)
    narrowed = len(rows) - len(gone & widths.keys())
    summary = f"Pruning narrowed {narrowed} of {len(widths)} layers{blocks}, and left {macs_kept:.0%} of the MACs."
    return summary, {"macs_kept": macs_kept, "blocks_dropped": len(pruner.dropped)}, Exhibits(tables=[table])


def _recovery(pruner: Pruner, module: nn.Module, context: StageContext) -> TrainConfig:
    """For a convolutional network."""
    if has_grouped_convolutions(module):
        return _RECOVERY
    small = pruner.total("MACs") <= _SMALL_MACS and pruner.total("size") <= _SMALL_WEIGHTS
    many_images = context.training_images / context.given.outputs >= _MANY_PER_CLASS
    if small and many_images:
        return _LONG
    return _WITH_MIXUP if small or many_images else _RECOVERY


def pruned(source: FloatGraph, context: StageContext, importance: str, aims: Callable[[Pruner], list[Aim]]) -> Trainee:
    """Thinned until each aim is met, and refitted."""
    try:
        pruner = Pruner(source, importance)
        for aim in aims(pruner):
            pruner.thin(aim)
    except (RuntimeError, IndexError, KeyError, TypeError, AttributeError) as error:
        raise Unsupported(f"its channels cannot be traced ({brief(error)})") from error
    pruner.refit()
    runner = source.runner_of(pruner.graph())
    module = executor_for(runner, source.inputs[:4], torch.device("cpu"))
    summary, scores, exhibits = _description(pruner)
    layers = module.weighted.values()
    convolutional = 2 * sum(isinstance(layer, nn.Conv2d) for layer in layers) > len(layers)
    trainee = Trainee(
        "pruned",
        summary,
        module,
        module.head,
        _recovery(pruner, module, context) if convolutional else _WITHOUT_BATCH_NORM,
        lambda: source.finished(module.written_into(runner.model)),
        scores,
        exhibits,
    )
    if convolutional:
        trainee.while_training = partial(batch_norm_lent, module, source.inputs[:128])
    return trainee


def pruned_to(
    source: FloatGraph, context: StageContext, importance: str, budget: Budget, macs: float = math.inf
) -> Trainee:
    def aims(pruner: Pruner) -> list[Aim]:
        return [
            Aim("MACs", macs, lambda: pruner.total("MACs") / pruner.first_macs),
            Aim("size", budget.size, lambda: context.size(source.finished(pruner.graph()))),
            Aim("latency", budget.latency, lambda: context.latency(pruner.graph())),
        ]

    return pruned(source, context, importance, aims)


class Prune(Compressor):
    """Removes channels and residual blocks down to a share of the MACs, size or latency, and retrains."""

    options: PruneOptions
    advice = _ADVICE

    def _limits(self, source: FloatGraph, context: StageContext) -> tuple[Budget, float]:
        """With the share of MACs. The shares that were stated; else the job's limits; else half of the MACs."""
        options = self.options
        if not (options.macs or options.bytes or options.latency):
            return context.budget, math.inf if context.budget else 0.5
        size = context.size(source.finished(source.graph)) * (options.bytes or math.inf)
        latency = context.latency(source.graph) * options.latency if options.latency else math.inf
        return Budget(size, latency), options.macs or math.inf

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        source = FloatGraph(model, context)
        trainee = pruned_to(source, context, self.options.importance, *self._limits(source, context))
        refitted = trainee.candidate("pruned", trained=False)
        if not (context.can_train and self.options.recover == "auto"):
            context.report(_NOT_RETRAINED)
            yield refitted
            return
        try:
            trainee.train("recovery after pruning", context, self.options)
        except Diverged:
            yield refitted  # it stands if it passes
            raise
        yield trainee.candidate("pruned and recovered", trained=True)
