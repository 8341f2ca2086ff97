"""Weights in four bits, with compensated rounding, wherever that does the least harm for each byte."""

from bisect import bisect_left
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from onnx import ModelProto

from ncmi_audit.contracts import Candidate, StageContext, Subject, Unsupported
from ncmi_audit.record import Exhibits, Table
from ncmi_plugins.onnx_graph.executor import GraphModule
from ncmi_plugins.stages import qdq
from ncmi_plugins.stages.float_graph import Compressor, FloatGraph, shuffled
from ncmi_plugins.stages.int8 import calibrated, usual_plan, whole_plan
from ncmi_plugins.stages.layerwise import matrix_of, regressions, set_matrix
from ncmi_plugins.stages.options import TargetOptions
from ncmi_plugins.stages.rounding import FOUR_BITS, fitting_inputs, round_each, round_layer
from ncmi_plugins.stages.sensitivity import harms, ranking_images
from ncmi_plugins.stages.targets import TARGETS, Target

_RUNG = 0.06  # of the weights
_QUICKER = 0.9  # of the latency
_ADVICE = {
    "max_drop": "Give more calibration images (--train, --calibration-samples), or use --method int8.",
    "max_class_drop": "Give training images of that class with --train, or use --method int8.",
} | dict.fromkeys(
    ("max_size_mb", "max_latency_ms"), "Leave --method out, and the planner will prune or distil it first."
)


class Rounder:
    """Layers go by their nodes' first outputs here. `order` has the least harmful for each byte first."""

    def __init__(self, model: Subject, context: StageContext, source: FloatGraph, macs: int) -> None:
        self._source = source
        self._original = source.in_torch()
        self._inputs = fitting_inputs(model, context, macs)
        self._alone = source.in_torch()
        self._steps = round_each(self._alone, self._original, self._inputs, FOUR_BITS)
        if not self._steps:
            raise Unsupported("it has no plain convolution or linear layer", "Use --method int8.")
        others = shuffled(context.selection().images)[: ranking_images(macs)]
        rounded = {name: self._alone.weighted[name] for name in self._steps}
        self.harm = harms(self._original, source.to_logits, model.normalise(others).to(source.device), rounded)
        self.weights = {name: layer.weight.numel() for name, layer in rounded.items()}
        self.order = sorted(rounded, key=lambda name: self.harm[name] / self.weights[name])
        self._refitted: dict[int, tuple[ModelProto, dict[str, np.ndarray]]] = {}

    def _copy(self) -> GraphModule:
        runner = self._source.runner
        return GraphModule(runner.model, runner.scores, runner.batch).to(self._source.device)

    @torch.no_grad()
    def rounded(self, count: int) -> tuple[ModelProto, dict[str, np.ndarray]]:
        """The float graph with its first layers in `order` on their grids, and their steps."""
        module = self._copy()
        for name in self.order[:count]:
            set_matrix(module.weighted[name], matrix_of(self._alone.weighted[name]))
        return module.written_into(self._source.graph), {name: self._steps[name] for name in self.order[:count]}

    @torch.no_grad()
    def refitted(self, count: int) -> tuple[ModelProto, dict[str, np.ndarray]]:
        """Likewise, but each layer first makes up for the rounding before it. That takes another pass."""
        if count not in self._refitted:
            module = self._copy()
            steps = {}
            for name, layer, regression in regressions(module, self._original, self._inputs):
                if name in self.order[:count]:
                    steps[name] = round_layer(layer, regression.solution(), regression, FOUR_BITS)
                else:
                    set_matrix(layer, regression.solution())
            self._refitted[count] = module.written_into(self._source.graph), steps
        return self._refitted[count]


