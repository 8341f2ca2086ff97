"""Audits on disk: reading one, drawing its page again, and taking a job's model and data from the latest."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ncmi_audit.errors import AuditError, brief
from ncmi_audit.jobs.workspace import PAGE, RECORD, REPORTS, place_file
from ncmi_audit.progress import say
from ncmi_audit.record import SCHEMA_VERSION, Audit
from ncmi_audit.report.page import render
from ncmi_audit.settings import DataOptions, ModelOptions


def read_audit(folder: Path) -> Audit:
    path = folder / RECORD
    if not path.is_file():
        raise AuditError(f"There is no {RECORD} in {folder}.", "Give the folder that an audit wrote.")
    try:
        values = json.loads(path.read_bytes())
        if (version := values["schema_version"]) > SCHEMA_VERSION:
            raise AuditError(
                f"{path} has schema version {version}; this release reads up to {SCHEMA_VERSION}.",
                "Upgrade ncmi-audit.",
            )
        return Audit.model_validate(values)
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise AuditError(f"{path} is damaged, or is not an audit: {brief(error)}", "Run the audit again.") from None


def redraw(folder: Path) -> Path:
    folder = folder.parent if folder.name == RECORD else folder
    with tempfile.TemporaryDirectory() as scratch:
        (page := Path(scratch, PAGE)).write_text(render(read_audit(folder)), encoding="utf-8")
        place_file(page, folder / PAGE)
    return folder / PAGE


def from_latest_run(model: bool, data: bool) -> tuple[list[str], dict[str, Any]]:
    """The arguments and flags with which the latest `run` read its first model, its data, or both."""
    for path in sorted(REPORTS.glob(f"*/{RECORD}"), key=lambda path: -path.stat().st_mtime_ns):
        with suppress(AuditError):
            audit = read_audit(path.parent)
            if audit.kind != "run" or not (audit.settings.get("models") and audit.settings.get("data")):
                continue
            stored = audit.settings | audit.settings["models"][0]
            wanted = {*(ModelOptions.model_fields if model else ()), *(DataOptions.model_fields if data else ())} - {
                "limit"
            }
            words = [f"the model {stored['source']}"] * model + [f"the data {stored['data']}"] * data
            say(f"Using {' and '.join(words)} from the latest run, {path.parent}.")
            return [stored["source"]] * model, {
                name: value for name, value in stored.items() if name in wanted and value
            }
    missing = " and no ".join(word for word, wanted in (("model", model), ("data", data)) if wanted)
    raise AuditError(
        f"No {missing} was given, in the command or the config, and {REPORTS}/ holds no earlier run.",
        "Name the model and pass --data, or do `ncmi-audit run` first.",
    )
