"""Writing a finished audit's folder, and delivering its model."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ncmi_audit.files import replacing
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.remedies import add_commands
from ncmi_audit.jobs.samples_csv import Rows, write_samples
from ncmi_audit.jobs.workspace import PAGE, RECORD, SAMPLES, SUMMARY
from ncmi_audit.record import Audit
from ncmi_audit.report.page import render
from ncmi_audit.report.summary import markdown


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


def publish(job: Job, audit: Audit, rows: list[Rows]) -> Outcome:
    workspace = job.workspace
    settings = job.settings
    workspace.claim_name()
    leaving = _deliver(job, audit)
    add_commands(audit, job.request)
    write_samples(workspace.staging / SAMPLES, rows)
    stored = audit.model_dump_json()
    as_stored = Audit.model_validate_json(stored)
    for name, text in {RECORD: stored, PAGE: render(as_stored), SUMMARY: markdown(as_stored)}.items():
        (workspace.staging / name).write_text(text, encoding="utf-8")
    if leaving and settings.output:
        with replacing(settings.output) as path:
            shutil.move(leaving, path)
    workspace.publish()
    for checkpoint in job.checkpoints:
        checkpoint.unlink(missing_ok=True)
        with suppress(OSError):  # another job's checkpoint may be there
            checkpoint.parent.rmdir()
    return Outcome(audit, workspace.folder)
