"""The command line. Nothing heavy is imported until a command runs."""

from ncmi_audit.cli.commands import main

__all__ = ["main"]
