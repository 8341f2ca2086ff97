"""The road that every job ends on: score, probe, compare, judge, and write the folder."""

import hashlib
import platform
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ncmi_audit.analysis import correlations, findings, gates
from ncmi_audit.analysis.comparison import compare, drops_by_class, tightness
from ncmi_audit.analysis.probing import Probed, probe_subset, run_probes
from ncmi_audit.analysis.verdicts import conclude
from ncmi_audit.devices import describe_device
from ncmi_audit.files import replacing
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.samples_csv import write_samples
from ncmi_audit.jobs.workspace import PAGE, RECORD, SAMPLES
from ncmi_audit.record import Audit, FileRecord, Gate, ModelRecord
from ncmi_audit.report.page import render
from ncmi_audit.scoring.describe import describe
from ncmi_audit.scoring.scorer import Scored, score
from ncmi_audit.subject.subject import Subject
from ncmi_audit.timing import latencies


@dataclass
class Outcome:
    audit: Audit
    folder: Path


def file_record(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(
            path=str(path), bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest()
        )


def _versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in ("torch", "onnx", "onnxruntime", "PIL", "timm", "transformers")}
    used = {name.replace("PIL", "pillow"): str(module.__version__) for name, module in modules.items() if module}
    return {"ncmi-audit": version("ncmi-audit"), "python": platform.python_version()} | used


def _model_record(job: Job, by_split: dict[str, Scored], probed: Probed, last: bool) -> ModelRecord:
    scored = by_split[job.images.sign_off]
    subject, facts = scored.subject, scored.subject.model.facts
    splits = {name: describe(each, job.settings.slice_by, each is scored) for name, each in by_split.items()}
    scores, files = splits[job.images.sign_off], list(map(file_record, facts.files))
    assert subject.preprocessing
    # Where a job makes a model, the weaknesses that need attention are that model's.
    weaknesses = findings.for_sign_off(scores, subject.outputs) + probed.findings
    weaknesses = [finding for finding in weaknesses if last or job.kind == "run" or finding.level == "problem"]
    return ModelRecord(
        name=subject.name,
        source=subject.entry.source,
        format=facts.format,
        runtime=facts.runtime,
        device=describe_device(facts.device) if subject.takes_images else "none",
        execution_provider=facts.execution_provider,
        files=files,
        outputs=subject.outputs,
        size_bytes=(sum(file.bytes for file in files) or facts.size_bytes) if subject.takes_images else None,
        parameters=facts.parameters,
        macs=subject.macs,
        preprocessing=subject.preprocessing,
        class_map=subject.class_map,
        splits=splits,
        probes=probed.records(scored.labels),
        correlations=correlations.within_model(scores, scored, probed),
        findings=[
            *weaknesses,
            *subject.findings,
            *findings.for_undefined(splits, subject.outputs),
        ],
    )


def _hold_against_first(models: list[ModelRecord], scored: list[Scored], split: str) -> None:
    for model, own in zip(models[1:], scored[1:], strict=True):
        model.comparison = compare(scored[0], own)
        model.comparison.tighter = tightness(models[0].splits[split], model.splits[split], scored[0], own)


def _time(models: list[ModelRecord], subjects: list[Subject]) -> None:
    timed = [(model, subject) for model, subject in zip(models, subjects, strict=True) if subject.takes_images]
    times = latencies([subject.model.bare_call(subject.example) for _, subject in timed])
    for (model, _), time in zip(timed, times, strict=True):
        model.latency_ms = time


def _judge(job: Job, models: list[ModelRecord], scored: list[Scored]) -> list[Gate]:
    """`run` gates each model after the first; a job that makes a model gates that one alone."""
    images, made = job.images, job.kind != "run"
    results = range(len(models) - 1 if made else min(1, len(models) - 1), len(models))
    evidence = (
        gates.Evidence(
            model=models[place],
            scores=models[place].splits[images.sign_off],
            data=images.records()[images.sign_off],
            output_names=scored[place].subject.output_names,
            drops=drops_by_class(scored[0], scored[place]) if place else None,
            made=made,
            must_not_be_worse=job.kind == "finetune",
            may_loosen=job.settings.loss == "mcmi",
            advice=job.advice,
        )
        for place in results
    )
    return [gate for each in evidence for gate in gates.judge(each, job.settings)]


def _deliver(job: Job, audit: Audit) -> Path | None:
    """Name written models by where they will be. Returns the staged file that is to go to --output, if any."""
    workspace, leaving = job.workspace, None
    for model in audit.models:
        if (staged := Path(model.source)).parent == workspace.staging:
            home = workspace.folder / staged.name
            if model is audit.models[-1] and job.settings.output and audit.passed:
                home, leaving = job.settings.output, staged
            model.source = model.files[0].path = audit.output = str(home)
    return leaving


def sign_off(job: Job, subjects: list[Subject], float_graph: Subject | None = None) -> Outcome | None:
    """None on every rank but the leader. `float_graph` stands in for the first model in size, MACs and latency."""
    images, workspace, settings = job.images, job.workspace, job.settings
    outputs = [
        {
            name: score(subject, images.pixels(name, subject.recipe.geometry), workspace.scratch, job.ranks)
            for name in images.splits
        }
        for subject in subjects
    ]
    if not job.ranks.leads:
        return None
    images.check_overlap(subjects[0].recipe.geometry)
    scored = [by_split[images.sign_off] for by_split in outputs]
    indices = probe_subset(subjects, images.audited.labels, settings) if job.probes else np.empty(0, int)
    probed = [run_probes(job.probes, own, indices, subjects[0], settings) for own in scored]
    models = [_model_record(job, own, probes, own is outputs[-1]) for own, probes in zip(outputs, probed, strict=True)]
    _hold_against_first(models, scored, images.sign_off)
    if float_graph:
        models[0].size_bytes = sum(path.stat().st_size for path in float_graph.model.facts.files)
        models[0].macs, models[0].costs_of = float_graph.macs, "the original's float ONNX graph, run in the same way"
    if len(models) > 1 or settings.max_latency_ms:
        _time(models, [float_graph or subjects[0], *subjects[1:]])
    audit = Audit(
        kind=job.kind,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        command=job.command,
        settings=settings.model_dump(mode="json", exclude_unset=True),
        seed=settings.seed,
        processes=job.ranks.count,
        versions=_versions(),
        sign_off=images.sign_off,
        data=images.records(),
        models=models,
        findings=job.findings + images.findings,
        correlations=correlations.across_models(models, images.sign_off),
        gates=_judge(job, models, scored),
        training=job.training,
        compression=job.compression,
    )
    audit.verdict = conclude(audit, scored)
    workspace.settle_name()
    leaving = _deliver(job, audit)
    parts = [
        (name, each, probes if name == images.sign_off else None)
        for by_split, probes in zip(outputs, probed, strict=True)
        for name, each in by_split.items()
    ]
    write_samples(workspace.staging / SAMPLES, parts)
    stored = audit.model_dump_json()
    (workspace.staging / RECORD).write_text(stored, encoding="utf-8")
    (workspace.staging / PAGE).write_text(render(Audit.model_validate_json(stored)), encoding="utf-8")
    if leaving and settings.output:
        with replacing(settings.output) as path:
            shutil.move(leaving, path)
    workspace.publish()
    for checkpoint in job.checkpoints:
        checkpoint.unlink(missing_ok=True)
        with suppress(OSError):  # another job's checkpoint may be there
            checkpoint.parent.rmdir()
    return Outcome(audit, workspace.folder)
