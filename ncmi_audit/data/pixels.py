"""Batches of decoded images, made by threads or processes."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ncmi_audit.contracts import Split
from ncmi_audit.data.decoders import Decoders, can_fork
from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_audit.data.images import BROKEN
from ncmi_audit.devices import decoding_cores
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.progress import track

Indices = Sequence[int] | np.ndarray
_SHARE = 16  # images in one worker's task
_THREADS_SCALE_TO = 3  # cores
_WORTH_FORKING = 2000  # images
_UPKEEP = 400  # bytes of Python objects around a kept image
_TURN = 4  # batches decoded at a time
_SMALL = 64 * 64  # such images decode mostly under the interpreter lock, where more threads only quarrel


def _try_picture(split: Split, index: int) -> Image.Image | np.ndarray | None:
    try:
        return open_picture(split.read(index), split.ids[index])
    except BROKEN:
        return None


def unreadable(split: Split) -> list[int]:
    with ThreadPoolExecutor(decoding_cores()) as pool:
        parts = batched(range(len(split)), 256)
        found = pool.map(lambda part: [i for i in part if _try_picture(split, i) is None], parts)
        return [index for part in track(found, "Checking images", len(parts)) for index in part]


class UnreadableImage(AuditError):
    """Whoever holds the whole split catches this and lists every such file."""

    def __init__(self, names: list[str], split_source: str = "") -> None:
        self.split_source = split_source
        super().__init__(
            f"{len(names):,} image(s) are truncated or cannot be decoded: {listing(names, 20)}.",
            "Repair or remove them, or pass --skip-unreadable to leave them out.",
        )


def picture(split: Split, index: int) -> Image.Image | np.ndarray:
    if (opened := _try_picture(split, index)) is None:
        raise UnreadableImage([split.ids[index]], split.source)
    return opened


def batched(indices: Indices, size: int) -> list[Indices]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _stacked(images: list[np.ndarray], pinned: bool = False) -> Tensor:
    if len({image.dtype for image in images}) > 1:
        images = [image / np.float32(255) if image.dtype == np.uint8 else image for image in images]
    if not pinned:
        return torch.from_numpy(np.stack(images))
    dtype = torch.uint8 if images[0].dtype == np.uint8 else torch.float32
    shape = (len(images), *images[0].shape)
    batch = torch.empty(shape, dtype=dtype, pin_memory=True, memory_format=torch.channels_last)
    np.stack(images, out=batch.numpy())
    return batch


def _cost(pixels: np.ndarray) -> int:
    return pixels.nbytes + _UPKEEP


def decoded_bytes(split: Split, geometry: Geometry) -> int:
    """What keeping all of it would take, at 8 bits."""
    return len(split) * (math.prod(geometry.shape) + _UPKEEP)


def cache_bytes() -> int:
    """Enough for a default fine-tune at 224 pixels, if a quarter of this rank's share of the memory is that much."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 * 2**30
    return min(4 * 2**30, memory // 4 // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


class Pixels:
    """A split at one geometry. With `keep`, decoded images are kept until they fill `room` bytes."""

    def __init__(self, split: Split, geometry: Geometry, keep: bool = False, room: int | None = None) -> None:
        self.split = split
        self.geometry = geometry
        self._room = (cache_bytes() if room is None else room) if keep else 0
        self._kept: dict[int, np.ndarray] = {}

    def take(self, indices: np.ndarray) -> "Pixels":
        """A part that is about to be used, and so is kept."""
        part = Pixels(self.split.take(indices), self.geometry, keep=True)
        part._kept = {new: self._kept[old] for new, old in enumerate(indices.tolist()) if old in self._kept}
        part._room -= sum(map(_cost, part._kept.values()))
        return part

    def shown(self, index: int, whole: Image.Image | np.ndarray) -> np.ndarray:
        """The pixels for an index, from its file's picture."""
        return self.geometry.apply(whole)

    def _keep(self, index: int, pixels: np.ndarray) -> np.ndarray:
        if (cost := _cost(pixels)) <= self._room:
            self._room -= cost
            self._kept[index] = pixels
        return pixels

    def one(self, index: int) -> np.ndarray:
        if (pixels := self._kept.get(index)) is None:
            pixels = self._keep(index, self.shown(index, picture(self.split, index)))
        return pixels

    def batch(self, indices: Indices, pinned: bool = False) -> Tensor:
        return _stacked([self.one(int(index)) for index in indices], pinned)

    def stream(self, batches: Iterable[Indices], pinned: bool = False) -> Iterator[Tensor]:
        """The batches in order, for a model. `pinned` says that it is on a GPU."""
        if pinned or len(self._kept) == len(self.split):
            return self.decoded(batches, pinned)
        if self.geometry.size[0] * self.geometry.size[1] <= _SMALL:
            return self._ahead(batches, None, workers=1)
        return self._in_turn(batches)

    def decoded(self, batches: Iterable[Indices], pinned: bool = False) -> Iterator[Tensor]:
        """The batches in order, while no model needs the cores."""
        workers = decoding_cores()
        if len(self._kept) == len(self.split):
            yield from (self.batch(indices, pinned) for indices in batches)
        elif self._processes_pay(workers):
            with closing(Decoders(self._from_file, self.geometry.shape, _SHARE, workers)) as decoders:
                yield from self._ahead(batches, decoders, workers, pinned)
        else:
            small = self.geometry.size[0] * self.geometry.size[1] <= _SMALL
            yield from self._ahead(batches, None, 1 if small else workers, pinned)

    def _processes_pay(self, workers: int) -> bool:
        if not can_fork() or workers <= _THREADS_SCALE_TO or len(self.split) - len(self._kept) < _WORTH_FORKING:
            return False
        with suppress(*BROKEN):
            return isinstance(self.split.read(0), bytes) and not self.geometry.preprocess
        return False

    def _from_file(self, index: int, file: bytes) -> np.ndarray:
        return self.shown(index, open_picture(file, ""))

    def _some(self, indices: list[int], decoders: Decoders | None) -> list[np.ndarray]:
        done = {}
        if decoders:
            with suppress(*BROKEN):  # `one` names the file
                raws = [
                    (index, self.split.read(index % len(self.split))) for index in indices if index not in self._kept
                ]
                done = decoders([(index, raw) for index, raw in raws if isinstance(raw, bytes)])
        return [self._keep(index, done[index]) if index in done else self.one(index) for index in indices]

    def _ahead(
        self, batches: Iterable[Indices], decoders: Decoders | None, workers: int, pinned: bool = False
    ) -> Iterator[Tensor]:
        """A bounded number are decoded while the model is busy. All workers share a batch, so the first comes soon."""
        pool = ThreadPoolExecutor(workers)
        ahead = deque[list[Future[list[np.ndarray]]]]()

        def first() -> Tensor:
            return _stacked([image for part in ahead.popleft() for image in part.result()], pinned)

        try:
            for indices in batches:
                parts = batched(indices, _SHARE) if workers > 1 else [indices]
                ahead.append([pool.submit(self._some, list(map(int, part)), decoders) for part in parts])
                if len(ahead) > 1 and sum(map(len, ahead)) >= 3 * workers:
                    yield first()
            while ahead:
                yield first()
        finally:
            pool.shutdown(cancel_futures=True)

    def _in_turn(self, batches: Iterable[Indices]) -> Iterator[Tensor]:
        """All cores decode, then all run the model. Its threads keep in step, so taking one's core stalls them all."""
        with ThreadPoolExecutor(decoding_cores()) as pool:
            rest = iter(batches)
            while group := list(islice(rest, _TURN)):
                images = iter(list(pool.map(self.one, (int(index) for indices in group for index in indices))))
                yield from (_stacked(list(islice(images, len(indices)))) for indices in group)


class LenientPixels(Pixels):
    """For a pass over images that may never be used: one that cannot be decoded comes out black."""

    def one(self, index: int) -> np.ndarray:
        try:
            return super().one(index)
        except UnreadableImage:
            return np.zeros(self.geometry.shape, np.uint8)


def unit_pixels(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images
