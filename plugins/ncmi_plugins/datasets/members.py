"""The files in a zip or tar archive, read where they lie."""

import gzip
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from ncmi_audit import limits
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.toolkit import visible
from ncmi_plugins.datasets.files import as_text

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
Members = dict[PurePosixPath, Callable[[], bytes]]
_Entry = tuple[str, int, Callable[[], bytes]]  # a name, a size, and how to read it


def _in_zip(path: Path) -> Iterator[_Entry]:
    archive = zipfile.ZipFile(path)

    def read(info: zipfile.ZipInfo) -> bytes:
        try:
            return archive.read(info)
        except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise OSError(brief(error)) from None

    for info in archive.infolist():
        if info.flag_bits & 1:
            raise AuditError(f"{path} needs a password.", "Unpack it first.")
        if not info.is_dir():
            yield info.filename, info.file_size, partial(read, info)


def _gunzipped(path: Path) -> IO[bytes]:
    """A compressed stream cannot be read out of order."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115  it lives as long as its readers
    with gzip.open(path) as stream:
        while block := stream.read(16 * limits.MIB):
            spool.write(block)
            limits.check_unpacked(path, spool.tell())
    spool.seek(0)
    return spool


def _in_tar(path: Path) -> Iterator[_Entry]:
    spool = None if path.suffix.lower() == ".tar" else _gunzipped(path)
    lock = threading.Lock()

    def read(start: int, size: int) -> bytes:
        """No file stays open, since a dataset may have thousands of shards."""
        with lock if spool else path.open("rb") as opened:
            file: IO[bytes] = spool or opened  # type: ignore[assignment]
            file.seek(start)
            return file.read(size)

    with tarfile.open(None if spool else path, "r:", spool) as archive:
        for info in archive:
            if not (info.isdir() or (info.isreg() and not info.issparse())):
                raise AuditError(f"{path} holds {info.name}, which is a link or no plain file.", "Unpack it first.")
            if info.isreg():
                yield info.name, info.size, partial(read, info.offset_data, info.size)


def members(path: Path) -> Members:
    """Without what operating systems leave behind. Nothing is ever written under a member's name."""
    found: Members = {}
    total = 0
    try:
        for count, (name, size, read) in enumerate(
            _in_zip(path) if path.suffix.lower() == ".zip" else _in_tar(path), 1
        ):
            total += size
            limits.check_unpacked(path, total, count)
            member = PurePosixPath(as_text(name).replace("\\", "/"))
            if member.is_absolute() or ".." in member.parts or ":" in "".join(member.parts[:1])[:2]:
                raise AuditError(f"{path} holds {name}, whose path leads outside it.", "Pack it with relative paths.")
            if size > limits.IMAGE_BYTES:
                most = limits.IMAGE_BYTES // limits.MIB
                raise AuditError(
                    f"{name} in {path} is past the limit of {most} MiB for a file.", "Pack it without that."
                )
            if len(member.parts) > limits.ARCHIVE_DEPTH:
                raise AuditError(
                    f"{path} is past the limit of {limits.ARCHIVE_DEPTH} nested folders.", "Pack it again."
                )
            if member in found:
                raise AuditError(f"{path} holds {name} twice.", "Pack it again.")
            if all(map(visible, member.parts)):
                found[member] = read
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise AuditError(f"{path} cannot be read as an archive: {brief(error)}", "Download it again.") from None
    return found
