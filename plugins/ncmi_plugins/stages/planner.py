"""The search for a chain of stages that meets a limit on size or latency, the cheapest first."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from onnx import ModelProto

from ncmi_audit.contracts import AuditError, Budget, Candidate, Degradation, Stage, StageContext, Subject
from ncmi_audit.record import Exhibits, Finding
from ncmi_audit.toolkit import say
from ncmi_plugins.stages.distil import picked_student
from ncmi_plugins.stages.float_graph import Compressor, FloatGraph
from ncmi_plugins.stages.fp16 import Fp16
from ncmi_plugins.stages.int4 import Int4
from ncmi_plugins.stages.int8 import Int8, calibrated, usual_plan, whole_plan
from ncmi_plugins.stages.options import PlanOptions
from ncmi_plugins.stages.prune import pruned
from ncmi_plugins.stages.qdq import Layer, Plan
from ncmi_plugins.stages.students import student_of
from ncmi_plugins.stages.targets import TARGETS
from ncmi_plugins.stages.thinning import Aim, Pruner
from ncmi_plugins.stages.trainee import Trainee

_FIRST_ROUND = 0.1  # of the time that is left
_FIRST_EPOCHS, _GROWTH, _ROUNDS = 8, 3, 4
_SHORTEST_ROUND = 1.0  # seconds
_HOPELESS = 0.25  # a drop in top-1 after the first round
_FOR_TRAINING = 0.75  # of the limit on the drop; quantising needs the rest
_HELP = {
    "images": "With training images (--train, --unlabelled) and --recover auto, it could prune and distil.",
    "time": "It was still gaining when time ran out: try more --minutes, or a GPU.",
    "hopeless": "Training had stopped gaining: try another --student, or more images (--unlabelled).",
}


def hopeless(history: list[Degradation], limit: float) -> bool:
    """Of a network's rounds so far: twice the last round's gain would still leave it surely over the limit."""
    last = history[-1]
    if len(history) == 1:
        return last.likely_drop > limit + _HOPELESS
    return last.likely_drop - last.margin - 2 * max(0, history[-2].likely_drop - last.likely_drop) > limit


def best_round(history: list[Degradation]) -> int:
    """The latest that is not surely worse than another: a few hundred images rank them less well than their length."""
    least = min(each.likely_drop for each in history)
    return max(place for place, each in enumerate(history) if each.likely_drop - each.margin <= least)


def bearable_plans(accurate: list[Candidate]) -> list[Callable[[dict[str, Layer]], Plan]]:
    """The integer plans that a pruned network can count on, by the whole one's candidates that passed."""
    integer = [each.scores for each in accurate if (each.scores.get("integer_mac_share") or 0) > 0.5]
    if not integer:
        return []
    return [usual_plan] if all(scores["protected_layers"] for scores in integer) else [usual_plan, whole_plan]


def _graph(candidate: Candidate) -> ModelProto:
    assert isinstance(candidate.model, ModelProto)
    return candidate.model


