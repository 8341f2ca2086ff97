"""The output folder. Everything is written beside it and moved in at the end, so that none is ever half-written."""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from ncmi_audit.errors import AuditError
from ncmi_audit.files import clear_abandoned, scratch_folder

REPORTS = Path("reports")
RECORD, PAGE, SAMPLES = "audit.json", "report.html", "samples.csv"
SUMMARY, PREDICTIONS = "summary.md", "predictions.csv"
_ALWAYS = (RECORD, PAGE, SAMPLES, SUMMARY)
_CHECKPOINTS = ".checkpoints"
_SIGNATURES = {
    RECORD: rb'\A\s*\{\s*"schema_version"',
    PAGE: rb": ncmi-audit</title>",
    SAMPLES: rb"\A\xef\xbb\xbfmodel,split,file,label,",
    SUMMARY: rb"\A<!-- ncmi-audit -->",
    PREDICTIONS: rb"\A\xef\xbb\xbffile,predicted,confidence,distance",
}
_MODEL_SIGNATURE = rb'\{\\?"version\\?": \d+, \\?"arch\\?": '  # our metadata, as each format stores it


def default_folder(name: str) -> Path:
    return REPORTS / (re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80] + f"-{datetime.now():%Y%m%d-%H%M%S}")


def claim(folder: Path) -> Path:
    """Make a folder of about this name that no other job has, even one that began in the same second."""
    candidate = folder
    count = 1
    while True:
        with suppress(FileExistsError):
            candidate.mkdir(parents=True)
            return candidate
        count += 1
        candidate = folder.with_name(f"{folder.name}-{count}")


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())


def _check_writable(path: Path) -> None:
    """By trying: permission bits say nothing of a read-only disk."""
    try:
        if path.is_dir():
            raise OSError(0, "It is a folder")
        if not (parent := _nearest_existing(path.parent)).is_dir():
            raise OSError(0, f"{parent.name} is not a folder")
        with scratch_folder(parent):
            pass
    except OSError as error:
        raise AuditError(f"{path} cannot be written: {error.strerror}.", "Choose another --out or --output.") from None


def _written_by_us(path: Path) -> bool:
    with (
        suppress(OSError, ValueError),  # an empty file cannot be mapped
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return bool(re.search(_SIGNATURES.get(path.name, _MODEL_SIGNATURE), content))
    return False


def check_replaceable(path: Path, force: bool) -> None:
    _check_writable(path)
    if not force:
        check_own(path)


def check_own(path: Path) -> None:
    if os.path.lexists(path) and not _written_by_us(path):
        raise AuditError(
            f"{path} exists, and is not from an earlier audit: ncmi-audit did not write it.",
            "Choose another --out or --output, or pass --force to replace it.",
        )


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    existing = [path for path in outputs if path.exists()]
    for source in inputs:
        if source.exists() and any(map(source.samefile, existing)):
            raise AuditError(
                f"The output would overwrite {source}, which is an input.", "Choose another --out or --output."
            )


class Workspace:
    """Use `open_workspace`. Files in `staging` are published; `scratch` is for those that are not."""

    def __init__(self, folder: Path, named_by_user: bool, temporary: Path) -> None:
        self.folder = folder
        self.named_by_user = named_by_user
        self.claimed = False
        self.targets = [folder / name for name in _ALWAYS]
        self.checkpoints = (folder if named_by_user and folder.exists() else folder.parent) / _CHECKPOINTS
        self.scratch = temporary
        self.staging = temporary / "staging"
        self.staging.mkdir()

    def claim_name(self) -> None:
        if not self.named_by_user:
            self.folder = claim(self.folder)
            self.claimed = True

    def publish(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        if not self.folder.exists():
            self.staging.rename(self.folder)
            return
        for name in sorted(os.listdir(self.staging), key=RECORD.__eq__):  # noqa: PTH208
            (self.staging / name).replace(self.folder / name)


@contextmanager
def open_workspace(folder: Path, named_by_user: bool, force: bool = False) -> Iterator[Workspace]:
    """Refuses a folder that is not safe to write, and clears what killed jobs left around it."""
    for name in _ALWAYS:
        check_replaceable(folder / name, force or not named_by_user)
    for place in {Path(), REPORTS, folder, *folder.parents}:
        clear_abandoned(place)
        clear_abandoned(place / _CHECKPOINTS)
    with scratch_folder(_nearest_existing(folder if named_by_user else folder.parent)) as temporary:
        workspace = Workspace(folder, named_by_user, temporary)
        try:
            yield workspace
        finally:
            if workspace.claimed and not any(workspace.folder.iterdir()):
                workspace.folder.rmdir()
