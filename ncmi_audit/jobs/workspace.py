"""The output folder. Everything is written beside it and moved in at the end, so that none is ever half-written."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ncmi_audit.errors import AuditError

REPORTS = Path("reports")
RECORD, PAGE, SAMPLES = "audit.json", "report.html", "samples.csv"


def default_folder(name: str) -> Path:
    return REPORTS / (re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80] + f"-{datetime.now():%Y%m%d-%H%M%S}")


def claim(folder: Path) -> Path:
    """Make a folder of about this name that no other job has, even one that began in the same second."""
    candidate, count = folder, 1
    while True:
        with suppress(FileExistsError):
            candidate.mkdir(parents=True)
            return candidate
        count += 1
        candidate = folder.with_name(f"{folder.name}-{count}")


def _scratch_name(folder: Path) -> Path:
    return folder / f".ncmi-audit-{uuid.uuid4().hex[:12]}"


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())


def place_file(source: Path, target: Path) -> None:
    """Copy so that `target` is at every moment either what it was or complete."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _scratch_name(target.parent)
    try:
        shutil.copyfile(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """By trying: permission bits say nothing of a read-only disk."""
    try:
        (trial := _scratch_name(_nearest_existing(path.parent))).touch()
        trial.unlink()
        if path.is_dir():
            raise OSError(0, "It is a folder")
    except OSError as error:
        raise AuditError(f"{path} cannot be written: {error.strerror}.", "Choose another --out or --output.") from None


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    existing = [path for path in outputs if path.exists()]
    for source in inputs:
        if source.exists() and any(map(source.samefile, existing)):
            raise AuditError(
                f"The output would overwrite {source}, which is an input.", "Choose another --out or --output."
            )


class Workspace:
    def __init__(self, folder: Path, named_by_user: bool) -> None:
        self.folder, self._named_by_user, self._claimed = folder, named_by_user, False
        self.targets = [folder / name for name in (RECORD, PAGE, SAMPLES)]
        for target in self.targets:
            self.check_free(target)
        self.staging = _scratch_name(_nearest_existing(folder if named_by_user else folder.parent))
        self.checkpoints = (folder if named_by_user and folder.exists() else folder.parent) / ".checkpoints"
        self.scratch = self.staging / ".scratch"  # for what is not published
        self.scratch.mkdir(parents=True)

    def check_free(self, path: Path) -> None:
        check_writable(path)
        if self._named_by_user and path.exists() and not self._holds_an_audit():
            raise AuditError(f"{path} exists, and is not from an earlier audit.", "Choose another --out.")

    def _holds_an_audit(self) -> bool:
        with suppress(OSError), (self.folder / RECORD).open("rb") as file:
            return b'"schema_version"' in file.read(100)
        return False

    def settle_name(self) -> None:
        if not self._named_by_user:
            self.folder, self._claimed = claim(self.folder), True

    def publish(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        if not self.folder.exists():
            self.staging.rename(self.folder)
            return
        for name in sorted(os.listdir(self.staging), key=RECORD.__eq__):  # noqa: PTH208
            (self.staging / name).replace(self.folder / name)

    def discard(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        if self._claimed and not any(self.folder.iterdir()):
            self.folder.rmdir()
