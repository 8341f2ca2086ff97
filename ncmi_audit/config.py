"""From a config file and flags to a job's settings, and back to a command that repeats it."""

import re
import shlex
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from ncmi_audit import registry
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import flag, parse
from ncmi_audit.settings import Settings, table_of

CONFIG_NAME = "ncmi-audit.toml"
_TEXT_PATHS = {"source", "teacher", "arch", "teacher_arch", "preprocess"}  # a path, unless it is some other name


def _path_keys() -> set[str]:
    fields = (registry.plugin_fields() | Settings.model_fields).items()
    return _TEXT_PATHS | {name for name, field in fields if Path in (field.annotation, *get_args(field.annotation))}


def _parsed(values: dict[str, Any], origin: str) -> Settings:
    """The core's part of `values`. A key that no installed plugin declares either is an error."""
    declared = registry.plugin_fields()
    return parse(Settings, {name: value for name, value in values.items() if name not in declared}, origin)


def _anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Keys may be spelled as flags are, and paths are relative to the config file."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in _path_keys() & values.keys():
        text = values[key]
        if not isinstance(text, str) or re.match(r"\w{2,}:", text) or (key.endswith("arch") and ".py:" not in text):
            continue
        if re.search(r"[\x00-\x1f]", text):
            raise AuditError(
                f"In the config, {key} = {text!r}: inside double quotes TOML reads a backslash as an escape.",
                "Write the path with forward slashes or in single quotes.",
            )
        values[key] = str(folder / Path(text.replace("\\", "/")).expanduser())
    return values


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = _anchored(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise AuditError(
            f"The config {path} cannot be read: {brief(error)}",
            "Save it as TOML in UTF-8, and write paths with forward slashes or in single quotes.",
        ) from None
    if isinstance(models := values.get("models"), list):
        values["models"] = [_anchored(m if isinstance(m, dict) else {"source": m}, path.parent) for m in models]
    if isinstance(stages := values.get("stages"), list):
        values["stages"] = [_anchored(stage, path.parent) if isinstance(stage, dict) else stage for stage in stages]
    return values | _parsed(values, str(path)).model_dump(exclude_unset=True)


def combine(config: dict[str, Any], flags: dict[str, Any], sources: Sequence[str] = ()) -> Settings:
    """Flags win over the config, its tables included. `sources` replace the config's list of models."""
    tables = [table_of(config, source) for source in sources] or config.get("models", [])
    models = [{name: value for name, value in table.items() if name not in flags} for table in tables]
    settings = _parsed(config | flags | {"models": models}, "the options").stated_by(config, flags)
    if "stages" in flags and not any(stage.model_extra for stage in settings.stages):
        settings.stages = settings.stage_entries([stage.name for stage in settings.stages])
    return settings


def command_line(name: str, sources: Sequence[str], flags: dict[str, Any]) -> str:
    texts = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for key, value in flags.items()
    }
    pairs = ([flag(key)] if flags[key] is True else [flag(key), text] for key, text in texts.items())
    return shlex.join(["ncmi-audit", name, *sources, *(word for pair in pairs for word in pair)])
