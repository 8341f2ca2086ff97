"""What the user sees while waiting. All of it goes to stderr, and bars only to a terminal."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_bar_open = False


def printable(text: str) -> str:
    """File and class names must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Tell the user of a choice made on their behalf."""
    if _speaks():
        print(printable(message), file=sys.stderr)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate under a bar with a time estimate. Only the outermost loop gets one."""
    global _bar_open
    if _bar_open or not (_speaks() and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track as bar

    _bar_open = True
    try:
        yield from bar(items, escape(printable(description)), total, console=Console(stderr=True), transient=True)
    finally:
        _bar_open = False
