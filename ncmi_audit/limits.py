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


def check_size(path: Path, most: int, remedy: str) -> None:
    if not path.is_file():
        raise AuditError(f"There is no file {path}.", "Check the path.")
    if (size := path.stat().st_size) > most:
        raise AuditError(f"{path} holds {size / MIB:,.0f} MiB; the limit is {most / MIB:,.0f} MiB.", remedy)


def check_table(classes: int, outputs: int) -> None:
    if classes * outputs > TABLE_CELLS:
        raise AuditError(
            f"{classes:,} classes × {outputs:,} outputs is past the limit of {TABLE_CELLS:,} centroid entries.",
            f"Score at most {TABLE_CELLS // outputs:,} classes at a time.",
        )
