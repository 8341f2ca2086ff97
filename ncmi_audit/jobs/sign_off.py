"""The road that every job ends on: score, probe, compare and judge."""

import hashlib
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ncmi_audit.analysis import correlations, findings, gates
from ncmi_audit.analysis.comparison import Answers, compare, drops_by_class, tightness
from ncmi_audit.analysis.probing import Probed, probe_subset, run_probes
from ncmi_audit.analysis.recommendation import recommend
from ncmi_audit.analysis.verdicts import conclude
from ncmi_audit.contracts import Stage
from ncmi_audit.devices import describe_device
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.publish import Outcome, publish
from ncmi_audit.jobs.releases import Earlier, release_of
from ncmi_audit.jobs.samples_csv import Rows
from ncmi_audit.measures.label_noise import SUSPECT
from ncmi_audit.record import Audit, Drift, FileRecord, Gate, ModelRecord, Role
from ncmi_audit.scoring import decisions, pictures
from ncmi_audit.scoring.describe import describe
from ncmi_audit.scoring.scorer import Scored, score
from ncmi_audit.subject.subject import Subject
from ncmi_audit.timing import latencies


@dataclass
class Lineup:
    """The models to audit, by role, and what made them."""

    original: Subject | None
    control: Subject | None = None
    teacher: Subject | None = None  # the baseline of a model from fresh weights, where it has no other
    results: list[Subject] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    float_graph: Subject | None = None  # the model as the first compression got it
    earlier: list[Earlier] = field(default_factory=list)  # by date; the last is the baseline
    drift: Callable[[Scored, float | None], Drift] | None = None  # from the result's outputs and best temperature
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


def _model_record(
    job: Job, by_split: dict[str, Scored], probed: Probed, chances: np.ndarray, lineup: Lineup
) -> ModelRecord:
    scored = by_split[job.images.sign_off]
    subject, facts = scored.subject, scored.subject.model.facts
    splits = {name: describe(each, job.settings.slice_by) for name, each in by_split.items()}
    scores = splits[job.images.sign_off]
    scores.worst = pictures.worst(scored)
    scores.examples = pictures.examples(scored, len(lineup.roles()))
    scores.suspects = decisions.suspects(scored, chances)
    scores.deferral = decisions.deferral(scored, job.settings)
    files = list(map(file_record, facts.files))
    assert subject.preprocessing
    # Where a job makes a model, the weaknesses that need attention are that model's.
    weaknesses = findings.for_sign_off(scores, subject.outputs) + probed.findings
    role = lineup.roles()[subject]
    if lineup.drift or (lineup.stages and role != "result"):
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
        drift=lineup.drift(scored, scores.temperature) if lineup.drift else None,
        findings=[
            *weaknesses,
            *subject.findings,
            *findings.for_undefined(splits, subject.outputs),
        ],
    )


def _hold_against_baseline(job: Job, lineup: Lineup, models: list[ModelRecord], scored: list[Scored]) -> Answers:
    """Returns the baseline's answers."""
    split = job.images.sign_off
    for each in lineup.earlier:
        each.check_contents(job.images)
    baseline = lineup.earlier[-1].answers(job.images) if lineup.earlier else Answers.of(scored[0])
    for model, own in list(zip(models, scored, strict=True))[not lineup.earlier :]:
        model.comparison = compare(baseline, own)
        if not lineup.earlier:
            model.comparison.tighter = tightness(models[0].splits[split], model.splits[split], scored[0], own)
    return baseline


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


def _judge(job: Job, lineup: Lineup, models: list[ModelRecord], scored: list[Scored], baseline: Answers) -> list[Gate]:
    found = []
    for model, own in zip(models, scored, strict=True):
        if model.role != "result":
            continue
        evidence = gates.Evidence(
            model=model,
            scores=model.splits[job.images.sign_off],
            data=job.images.records()[job.images.sign_off],
            output_names=own.subject.output_names,
            drops=drops_by_class(baseline, own) if model.comparison else None,
            made=bool(lineup.stages),
            must_not_be_worse=bool(model.parent) and all(stage.max_drop is None for stage in lineup.stages),
            may_loosen=job.may_loosen,
            advice={name: text for stage in reversed(lineup.stages) for name, text in stage.advice.items()}
            | job.advice,
            failure=lineup.failure,
        )
        found += gates.judge(evidence, job.settings, job.score_gates)
    return found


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
    chances = list(map(decisions.suspicion, scored))
    models = [_model_record(job, *each, lineup) for each in zip(outputs, probed, chances, strict=True)]
    baseline = _hold_against_baseline(job, lineup, models, scored)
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
        gates=_judge(job, lineup, models, scored, baseline),
        training=job.training,
        tuning=job.tuning,
        compression=job.compression,
    )
    correct = {model.name: own.samples.correct for model, own in zip(models, scored, strict=True)}
    if lineup.earlier:
        audit.releases = [each.release for each in lineup.earlier]
        audit.releases += [release_of(model, images.sign_off, audit.created) for model in models]
        audit.models = [lineup.earlier[-1].as_baseline(images.sign_off, list(correct)), *models]
        correct[audit.models[0].name] = baseline.correct
    audit.recommendation = recommend(audit, correct)
    audit.verdict = conclude(audit, scored, [stage.verdict(audit) for stage in lineup.stages[: len(audit.stages)]])
    rows = [
        Rows(name, each, images.checksum, probes, own > SUSPECT) if name == images.sign_off else Rows(name, each)
        for by_split, probes, own in zip(outputs, probed, chances, strict=True)
        for name, each in by_split.items()
    ]
    return publish(job, audit, rows)
