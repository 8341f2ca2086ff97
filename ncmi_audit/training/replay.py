"""Replaying a training step as a CUDA graph, which spares a small network the cost of launching each kernel."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts import Batch
from ncmi_audit.errors import brief
from ncmi_audit.progress import say

_REHEARSALS = 3  # in which the optimiser makes its state and cuDNN picks its kernels
_CHECKS = 2
_TOLERANCE = 0.2  # of a step's length, since kernels add in no fixed order


def _host_randomness() -> tuple[object, ...]:
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


@contextmanager
def recordable(device: torch.device) -> Iterator[None]:
    """A stream for the whole run: the default one cannot be recorded, and autograd ties each weight to one."""
    if device.type != "cuda":
        yield
        return
    stream, default = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(default)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


class CudaRecorder:
    @contextmanager
    def noting_waits(self) -> Iterator[list[warnings.WarningMessage]]:
        """To wait for the GPU during a recording would leave CUDA's own state broken, so it is looked for first."""
        waits: list[warnings.WarningMessage] = []
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]

    def same_draws(self) -> Callable[[], None]:
        """What takes the device's random numbers back to where they are now."""
        state = torch.cuda.get_rng_state()
        return lambda: torch.cuda.set_rng_state(state)

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Replay:
    """Calls `update` for a few steps, then a recording of it. On any doubt, `update` takes over for good.

    `state` lists, in groups of like size, every tensor that a step changes.
    """

    def __init__(
        self, update: Callable[[Batch], Tensor], state: Callable[[], list[list[Tensor]]], recorder: CudaRecorder
    ) -> None:
        self.replaying = False
        self._update = update
        self._state = state
        self._recorder = recorder
        self._recording: Callable[[], Tensor] | None = None
        self._steps = 0
        self._given_up = False

    def __call__(self, batch: Batch) -> Tensor:
        self._steps += 1
        if self.replaying and self._fits(batch):
            return self._replayed(batch)
        if self._given_up or self.replaying or self._steps < _REHEARSALS:
            return self._update(batch)
        return self._last_rehearsal(batch) if self._steps == _REHEARSALS else self._checked(batch)

    def _give_up(self, reason: str) -> None:
        self._given_up = True
        self._recording = None  # which frees its memory
        say(f"Training goes on without a CUDA graph, and so more slowly: {reason}.")

    def _fits(self, batch: Batch) -> bool:
        pairs = zip(vars(batch).values(), vars(self._inputs).values(), strict=True)
        return all((given.shape, given.dtype) == (own.shape, own.dtype) for given, own in pairs)

    def _replayed(self, batch: Batch) -> Tensor:
        for own, given in zip(vars(self._inputs).values(), vars(batch).values(), strict=True):
            own.copy_(given)
        assert self._recording
        return self._recording()

    def _last_rehearsal(self, batch: Batch) -> Tensor:
        before = _host_randomness()
        with self._recorder.noting_waits() as waits:
            loss = self._update(batch)
        if waits:
            self._give_up("the step reads values back from the GPU")
        elif _host_randomness() != before:
            self._give_up("the step draws random numbers on the host")
        else:
            self._inputs = replace(batch, **{name: tensor.clone() for name, tensor in vars(batch).items()})
            try:
                self._recording = self._recorder.record(lambda: self._update(self._inputs))
            except Exception as error:  # it runs the user's own network
                self._give_up(brief(error).rstrip("."))
        return loss

    def _checked(self, batch: Batch) -> Tensor:
        """The same step both ways from the same state. The eager one stands."""
        if not self._fits(batch):
            return self._update(batch)
        groups = [group for group in self._state() if group]
        before = [[tensor.detach().clone() for tensor in group] for group in groups]
        rewind = self._recorder.same_draws()
        self._replayed(batch)
        replayed = list(map(_flat, groups))
        for group, values in zip(groups, before, strict=True):
            for tensor, value in zip(group, values, strict=True):
                tensor.detach().copy_(value)
        rewind()
        loss = self._update(batch)
        if not all(
            (found - _flat(group)).norm() <= _TOLERANCE * (_flat(values) - _flat(group)).norm()
            for found, group, values in zip(replayed, groups, before, strict=True)
        ):
            self._give_up("the recorded step differs from the eager one")
        self.replaying = not self._given_up and self._steps >= _REHEARSALS + _CHECKS
        return loss