class Planner:
    """Each candidate is judged against the model that the planner was given, on the selection images."""

    def __init__(self, context: StageContext, options: PlanOptions) -> None:
        self._context = context
        self._options = options
        self._deadline = time.monotonic() + 60 * options.minutes
        self._target = TARGETS[options.target]
        self._whole = context.given.model.to_onnx(context.given.example)
        self.found: list[Candidate] = []
        self._quantising = 0.0  # seconds that the whole model took
        self._bearable_plans = bearable_plans([])
        self.obstacle = "hopeless"

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _fits(self, candidate: Candidate, budget: Budget) -> bool:
        graph = _graph(candidate)
        return self._context.size(graph) <= budget.size and (
            budget.latency == math.inf or self._context.latency(graph) <= budget.latency
        )

    def _passing(self, budget: Budget) -> list[Candidate]:
        return [each for each in self.found if self._context.evaluate(each).passes and self._fits(each, budget)]

    def _met(self, budget: Budget) -> bool:
        return bool(budget and self._passing(budget))

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        """One way that fails leaves the others open."""
        try:
            yield
        except AuditError as error:
            detail = error.cause[0].upper() + error.cause[1:].rstrip(".") + "."
            self._context.report(Finding(level="note", title=f"The planner could not {what}", detail=detail))

    def _offer(self, candidate: Candidate) -> Candidate:
        candidate.trained = True
        self.found.append(candidate)
        return candidate

    def _run(self, name: str, stage: Stage, parent: Candidate | None, budget: Budget) -> None:
        """A stage's candidates, for the whole model or a trained one, while time lasts."""
        context = self._context.inner(_graph(parent) if parent else self._whole, budget, self._context.limit)
        if budget.latency < math.inf:
            context.goal = "latency"
        with self._optional(f"use {name}"):
            stage.check(context.given)
            for made in stage.apply(context.given, context):
                candidate = replace(made, name=f"{name}: {made.name}", shares={})
                if parent:
                    candidate.name = f"{parent.name}, {candidate.name}"
                    candidate.summary = f"{parent.summary} {made.summary}"
                    candidate.scores = parent.scores | made.scores
                    tables = parent.exhibits.tables + made.exhibits.tables
                    candidate.exhibits = Exhibits(charts=made.exhibits.charts, tables=tables)
                self._offer(candidate)
                if self._left() < 0:
                    return

    def _quantise(self, parent: Candidate | None, budget: Budget) -> None:
        """The whole model always gets 8 bits, so that there is something that keeps its accuracy."""
        options = self._options.model_copy(update={"recover": "never"})
        size = self._context.size(_graph(parent) if parent else self._whole)
        if parent is None or size / 4 <= budget.size:
            self._run("int8", Int8(options), parent, budget)
        if budget and size / 2 <= budget.size < math.inf and not self._met(budget):
            self._run("fp16", Fp16(options), parent, budget)
        if not budget or (size / 8 <= budget.size < size / 3 and not self._met(budget)):
            self._four_bits(parent, budget)

    def _four_bits(self, parent: Candidate | None, budget: Budget) -> None:
        if self._target.folds_casts and (parent or self._left() > 0):
            self._run("int4", Int4(self._options), parent, budget)

    def _float_budget(self, budget: Budget) -> Budget:
        """What a float network may cost, if quantising is to bring it within the budget."""
        return Budget(budget.size / (Int4.leaves if self._target.folds_casts else Int8.leaves), budget.latency)

    def _latency_when_quantised(self, graph: ModelProto) -> float:
        context = self._context
        if not self._bearable_plans:
            return context.latency(graph)
        inner = context.inner(graph, Budget(), context.limit)
        quantiser = calibrated(FloatGraph(inner.given, inner), self._target, images=8)
        quantised = [quantiser.build(plan(quantiser.layers)) for plan in self._bearable_plans]
        return min(map(context.latency, [graph, *quantised]))

    def _pruned(self, start: ModelProto, budget: Budget) -> Trainee:
        inner = self._context.inner(start, budget, self._context.limit)
        source = FloatGraph(inner.given, inner)

        def aims(pruner: Pruner) -> list[Aim]:
            def size() -> float:
                """Quantising shrinks only the weights."""
                weights = 4 * pruner.total("size")
                return weights + 2 * (inner.size(pruner.graph()) - weights) / (budget.size / allowed.size)

            allowed = self._float_budget(budget)
            latency = Aim("latency", 0.95 * allowed.latency, lambda: self._latency_when_quantised(pruner.graph()))
            return [Aim("size", allowed.size, size), latency]

        trainee = pruned(source, inner, self._options.importance, aims)
        trainee.name = f"pruned to {inner.size(trainee.graph()) / inner.size(self._whole):.0%}"
        return trainee

    def _trainees(self, start: ModelProto, budget: Budget) -> list[Trainee]:
        context = self._context
        makers: dict[str, Callable[[], Trainee]] = {
            "prune": partial(self._pruned, start, budget),
            # Mobile networks bear four bits badly.
            "distil": partial(picked_student, context.given, context, replace(budget, size=budget.size / Int8.leaves)),
        }
        if self._options.student:
            makers["distil"] = partial(student_of, context.given, context, self._options.student)
        trainees = []
        for what, make in makers.items():
            with self._optional(what):
                trainees += [make()] if self._left() > 0 else []
        return trainees

    def _round(self, trainee: Trainee, number: int, seconds: float) -> Candidate | None:
        """None if training breaks down."""
        name = f"{trainee.name}, round {number}"
        say(f"Training {name}, for up to {seconds / 60:.1f} minutes.")
        epochs = _FIRST_EPOCHS * _GROWTH ** (number - 1)
        with self._optional(f"train {trainee.name}"):
            trainee.train(name, self._context, self._options, seconds=seconds, steps=None, epochs=epochs)
            return self._offer(trainee.candidate(name, trained=True))
        return None

    def _likely_drop(self, candidate: Candidate) -> float:
        return self._context.evaluate(candidate).likely_drop

    def _rounds(self, trainees: list[Trainee], end: float) -> Iterator[Candidate]:
        """Each gets a short round, and the best goes on in longer ones. Yields that one's rounds."""
        seconds = _FIRST_ROUND * (end - time.monotonic())
        self.obstacle = "time" if seconds < _SHORTEST_ROUND else "hopeless"
        if seconds < _SHORTEST_ROUND:
            return
        firsts = {first: trainee for trainee in trainees if (first := self._round(trainee, 1, seconds))}
        latest = min(firsts, key=self._likely_drop, default=None)
        trainee = firsts[latest] if latest else None
        history = []
        while latest and trainee:
            yield latest
            history.append(self._context.evaluate(latest))
            if hopeless(history, self._context.limit) or len(history) == _ROUNDS:
                return
            if (left := end - time.monotonic()) < seconds:
                self.obstacle = "time"
                return
            seconds = left if left < 2 * _GROWTH * seconds else _GROWTH * seconds
            latest = self._round(trainee, len(history) + 1, seconds)

    def _train(self, start: ModelProto, budget: Budget, share: float) -> ModelProto:
        """Train for `share` of the time that is left, or until the budget is met. Returns the best float graph."""
        trainees = self._trainees(start, budget)
        quantised = {}
        for latest in self._rounds(trainees, time.monotonic() + share * self._left() - self._quantising):
            degradation = self._context.evaluate(latest)
            quantised[latest] = degradation.likely_drop + degradation.margin <= _FOR_TRAINING * self._context.limit
            if quantised[latest]:
                self._quantise(latest, budget)
                if self._met(budget):
                    return _graph(latest)
        if not quantised:
            return start
        best = list(quantised)[best_round(list(map(self._context.evaluate, quantised)))]
        if not quantised[best]:
            self._quantise(best, budget)
        return _graph(best)

    def _shrink(self) -> None:
        """Halve the smallest size that passes, for as long as that passes too. After a miss, try half the step."""
        start = self._whole
        for step in (0.5, 0.7):
            while self._left() > 0 and (passing := self._passing(Budget())):
                budget = Budget(step * min(self._context.size(_graph(each)) for each in passing))
                trained = self._train(start, budget, share=0.6)
                if not self._met(budget):
                    break
                start = trained

    def search(self) -> None:
        context = self._context
        budget = context.budget
        began = time.monotonic()
        self._quantise(None, budget)
        self._quantising = time.monotonic() - began
        self._bearable_plans = bearable_plans(self._passing(Budget()))
        unchanged = Candidate("unchanged", self._whole, "Nothing smaller kept its accuracy.")
        if not self._met(budget) and (not self.found or (budget and self._fits(unchanged, budget))):
            self._offer(unchanged)
        if self._met(budget):
            return
        if not context.can_train or self._options.recover == "never":
            self.obstacle = "images"
        elif budget:
            self._train(self._whole, budget, share=1)
        else:
            self._shrink()
        if budget.size < context.size(self._whole) / 8 and not self._met(budget):
            self._four_bits(None, Budget())  # it cannot fit, but may be the nearest that keeps its accuracy


class Auto(Compressor):
    """Plans a chain: the most accurate within a limit on size or latency, else the smallest within --max-drop."""

    options: PlanOptions
    final = True
    plans = True
    needs_selection = True
    label = "compressed"

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        planner = Planner(context, self.options)
        try:
            planner.search()
        except Exception:
            yield from planner.found  # they stand if one passes
            raise
        self.advice = {"nothing_fits": _HELP[planner.obstacle]}
        yield from planner.found
