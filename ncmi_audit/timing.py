"""Measuring latency."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice


def _turn(call: Callable[[], object], seconds: float) -> Iterator[float]:
    call()  # brings its weights back into the cache
    now = first = time.perf_counter()
    while now - first < seconds:
        before = time.perf_counter()
        call()
        now = time.perf_counter()
        yield now - before


def latencies(
    calls: Sequence[Callable[[], object]], rounds: int = 7, seconds: float = 0.04, most: int = sys.maxsize
) -> list[float]:
    """Median milliseconds for each call. They take turns, so that a busy moment slows all of them alike.

    A turn ends after `seconds`, or after `most` calls.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            own += islice(_turn(call, seconds), most)
    return [1000 * statistics.median(own) for own in times]
