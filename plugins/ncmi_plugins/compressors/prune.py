"""Structured pruning to a share of the MACs, then recovery."""

import torch
import torch_pruning as tp
from torch import Tensor
from torch.nn import functional

from ncmi_audit.contracts import Compressed, CompressionContext
from ncmi_audit.errors import Diverged, Unsupported, brief
from ncmi_audit.progress import track
from ncmi_audit.record import CompressionRecord, Finding, Table
from ncmi_plugins.compressors.bench import Bench
from ncmi_plugins.compressors.channels import Channels, removable, with_flatten
from ncmi_plugins.compressors.repair import batch_norm_lent, refit
from ncmi_plugins.onnx_graph.executor import executor_for

_ROUNDS, _BATCH = 6, 8
_REFIT_MACS = 1e11  # each layer's refit is a pass over its images, so a costly model gets fewer
_ADVICE = dict.fromkeys(
    ("max_drop", "max_class_drop", "min_accuracy"), "Keep more with a larger --macs, or retrain for more --epochs."
) | dict.fromkeys(("max_size_mb", "max_latency_ms"), "Keep less with a smaller --macs, and end --method with int8.")


def narrower(width: int) -> int | None:
    """The next width down. Vector kernels want round numbers, and narrow layers want small steps."""
    step = 4 if width <= 16 else 8 if width <= 64 else 16
    return (width - 1) // step * step or None


def _taylor(channels: Channels, names: list[str], context: CompressionContext) -> dict[str, Tensor]:
    """What the loss would gain without each channel: the squares of first-order terms, which is Fisher information."""
    groups, totals = {name: channels.group(name) for name in names}, dict.fromkeys(names, torch.zeros(()))
    for inputs, labels in zip(context.inputs.split(_BATCH), context.labels.split(_BATCH), strict=True):
        channels.module.zero_grad()
        with torch.enable_grad():
            functional.cross_entropy(context.to_logits(channels.module(inputs)), labels).backward()
        totals = {name: totals[name] + channels.gate_gradient(group) ** 2 for name, group in groups.items()}
    channels.module.zero_grad()
    return totals


def _magnitude(channels: Channels, names: list[str], _: CompressionContext) -> dict[str, Tensor]:
    """The classic way: every group is thinned alike, and loses its smallest filters."""
    importance, scores = tp.importance.GroupMagnitudeImportance(p=2), {}
    for name in names:
        whole, ranks = channels.first_widths[name], importance(channels.group(name)).argsort().argsort()
        scores[name] = (whole - len(ranks) + ranks) / whole * channels.macs_per_channel(name)
    return scores


def _thin(channels: Channels, names: list[str], context: CompressionContext) -> None:
    """Remove whatever loses least for each MAC saved. The scores go stale, so they are taken again in rounds."""
    whole, rank = channels.macs(), _taylor if context.settings.importance == "taylor" else _magnitude
    for round_ in track(range(1, _ROUNDS + 1), "Pruning"):
        target = whole * context.settings.macs ** (round_ / _ROUNDS)
        scores = rank(channels, names, context) if channels.macs() > target else {}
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


class Prune:
    """Removes whole channels of a convolutional network down to --macs, and retrains it."""

    def compress(self, context: CompressionContext) -> Compressed:
        bench, example = Bench(context), context.inputs[:4]
        if not any(node.op_type == "Conv" for node in bench.graph.graph.node):
            raise Unsupported("it has no convolutions to prune")
        runner = bench.runner_of(with_flatten(bench.runner, example))
        executor_for(runner, example, torch.device("cpu"))
        try:
            names, channels = removable(runner, example), Channels(runner, example)
            widths, whole = channels.first_widths, channels.macs()
            _thin(channels, names, context)
        except (RuntimeError, IndexError, KeyError, TypeError, AttributeError) as error:
            raise Unsupported(f"its channels cannot be traced ({brief(error)})") from error
        module, findings, sample = channels.module, [], context.inputs[: max(32, int(_REFIT_MACS / whole))]
        refit(channels, Channels(runner, example), sample)
        chosen = bench.consider("pruned", module.written_into(runner.model))
        if context.recover:
            try:
                with batch_norm_lent(channels, sample):
                    context.recover(module, module.head, True)
                chosen = bench.consider("pruned and recovered", module.written_into(runner.model))
            except Diverged as error:
                if not chosen.passes:
                    raise
                findings.append(Finding(level="note", title="The pruned model was not retrained", detail=error.cause))
        else:
            findings.append(
                Finding(
                    level="warning",
                    title="The pruned model was not retrained",
                    detail="Pruning without recovery nearly always loses much accuracy.",
                    action="Give training images with --train or --holdout.",
                )
            )
        exhibits, kept = bench.exhibits(bench.time(), chosen, judged=False), channels.macs() / whole
        rows: list[list[str | float | None]] = [
            [name, before, channels.width(name)] for name, before in widths.items() if channels.width(name) < before
        ]
        exhibits.tables.append(
            Table(title="Channels", columns={"Layer's output": "text", "Before": "count", "After": "count"}, rows=rows)
        )
        summary = f"Pruning narrowed {len(rows)} of {len(widths)} layers, and left {kept:.0%} of the MACs."
        record = CompressionRecord(method="prune", summary=summary, scores={"macs_kept": kept}, tables=exhibits.tables)
        return Compressed(chosen.graph, record, findings, _ADVICE)
