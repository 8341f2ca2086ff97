"""What the built-in compressors share: a graph made ready to work on, and candidates judged on calibration images."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort
import torch
from onnx import ModelProto
from torch import Tensor

from ncmi_audit.contracts import CompressionContext
from ncmi_audit.errors import Unsupported
from ncmi_audit.measures.accumulator import measure
from ncmi_audit.measures.statistics import paired_interval
from ncmi_audit.record import Chart, Exhibits, Series, Table
from ncmi_audit.timing import latencies
from ncmi_audit.training.cmic import divergence
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.runtime import Runner, open_session, session_options

# Noise on a calibrated model's logits costs about KL/2 of top-1. A quarter of the limit is kept in hand.
_KL_PER_DROP = 2 * 0.75
_CLASS_NOISE = 0.4  # how far harmless noise can move the probability of one borderline image
_SAME = 1.1  # sizes or latencies this close count as equal
_CALL_MS = 0.03  # and so do latencies that differ by no more than the cost of a call


def optimised(model: ModelProto, level: ort.GraphOptimizationLevel) -> ModelProto:
    """The graph as ONNX Runtime rewrites it."""
    options = session_options()
    with tempfile.TemporaryDirectory() as folder:
        options.graph_optimization_level, options.optimized_model_filepath = level, str(Path(folder, "model.onnx"))
        open_session(model, options=options)
        return onnx.load(options.optimized_model_filepath)


def _simplified(model: ModelProto) -> ModelProto:
    """With constants and batch norm folded, in standard operators only, and every node under a name of its own."""
    model = surgery.raise_opset(model, 13)  # the first with a scale per channel
    surgery.tidy(model)
    simple = optimised(model, ort.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    if {node.domain for node in simple.graph.node} - {node.domain for node in model.graph.node} - {""}:
        simple = model
    surgery.refill(simple.opset_import, list(model.opset_import))
    surgery.refill(simple.graph.output, list(model.graph.output))
    del simple.graph.value_info[:]
    names = [node.name for node in simple.graph.node]
    for place, node in enumerate(simple.graph.node):
        if not node.name or names.count(node.name) > 1:
            node.name = f"{node.name or node.op_type}#{place}"
    return simple


@dataclass
class Damage:
    """How a graph's outputs differ from those of the graph that came in."""

    kl: float
    changed: float
    error: float
    drop: float
    least_drop: float  # the low end of its interval
    ncmi: float | None
    ncmi_shift: float | None
    class_drop: float  # the most that any class's expected recall falls, less what its few images leave to chance


def _class_drop(before: Tensor, after: Tensor, labels: Tensor) -> float:
    """A mean over all images hides a rare class. Probabilities show its loss on fewer images than recall does."""
    lost = (before.softmax(1) - after.softmax(1)).gather(1, labels[:, None])[:, 0]
    counts = labels.bincount()
    drops = labels.bincount(lost) / counts - _CLASS_NOISE / counts.sqrt()
    return float(drops[counts > 0].max())


@dataclass
class Candidate:
    name: str
    graph: ModelProto
    damage: Damage
    passes: bool
    size: int
    integer_share: float | None = None
    latency: float = 0.0


