"""Decoding in other processes, since Python's own work on each image keeps threads from filling many cores.

Files are read in this process, whose readers hold locks and open archives. Pixels come back through memory that was
mapped before the fork, which needs no room in /dev/shm.
"""

import gc
import mmap
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import numpy as np

Decode = Callable[[int, bytes], np.ndarray]  # from an index and its file to C×H×W pixels


def can_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def _serve(decode: Decode, slot: np.ndarray, pipe: Connection, others: list[Connection]) -> None:
    """An image that fails is left to the caller, who then meets the same error."""
    gc.freeze()  # to collect the parent's garbage could call CUDA, which a fork may not
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in others:  # or they would outlive a parent that is killed
        other.close()
    with suppress(EOFError, OSError):
        while True:
            done = []
            for place, (index, file) in enumerate(pipe.recv()):
                with suppress(Exception):
                    np.copyto(slot[place], decode(index, file), "no")
                    done.append(place)
            pipe.send(done)
    os._exit(0)


class Decoders:
    """Call it from up to `workers` threads, with up to `most` files at a time."""

    def __init__(self, decode: Decode, shape: tuple[int, int, int], most: int, workers: int) -> None:
        forks = multiprocessing.get_context("fork")
        self._idle = SimpleQueue[tuple[Connection, np.ndarray]]()
        self._pipes: list[Connection] = []
        self._processes = []
        channels, height, width = shape
        for _ in range(workers):
            memory = np.frombuffer(mmap.mmap(-1, most * channels * height * width), np.uint8)
            slot = memory.reshape(most, height, width, channels).transpose(0, 3, 1, 2)  # as Pillow lays pixels out
            ours, theirs = forks.Pipe()
            self._pipes.append(ours)
            self._processes.append(forks.Process(target=_serve, args=(decode, slot, theirs, self._pipes), daemon=True))
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # it takes no thread's lock
                self._processes[-1].start()
            theirs.close()
            self._idle.put((ours, slot))

    def __call__(self, files: Sequence[tuple[int, bytes]]) -> dict[int, np.ndarray]:
        """By index, without those that failed."""
        pipe, slot = self._idle.get()
        try:
            pipe.send(files)
            return {files[place][0]: slot[place].copy("K") for place in pipe.recv()}
        except (EOFError, OSError):  # the process was killed
            return {}
        finally:
            self._idle.put((pipe, slot))

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for pipe in self._pipes:
            pipe.close()
