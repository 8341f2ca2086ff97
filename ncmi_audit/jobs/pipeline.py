"""Making a model: each stage turns the model so far into candidates, one is chosen, and the last is signed off."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ncmi_audit.contracts import Candidate
from ncmi_audit.errors import AuditError, Unsupported, brief
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.publish import Outcome
from ncmi_audit.jobs.sign_off import Lineup, sign_off
from ncmi_audit.jobs.stage_choice import choose
from ncmi_audit.jobs.stage_context import Context
from ncmi_audit.jobs.steps import Step
from ncmi_audit.jobs.train import teacher_subject
from ncmi_audit.jobs.written import Files
from ncmi_audit.record import Finding
from ncmi_audit.subject.subject import Subject


@contextmanager
def _naming(step: Step, model: Subject) -> Iterator[None]:
    """Whatever goes wrong in a stage says which stage it was."""
    try:
        yield
    except Unsupported as reason:
        cause = f"The stage {step.name} cannot work on {model.entry.source}: {reason.cause.rstrip('.')}."
        raise AuditError(cause, reason.remedy or "Try another stage, or another form of the model.") from None
    except (AuditError, OSError):
        raise
    except Exception as error:
        cause = f"The stage {step.name} failed: {type(error).__name__}: {brief(error)}"
        raise AuditError(cause, "Try another stage, or report this to the stage's makers.") from error


def _candidates(step: Step, model: Subject, context: Context) -> list[Candidate]:
    """A stage that fails part of the way takes no passing candidate down with it."""
    found: list[Candidate] = []
    try:
        with _naming(step, model):
            for candidate in step.stage.apply(model, context):
                found.append(candidate)
    except AuditError as error:
        if not any(context.usable(candidate) for candidate in found):
            raise
        context.report(Finding(level="note", title=f"The stage {step.name} stopped early", detail=error.cause))
    if all(candidate.control for candidate in found):
        raise AuditError(f"The stage {step.name} made no candidate.", "Try another stage.")
    return found


def run_pipeline(job: Job, steps: list[Step], model: Subject) -> Outcome | None:
    """None on every rank but the leader."""
    for step in steps:
        with _naming(step, model):
            step.stage.check(model)
    files = Files(job, steps, model)
    lineup = Lineup(original=None if steps[0].makes_the_baseline else model, stages=[step.stage for step in steps])
    if steps[0].stage.fresh and (options := steps[0].teacher_options):
        lineup.teacher = teacher_subject(job, options)
        lineup.teacher.labels(job.images.audited)  # a class that it lacks is refused now, not after the training
    chosen = None
    for step in steps:
        try:
            with _naming(step, model):
                if chosen and not lineup.original and (not lineup.teacher or step.stage.max_drop is not None):
                    lineup.original = files.write(chosen, model, "original", None)
                if step.stage.compresses:
                    model = job.as_onnx(model)
                    lineup.float_graph = lineup.float_graph or model
            context = Context(job, step, model, lineup.original)
            candidates = _candidates(step, model, context)
        except AuditError as error:
            if chosen is None:
                raise
            lineup.failure = AuditError(f"The stage {step.name} did not finish. {error.cause}", error.remedy)
            break
        for control in (candidate for candidate in candidates if candidate.control):
            lineup.control = files.write(control, model, "control", lineup.original)
        offered = [candidate for candidate in candidates if not candidate.control]
        chosen = choose(job, step, context, offered, partial(files.keep, model=model))
        model = job.derive(model, chosen.model)
    assert chosen
    lineup.results = [files.write(chosen, model, "result", lineup.original)]
    outcome = sign_off(job, lineup)
    if outcome:
        outcome.model = files.in_memory(chosen)
    return outcome
