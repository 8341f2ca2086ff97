"""`run`: audit models as they are."""

from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.job import model_name, model_names, start
from ncmi_audit.jobs.sign_off import Outcome, sign_off
from ncmi_audit.settings import Settings
from ncmi_audit.subject.subject import Subject


def run(settings: Settings, command: str) -> Outcome | None:
    if not (entries := settings.entries()):
        raise AuditError("No model was given.", "Name one, or list [[models]] in the config.")
    with start("run", command, settings, model_name(entries[0]), len(entries)) as job:
        job.images.keep = len(entries) > 1 or len(job.images.splits) > 1
        models = list(map(job.open_model, entries))
        job.images.fix()
        subjects: list[Subject] = []
        for model, entry, name in zip(models, entries, model_names(entries), strict=True):
            subjects.append(job.adopt(model, entry, subjects[0] if subjects else None))
            subjects[-1].name = name
        return sign_off(job, subjects)
