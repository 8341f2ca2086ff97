"""Flags, made from the fields of the settings so that the two cannot drift apart."""

from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from ncmi_audit import registry
from ncmi_audit.config import CONFIG_NAME
from ncmi_audit.options import ModelOptions, Options, Preset, TrainOptions, flag
from ncmi_audit.settings import DataOptions, Gates, PipelineOptions, RunOptions

_CORE: dict[str, type[Options]] = {"Data": DataOptions, "Model": ModelOptions, "Audit": RunOptions, "Gates": Gates}
_SINGULAR = {
    "models": "Model loader",
    "datasets": "Dataset loader",
    "probes": "Probe",
    "losses": "Loss",
    "stages": "Stage",
}


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _option(name: str, field: FieldInfo) -> click.Option:
    """Values stay text here: the settings parse them, as they do the config's."""
    if field.annotation is bool:
        return click.Option([flag(name)], is_flag=True, default=None, help=field.description)
    default = ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
    text = f"{field.description} [default: {default}]" if default or default == 0 else field.description
    listed = (field.title or "").endswith("...")
    return click.Option(
        [flag(name)], metavar=field.title or "|".join(_choices(field.annotation)), help=text, multiple=listed
    )


def _sections(preset: Preset) -> dict[str, list[click.Option]]:
    """Each flag once, under the first that declares it. The training flags are shared, and stand together."""
    stages = [
        options for (kind, name), options in registry.all_options().items() if kind == "stages" and preset.offers(name)
    ]
    trains = any(issubclass(options, TrainOptions) for options in stages)
    plugins = {
        f"{_SINGULAR[kind]} {name}": options
        for (kind, name), options in registry.all_options().items()
        if kind != "commands"
        and (kind != "losses" or trains)
        and (kind != "stages" or preset.offers(name))
        and (kind != "probes" or "probes" not in preset.without)
    }
    groups: dict[str, type[Options]] = {
        "This command": preset.options,
        **_CORE,
        "Making a model": PipelineOptions,
        **plugins,
    }
    sections: dict[str, list[click.Option]] = {}
    listed = set(preset.without) | (set() if preset.takes_reference else {"reference"})
    for heading, options in groups.items():
        for name, field in options.model_fields.items():
            if name not in listed:
                listed.add(name)
                sections.setdefault("Training" if name in TrainOptions.model_fields else heading, []).append(
                    _option(name, field)
                )
    config = click.Option(["--config"], metavar="FILE", help=f"Settings in TOML. [default: {CONFIG_NAME}, if there]")
    sections["Audit"].append(config)
    return sections


class JobCommand(click.Command):
    """A command whose flags are the core's settings and the installed plugins' options, in groups."""

    def __init__(
        self, name: str, preset: Preset, arguments: list[click.Argument], callback: Callable[..., None]
    ) -> None:
        self.sections = _sections(preset)
        options = [option for options in self.sections.values() for option in options]
        super().__init__(name, callback=callback, params=[*arguments, *options], help=preset.help)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in self.sections.items():
            with formatter.section(heading):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))], col_max=28)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The flags that were passed. A repeated list flag adds up."""
    joined = {name: ",".join(value) or None if isinstance(value, tuple) else value for name, value in values.items()}
    return {name: value for name, value in joined.items() if value is not None and value is not False}
