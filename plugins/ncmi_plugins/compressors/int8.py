"""8-bit quantisation that protects the fewest layers needed."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import ModelProto

from ncmi_audit.contracts import Compressed, CompressionContext
from ncmi_audit.errors import Diverged, Unsupported
from ncmi_audit.progress import track
from ncmi_audit.record import Chart, CompressionRecord, Exhibits, Finding, Series, Table
from ncmi_plugins.compressors import qdq
from ncmi_plugins.compressors.aware import train_aware
from ncmi_plugins.compressors.bench import Bench, Candidate, Damage
from ncmi_plugins.compressors.calibration import calibrate
from ncmi_plugins.compressors.qdq import Mode, Plan
from ncmi_plugins.onnx_graph import surgery

_RANKING_MACS, _FEWEST_RANKING_IMAGES = 1e10, 32
_SPARE = 0.015  # the smallest layers, up to this share of the weights, cost almost nothing to leave in float
_ADVICE = {
    "max_drop": "Give more or better calibration images (--train, --calibration-samples), use --method fp16, or allow "
    "a larger --max-drop.",
    "max_class_drop": "Give training images of that class with --train, or use --method fp16.",
    "max_size_mb": "Eight bits save three quarters at most. Prune first: --method prune,int8.",
    "max_latency_ms": "Try --goal latency, or prune first: --method prune,int8.",
}
RANKINGS: dict[str, Callable[[Damage], float]] = {
    "kl": lambda damage: damage.kl,
    "ncmi": lambda damage: damage.ncmi_shift or 0.0,
    "top1": lambda damage: damage.drop,
}


class Search:
    def __init__(self, context: CompressionContext) -> None:
        self.context, self.bench = context, Bench(context)
        self.layers = qdq.find_layers(self.bench.runner, context.inputs)
        if not self.layers:
            raise Unsupported("it has no convolution or matrix product with float32 weights")
        self.all_integer: Plan = dict.fromkeys(self.layers, "integer")
        graph, live = self.bench.graph, surgery.data_dependent(self.bench.graph.graph)
        tensors = [
            name for node in qdq.integer_nodes(graph, self.all_integer) for name in (*node.input, node.output[0])
        ]
        self.statistics = calibrate(self.bench.runner, [name for name in tensors if name in live], context.inputs)
        self.plans: dict[str, Plan] = {}  # by candidate
        self.findings: list[Finding] = []
        self.weights = sum(layer.weights for layer in self.layers.values())
        self.macs = sum(layer.macs for layer in self.layers.values())

    def graph_for(self, plan: Plan) -> ModelProto:
        return qdq.build(self.bench.graph, self.layers, plan, self.statistics)

    def consider(self, name: str, plan: Plan) -> Candidate:
        if known := next((c for c in self.bench.candidates if self.plans[c.name] == plan), None):
            return known
        self.plans[name] = plan
        return self.bench.consider(name, self.graph_for(plan))

    def sensitivities(self, mode: Mode) -> dict[str, Damage]:
        """What each layer does when it alone is in that mode. A ranking needs fewer images than a verdict."""
        images = max(_FEWEST_RANKING_IMAGES, int(_RANKING_MACS / self.macs))
        untouched: Plan = dict.fromkeys(self.layers, "float")
        return {
            name: self.bench.damage(self.graph_for({**untouched, name: mode}), images)
            for name in track(self.layers, "Measuring each layer's sensitivity")
        }

    def _leading(self, order: list[str], share: float) -> list[str]:
        """The first layers that together hold at most this share of the weights."""
        return order[: int((np.cumsum([self.layers[name].weights for name in order]) <= share * self.weights).sum())]

    def storage_plan(self) -> Plan:
        """Float arithmetic throughout, with as many weights in 8 bits as the limit allows."""
        spared = self._leading(sorted(self.layers, key=lambda name: self.layers[name].weights), _SPARE)
        plan: Plan = {name: "float" if name in spared else "stored" for name in self.layers}
        if self.consider("8-bit weights only", plan).passes:
            return plan
        harm = self.sensitivities("stored")
        order = sorted(self.layers.keys() - spared, key=lambda name: (-harm[name].kl / self.layers[name].weights, name))
        plans: list[Plan] = [
            {**plan, **dict.fromkeys(order[:count], "float")} for count in range(len(self._leading(order, 0.5)) + 1)
        ]
        count = bisect_left(
            range(len(plans) - 1), True, key=lambda n: self.bench.tolerates(self.bench.damage(self.graph_for(plans[n])))
        )
        self.consider(f"8-bit weights but for {count + len(spared)} layers", plans[count])
        return plans[count]

    def protect(self, harm: dict[str, Damage], fallback: Plan) -> None:
        """Bisect on how many of the most sensitive layers leave integer arithmetic."""
        rank = RANKINGS[self.context.settings.rank_by]
        order = sorted(self.layers, key=lambda name: (-rank(harm[name]), -harm[name].kl))

        def passes(count: int) -> bool:
            plan = self.all_integer | {name: fallback[name] for name in order[:count]}
            return self.consider(f"{count} of {len(order)} protected", plan).passes

        bisect_left(range(len(order)), True, lo=1, key=passes)

    def half_integer(self, harm: dict[str, Damage], fallback: Plan) -> None:
        """For hardware that pays only for integer work: half of the MACs, where they do the least harm."""
        order = sorted(self.layers, key=lambda name: harm[name].kl / self.layers[name].macs)
        count = int(np.searchsorted(np.cumsum([self.layers[name].macs for name in order]), self.macs / 2)) + 1
        self.consider("half the MACs in integers", fallback | dict.fromkeys(order[:count], "integer"))

    def _planned_share(self, candidate: Candidate) -> float:
        return (
            sum(self.layers[name].macs for name, mode in self.plans[candidate.name].items() if mode == "integer")
            / self.macs
        )

    def train(self) -> None:
        """Where calibration leaves most of the arithmetic in float, retrain the boldest plan that is within reach."""
        bench, recover = self.bench, self.context.recover
        if recover is None or any(c.passes and self._planned_share(c) >= 0.9 for c in bench.candidates):
            return
        near = [c for c in bench.candidates if not c.passes and c.damage.kl <= max(0.2, 10 * bench.limit)]
        if not near:
            return
        start = max(near, key=self._planned_share)
        name, plan = f"{start.name}, retrained", self.plans[start.name]
        try:
            trained = train_aware(bench, self.layers, plan, self.statistics.ranges, recover)
        except (Unsupported, Diverged) as reason:
            self.findings.append(
                Finding(level="note", title="The model could not be retrained", detail=reason.cause.rstrip(".") + ".")
            )
            return
        self.plans[name] = plan
        # Training has seen the rounded weights, so the biases need no correction.
        bench.consider(name, qdq.build(trained, self.layers, plan, replace(self.statistics, means={})))


def _sensitivity_exhibits(search: Search, harm: dict[str, Damage], plan: Plan) -> Exhibits:
    words = {"integer": "integer", "stored": "float, 8-bit weights", "float": "float"}
    table = Table(
        title="Layer sensitivities",
        note="What happens when that layer alone runs in integers, the most harmful first.",
        columns={
            "Layer": "text",
            "Runs in": "text",
            "Weights": "count",
            "Of the MACs": "percent",
            "KL": "number",
            "Shift in NCMI": "number",
            "Top-1 lost": "points",
        },
        rows=[
            [
                name,
                words[plan[name]],
                search.layers[name].weights,
                search.layers[name].macs / search.macs,
                damage.kl,
                damage.ncmi_shift,
                damage.drop,
            ]
            for name, damage in sorted(harm.items(), key=lambda pair: -pair[1].kl)
        ],
    )
    series = Series(
        x=list(range(1, len(harm) + 1)),
        y=[max(damage.kl, 1e-8) for damage in harm.values()],
        labels=list(harm),
        line=False,
    )
    chart = Chart(
        title="Sensitivity by depth",
        x_label="layer",
        y_label="KL with that layer in integers",
        x_format="count",
        log_y=True,
        series=[series],
    )
    return Exhibits(charts=[chart], tables=[table])


class Int8:
    """Standard QDQ ONNX, with sensitive layers protected."""

    final = True

    def compress(self, context: CompressionContext) -> Compressed:
        search = Search(context)
        bench, harm = search.bench, search.sensitivities("integer")
        whole, fallback = search.consider("all integer", search.all_integer), search.storage_plan()
        if whole.passes and len(search.layers) > 1:
            # With only three channels to work on, the first layer is often both quicker and truer in float.
            first = next(iter(search.layers))
            search.consider("first layer protected", {**search.all_integer, first: fallback[first]})
        elif not whole.passes:
            search.protect(harm, fallback)
            search.half_integer(harm, fallback)
            search.train()
        for candidate in bench.candidates:
            candidate.integer_share = qdq.integer_share(bench.runner_of(candidate.graph), context.inputs)
        start, chosen = bench.time(), bench.choose()
        plan, tried = search.plans[chosen.name], bench.exhibits(start, chosen)
        layers, protected = _sensitivity_exhibits(search, harm, plan), sum(mode != "integer" for mode in plan.values())
        summary = (
            f"Integer kernels run {chosen.integer_share:.0%} of its MACs; {protected} of {len(plan)} "
            "layers compute in float."
        )
        if not chosen.passes:
            summary += " No candidate stayed within the limit on the calibration images, so this is the closest."
        record = CompressionRecord(
            method="int8",
            summary=summary,
            scores={"integer_mac_share": chosen.integer_share, "protected_layers": protected, "kl": chosen.damage.kl},
            charts=tried.charts + layers.charts,
            tables=tried.tables + layers.tables,
        )
        return Compressed(chosen.graph, record, search.findings, _ADVICE)
