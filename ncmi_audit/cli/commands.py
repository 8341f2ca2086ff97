"""The commands, and how each ends: 0 done, 2 input refused, 3 a gate failed or the result must not ship."""

import gc
import io
import signal
import sys
import threading
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import click

from ncmi_audit import registry
from ncmi_audit.cli.options import given, job_command
from ncmi_audit.cli.summary import summarise
from ncmi_audit.errors import AuditError
from ncmi_audit.progress import printable, say
from ncmi_audit.settings import (
    CONFIG_NAME,
    Compression,
    DataOptions,
    Gates,
    ModelOptions,
    RunOptions,
    Settings,
    Training,
    combine,
    command_line,
    read_config,
)

REFUSED, GATE_FAILED, INTERRUPTED = 2, 3, 130
_COMMON = (DataOptions, ModelOptions, RunOptions, Gates)
_MODULES = {"run": "run", "finetune": "learn", "train": "learn", "compress": "compress"}


def _stop(cause: str, remedy: str, status: int = REFUSED) -> NoReturn:
    click.echo(printable(f"Error: {cause}\n{remedy}".strip()), err=True)
    sys.exit(status)


class Main(click.Group):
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


def _settings(name: str, sources: Sequence[str], values: dict[str, Any]) -> tuple[Settings, str]:
    """The job's settings, and a command that repeats it."""
    flags = given(values)
    asked = flags.pop("config", None)
    path = Path(asked or CONFIG_NAME)
    config = read_config(path) if asked or path.exists() else {}
    if name in ("finetune", "compress"):
        no_model, no_data = not sources, "data" not in flags
        if taken := ["model"] * (no_model and bool(config.get("models"))) + ["data"] * (no_data and "data" in config):
            say(f"Using the {' and the '.join(taken)} from {path}.")
        no_model, no_data = no_model and "model" not in taken, no_data and "data" not in taken
        if no_model or no_data:
            from ncmi_audit.jobs.latest import from_latest_run

            known = [*sources, *(table["source"] for table in config.get("models", [])), None][0]
            source, flags = from_latest_run(known, no_data, flags, config)
            sources = [source]
    return combine(config, flags, sources), command_line(name, sources, flags | ({"config": path} if config else {}))


def _job(name: str, sources: Sequence[str], values: dict[str, Any]) -> None:
    settings, command = _settings(name, sources, values)
    gc.disable()  # importing torch makes a million objects and no garbage
    try:
        work = getattr(import_module(f"ncmi_audit.jobs.{_MODULES[name]}"), name)
    finally:
        gc.freeze()
        gc.enable()
    if outcome := work(settings, command):
        if name == "run":
            import_module("ncmi_audit.jobs.latest").remember(outcome.folder)
        click.echo(summarise(outcome.audit, outcome.folder))
        if not outcome.audit.passed:
            sys.exit(GATE_FAILED)


@main.command
@click.option("--out", type=Path, metavar="DIR", help="The folder to write. [default: reports/demo-<time>]")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where models run.")
def demo(out: Path | None, device: str) -> None:
    """Train tiny models on digits, then audit, fine-tune and compress them. Needs no network."""
    from ncmi_audit.demo import run_demo

    for outcome in run_demo(out, device):
        click.echo(summarise(outcome.audit, outcome.folder) + "\n")


@job_command(*_COMMON)
@click.argument("models", nargs=-1, metavar="MODEL...")
def run(models: tuple[str, ...], **values: Any) -> None:
    """Audit models on labelled images. With several, the first is the baseline.

    MODEL is an .onnx file, PyTorch weights, timm:NAME, torchvision:NAME, hf:NAME, a Hugging Face folder, or saved
    logits. With none, the config's models are audited.
    """
    _job("run", models, values)


@job_command(Training, *_COMMON)
@click.argument("model", required=False)
def finetune(model: str | None, **values: Any) -> None:
    """Fine-tune a model, with the CMIC loss by default, and audit it before and after.

    With no MODEL or --data, they come from the config, else from the latest run in this folder.
    """
    _job("finetune", (model,) if model else (), values)


@job_command(Training, *_COMMON, without="classes layout outputs")
def train(**values: Any) -> None:
    """Train --arch from fresh weights, and audit it."""
    _job("train", (), values)


@job_command(Compression, Training, *_COMMON, without="control")
@click.argument("model", required=False)
def compress(model: str | None, **values: Any) -> None:
    """Make a smaller ONNX model that stays within --max-drop (1 point by default), and sign it off.

    With no MODEL or --data, they come from the config, else from the latest run in this folder.
    """
    _job("compress", (model,) if model else (), values)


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
                about = (registry.load(kind, name).__doc__ or "").strip().partition("\n")[0]
            except AuditError as error:
                about = f"BROKEN: {error.cause}"
            click.echo(printable(f"  {name:<13} {about} [{registry.package(points[0])}]"))


for _command in (run, finetune, train, compress):
    main.add_command(_command)
