"""8-bit quantisation that protects the fewest layers needed."""

from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
from onnx import ModelProto

from ncmi_audit.contracts import Candidate, Degradation, Diverged, StageContext, Subject, Unsupported
from ncmi_audit.record import Chart, Exhibits, Finding, Format, Series, Table
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.stages import qdq
from ncmi_plugins.stages.aware import train_aware
from ncmi_plugins.stages.calibration import calibrate
from ncmi_plugins.stages.float_graph import Compressor, FloatGraph
from ncmi_plugins.stages.layer_harm import layer_harms
from ncmi_plugins.stages.learn import GENTLE
from ncmi_plugins.stages.options import Int8Options
from ncmi_plugins.stages.qdq import Mode, Plan
from ncmi_plugins.stages.rounding import fitting_inputs, round_each
from ncmi_plugins.stages.targets import TARGETS, Target

_SPARE = 0.015  # the smallest layers, up to this share of the weights, cost almost nothing to leave in float
_ADVICE = {
    "max_drop": "Give more or better calibration images (--train, --calibration-samples), use --method fp16, or allow "
    "a larger --max-drop.",
    "max_class_drop": "Give training images of that class with --train, or use --method fp16.",
    "max_size_mb": "Eight bits save three quarters at most. Leave --method out, and the planner will go further.",
    "max_latency_ms": "Leave --method out, and the planner will prune or distil it first.",
}
_MOSTLY = 0.9  # of the MACs
_CLEARLY_QUICKER, _AS_SMALL = 0.7, 1.1  # of the latency, and of the size
_NEAR_MISS = 2  # times the limit: compensated rounding takes off half of the harm at best
_HARM_COLUMNS: dict[str, tuple[str, Format]] = {
    "kl": ("KL", "number"),
    "ncmi": ("Shift in NCMI", "number"),
    "top1": ("Top-1 lost", "points"),
}


def _sensitivity_exhibits(layers: dict[str, qdq.Layer], harm: dict[str, float], plan: Plan, rank_by: str) -> Exhibits:
    macs = sum(layer.macs for layer in layers.values())
    words = {"integer": "integer", "stored": "float, 8-bit weights", "float": "float"}
    measure, kind = _HARM_COLUMNS[rank_by]
    table = Table(
        title="Layer sensitivities",
        note="An estimate of what happens when that layer alone runs in integers, the most harmful first.",
        columns={"Layer": "text", "Runs in": "text", "Weights": "count", "Of the MACs": "percent", measure: kind},
        rows=[
            [name, words[plan[name]], layers[name].weights, layers[name].macs / macs, harm[name]]
            for name in sorted(harm, key=lambda name: -harm[name])
        ],
    )
    series = Series(
        x=list(range(1, len(harm) + 1)), y=[max(value, 1e-8) for value in harm.values()], labels=list(harm), line=False
    )
    chart = Chart(
        title="Sensitivity by depth",
        x_label="layer",
        y_label=f"{measure} with that layer in integers",
        x_format="count",
        log_y=True,
        series=[series],
    )
    return Exhibits(charts=[chart], tables=[table])


def calibrated(source: FloatGraph, target: Target, images: int | None = None) -> qdq.Quantiser:
    layers = qdq.find_layers(source.runner, source.inputs)
    if not layers:
        raise Unsupported("it has no convolution or matrix product with float32 weights")
    live = surgery.data_dependent(source.graph.graph)
    nodes = qdq.integer_nodes(source.graph, dict.fromkeys(layers, "integer"), target)
    tensors = [name for node in nodes for name in (*node.input, node.output[0]) if name in live]
    return qdq.Quantiser(source.graph, layers, calibrate(source.runner, tensors, source.inputs[:images]), target)


def usual_plan(layers: dict[str, qdq.Layer]) -> Plan:
    """With only three channels to work on, the first layer is often both quicker and truer in float."""
    return {name: "integer" if place else "stored" for place, name in enumerate(layers)}


def whole_plan(layers: dict[str, qdq.Layer]) -> Plan:
    """It may be the quicker: after a float layer, ONNX Runtime runs an integer MaxPool very slowly."""
    return dict.fromkeys(layers, "integer")


