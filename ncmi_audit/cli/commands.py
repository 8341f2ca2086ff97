"""The commands, and how each ends: 0 done, 2 input refused, 3 a gate failed or the result must not ship."""

import gc
import io
import signal
import sys
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from ncmi_audit import registry
from ncmi_audit.cli.options import JobCommand, given
from ncmi_audit.cli.summary import summarise
from ncmi_audit.config import CONFIG_NAME, combine, command_line, read_config
from ncmi_audit.errors import AuditError
from ncmi_audit.options import Preset
from ncmi_audit.progress import printable, say
from ncmi_audit.settings import Gates, PipelineOptions, Settings

REFUSED, GATE_FAILED, INTERRUPTED = 2, 3, 130
_RUN = Preset(
    help="""Audit models on labelled images. With several, the first is the baseline.

    MODEL is a file, a folder or a hub name that an installed loader reads: `ncmi-audit plugins` lists them. With none,
    the config's models are audited. An earlier report's folder serves as the baseline, and several give a trend. With
    --stages, or [[stages]] in the config, they are applied to the model and the result is signed off.
    """,
    stages=list,
    offers=lambda stage: True,
    without=(),
)
_MONITOR = Preset(
    help="""Run a model on unlabelled images, and estimate how often it is wrong on them.

    --data has the new images and --reference labelled ones, on which it learns what a loss of accuracy looks like.
    --min-accuracy gates on the estimate.
    """,
    stages=list,
    offers=lambda stage: False,
    without=(*PipelineOptions.model_fields, *(Gates.model_fields.keys() - {"min_accuracy"}), "probes"),
    takes_reference=True,
)


def _stop(cause: str, remedy: str, status: int = REFUSED) -> NoReturn:
    click.echo(printable(f"Error: {cause}\n{remedy}".strip()), err=True)
    sys.exit(status)


class Main(click.Group):
    """The commands that make models are plugins. Each command's flags are built only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({"run", "monitor", *self.commands, *registry.installed("commands")})

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name == "run":
            models = click.Argument(["models"], nargs=-1, metavar="MODEL...")
            return JobCommand(name, _RUN, [models], partial(_job, name, False))
        if name == "monitor":
            return JobCommand(name, _MONITOR, [click.Argument(["model"], required=False)], partial(_job, name, False))
        if name in self.commands or name not in registry.installed("commands"):
            return self.commands.get(name)
        try:
            found = registry.load("commands", name)
        except AuditError as error:
            return click.Command(name, callback=partial(_stop, error.cause, error.remedy), help="BROKEN")
        if not isinstance(found, Preset):
            return found
        arguments = [click.Argument(["model"], required=False)] if found.takes_model else []
        return JobCommand(name, found, arguments, partial(_job, name, found.takes_model))

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # λ and class names must survive a console that lacks them
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():  # so that being killed also cleans up
            for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
                    signal.signal(number, signal.default_int_handler)
                    ctx.call_on_close(partial(signal.signal, number, signal.SIG_DFL))
        try:
            return super().invoke(ctx)
        except AuditError as error:
            _stop(error.cause, error.remedy)
        except KeyboardInterrupt:
            _stop(
                "Interrupted; no report was written.",
                "A training run goes on from its checkpoint with --resume.",
                INTERRUPTED,
            )
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f" ({error.filename})" if error.filename else ""
            _stop(
                f"{error.strerror or error}{place}.",
                "Check the path, its permissions and the free space. No report was written.",
            )


@click.group(cls=Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ncmi-audit")
def main() -> None:
    """Score, probe, fine-tune and compress an image classifier, and sign it off in one HTML report.

    Exit status: 0 done, 2 input refused, 3 a gate failed or the result must not ship.
    """


def _settings(name: str, recall: bool, sources: Sequence[str], values: dict[str, Any]) -> tuple[Settings, str]:
    """The job's settings, and a command that repeats it. With `recall`, the latest run fills in what is missing."""
    flags = given(values)
    asked = flags.pop("config", None)
    path = Path(asked or CONFIG_NAME)
    config = read_config(path) if asked or path.exists() else {}
    if recall:
        no_model = not sources
        no_data = "data" not in flags
        if taken := ["model"] * (no_model and bool(config.get("models"))) + ["data"] * (no_data and "data" in config):
            say(f"Using the {' and the '.join(taken)} from {path}.")
        no_model = no_model and "model" not in taken
        no_data = no_data and "data" not in taken
        if no_model or no_data:
            from ncmi_audit.jobs.latest import from_latest_run

            known = [*sources, *(table["source"] for table in config.get("models", [])), None][0]
            source, flags = from_latest_run(known, no_data, flags, config)
            sources = [source]
    return combine(config, flags, sources), command_line(name, sources, flags | ({"config": path} if config else {}))


def _job(name: str, recall: bool, /, models: Sequence[str] = (), model: str | None = None, **values: Any) -> None:
    settings, command = _settings(name, recall, [model] if model else models, values)
    gc.disable()  # importing torch makes a million objects and no garbage
    try:
        from ncmi_audit.jobs.dispatch import execute
        from ncmi_audit.jobs.job import Request
        from ncmi_audit.jobs.latest import remember
    finally:
        gc.freeze()
        gc.enable()
    if outcome := execute(Request(name, command, settings)):
        if name == "run" and not outcome.audit.output:
            remember(outcome.folder)
        click.echo(summarise(outcome.audit, outcome.folder))
        if not outcome.audit.passed:
            sys.exit(GATE_FAILED)


@main.command
@click.argument("folder", type=Path, metavar="DIR")
def report(folder: Path) -> None:
    """Draw a report again from its stored results, with no model or data."""
    from ncmi_audit.jobs.stored import redraw

    click.echo(printable(f"Report: {redraw(folder)}"))


@main.command
def plugins() -> None:
    """List the installed plugins, and any that are broken."""
    for kind in registry.KINDS:
        click.echo(f"{kind}:")
        for name, points in registry.installed(kind).items():
            try:
                about = registry.about(registry.load(kind, name))
                registry.options(kind, name)
            except AuditError as error:
                about = f"BROKEN: {error.cause}"
            click.echo(printable(f"  {name:<13} {about} [{registry.package(points[0])}]"))
