"""Starting a job that makes a model: its stages, its images, and the model that it begins with."""

from dataclasses import replace

import numpy as np
import torch

from ncmi_audit import registry
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.job import Job, Request, model_name, start
from ncmi_audit.jobs.pipeline import run_pipeline
from ncmi_audit.jobs.sign_off import Outcome
from ncmi_audit.jobs.steps import Step, build_steps
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.subject.fresh import fresh_subject
from ncmi_audit.subject.subject import Subject


def _steps(request: Request, plugins: PluginOptions) -> list[Step]:
    if request.kind == "run":
        return build_steps(request.settings.stages, plugins)
    preset = registry.load("commands", request.kind)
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
    job.spare.weights_saw_training = not steps[0].stage.fresh
    if any(step.stage.needs_training for step in steps):
        job.spare.training_source()
    if any(step.stage.compresses for step in steps):
        job.spare.calibration_source()
    if any(step.stage.needs_selection for step in steps):
        job.spare.selection_source()
    job.images.fix()


def _fresh_model(job: Job, name: str) -> Subject:
    split = job.spare.training_source()
    classes = split.classes if split.ordered else [split.classes[label] for label in np.unique(split.labels)]
    if len(classes) < 2:
        raise AuditError(f"{split.source} has only one class.", "A classifier needs two or more.")
    entry = job.settings.entry(f"new:{len(classes)}")
    torch.manual_seed(job.settings.seed)
    subject = replace(fresh_subject(job.open_model(entry), entry, split, classes, job.settings), name=name)
    for audited in job.images.splits.values():
        subject.labels(audited)  # a class that is never trained is refused now, not after the training
    return subject


def make(request: Request) -> Outcome | None:
    """Run a preset's stages, or for `run` those that the settings list."""
    plugins = PluginOptions(request.settings)
    steps = _steps(request, plugins)
    fresh = steps[0].stage.fresh
    name = _name(request, fresh)
    allowances = [step.stage.max_drop for step in steps if step.stage.max_drop is not None]
    if allowances and request.settings.max_drop is None:
        request = replace(request, settings=request.settings.model_copy(update={"max_drop": max(allowances)}))
    has_baseline = not fresh or bool(allowances) or any(step.stage.has_control for step in steps)
    with start(request, plugins, "-".join([name, *(step.name for step in steps)]), has_baseline) as job:
        if job.ranks.count > 1 and any(step.stage.compresses for step in steps):
            raise AuditError(
                "Compression times its candidates, which several processes would spoil.", "Run it without torchrun."
            )
        _divide_images(job, steps)
        model = _fresh_model(job, name) if fresh else job.load(job.settings.entries()[0], live=request.model)
        plugins.check_all_used()
        return run_pipeline(job, steps, model)
