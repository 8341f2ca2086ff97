"""`finetune` and `train`: the same loop, from a finished model or from fresh weights."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ncmi_audit import registry
from ncmi_audit.contracts import Split, Trainable
from ncmi_audit.data.pixels import Pixels
from ncmi_audit.errors import AuditError, Unsupported, listing
from ncmi_audit.jobs.job import Job, model_name, start
from ncmi_audit.jobs.sign_off import Outcome, file_record, sign_off
from ncmi_audit.jobs.written import reload, staged_path
from ncmi_audit.settings import Compression, Settings, Training
from ncmi_audit.subject.fresh import fresh_subject
from ncmi_audit.subject.subject import Subject
from ncmi_audit.training.checkpoint import Checkpoint
from ncmi_audit.training.loop import Course, Trainer
from ncmi_audit.training.objective import Teacher
from ncmi_audit.training.plan import Start, images_needed


def _training_split(job: Job) -> Split:
    job.images.find_training()
    if job.images.train is None:
        raise AuditError(
            f"There are no training images: no --train was given, and no train split lies beside {job.settings.data}.",
            "Pass --train PATH, or --holdout FRACTION to audit that share of --data and train on the rest "
            "(with --group-by COLUMN to keep, say, each patient on one side).",
        )
    job.images.keep = True
    job.images.fix()
    return job.images.train


def teacher_for(job: Job, student: Subject, pixels: Pixels, trained: bool) -> Teacher | None:
    """--teacher; else the model as it was, which keeps a short run from drifting."""
    settings = job.settings
    if settings.distil_weight == 0:
        return None
    if not settings.teacher:
        # MCMI is there to move the outputs away from the original's.
        return Teacher(student) if trained and settings.loss != "mcmi" else None
    teacher = job.load(settings.teacher_entry(), on=pixels.split)
    theirs = teacher.class_map.outputs
    order = {output: theirs.get(name, -1) for name, output in student.class_map.outputs.items()}
    if not teacher.takes_images:
        raise AuditError(
            "Saved logits cannot teach: a teacher must see the augmented images.", "Give the model itself."
        )
    if teacher.outputs == student.outputs and all(output == other for output, other in order.items()):
        return Teacher(teacher)
    if missing := [student.output_names[output] for output in range(student.outputs) if order.get(output, -1) < 0]:
        raise AuditError(
            f"The teacher has no output for {listing(missing)}.", "Give a teacher with the student's classes."
        )
    return Teacher(teacher, torch.tensor([order[output] for output in range(student.outputs)]))


def train_network(job: Job, network: nn.Module, head: nn.Linear | None, course: Course) -> None:
    """Run the loop, with a checkpoint that only this same model, data and settings will find again."""
    subjects = [course.student, *([course.teacher.subject] if course.teacher else [])]
    fields = {*Training.model_fields, *Compression.model_fields, "seed", "arch"} - {"resume", "output", "control"}
    parts = (
        course.settings.model_dump_json(include=fields),
        [(s.entry.source, s.recipe, [file_record(path).sha256 for path in s.model.facts.files]) for s in subjects],
        (len(job.training), job.ranks.count),
    )
    split = course.pixels.split
    images = hashlib.sha256(repr((job.images.training_digest, split.ids, split.labels.tobytes())).encode()).hexdigest()
    checkpoint = job.workspace.checkpoints / f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}.pt"
    job.checkpoints.append(checkpoint)
    job.training.append(Trainer(network, head, course, Checkpoint(checkpoint, images)).run())


def _train_and_reload(
    job: Job, student: Subject, trainable: Callable[[], Trainable], train: Split, start: Start
) -> list[Subject]:
    """The control, if one is asked for, and the result."""
    settings, trained = job.settings, start == "trained"
    runs = [(settings, False)]
    if settings.control:
        runs.insert(0, (settings.model_copy(update={"loss": "ce", "loss_options": {}}), True))
    stem = f"{student.name}-{'finetuned' if trained else settings.loss}"
    try:
        copies = [trainable() for _ in runs]
    except Unsupported as reason:
        raise AuditError(
            f"{student.entry.source} cannot be trained: {reason.cause}.",
            reason.remedy or "Give its float ONNX graph or PyTorch weights.",
        ) from None
    pixels = job.images.unseen(train, student.recipe.geometry, images_needed(settings, start))
    teacher = teacher_for(job, student, pixels, trained)
    paths = [staged_path(job, stem, copies[0].suffixes, control) for _, control in runs]
    subjects = []
    for (own, _), copy, path in zip(runs, copies, paths, strict=True):
        course = Course(path.stem, student, pixels, own, start, teacher, job.device, job.ranks)
        train_network(job, copy.module, copy.head, course)
        copy.save(path, student.preparation())
        subjects.append(reload(job, path, student, student if trained else None))
    return subjects


def finetune(settings: Settings, command: str) -> Outcome | None:
    entry = settings.entries()[0]
    if not (settings.teacher or settings.distil_temperature):
        # A hotter copy of itself would pin every logit, and leave the loss nothing to do.
        settings = settings.model_copy(update={"distil_temperature": 1.0})
    registry.load("losses", settings.loss)
    with start("finetune", command, settings, f"{model_name(entry)}-finetune", 2) as job:
        train = _training_split(job)
        original = job.load(entry)
        written = _train_and_reload(job, original, lambda: original.model.trainable(original.example), train, "trained")
        return sign_off(job, [original, *written])


def train(settings: Settings, command: str) -> Outcome | None:
    if not settings.arch:
        raise AuditError(
            "No architecture was given.", "Pass --arch with a built-in, torchvision or timm name, or file.py:function."
        )
    registry.load("losses", settings.loss)
    name = settings.arch.rpartition(":")[2]
    with start("train", command, settings, f"{name}-train", 1 + settings.control) as job:
        split = _training_split(job)
        classes = split.classes if split.ordered else [split.classes[label] for label in np.unique(split.labels)]
        if len(classes) < 2:
            raise AuditError(f"{split.source} has only one class.", "A classifier needs two or more.")
        entry = settings.entry(f"new:{len(classes)}")
        torch.manual_seed(settings.seed)
        student = replace(fresh_subject(job.open_model(entry), entry, split, classes, settings), name=name)
        for audited in job.images.splits.values():
            student.labels(audited)  # a class that is never trained is refused now, not after the training
        return sign_off(
            job, _train_and_reload(job, student, lambda: student.model.trainable(student.example), split, "scratch")
        )
