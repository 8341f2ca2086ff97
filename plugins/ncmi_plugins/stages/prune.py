"""Structured pruning to a share of the MACs, then recovery."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch_pruning as tp
from onnx import ModelProto
from torch import Tensor
from torch.nn import functional

from ncmi_audit.contracts import Candidate, StageContext, Subject, TrainConfig
from ncmi_audit.errors import Diverged, Unsupported, brief
from ncmi_audit.record import Exhibits, Finding, Table
from ncmi_audit.toolkit import track
from ncmi_plugins.onnx_graph.executor import executor_for
from ncmi_plugins.onnx_graph.runtime import Runner
from ncmi_plugins.stages.channels import Channels, removable, with_flatten
from ncmi_plugins.stages.float_graph import Compressor, FloatGraph
from ncmi_plugins.stages.options import PruneOptions
from ncmi_plugins.stages.repair import batch_norm_lent, refit

_RECOVERY = TrainConfig(lr=0.01, steps=1500, teacher_temperature=4)
_NOT_RETRAINED = Finding(
    level="warning",
    title="The pruned model was not retrained",
    detail="Pruning without recovery nearly always loses much accuracy.",
    action="Give training images with --train or --holdout.",
)
_ROUNDS, _BATCH = 6, 8
_REFIT_MACS = 1e11  # each layer's refit is a pass over its images, so a costly model gets fewer
_ADVICE = dict.fromkeys(
    ("max_drop", "max_class_drop", "min_accuracy"), "Keep more with a larger --macs, or retrain for more --epochs."
) | dict.fromkeys(("max_size_mb", "max_latency_ms"), "Keep less with a smaller --macs, and end --method with int8.")


def narrower(width: int) -> int | None:
    """The next width down. Vector kernels want round numbers, and narrow layers want small steps."""
    step = 4 if width <= 16 else 8 if width <= 64 else 16
    return (width - 1) // step * step or None


def _taylor(channels: Channels, names: list[str], source: FloatGraph, model: Subject) -> dict[str, Tensor]:
    """What the loss would gain without each channel: the squares of first-order terms, which is Fisher information."""
    groups = {name: channels.group(name) for name in names}
    totals = dict.fromkeys(names, torch.zeros(()))
    for inputs, labels in zip(source.inputs.split(_BATCH), source.labels.split(_BATCH), strict=True):
        channels.module.zero_grad()
        with torch.enable_grad():
            functional.cross_entropy(model.to_logits(channels.module(inputs)), labels).backward()
        totals = {name: totals[name] + channels.gate_gradient(group) ** 2 for name, group in groups.items()}
    channels.module.zero_grad()
    return totals


def _magnitude(channels: Channels, names: list[str]) -> dict[str, Tensor]:
    """The classic way: every group is thinned alike, and loses its smallest filters."""
    importance = tp.importance.GroupMagnitudeImportance(p=2)
    scores = {}
    for name in names:
        whole = channels.first_widths[name]
        ranks = importance(channels.group(name)).argsort().argsort()
        scores[name] = (whole - len(ranks) + ranks) / whole * channels.macs_per_channel(name)
    return scores


def _thin(channels: Channels, share: float, rank: Callable[[], dict[str, Tensor]]) -> None:
    """Remove whatever loses least for each MAC saved. The scores go stale, so they are taken again in rounds."""
    whole = channels.macs()
    for round_ in track(range(1, _ROUNDS + 1), "Pruning"):
        target = whole * share ** (round_ / _ROUNDS)
        scores = rank() if channels.macs() > target else {}
        while channels.macs() > target:
            offers = []
            for name, score in scores.items():
                if (width := narrower(len(score))) and width >= channels.first_widths[name] // 8:
                    least = score.topk(len(score) - width, largest=False)
                    offers.append(
                        (float(least.values.mean()) / channels.macs_per_channel(name), name, least.indices.tolist())
                    )
            if not offers:
                raise Unsupported(
                    f"with every removable channel gone, {channels.macs() / whole:.0%} of its MACs remain. "
                    "The rest are "
                    "in narrow layers, or tied by reshapes, shuffles, grouped convolutions or normalisation "
                    "across channels",
                    "Ask for a larger --macs, or use int8.",
                )
            _, name, gone = min(offers)
            channels.remove(name, gone)
            scores[name] = scores[name][[index for index in range(len(scores[name])) if index not in gone]]


def _candidate(name: str, channels: Channels, graph: ModelProto, macs_kept: float, trained: bool = False) -> Candidate:
    widths = channels.first_widths
    rows: list[list[str | float | None]] = [
        [layer, before, channels.width(layer)] for layer, before in widths.items() if channels.width(layer) < before
    ]
    table = Table(title="Channels", columns={"Layer's output": "text", "Before": "count", "After": "count"}, rows=rows)
    summary = f"Pruning narrowed {len(rows)} of {len(widths)} layers, and left {macs_kept:.0%} of the MACs."
    return Candidate(name, graph, summary, {"macs_kept": macs_kept}, Exhibits(tables=[table]), trained=trained)


class Prune(Compressor):
    """Removes whole channels of a convolutional network down to --macs, and retrains it."""

    options: PruneOptions
    advice = _ADVICE

    def _pruned(self, runner: Runner, source: FloatGraph, model: Subject) -> Channels:
        example = source.inputs[:4]
        executor_for(runner, example, torch.device("cpu"))
        try:
            names = removable(runner, example)
            channels = Channels(runner, example)
            rankings = {
                "taylor": partial(_taylor, channels, names, source, model),
                "magnitude": partial(_magnitude, channels, names),
            }
            _thin(channels, self.options.macs, rankings[self.options.importance])
        except (RuntimeError, IndexError, KeyError, TypeError, AttributeError) as error:
            raise Unsupported(f"its channels cannot be traced ({brief(error)})") from error
        return channels

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        source = FloatGraph(model, context)
        if not any(node.op_type == "Conv" for node in source.graph.graph.node):
            raise Unsupported("it has no convolutions to prune")
        runner = source.runner_of(with_flatten(source.runner, source.inputs[:4]))
        channels = self._pruned(runner, source, model)
        whole = Channels(runner, source.inputs[:4])
        sample = source.inputs[: max(32, int(_REFIT_MACS / whole.macs()))]
        refit(channels, whole, sample)
        module = channels.module
        macs_kept = channels.macs() / whole.macs()
        refitted = _candidate("pruned", channels, source.finished(module.written_into(runner.model)), macs_kept)
        if not (context.can_train and self.options.recover == "auto"):
            context.report(_NOT_RETRAINED)
            yield refitted
            return
        try:
            with batch_norm_lent(channels, sample):
                context.fit("recovery after pruning", module, module.head, _RECOVERY, self.options)
        except Diverged:
            yield refitted  # it stands if it passes
            raise
        graph = source.finished(module.written_into(runner.model))
        yield _candidate("pruned and recovered", channels, graph, macs_kept, trained=True)
