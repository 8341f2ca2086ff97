"""The road that every job ends on: score, probe, compare, judge, and write the folder."""

import hashlib
import platform
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ncmi_audit.analysis import correlations, findings, gates
from ncmi_audit.analysis.comparison import compare, drops_by_class, tightness
from ncmi_audit.analysis.probing import Probed, probe_subset, run_probes
from ncmi_audit.analysis.verdicts import conclude
from ncmi_audit.contracts import Stage
from ncmi_audit.devices import describe_device
from ncmi_audit.errors import AuditError
from ncmi_audit.files import replacing
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.remedies import add_commands
from ncmi_audit.jobs.samples_csv import write_samples
from ncmi_audit.jobs.workspace import PAGE, RECORD, SAMPLES
from ncmi_audit.record import Audit, FileRecord, Gate, ModelRecord, Role
from ncmi_audit.report.page import render
from ncmi_audit.scoring.describe import describe
from ncmi_audit.scoring.scorer import Scored, score
from ncmi_audit.subject.subject import Subject
from ncmi_audit.timing import latencies


@dataclass
class Outcome:
    """What a finished job gives back.

    Attributes:
        audit: The typed form of audit.json. `audit.passed` says whether the model may ship, and `audit.output` where
            a model that the job made is.
        folder: The report's folder.
        model: A model that the job made: a copy of your module with new weights, or an `onnx.ModelProto`.
    """

    audit: Audit
    folder: Path
    model: Any = None


@dataclass
class Lineup:
    """The models to audit, by role, and what made them."""

    original: Subject | None
    control: Subject | None = None
    teacher: Subject | None = None  # the baseline of a model from fresh weights, where it has no other
    results: list[Subject] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    float_graph: Subject | None = None  # the model as the first compression got it
    failure: AuditError | None = None  # of a later stage; the result is then that of the stages before it

    def roles(self) -> dict[Subject, Role]:
        """In the record's order. The first is the baseline."""
        named: list[tuple[Subject | None, Role]] = [
            (self.original or self.teacher, "original"),
            (self.control, "control"),
        ]
        return {subject: role for subject, role in named if subject} | dict.fromkeys(self.results, "result")


def file_record(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(
            path=str(path), bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest()
        )


def _versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in ("torch", "onnx", "onnxruntime", "PIL", "timm", "transformers")}
    used = {name.replace("PIL", "pillow"): str(module.__version__) for name, module in modules.items() if module}
    return {"ncmi-audit": version("ncmi-audit"), "python": platform.python_version()} | used


def _model_record(job: Job, by_split: dict[str, Scored], probed: Probed, lineup: Lineup) -> ModelRecord:
    scored = by_split[job.images.sign_off]
    subject, facts = scored.subject, scored.subject.model.facts
    splits = {name: describe(each, job.settings.slice_by, each is scored) for name, each in by_split.items()}
    scores = splits[job.images.sign_off]
    files = list(map(file_record, facts.files))
    assert subject.preprocessing
    # Where a job makes a model, the weaknesses that need attention are that model's.
    weaknesses = findings.for_sign_off(scores, subject.outputs) + probed.findings
    role = lineup.roles()[subject]
    if lineup.stages and role != "result":
        weaknesses = [finding for finding in weaknesses if finding.level == "problem"]
    return ModelRecord(
        name=subject.name,
        role=role,
        parent=lineup.original.name if lineup.stages and lineup.original and role != "original" else None,
        source=subject.entry.source,
        format=facts.format,
        runtime=facts.runtime,
        device=describe_device(facts.device) if subject.takes_images else "none",
        execution_provider=facts.execution_provider,
        files=files,
        outputs=subject.outputs,
        size_bytes=(subject.size_bytes or None) if subject.takes_images else None,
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


def _measure_costs(job: Job, lineup: Lineup, models: list[ModelRecord]) -> None:
    """A compressed model is held against the float graph in its own runtime and on its own device."""
    subjects = list(lineup.roles())
    first = subjects[0].model.facts
    last = subjects[-1].model.facts
    if lineup.float_graph and lineup.original and (first.runtime, first.device) != (last.runtime, last.device):
        subjects[0] = job.as_onnx(lineup.float_graph, last.device)
        models[0].size_bytes = subjects[0].size_bytes
        models[0].macs = subjects[0].macs
        models[0].costs_of = "the original's float ONNX graph, run in the same way"
    if len(models) > 1 or job.settings.max_latency_ms:
        timed = [(model, subject) for model, subject in zip(models, subjects, strict=True) if subject.takes_images]
        times = latencies([subject.model.bare_call(subject.example) for _, subject in timed])
        for (model, _), time in zip(timed, times, strict=True):
            model.latency_ms = time


def _judge(job: Job, lineup: Lineup, models: list[ModelRecord], scored: list[Scored]) -> list[Gate]:
    found = []
    for model, own in zip(models, scored, strict=True):
        if model.role != "result":
            continue
        evidence = gates.Evidence(
            model=model,
            scores=model.splits[job.images.sign_off],
            data=job.images.records()[job.images.sign_off],
            output_names=own.subject.output_names,
            drops=drops_by_class(scored[0], own) if model.comparison else None,
            made=bool(lineup.stages),
            must_not_be_worse=bool(model.parent) and all(stage.max_drop is None for stage in lineup.stages),
            may_loosen=job.may_loosen,
            advice={name: text for stage in reversed(lineup.stages) for name, text in stage.advice.items()}
            | job.advice,
            failure=lineup.failure,
        )
        found += gates.judge(evidence, job.settings, job.score_gates)
    return found


def _deliver(job: Job, audit: Audit) -> Path | None:
    """Name written models by where they will be. Returns the staged file that is to go to --output, if any."""
    workspace = job.workspace
    leaving = None
    for model in audit.models:
        if (staged := Path(model.source)).parent == workspace.staging:
            home = workspace.folder / staged.name
            if model.role == "result" and job.settings.output and audit.passed:
                home = job.settings.output
                leaving = staged
            model.source = model.files[0].path = audit.output = str(home)
    return leaving


def sign_off(job: Job, lineup: Lineup) -> Outcome | None:
    """None on every rank but the leader."""
    images = job.images
    workspace = job.workspace
    settings = job.settings
    subjects = list(lineup.roles())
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
    spread = bool(job.score_gates)
    indices = probe_subset(subjects, images.audited.labels, settings, spread) if job.probes else np.empty(0, int)
    probed = [run_probes(job.probes, own, indices, subjects[0], settings) for own in scored]
    models = [_model_record(job, own, probes, lineup) for own, probes in zip(outputs, probed, strict=True)]
    _hold_against_first(models, scored, images.sign_off)
    _measure_costs(job, lineup, models)
    audit = Audit(
        kind=job.request.kind,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        command=job.request.command,
        settings=settings.model_dump(mode="json", exclude_unset=True) | job.plugins.used,
        seed=settings.seed,
        processes=job.ranks.count,
        versions=_versions(),
        sign_off=images.sign_off,
        data=images.records(),
        models=models,
        findings=job.findings + images.findings,
        correlations=correlations.across_models(models, images.sign_off),
        gates=_judge(job, lineup, models, scored),
        training=job.training,
        tuning=job.tuning,
        compression=job.compression,
    )
    audit.verdict = conclude(audit, scored, [stage.verdict(audit) for stage in lineup.stages[: len(audit.stages)]])
    workspace.claim_name()
    leaving = _deliver(job, audit)
    add_commands(audit, job.request)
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
