"""The metadata that a written model carries, so that it can be used again with no flags."""

import json
from typing import Any

from ncmi_audit.errors import AuditError
from ncmi_audit.options import Preparation, parse

KEY = "ncmi_audit"
VERSION = 1


def encode(preparation: Preparation, arch: str | None = None) -> str:
    mark = {"worked_out": True} if preparation.worked_out else {}
    return json.dumps({"version": VERSION, "arch": arch} | preparation.given() | mark)


def decode(text: Any, origin: str) -> tuple[Preparation, str | None]:
    """The preparation, and the name of the architecture if there is one."""
    try:
        values = json.loads(text)
        version = values.pop("version")
        arch = values.pop("arch", None)
        worked_out = bool(values.pop("worked_out", False))
    except (ValueError, TypeError, KeyError, AttributeError):
        raise AuditError(f"The {KEY} metadata of {origin} is damaged.", "Write the model again.") from None
    if version != VERSION:
        raise AuditError(
            f"{origin} has metadata of version {version}; this release reads {VERSION}.", "Upgrade ncmi-audit."
        )
    preparation = parse(Preparation, values, f"the metadata of {origin}").marked(worked_out)
    return preparation, arch if isinstance(arch, str) else None


def _clear_traces(graph: Any) -> None:
    for node in graph.node:
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *[attribute.g] * attribute.HasField("g")):
                _clear_traces(inner)


def clear_traces(model: Any) -> None:
    """An exporter notes on each node where its code was, with the author's paths."""
    for graph in (model.graph, *model.functions):
        _clear_traces(graph)


def stamp(model: Any, preparation: Preparation) -> None:
    """Make an ONNX model ready to write: with this metadata in place of any earlier, and no traces."""
    clear_traces(model)
    entry = next((entry for entry in model.metadata_props if entry.key == KEY), None) or model.metadata_props.add()
    entry.key = KEY
    entry.value = encode(preparation)


def stamped_size(model: Any, preparation: Preparation) -> int:
    """The bytes that an ONNX model will have after `stamp`."""
    clear_traces(model)
    entries = type(model)(metadata_props=model.metadata_props)
    before = entries.ByteSize()
    stamp(entries, preparation)
    return model.ByteSize() + entries.ByteSize() - before