class Search:
    def __init__(self, model: Subject, context: StageContext, target: Target) -> None:
        self._context = context
        self._source = FloatGraph(model, context, qdq.INT4_OPSET)
        self._quantiser = calibrated(self._source, target)
        self._layers = self._quantiser.layers
        self._node_of = self._quantiser.layer_of
        self._rounder = Rounder(model, context, self._source, sum(layer.macs for layer in self._layers.values()))
        counts = np.cumsum([0, *(self._rounder.weights[name] for name in self._rounder.order)])
        self._shares = counts / sum(layer.weights for layer in self._layers.values())

    def _built(self, count: int, plan: qdq.Plan, refit: bool = False) -> ModelProto:
        graph, steps = (self._rounder.refitted if refit else self._rounder.rounded)(count)
        steps = {self._node_of[output]: step for output, step in steps.items()}
        quantiser = replace(self._quantiser, graph=graph, steps=steps, four_bit=frozenset(steps))
        return self._source.finished(quantiser.build(plan))

    @cached_property
    def _integer_plan(self) -> qdq.Plan | None:
        """None if the model cannot bear integers. The first layer stays in float unless that is clearly slower."""
        context = self._context
        usual = usual_plan(self._layers)
        whole = whole_plan(self._layers)
        if len(self._layers) < 2 or not context.evaluate(careful := self._built(0, usual)).passes:
            return None
        bold = self._built(0, whole)
        quicker = context.latency(bold) < _QUICKER * context.latency(careful)
        return whole if quicker and context.evaluate(bold).passes else usual

    def _graph(self, count: int, integer: bool, refit: bool = False) -> ModelProto:
        plan = self._integer_plan if integer else None
        return self._built(count, plan or dict.fromkeys(self._layers, "stored"), refit)

    def _table(self, count: int) -> Table:
        rounder = self._rounder
        return Table(
            title="Bits by layer",
            note="Harm is an estimate of the KL with that layer alone in 4 bits. Grouped convolutions have 8.",
            columns={"Layer": "text", "Bits": "count", "Weights": "count", "Harm": "number"},
            rows=[
                [self._node_of[name], 4 if place < count else 8, rounder.weights[name], rounder.harm[name]]
                for place, name in enumerate(rounder.order)
            ],
        )

    def _candidate(self, count: int, integer: bool, refit: bool = False) -> Candidate:
        share = float(self._shares[count])
        arithmetic = "8-bit integers" if integer else "float"
        return Candidate(
            f"{share:.0%} in 4 bits" + ", refitted" * refit + ", integer" * integer,
            self._graph(count, integer, refit),
            summary=f"{share:.0%} of its weights have 4 bits and the rest 8, and it computes in {arithmetic}. "
            + self._quantiser.target.statement(),
            scores={"four_bit_share": share},
            exhibits=Exhibits(tables=[self._table(count)]),
            trained=True,
            favoured=integer,
        )

    def _offer(self, count: int, integer: bool, refit: bool = False) -> Generator[Candidate, None, bool]:
        yield (candidate := self._candidate(count, integer, refit))
        return self._context.evaluate(candidate).passes

    def within(self, size: float) -> Iterator[Candidate]:
        """As few layers in four bits as will fit."""

        def fits(count: int) -> bool:
            return self._context.size(self._graph(count, integer)) <= size

        most = len(self._rounder.order)
        for integer in [True, False] if self._integer_plan else [False]:
            count = bisect_left(range(most), True, key=fits)
            for refit in [False, True] if count else [False]:
                yield self._candidate(count, integer, refit)

    def smallest(self) -> Iterator[Candidate]:
        """Bisect on the share in four bits, then see how much further a refit goes."""
        integer = self._context.goal == "latency" and bool(self._integer_plan)
        wanted = np.arange(self._shares[-1], 0, -_RUNG)
        rungs = sorted({0, *np.searchsorted(self._shares, wanted).tolist()})
        low, high = -1, len(rungs)
        while high - low > 1:
            middle = (low + high + 1) // 2
            if (yield from self._offer(rungs[middle], integer)):
                low = middle
            else:
                high = middle
        passed = [(rungs[max(low, 0)], False)]
        for count in rungs[high:][:3] if low >= 0 else ():
            if not (yield from self._offer(count, integer, refit=True)):
                break
            passed.append((count, True))
        # Integer arithmetic costs a little accuracy too, which a few more bytes may pay for.
        for count, refit in reversed(passed) if not integer and self._integer_plan else ():
            if (yield from self._offer(count, True, refit)):
                break


class Int4(Compressor):
    """Weights in 4 or 8 bits, chosen for each layer, with no training."""

    options: TargetOptions
    final = True
    needs_selection = True
    leaves = 0.17
    advice = _ADVICE

    def check(self, model: Subject) -> None:
        super().check(model)
        if not (target := TARGETS[self.options.target]).folds_casts:
            raise Unsupported(f"{target.title} takes only 8-bit weights in convolutions", "Use --method int8.")

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        search = Search(model, context, TARGETS[self.options.target])
        return search.within(context.budget.size) if context.budget.size < np.inf else search.smallest()
