"""`run`: audit models as they are."""

from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.job import Job, Request, model_name, model_names, start
from ncmi_audit.jobs.sign_off import Lineup, Outcome, sign_off
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.record import Finding
from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.together import needs_other_inputs


def _check_saved_outputs(job: Job, subjects: list[Subject]) -> None:
    """Saved logits are found by file name, which says nothing of the split."""
    saved = next((subject for subject in subjects if not subject.takes_images), None)
    audited, *others = job.images.splits.values()
    if saved and (shared := set(audited.ids) & {name for split in others for name in split.ids}):
        raise AuditError(
            f"Several splits hold a file named {min(shared)}, so a row of {saved.entry.source} could be either's.",
            "Point --data at the one split that the logits are of.",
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
    if not (entries := request.settings.entries()):
        raise AuditError("No model was given.", "Name one, or list [[models]] in the config.")
    if request.settings.output and request.settings.origin("output") == "flags":
        raise AuditError("With no stages, no model is made for --output.", "List some with --stages, or leave it out.")
    plugins = PluginOptions(request.settings)
    with start(request, plugins, model_name(entries[0]), has_baseline=len(entries) > 1) as job:
        job.images.keep = len(entries) > 1 or len(job.images.splits) > 1
        models = [job.open_model(entry, request.model) for entry in entries]
        plugins.check_all_used()
        job.images.fix()
        subjects = job.adopt(models, entries)
        for subject, name in zip(subjects, model_names(entries), strict=True):
            subject.name = name
        _check_saved_outputs(job, subjects)
        job.findings += job.ranks.decide(lambda: _check_fed_alike(job, subjects))
        return sign_off(
            job, Lineup(subjects[0], results=subjects[1:]) if subjects[1:] else Lineup(None, results=subjects)
        )
