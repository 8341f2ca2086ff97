"""Logits on disk, so that memory does not grow with samples × classes."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

CHUNK_CELLS = 2**18


def joined(parts: Iterable[Tensor], *row_shape: int) -> np.ndarray:
    """Each chunk's results, end to end. Small tensors kept in a list would pin the freed chunks between them."""
    return np.fromiter((row for part in parts for row in part.tolist()), np.dtype((float, row_shape)))


class LogitStore:
    """Row i belongs to sample i. Plain reads, not a memory map, whose pages would count as memory in use."""

    def __init__(self, folder: Path, outputs: int) -> None:
        self.outputs = outputs
        self.rows = 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  it lives as long as the store

    def append(self, logits: Tensor) -> None:
        self._file.seek(0, 2)
        self._file.write(logits.contiguous().numpy().data)
        self.rows += len(logits)

    def read(self, start: int, stop: int) -> Tensor:
        logits = torch.empty(min(stop, self.rows) - start, self.outputs, dtype=torch.float32)
        self._file.seek(4 * self.outputs * start)
        self._file.readinto(logits.numpy().data.cast("B"))
        return logits

    def take(self, indices: np.ndarray) -> Tensor:
        return torch.cat([self.read(index, index + 1) for index in indices.tolist()])

    def chunks(self, labels: np.ndarray, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        step = max(1, CHUNK_CELLS * (32 if device.type == "cuda" else 1) // self.outputs)
        for start in range(0, self.rows, step):
            yield self.read(start, start + step).to(device), torch.from_numpy(labels[start : start + step]).to(device)
