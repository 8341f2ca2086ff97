"""Taking a job's model and data from the latest `run` in this folder."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ncmi_audit.errors import AuditError
from ncmi_audit.files import replacing
from ncmi_audit.jobs.stored import read_audit
from ncmi_audit.jobs.workspace import RECORD, REPORTS
from ncmi_audit.options import ModelOptions, flag
from ncmi_audit.progress import say
from ncmi_audit.record import Audit
from ncmi_audit.settings import DataOptions, same_source, table_of

POINTER = Path(".ncmi-audit.latest")
_ASK = "Name the model and pass --data, or do `ncmi-audit run` first."


def remember(folder: Path) -> None:
    """A run's report can be anywhere, and others can be copied into reports/."""
    with suppress(OSError), replacing(POINTER) as pointer:  # the working folder may be read-only
        pointer.write_bytes(os.fsencode(folder))


def _is_run(audit: Audit) -> bool:
    return (
        audit.kind == "run" and not audit.output and bool(audit.settings.get("models") and audit.settings.get("data"))
    )


def _latest_run() -> tuple[Path, Audit] | None:
    """The one that was remembered; with none, the latest in reports/."""
    remembered = POINTER.is_file()
    folders = (
        [Path(os.fsdecode(POINTER.read_bytes()))] if remembered else [p.parent for p in REPORTS.glob(f"*/{RECORD}")]
    )
    runs = []
    for folder in folders:
        with suppress(AuditError):
            if _is_run(audit := read_audit(folder)):
                runs.append((folder, audit))
    if remembered and not runs:
        raise AuditError(f"The report of the latest run, {folders[0]}, has been removed or replaced.", _ASK)
    return max(runs, key=lambda run: run[1].created, default=None)


def _runs_code(name: str, value: Any) -> bool:
    if name == "arch":
        return not re.fullmatch(r"((builtin|torchvision|timm):)?[\w.-]+", str(value))
    return name in ("trust", "preprocess")


def from_latest_run(
    source: str | None, data: bool, flags: dict[str, Any], config: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The model, and `flags` with what the latest run said of it and, if `data` is wanted, of the data."""
    if not (latest := _latest_run()):
        missing = " and no ".join(word for word, wanted in (("model", not source), ("data", data)) if wanted)
        raise AuditError(f"No {missing} was given, in the command or the config, and there is no earlier run.", _ASK)
    folder, audit = latest
    tables = [table for table in audit.settings["models"] if not Path(table["source"], RECORD).is_file()]
    table: dict[str, Any] = next((table for table in tables if not source or same_source(table["source"], source)), {})
    stored = audit.settings | table
    taken = ([] if source else [f"the model {stored['source']}"]) + [f"the data {stored['data']}"] * data
    source = source or stored["source"]
    wanted = {*(ModelOptions.model_fields if table else ()), *(DataOptions.model_fields if data else ())} - {
        "limit",
        "reference",
    }
    wanted -= {*flags, *config, *table_of(config, source)}
    inherited = {name: value for name, value in stored.items() if name in wanted and value}
    # Anyone can have written a stored audit.
    if code := [flag(name) for name, value in inherited.items() if _runs_code(name, value)]:
        raise AuditError(
            f"The latest run, {folder}, used {' and '.join(code)}. A stored audit cannot grant trust or name code.",
            f"Pass {' and '.join(code)} again, or name the model and pass --data.",
        )
    taken += ["the model's settings"] * bool(inherited.keys() & ModelOptions.model_fields.keys())
    say(f"Using {' and '.join(taken)} from the latest run, {folder}.")
    return source, inherited | flags
