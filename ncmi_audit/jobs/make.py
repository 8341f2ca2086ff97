"""Starting a job that makes a model: its stages, its images, and the model that it begins with."""

from dataclasses import replace

import numpy as np
import torch

from ncmi_audit import registry
from ncmi_audit.contracts import Model
from ncmi_audit.errors import AuditError, ClassMismatch
from ncmi_audit.jobs.job import Job, Request, model_name, start
from ncmi_audit.jobs.pipeline import run_pipeline
from ncmi_audit.jobs.publish import Outcome
from ncmi_audit.jobs.steps import Step, build_steps
from ncmi_audit.jobs.unlabelled import add_unlabelled
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.subject.backbone import backbone_subject, knows_none_of
from ncmi_audit.subject.fresh import fresh_subject
from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.together import resolve_all


def _steps(request: Request, plugins: PluginOptions) -> list[Step]:
    if request.kind == "run":
        return build_steps(request.settings.stages, plugins)
    preset = registry.load("commands", request.kind)
    if request.settings.max_size_mb or request.settings.max_latency_ms:
        plugins.suggest(preset.with_a_budget)
    return build_steps(request.settings.stage_entries(preset.stages(plugins.parse(preset.options))), plugins)


def _name(request: Request, fresh: bool) -> str:
    settings = request.settings
    if fresh and not settings.arch:
        raise AuditError(
            "No architecture was given.", "Pass --arch with a built-in, torchvision or timm name, or file.py:function."
        )
    if settings.arch and fresh:
        return settings.arch.rpartition(":")[2]
    if not settings.models or (request.kind == "run" and len(settings.models) > 1):
        raise AuditError("Stages work on one model.", "Name one; or pass --stages none to audit models as they are.")
    return model_name(settings.entries()[0])


def _divide_images(job: Job, steps: list[Step]) -> None:
    job.spare.find_training()
    job.images.keep = True
    if not job.settings.unlabelled:
        if any(step.stage.needs_training for step in steps):
            job.spare.training_source()
        if any(step.stage.compresses for step in steps):
            job.spare.calibration_source()
    job.images.fix()


def _untrained_subject(job: Job, name: str, model: Model | None) -> Subject:
    """For fresh weights, or for a `model` that is to get other classes. The training images name the outputs."""
    split = job.spare.training_source()
    classes = split.classes if split.ordered else [split.classes[label] for label in np.unique(split.labels)]
    if len(classes) < 2:
        raise AuditError(f"{split.source} has only one class.", "A classifier needs two or more.")
    if model is None:
        entry = job.settings.entry(f"new:{len(classes)}")
        torch.manual_seed(job.settings.seed)
        subject = fresh_subject(job.open_model(entry), entry, split, classes, job.settings)
    else:
        subject = backbone_subject(model, job.settings.entries()[0], split, classes, job.settings)
    job.findings += subject.model.facts.findings + subject.findings
    for audited in job.images.splits.values():
        subject.labels(audited)  # a class that is never trained is refused now, not after the training
    job.spare.weights_saw_training = False
    return job.with_bit_depth(replace(subject, name=name))


def _on_its_own_classes(job: Job, step: Step, model: Model) -> Subject | None:
    """None if the data's classes are not the model's, and the stage can mend that."""

    def resolved() -> list[Subject]:
        try:
            (subject,) = resolve_all([model], job.settings.entries()[:1], job.splits(), job.settings)
        except ClassMismatch as mismatch:
            if not step.stage.for_other_classes:
                raise
            if mismatch.unrelated:
                return []
            raise AuditError(
                mismatch.cause, f"{mismatch.remedy} {step.stage.advice.get('other_classes', '')}"
            ) from None
        unknown = step.stage.for_other_classes and knows_none_of(subject, job.images.audited)
        return [] if unknown else [subject]

    return next(iter(job.agreed([model], resolved)), None)


def _beginning(job: Job, steps: list[Step], name: str) -> tuple[list[Step], Subject]:
    """The model to begin with, and the steps with any that its classes call for."""
    first = steps[0]
    if first.stage.fresh:
        return steps, _untrained_subject(job, name, None)
    model = job.open_model(job.settings.entries()[0], job.request.model)
    if not first.stage.replaces_classes:
        if subject := _on_its_own_classes(job, first, model):
            return steps, subject
        detail = f"The classes of {job.images.audited.source} are not those of {name}, so it gets a new head for them."
        job.images.note("These classes are new to the model", detail)
        steps = build_steps(job.settings.stage_entries(list(first.stage.for_other_classes)), job.plugins) + steps
    return steps, _untrained_subject(job, name, model)


def make(request: Request) -> Outcome | None:
    """Run a preset's stages, or for `run` those that the settings list."""
    plugins = PluginOptions(request.settings)
    steps = _steps(request, plugins)
    first = steps[0]
    name = _name(request, first.stage.fresh)
    allowances = [step.stage.max_drop for step in steps if step.stage.max_drop is not None]
    if allowances and request.settings.max_drop is None:
        request = replace(request, settings=request.settings.model_copy(update={"max_drop": max(allowances)}))
    stands_alone = (
        first.makes_the_baseline and len(steps) == 1 and not (first.stage.has_control or first.teacher_options)
    )
    with start(request, plugins, "-".join([name, *(step.name for step in steps)]), not stands_alone) as job:
        if job.ranks.count > 1 and any(step.stage.compresses for step in steps):
            raise AuditError(
                "Compression times its candidates, which several processes would spoil.", "Run it without torchrun."
            )
        _divide_images(job, steps)
        steps, model = _beginning(job, steps, name)
        plugins.check_all_used()
        if job.settings.unlabelled:
            if steps[0].makes_the_baseline:
                raise AuditError("Only a model that knows the classes can label images.", "Leave --unlabelled out.")
            add_unlabelled(job, job.settings.unlabelled, model)
        if any(step.stage.needs_selection for step in steps):
            job.spare.selection_source()
            job.spare.selection_reserved = True
        return run_pipeline(job, steps, model)
