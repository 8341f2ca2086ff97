"""Scratch folders that outlive no process for long, and files that are never seen half-written."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".ncmi-audit-"


def _lock_of(scratch: Path) -> FileLock:
    return FileLock(f"{scratch}.lock", timeout=0)


@contextmanager
def _owning(scratch: Path) -> Iterator[None]:
    """The system drops a lock when its process dies, however it dies."""
    with _lock_of(scratch) as lock:
        try:
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)


def clear_abandoned(folder: Path) -> None:
    """Remove the scratch folders of processes that were killed."""
    for scratch in folder.glob(_PREFIX + "[0-9a-f]" * 12):
        with suppress(OSError), _owning(scratch):  # a lock that is held times out, which is an OSError
            pass


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    clear_abandoned(parent)
    scratch = parent / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
    with _owning(scratch):
        scratch.mkdir()
        yield scratch


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which then takes the place of `target` in one step."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(target.parent) as scratch:
        yield scratch / target.name
        (scratch / target.name).replace(target)
