"""Audits on disk: reading one, and drawing its page again."""

import json
from pathlib import Path

from pydantic import ValidationError

from ncmi_audit.errors import AuditError, brief
from ncmi_audit.files import replacing
from ncmi_audit.jobs.workspace import PAGE, RECORD
from ncmi_audit.record import SCHEMA_VERSION, Audit
from ncmi_audit.report.page import render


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
    page = render(read_audit(folder))
    with replacing(folder / PAGE) as path:
        path.write_text(page, encoding="utf-8")
    return folder / PAGE
