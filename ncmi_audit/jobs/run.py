"""`run`: audit models as they are."""

from pathlib import Path

import numpy as np

from ncmi_audit.contracts import SavedOutputs
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.jobs.job import Job, Request, model_name, model_names, start
from ncmi_audit.jobs.publish import Outcome
from ncmi_audit.jobs.releases import Earlier, align, is_report
from ncmi_audit.jobs.sign_off import Lineup, sign_off
from ncmi_audit.jobs.workspace import RECORD, protect
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.record import Finding
from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.together import needs_other_inputs

_STRAY_SHARE = 0.1


def _check_saved_outputs(job: Job, subjects: list[Subject]) -> None:
    """Saved logits are found by file name, which says nothing of the split."""
    saved = next((subject for subject in subjects if not subject.takes_images), None)
    audited, *others = job.images.splits.values()
    if saved and (shared := set(audited.ids) & {name for split in others for name in split.ids}):
        raise AuditError(
            f"Several splits hold a file named {min(shared)}, so a row of {saved.entry.source} could be either's.",
            "Point --data at the one split that the logits are of.",
        )


def _check_columns(job: Job, subject: Subject) -> None:
    """In saved scores, a column that is no class of the data and yet wins often is most likely something else."""
    strays = sorted(set(range(subject.outputs)) - set(subject.class_map.outputs.values()))
    if not isinstance(subject.model, SavedOutputs) or subject.entry.classes or not 0 < len(strays) <= 3:
        return
    if 2 * len(strays) >= subject.outputs:  # the data is for a part of the classes
        return
    predicted = subject.model.lookup(job.images.audited.ids[:2000]).argmax(1).numpy()
    if winners := [subject.output_names[output] for output in strays if np.mean(predicted == output) > _STRAY_SHARE]:
        raise AuditError(
            f"In {subject.entry.source}, {listing(winners)} is no class of the data, yet often has the highest score.",
            "If it is no score, remove that column. If it is a class, list all of them with --classes.",
        )


def _check_fed_alike(job: Job, subjects: list[Subject]) -> list[Finding]:
    """A candidate that needs other inputs than the baseline would score well here, and fail in its place."""
    first = subjects[0]
    findings = []
    for other in subjects[1:]:
        pairs = ((other, first), (first, other))
        if not any(needs_other_inputs(*pair, job.images.audited, job.settings.seed) for pair in pairs):
            continue
        detail = (
            f"{first.name} does best with {first.recipe.describe()}, and {other.name} with {other.recipe.describe()}."
        )
        remedy = (
            "State what your serving code does, with --mean and --std or for each model in a [[models]] table of "
            "the config."
        )
        if job.settings.gated or job.score_gates:
            raise AuditError(f"These models need different preprocessing, and it was not stated. {detail}", remedy)
        title = f"The preprocessing of {other.name} differs from the first model's"
        findings.append(Finding(level="warning", title=title, detail=detail, action=remedy))
    return findings


def run(request: Request) -> Outcome | None:
    entries = [entry for entry in request.settings.entries() if not is_report(entry.source)]
    folders = [Path(entry.source) for entry in request.settings.entries() if entry not in entries]
    if not entries:
        cause = "No model was given" + ", only earlier reports" * bool(folders)
        raise AuditError(f"{cause}.", "Name one, or list [[models]] in the config.")
    earlier = sorted(map(Earlier.read, folders), key=lambda each: each.audit.created)
    if request.settings.output and request.settings.origin("output") == "flags":
        raise AuditError("With no stages, no model is made for --output.", "List some with --stages, or leave it out.")
    plugins = PluginOptions(request.settings)
    with start(request, plugins, model_name(entries[0]), has_baseline=len(entries) + len(folders) > 1) as job:
        protect([folder / RECORD for folder in folders], job.workspace.targets)
        job.images.keep = len(entries) > 1 or len(job.images.splits) > 1
        models = [job.open_model(entry, request.model) for entry in entries]
        plugins.check_all_used()
        job.images.fix()
        if earlier:
            align(earlier, job.images)
        subjects = job.adopt(models, entries)
        for subject, name in zip(subjects, model_names(entries), strict=True):
            subject.name = name
        _check_saved_outputs(job, subjects)
        for subject in subjects:
            _check_columns(job, subject)
        job.findings += job.ranks.decide(lambda: _check_fed_alike(job, subjects))
        if earlier or len(subjects) == 1:
            return sign_off(job, Lineup(None, results=subjects, earlier=earlier))
        return sign_off(job, Lineup(subjects[0], results=subjects[1:]))
