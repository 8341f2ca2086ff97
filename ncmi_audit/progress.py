"""What the user sees while waiting. All of it goes to stderr, as bars in a terminal and as plain lines in a log."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")
_LINE_EVERY = 30.0  # seconds
_bar_open = False
_last_line = 0.0


def printable(text: str) -> str:
    """File and class names must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Tell the user of a choice made on their behalf."""
    if _speaks():
        print(printable(message), file=sys.stderr)


def _logged(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    global _last_line
    began = time.monotonic()
    total = total or (len(items) if isinstance(items, Sized) else None)
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - max(began, _last_line) > _LINE_EVERY:
            _last_line = now
            left = f" of {total:,}, about {(now - began) * (total - done) / done:,.0f} s left" if total else " done"
            say(f"{description}: {done:,}{left}.")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate under a bar with a time estimate. Only the outermost loop gets one."""
    global _bar_open
    if _bar_open or not (_speaks() and sys.stderr.isatty()):
        yield from items if _bar_open else _logged(items, description, total)
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track as bar

    _bar_open = True
    try:
        yield from bar(items, escape(printable(description)), total, console=Console(stderr=True), transient=True)
    finally:
        _bar_open = False