class Search:
    """Its generators yield each new candidate as it is made."""

    def __init__(self, model: Subject, context: StageContext, options: Int8Options) -> None:
        self.context = context
        self.options = options
        self.source = FloatGraph(model, context)
        self.quantiser = calibrated(self.source, TARGETS[options.target])
        self.layers = self.quantiser.layers
        self.all_integer = whole_plan(self.layers)
        self.plans: dict[Candidate, Plan] = {}
        self.weights = sum(layer.weights for layer in self.layers.values())
        self.macs = sum(layer.macs for layer in self.layers.values())

    def graph_for(self, plan: Plan) -> ModelProto:
        return self.quantiser.build(plan)

    def sensitivities(self, mode: Mode) -> dict[str, float]:
        return layer_harms(self.source, self.quantiser, self.context, mode, self.options.rank_by)

    @cached_property
    def harm(self) -> dict[str, float]:
        return self.sensitivities("integer")

    def _planned_share(self, plan: Plan) -> float:
        return sum(self.layers[name].macs for name, mode in plan.items() if mode == "integer") / self.macs

    def share(self, candidate: Candidate) -> float:
        return self._planned_share(self.plans[candidate])

    def _candidate(self, name: str, plan: Plan, graph: ModelProto, trained: bool = False) -> Candidate:
        target = self.quantiser.target
        share = self._planned_share(plan)
        if target.timed_here and share:
            share = qdq.integer_share(self.source.runner_of(graph), self.source.inputs)
        protected = sum(mode != "integer" for mode in plan.values())
        candidate = Candidate(
            name,
            self.source.finished(graph),
            summary=f"Integer kernels run {share:.0%} of its MACs; {protected} of {len(plan)} layers compute in float. "
            + target.statement(),
            scores={"integer_mac_share": share, "protected_layers": protected},
            exhibits=_sensitivity_exhibits(self.layers, self.harm, plan, self.options.rank_by),
            shares={"Integer MACs": share},
            trained=trained,
            favoured=share >= _MOSTLY,  # integer arithmetic may pay on other hardware
        )
        candidate.scores["kl"] = self.context.evaluate(candidate).kl
        self.plans[candidate] = plan
        return candidate

    def offer(self, name: str, plan: Plan) -> Generator[Candidate, None, bool]:
        """Returns whether the plan passes."""
        candidate = next((known for known, its_plan in self.plans.items() if its_plan == plan), None)
        if candidate is None:
            yield (candidate := self._candidate(name, plan, self.graph_for(plan)))
        return self.context.evaluate(candidate).passes

    def _leading(self, order: list[str], share: float) -> list[str]:
        """The first layers that together hold at most this share of the weights."""
        return order[: int((np.cumsum([self.layers[name].weights for name in order]) <= share * self.weights).sum())]

    def _stored_plan(self) -> Plan:
        spared = self._leading(sorted(self.layers, key=lambda name: self.layers[name].weights), _SPARE)
        return {name: "float" if name in spared else "stored" for name in self.layers}

    def weights_only(self) -> Generator[Candidate, None, Plan]:
        """Float arithmetic throughout, with as many weights in 8 bits as the limit allows. Returns that plan."""
        plan = self._stored_plan()
        spared = [name for name, mode in plan.items() if mode == "float"]
        if (yield from self.offer("8-bit weights only", plan)):
            return plan
        harm = self.sensitivities("stored")
        order = sorted(self.layers.keys() - spared, key=lambda name: (-harm[name] / self.layers[name].weights, name))
        most = len(self._leading(order, 0.5))
        plans: list[Plan] = [{**plan, **dict.fromkeys(order[:count], "float")} for count in range(most + 1)]
        count = bisect_left(range(most), True, key=lambda n: self.context.evaluate(self.graph_for(plans[n])).passes)
        yield from self.offer(f"8-bit weights but for {count + len(spared)} layers", plans[count])
        return plans[count]

    def protect(self, fallback: Plan) -> Iterator[Candidate]:
        """Bisect on how many of the most sensitive layers leave integer arithmetic."""
        order = sorted(self.layers, key=lambda name: -self.harm[name])
        low, high = 1, len(order)
        while low < high:
            count = (low + high) // 2
            plan = self.all_integer | {name: fallback[name] for name in order[:count]}
            if (yield from self.offer(f"{count} of {len(order)} protected", plan)):
                high = count
            else:
                low = count + 1

    def half_integer(self, fallback: Plan) -> Iterator[Candidate]:
        """For hardware that pays only for integer work: half of the MACs, where they do the least harm."""
        order = sorted(self.layers, key=lambda name: self.harm[name] / self.layers[name].macs)
        count = int(np.searchsorted(np.cumsum([self.layers[name].macs for name in order]), self.macs / 2)) + 1
        yield from self.offer("half the MACs in integers", fallback | dict.fromkeys(order[:count], "integer"))

    def compensating(self) -> qdq.Quantiser:
        """A quantiser whose weights have been rounded as `int4` rounds them."""
        levels = self.quantiser.target.integer_levels
        module = self.source.in_torch()
        inputs = fitting_inputs(self.context.given, self.context, self.macs)
        by_output = round_each(module, self.source.in_torch(), inputs, (-levels, levels))
        steps = {name: by_output[output] for output, name in self.quantiser.layer_of.items() if output in by_output}
        return replace(self.quantiser, graph=module.written_into(self.source.graph), steps=steps)

    def compensate(self, missed: Degradation) -> Iterator[Candidate]:
        """Only for a near miss, since it takes about as long as the rest of the search.

        It needs no selection images: nearly all of the harm that remains is the activations', which are not fitted.
        """
        if missed.likely_drop + missed.margin <= _NEAR_MISS * self.context.limit:
            with suppress(Unsupported):
                graph = self.compensating().build(self.all_integer)
                yield self._candidate("all integer, compensated rounding", self.all_integer, graph)

    def _outruns_float(self, candidate: Candidate) -> bool:
        """So clearly that float arithmetic could be chosen only for its accuracy, as it may be under a budget."""
        context = self.context
        if context.budget or not self.quantiser.target.timed_here:
            return False
        own = candidate.model
        assert isinstance(own, ModelProto)
        rival = self.source.finished(self.graph_for(self._stored_plan()))
        as_small = context.size(own) < _AS_SMALL * context.size(rival)
        return as_small and context.latency(own) < _CLEARLY_QUICKER * context.latency(rival)

    def candidates(self) -> Iterator[Candidate]:
        """All that need no training."""
        if not (yield from self.offer("all integer", self.all_integer)):
            fallback = yield from self.weights_only()
            yield from self.compensate(self.context.evaluate(next(iter(self.plans))))
            yield from self.protect(fallback)
            yield from self.half_integer(fallback)
            return
        if not self._outruns_float(next(iter(self.plans))):
            yield from self.weights_only()
        if len(self.layers) > 1:
            yield from self.offer("first layer protected", usual_plan(self.layers))

    def retrain(self) -> Iterator[Candidate]:
        """If most arithmetic is still in float, retrain the failing candidate with the most integer layers."""
        context = self.context
        results = {candidate: context.evaluate(candidate) for candidate in self.plans}
        if any(result.passes and self.share(each) >= _MOSTLY for each, result in results.items()):
            return
        reach = max(0.2, 10 * context.limit)
        near = [each for each, result in results.items() if not result.passes and result.kl <= reach]
        if not near:
            return
        start = max(near, key=self.share)
        plan = self.plans[start]
        config = replace(GENTLE, teacher_temperature=4)
        fit = partial(context.fit, "quantisation-aware training", config=config, options=self.options)
        try:
            trained = train_aware(self.source, self.quantiser, plan, fit)
        except (Unsupported, Diverged) as reason:
            detail = reason.cause.rstrip(".") + "."
            context.report(Finding(level="note", title="The model could not be retrained", detail=detail))
            return
        # Training has seen the rounded weights, so the biases need no correction.
        statistics = replace(self.quantiser.statistics, means={})
        graph = replace(self.quantiser, graph=trained, statistics=statistics).build(plan)
        yield self._candidate(f"{start.name}, retrained", plan, graph, trained=True)


class Int8(Compressor):
    """Standard QDQ ONNX, with sensitive layers protected."""

    options: Int8Options
    final = True
    leaves = 0.28
    advice = _ADVICE

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        search = Search(model, context, self.options)
        retrains = context.can_train and self.options.recover == "auto"
        candidates = chain(search.candidates(), search.retrain() if retrains else ())
        if search.quantiser.target.timed_here:
            yield from candidates
            return
        # Timing here says nothing of another runtime, where integer arithmetic is what pays.
        found = list(candidates)
        passing = [candidate for candidate in found if context.evaluate(candidate).passes]
        yield from [max(passing, key=search.share)] if passing else found
