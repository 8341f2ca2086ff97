"""Choosing the candidate of a stage that the job goes on with, and writing the stage's part of the record."""

import math
from collections.abc import Callable

from ncmi_audit.analysis import candidates as judging
from ncmi_audit.analysis.candidate_exhibits import Choice, exhibits
from ncmi_audit.analysis.candidates import Evaluated
from ncmi_audit.contracts import Candidate, Stage
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.stage_context import Context
from ncmi_audit.jobs.steps import Step
from ncmi_audit.record import Exhibits, Finding, StageRecord
from ncmi_audit.report.formats import show

_GATES = ("max_drop", "max_class_drop", "min_accuracy", "max_size_mb", "max_latency_ms", "not_collapsed")


def _best(rows: list[Evaluated], stage: Stage, context: Context) -> Evaluated:
    """A candidate that meets the budget is never passed over for one that does not."""
    if not stage.compresses:
        return min(rows, key=lambda row: (row.degradation.error, row.degradation.cross_entropy))
    if not (fitting := judging.fitting(rows, context.budget)):
        return judging.nearest([row for row in rows if row.degradation.passes] or rows, context.budget)
    if stage.plans and context.budget:
        return judging.most_accurate(fitting, context.limit)
    return judging.cheapest(fitting, context.goal, context.limit)


def _compared(job: Job, stage: Stage, context: Context, candidates: list[Candidate]) -> Choice:
    """All are judged on the same images."""
    on_selection = len(candidates) > 1 and (not stage.compresses or any(each.trained for each in candidates))
    rows = [context.evaluated(candidate, on_selection) for candidate in candidates]
    chosen = rows[job.ranks.decide(lambda: rows.index(_best(rows, stage, context)))]
    front = list(dict.fromkeys([*judging.front(rows), chosen, *_sides(rows, context)]))
    count = len(context.evaluator(on_selection).sample.labels)
    images = f"{count:,} {'selection' if on_selection else 'calibration'} images"
    limit = context.limit if stage.compresses else None
    return Choice(context.as_given(on_selection), rows, chosen, front, images, limit, context.budget)


def _sides(rows: list[Evaluated], context: Context) -> list[Evaluated]:
    """Where none both fits and passes: the nearest that keeps its accuracy, and the nearest that does not."""
    passing = [row for row in rows if row.degradation.passes]
    if not context.budget or judging.fitting(passing, context.budget):
        return []
    fitting = judging.fitting(rows, context.budget)
    sides = [judging.nearest(passing, context.budget)] if passing else []
    sides.append(judging.most_accurate(fitting, context.limit) if fitting else judging.nearest(rows, context.budget))
    return list(dict.fromkeys(sides))


def _rounded_up(value: float) -> str:
    step = 10 ** (math.floor(math.log10(value)) - 1)
    return f"{math.ceil(value / step) * step:g}"


def _offer(row: Evaluated, context: Context) -> str:
    """What one of the nearest models is, and the flags under which it would do."""
    degradation = row.degradation
    flags = [f"--max-size-mb {_rounded_up(row.size / 1e6)}"] * (row.size > context.budget.size)
    flags += [f"--max-latency-ms {_rounded_up(1.1 * row.latency)}"] * (row.latency > context.budget.latency)
    if (most := degradation.likely_drop + degradation.margin) > context.limit:
        flags.append(f"--max-drop {_rounded_up(100 * most)}")
    loss = "keeps its accuracy" if degradation.passes else f"loses about {100 * degradation.likely_drop:.1f} points"
    facts = f"has {show(row.size, 'size')}, takes {row.latency:.2g} ms and {loss}"
    return f"{row.file or row.name} {facts}" + (f": it needs {' '.join(flags)}." if flags else ", and much of a class.")


def _advise(job: Job, step: Step, context: Context, choice: Choice) -> None:
    if step.stage.plans and (sides := _sides(choice.rows, context)):
        offers = (_offer(row, context) for row in sides)
        lines = ["No candidate meets every limit.", *offers, step.stage.advice.get("nothing_fits", "")]
        job.advice |= dict.fromkeys(_GATES, " ".join(lines).strip())
    if step.stage.compresses and len(choice.rows) > 1 and not choice.chosen.degradation.passes:
        detail = f"No candidate of {step.name} was sure to stay within --max-drop, so the closest was taken."
        context.report(Finding(level="note", title="No candidate passed the search", detail=detail))


def choose(
    job: Job, step: Step, context: Context, candidates: list[Candidate], keep: Callable[[Candidate], str]
) -> Candidate:
    """`keep` writes a candidate beside the report, and gives the file's name."""
    stage = step.stage
    chosen = candidates[0]
    tried = Exhibits()
    if stage.compresses or len(candidates) > 1:
        choice = _compared(job, stage, context, candidates)
        for row in choice.front if stage.plans else ():
            assert row.candidate
            row.file = keep(row.candidate)
        _advise(job, step, context, choice)
        chosen = candidates[choice.rows.index(choice.chosen)]
        tried = exhibits(choice)
    record = StageRecord(
        method=step.name,
        place=len(job.tuning) + len(job.compression),
        options=stage.options.model_dump(mode="json", exclude_unset=True) if stage.options else {},
        summary=chosen.summary,
        scores=chosen.scores,
        charts=tried.charts + chosen.exhibits.charts,
        tables=tried.tables + chosen.exhibits.tables,
        galleries=chosen.exhibits.galleries,
    )
    (job.compression if stage.compresses else job.tuning).append(record)
    job.new_classes |= stage.replaces_classes
    job.accuracy_spent |= stage.max_drop is not None
    return chosen
