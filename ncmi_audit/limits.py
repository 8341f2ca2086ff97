"""The stated limits. Input past one is refused before memory is spent on it."""

from pathlib import Path

from ncmi_audit.errors import AuditError

MIB = 2**20
IMAGE_PIXELS = 80_000_000
IMAGE_BYTES = 256 * MIB
INPUT_SIDE = 4096
OUTPUTS = 100_000
TABLE_CELLS = 50_000_000  # classes present × outputs; the sums are five float64 tables of this size
TEXT_BYTES = 512 * MIB
ONNX_BYTES = 2047 * MIB  # protobuf cannot hold more
CHECKPOINT_BYTES = 16_384 * MIB
SLICES = 1000
JSON_KEYS = 200
ARCHIVE_MEMBERS, ARCHIVE_DEPTH = 2_000_000, 50
EXPANSION, ALWAYS_UNPACKED = 100, 256 * MIB  # an archive may unpack to that many times its size, and this much more


def check_size(path: Path, most: int, remedy: str) -> None:
    if not path.is_file():
        raise AuditError(f"There is no file {path}.", "Check the path.")
    if (size := path.stat().st_size) > most:
        raise AuditError(f"{path} holds {size / MIB:,.0f} MiB; the limit is {most / MIB:,.0f} MiB.", remedy)


def check_unpacked(path: Path, size: int, members: int = 0) -> None:
    if members > ARCHIVE_MEMBERS:
        raise AuditError(f"{path} is past the limit of {ARCHIVE_MEMBERS:,} files in an archive.", "Unpack it first.")
    if size > EXPANSION * path.stat().st_size + ALWAYS_UNPACKED:
        raise AuditError(
            f"{path} is past the limit for an archive: it unpacks to over {EXPANSION} times its size.",
            "If you trust it, unpack it yourself.",
        )


def check_table(classes: int, outputs: int) -> None:
    if classes * outputs > TABLE_CELLS:
        raise AuditError(
            f"{classes:,} classes × {outputs:,} outputs is past the limit of {TABLE_CELLS:,} centroid entries.",
            f"Score at most {TABLE_CELLS // outputs:,} classes at a time.",
        )
