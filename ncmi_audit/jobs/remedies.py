"""Ending each finding that a command can mend with that command."""

from contextlib import suppress

from ncmi_audit import registry
from ncmi_audit.config import command_line
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.job import Request
from ncmi_audit.options import ModelOptions, Preset
from ncmi_audit.record import Audit, ModelRecord
from ncmi_audit.settings import DataOptions, Settings

_DATA = {*DataOptions.model_fields, "train", "holdout", "group_by"} - {"limit", "slice_by", "reference"}


def _presets() -> dict[str, Preset]:
    found = {}
    for name in registry.installed("commands"):
        with suppress(AuditError):
            if isinstance(preset := registry.load("commands", name), Preset):
                found[name] = preset
    return found


def _line(name: str, model: ModelRecord, settings: Settings) -> str:
    """With what was stated of the model and the data. A written model states the rest itself."""
    entry = next((entry for entry in settings.entries() if entry.source == model.source), None)
    stated = entry.given() if entry else {"preprocess": settings.preprocess}
    flags = {key: value for key, value in settings.given().items() if key in _DATA}
    flags |= {key: value for key, value in stated.items() if key in ModelOptions.model_fields and value}
    if isinstance(flags.get("classes"), list):  # only a file can be a flag
        del flags["classes"]
    without = _presets()[name].without
    return command_line(name, [model.source], {key: value for key, value in flags.items() if key not in without})


def _command(topic: str, model: ModelRecord, audit: Audit, request: Request) -> str | None:
    offers = {name: preset.mends[topic] for name, preset in _presets().items() if topic in preset.mends}
    in_memory = not request.settings.data or (request.model is not None and not model.files)
    if not offers or in_memory or model.device == "none":
        return None
    if model.parent and audit.compression:  # a compressed file is the end of the road
        if offers.get(request.kind) and request.command.startswith("ncmi-audit"):
            return f"{request.command} {offers[request.kind]}"
        model = audit.with_role("original")[0]
    name = min(offers, key=lambda name: len(offers[name]))
    return f"{_line(name, model, request.settings)} {offers[name]}".strip()


def add_commands(audit: Audit, request: Request) -> None:
    for model in audit.models:
        for finding in model.findings:
            if finding.topic and (command := _command(finding.topic, model, audit, request)):
                finding.action = f"{finding.action} Run: {command}".strip()
