"""One training run within a job: its images, its teacher and its checkpoint."""

import hashlib
from dataclasses import replace

import torch
from torch import nn

from ncmi_audit import registry
from ncmi_audit.contracts import TrainConfig
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.sign_off import file_record
from ncmi_audit.jobs.steps import Step
from ncmi_audit.options import Options, TrainOptions
from ncmi_audit.record import TrainingRecord
from ncmi_audit.subject.subject import Subject
from ncmi_audit.training.checkpoint import Checkpoint
from ncmi_audit.training.loop import Run
from ncmi_audit.training.networks import autocast_for
from ncmi_audit.training.objective import Distillation, Teacher, in_training_precision
from ncmi_audit.training.setup import TrainingTask, overridden, train

_TEMPERATURE = 4.0


def teacher_subject(job: Job, options: TrainOptions) -> Subject:
    """Its preprocessing is worked out on the training images, once for the whole job."""
    entry = job.settings.teacher_entry(options)
    if entry.source not in job.teachers:
        job.teachers[entry.source] = job.load(entry, on=job.spare.training_source())
    if not job.teachers[entry.source].takes_images:
        raise AuditError(
            "Saved logits cannot teach: a teacher must see the augmented images.", "Give the model itself."
        )
    return job.teachers[entry.source]


def _output_order(teacher: Subject, student: Subject) -> torch.Tensor | None:
    """The teacher's output for each of the student's, unless they agree already."""
    theirs = teacher.class_map.outputs
    order = {output: theirs.get(name, -1) for name, output in student.class_map.outputs.items()}
    if teacher.outputs == student.outputs and all(output == other for output, other in order.items()):
        return None
    if missing := [student.output_names[output] for output in range(student.outputs) if order.get(output, -1) < 0]:
        raise AuditError(
            f"The teacher has no output for {listing(missing)}.", "Give a teacher with the student's classes."
        )
    return torch.tensor([order[output] for output in range(student.outputs)])


def _distillation(
    subject: Subject, order: torch.Tensor | None, temperature: float, options: TrainOptions, run: Run
) -> Distillation:
    teacher = Teacher(subject, in_training_precision(subject, options.precision, run.device, run.autocast), order)
    weight = 1.0 if options.distil_weight is None else options.distil_weight
    return Distillation(teacher, options.distil_temperature or temperature, weight, options.distil == "ttm")


def _checkpoint(job: Job, module: nn.Module, task: TrainingTask) -> Checkpoint:
    """Only the same starting weights and settings will find it again."""
    subjects = [task.student, *([task.distillation.teacher.subject] if task.distillation else [])]
    parts = (
        (replace(task.config, transforms=(), seconds=None), task.options, task.loss_options, task.run.seed),
        [(subject.recipe, [file_record(path).sha256 for path in subject.model.facts.files]) for subject in subjects],
        (task.run.name, len(job.training), job.ranks.count),
    )
    key = hashlib.sha256(repr(parts).encode())
    for weight in module.parameters():
        key.update(weight.detach().float().cpu().numpy().tobytes())
    split = task.pixels.split
    images = hashlib.sha256(repr((job.spare.training_digest, split.ids, split.labels.tobytes())).encode())
    job.checkpoints.append(job.workspace.checkpoints / f"{key.hexdigest()[:16]}.pt")
    return Checkpoint(job.checkpoints[-1], images.hexdigest())


def train_module(
    job: Job,
    step: Step,
    student: Subject,
    original: Subject | None,
    name: str,
    module: nn.Module,
    head: nn.Linear | None,
    config: TrainConfig,
    options: TrainOptions,
    loss_options: Options | None,
) -> TrainingRecord:
    config = overridden(config, options)
    # With a budget in steps, a run sees only so many images of a huge set, and no more need be kept.
    pixels = job.spare.training(
        student.recipe.geometry, config.steps and config.steps * config.batch_size, config.trial
    )
    spreads = bool(step.loss and getattr(registry.load("losses", step.loss), "spreads_outputs", False))
    job.may_loosen |= spreads
    autocast = autocast_for(options.precision, job.device, module)
    run = Run(name, job.settings.seed, job.device, autocast, job.ranks, resume=job.settings.resume)
    distillation = None
    if options.distil_weight != 0 and options.teacher:
        teacher = teacher_subject(job, options)
        distillation = _distillation(teacher, _output_order(teacher, student), _TEMPERATURE, options, run)
    elif options.distil_weight != 0 and original and config.teacher_temperature and not spreads:
        # With new classes the original is a mere fitted head, which the model has since overtaken.
        teacher = student if job.new_classes else original
        distillation = _distillation(teacher, None, config.teacher_temperature, options, run)
    loss_options = loss_options or step.loss_options
    if options.loss != step.loss:  # such as a control's
        declared = registry.options("losses", options.loss) if options.loss else None
        loss_options = declared() if declared else None
    judged = job.judged.setdefault(student, {})
    task = TrainingTask(student, pixels, config, options, loss_options, distillation, run, judged)
    run.checkpoint = _checkpoint(job, module, task)
    record = train(module, head, task)
    if not config.trial:
        job.training.append(record)
        job.spare.mark_trained()
    return record
