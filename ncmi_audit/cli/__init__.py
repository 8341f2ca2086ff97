"""The command line. Nothing heavy is imported until a command runs."""

import atexit
import os
import sys
from contextlib import suppress

from ncmi_audit.cli.commands import main

__all__ = ["launch", "main"]


def launch() -> None:
    """`main` as a whole process, without the third of a second that Python takes to dismantle torch's modules."""
    status: list[int] = []

    @atexit.register  # before the libraries register theirs, so that it runs after them
    def leave() -> None:
        if status:
            with suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status[0])

    try:
        main(prog_name="ncmi-audit")
    except SystemExit as end:
        status += [end.code] if isinstance(end.code, int) else []
        raise
