"""The metadata that a written model carries, so that it can be used again with no flags."""

import json
from typing import Any

from ncmi_audit.errors import AuditError
from ncmi_audit.options import Preparation, parse

KEY = "ncmi_audit"
VERSION = 1


def encode(preparation: Preparation, arch: str | None = None) -> str:
    return json.dumps({"version": VERSION, "arch": arch} | preparation.given())


def decode(text: Any, origin: str) -> tuple[Preparation, str | None]:
    """The preparation, and the name of the architecture if there is one."""
    try:
        values = json.loads(text)
        version = values.pop("version")
        arch = values.pop("arch", None)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise AuditError(f"The {KEY} metadata of {origin} is damaged.", "Write the model again.") from None
    if version != VERSION:
        raise AuditError(
            f"{origin} has metadata of version {version}; this release reads {VERSION}.", "Upgrade ncmi-audit."
        )
    return parse(Preparation, values, f"the metadata of {origin}"), arch if isinstance(arch, str) else None


def stamp(model: Any, preparation: Preparation) -> None:
    """Put the metadata into an ONNX model, in place of any earlier."""
    entry = next((entry for entry in model.metadata_props if entry.key == KEY), None) or model.metadata_props.add()
    entry.key = KEY
    entry.value = encode(preparation)


def stamped_size(model: Any, preparation: Preparation) -> int:
    """The bytes that an ONNX model will have after `stamp`."""
    entries = type(model)(metadata_props=model.metadata_props)
    before = entries.ByteSize()
    stamp(entries, preparation)
    return model.ByteSize() + entries.ByteSize() - before
