"""Prints docs/commands.md from the command line's own help: `make reference`."""

import click

from ncmi_audit.cli import main
from ncmi_audit.cli.options import JobCommand


def reference():
    parts = [
        "# Command reference\n\nGenerated from `--help` by `make reference`. A group of options is listed "
        "where it first occurs."
    ]
    top, listed = click.Context(main, info_name="ncmi-audit", terminal_width=110, **main.context_settings), set()
    parts.append(f"```text\n{main.get_help(top)}\n```")
    for name in ("demo", "run", "finetune", "calibrate", "train", "compress", "monitor", "report", "plugins"):
        command = main.get_command(top, name)
        blocks = command.get_help(click.Context(command, top, name, terminal_width=110)).split("\n\n")
        if isinstance(command, JobCommand):
            shared = [heading for heading in command.sections if heading in listed]
            blocks = [block for block in blocks if block.partition(":\n")[0] not in shared]
            blocks += [f"Also: the options under {', '.join(shared)}."] if shared else []
            listed.update(set(command.sections) - {"This command"})
        parts.append(f"## {name}\n\n```text\n" + "\n\n".join(blocks) + "\n```")
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
