"""Measuring latency."""

import statistics
import time
from collections.abc import Callable, Sequence


def latencies(calls: Sequence[Callable[[], object]], rounds: int = 7, seconds: float = 0.04) -> list[float]:
    """Median milliseconds for each call. They take turns, so that a busy moment slows all of them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            call()  # brings its weights back into the cache
            now = first = time.perf_counter()
            while now - first < seconds:
                call()
                before = now
                now = time.perf_counter()
                own.append(now - before)
    return [1000 * statistics.median(own) for own in times]
