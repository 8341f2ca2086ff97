"""Flags, made from the fields of the settings so that the two cannot drift apart."""

from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from ncmi_audit.settings import CONFIG_NAME, Options, flag

_HEADINGS = {"ModelOptions": "Model", "DataOptions": "Data", "RunOptions": "Audit"}


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _option(name: str, field: FieldInfo) -> click.Option:
    """Values stay text here: the settings parse them, as they do the config's."""
    if field.annotation is bool:
        return click.Option([flag(name)], is_flag=True, default=None, help=field.description)
    default = ",".join(field.default) if isinstance(field.default, list) else field.default
    text = f"{field.description} [default: {default}]" if default or default == 0 else field.description
    listed = (field.title or "").endswith("...")
    return click.Option(
        [flag(name)], metavar=field.title or "|".join(_choices(field.annotation)), help=text, multiple=listed
    )


class JobCommand(click.Command):
    """A command whose flags are the fields of some groups of settings, and whose help keeps those groups."""

    def __init__(self, *args: Any, groups: tuple[type[Options], ...], without: str = "", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sections = {
            _HEADINGS.get(group.__name__, group.__name__): [
                _option(name, field) for name, field in group.model_fields.items() if name not in without.split()
            ]
            for group in groups
        }
        config = click.Option(
            ["--config"], metavar="FILE", help=f"Settings in TOML. [default: {CONFIG_NAME}, if there]"
        )
        self.sections["Audit"].append(config)
        self.params += [option for options in self.sections.values() for option in options]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in self.sections.items():
            with formatter.section(heading):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))], col_max=28)


def job_command(*groups: type[Options], without: str = "") -> Callable[[Callable[..., Any]], click.Command]:
    return click.command(cls=JobCommand, groups=groups, without=without)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The flags that were passed. A repeated list flag adds up."""
    joined = {name: ",".join(value) or None if isinstance(value, tuple) else value for name, value in values.items()}
    return {name: value for name, value in joined.items() if value is not None and value is not False}