class Bench:
    def __init__(self, context: CompressionContext) -> None:
        if surgery.is_quantised(context.graph.graph):
            raise Unsupported("it is already quantised", "Give the float original, and put int8 last in --method.")
        if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in context.graph.graph.initializer):
            raise Unsupported(
                "it is already in half precision", "Give the float32 original, and put fp16 last in --method."
            )
        self.context, self.inputs = context, context.inputs
        first = Runner(context.graph, context.options.output_name)
        first.fit_batch(self.inputs[:4])
        self.runner = self.runner_of(_simplified(first.model))
        self.graph = self.runner.model
        if not any(t.data_type == t.FLOAT and len(t.dims) > 1 for t in self.graph.graph.initializer):
            raise Unsupported("it holds no tensors of float32 weights", "Only neural networks can be compressed.")
        self.before = self.logits(self.graph)
        # An earlier method has spent part of the limit already.
        untouched = torch.allclose(self.before.softmax(1), context.reference.softmax(1), atol=0.01)
        self.limit = context.max_drop if untouched else context.max_drop / 2
        self.candidates: list[Candidate] = []

    def runner_of(self, graph: ModelProto) -> Runner:
        runner = Runner(graph, self.context.options.output_name)
        runner.fit_batch(self.inputs[:4])
        return runner

    def logits(self, graph: ModelProto, images: int | None = None) -> Tensor:
        runner, step = self.runner_of(graph), max(1, 2**20 // self.inputs[0].numel())
        return self.context.to_logits(torch.cat([runner(part) for part in self.inputs[:images].split(step)]))

    def damage(self, graph: ModelProto, images: int | None = None) -> Damage:
        before, labels = self.before[:images].clamp(min=-1e4), self.context.labels[:images]
        after = self.logits(graph, images).nan_to_num(0, 1e4, -1e4)
        was, now = before.argmax(1) == labels, after.argmax(1) == labels
        old, new = measure(before, labels), measure(after, labels)
        return Damage(
            kl=max(0.0, float(divergence(before.double().log_softmax(1), after.double().log_softmax(1)))),
            changed=float((before.argmax(1) != after.argmax(1)).double().mean()),
            error=new.error,
            drop=new.error - old.error,
            least_drop=paired_interval(int((was & ~now).sum()), int((now & ~was).sum()), len(labels))[0],
            ncmi=new.ncmi,
            ncmi_shift=None if new.ncmi is None or old.ncmi is None else abs(new.ncmi - old.ncmi),
            class_drop=_class_drop(before, after, labels),
        )

    def tolerates(self, damage: Damage) -> bool:
        """Top-1 on a few hundred images is too coarse for a limit of a point, so it can only veto."""
        vetoed = damage.least_drop > self.limit or damage.class_drop > self.context.max_class_drop
        return damage.kl <= _KL_PER_DROP * self.limit and not vetoed

    def finished(self, graph: ModelProto) -> ModelProto:
        """With the inputs, outputs and metadata that the user's graph had."""
        original, graph = self.context.graph, surgery.copy(graph)
        surgery.tidy(graph)
        surgery.refill(graph.graph.input, surgery.real_inputs(original.graph))
        surgery.refill(graph.graph.output, list(original.graph.output))
        surgery.refill(graph.metadata_props, list(original.metadata_props))
        del graph.graph.value_info[:]
        return graph

    def consider(self, name: str, graph: ModelProto) -> Candidate:
        damage, finished = self.damage(graph), self.finished(graph)
        self.candidates.append(Candidate(name, finished, damage, self.tolerates(damage), finished.ByteSize()))
        return self.candidates[-1]

    def time(self) -> Candidate:
        """Times the candidates, and returns the graph that came in as one more."""
        graph = self.context.graph
        start = Candidate("as given", graph, self.damage(self.graph), True, graph.ByteSize())
        timed = [start, *self.candidates]
        calls = [self.runner_of(candidate.graph).bare_call(self.inputs) for candidate in timed]
        for candidate, latency in zip(timed, latencies(calls), strict=True):
            candidate.latency = latency
        return start

    def choose(self) -> Candidate:
        """Among those that pass: size if it is the goal, then speed, then damage. If none passes, by damage."""
        if not (passing := [candidate for candidate in self.candidates if candidate.passes]):
            return min(self.candidates, key=lambda candidate: candidate.damage.kl)
        if self.context.settings.goal == "size":
            smallest = min(candidate.size for candidate in passing)
            passing = [candidate for candidate in passing if candidate.size <= _SAME * smallest]
        fastest = min(candidate.latency for candidate in passing)
        quick = [candidate for candidate in passing if candidate.latency <= _SAME * fastest + _CALL_MS]
        # Integer arithmetic may pay on other hardware, so it wins a tie where it risks next to nothing.
        integer = [c for c in quick if (c.integer_share or 0) >= 0.9 and c.damage.changed <= self.limit / 2]
        return min(integer or quick, key=lambda candidate: candidate.damage.kl)

    def exhibits(self, start: Candidate, chosen: Candidate, judged: bool = True) -> Exhibits:
        def status(candidate: Candidate) -> str:
            return (
                "chosen"
                if candidate is chosen
                else ""
                if candidate is start
                else "passes"
                if candidate.passes
                else "too lossy"
            )

        rule = f" A candidate passes if its KL from the given model is at most {_KL_PER_DROP * self.limit:.3g}"
        rule += ", and it loses no class."
        everyone = [start, *self.candidates]
        table = Table(
            title="Candidates",
            note=f"On {len(self.inputs):,} calibration images, none of them in the sign-off split; latency is for one "
            f"image on the CPU.{rule if judged else ''}",
            columns={
                "Candidate": "text",
                "Status": "text",
                "Size": "size",
                "Latency, ms": "number",
                "Integer MACs": "percent",
                "Error": "percent",
                "NCMI": "number",
                "KL": "number",
                "Predictions changed": "percent",
            },
            rows=[
                [
                    c.name,
                    status(c),
                    c.size,
                    c.latency,
                    c.integer_share,
                    c.damage.error,
                    c.damage.ncmi,
                    c.damage.kl,
                    c.damage.changed,
                ]
                for c in everyone
            ],
        )
        groups = {name: [c for c in self.candidates if status(c) == name] for name in ("passes", "too lossy", "chosen")}
        series = [
            Series(
                name=name,
                x=[max(c.damage.kl, 1e-8) for c in own],
                y=[c.latency for c in own],
                labels=[c.name for c in own],
                line=False,
            )
            for name, own in groups.items()
            if own
        ]
        damages = [x for each in series for x in each.x if x]
        series.append(Series(name="as given", x=[min(damages), max(damages)], y=[start.latency] * 2, guide=True))
        chart = Chart(
            title="Damage and latency",
            x_label="KL from the given model",
            y_label="latency, ms",
            log_x=True,
            series=series,
        )
        return Exhibits(charts=[chart] if len(everyone) > 3 else [], tables=[table])
