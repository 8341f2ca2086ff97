"""Batches of decoded images, made by threads."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ncmi_audit.contracts import Split
from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_audit.data.images import BROKEN
from ncmi_audit.devices import cores
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.progress import track

Indices = Sequence[int] | np.ndarray
CACHE_BYTES = 2 * 2**30
_TURN = 4  # batches decoded at a time
_SMALL = 64 * 64  # such images decode mostly under the interpreter lock, where more threads only quarrel


def _try_picture(split: Split, index: int) -> Image.Image | np.ndarray | None:
    try:
        return open_picture(split.read(index), split.ids[index])
    except BROKEN:
        return None


def unreadable(split: Split) -> list[int]:
    with ThreadPoolExecutor(cores()) as pool:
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


def _stacked(images: list[np.ndarray]) -> Tensor:
    if len({image.dtype for image in images}) > 1:
        images = [image / np.float32(255) if image.dtype == np.uint8 else image for image in images]
    return torch.from_numpy(np.stack(images))


class Pixels:
    """A split at one geometry. With `keep`, decoded images are kept until they fill `room` bytes."""

    def __init__(self, split: Split, geometry: Geometry, keep: bool = False, room: int = CACHE_BYTES) -> None:
        self.split = split
        self.geometry = geometry
        self._room = room if keep else 0
        self._kept: dict[int, np.ndarray] = {}

    def take(self, indices: np.ndarray) -> "Pixels":
        """A part that is about to be used, and so is kept."""
        part = Pixels(self.split.take(indices), self.geometry, keep=True)
        part._kept = {new: self._kept[old] for new, old in enumerate(indices.tolist()) if old in self._kept}
        part._room -= sum(pixels.nbytes for pixels in part._kept.values())
        return part

    def one(self, index: int) -> np.ndarray:
        if (pixels := self._kept.get(index)) is None:
            pixels = self.geometry.apply(picture(self.split, index))
            if pixels.nbytes <= self._room:
                self._room -= pixels.nbytes
                self._kept[index] = pixels
        return pixels

    def batch(self, indices: Indices, pinned: bool = False) -> Tensor:
        images = _stacked([self.one(int(index)) for index in indices])
        return images.pin_memory() if pinned else images

    def stream(self, batches: Iterable[Indices], pinned: bool = False) -> Iterator[Tensor]:
        """The batches in order. `pinned` says that they are bound for a GPU."""
        if len(self._kept) == len(self.split):
            return (self.batch(indices, pinned) for indices in batches)
        if pinned or self.geometry.size[0] * self.geometry.size[1] <= _SMALL:
            return self._ahead(batches, pinned)
        return self._in_turn(batches)

    def _ahead(self, batches: Iterable[Indices], pinned: bool) -> Iterator[Tensor]:
        """A bounded number are decoded while the model is busy."""
        workers = min(cores(), 32) if pinned else 1
        pool = ThreadPoolExecutor(workers)
        ahead = deque[Future[Tensor]]()
        try:
            for indices in batches:
                ahead.append(pool.submit(self.batch, indices, pinned))
                if len(ahead) > workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _in_turn(self, batches: Iterable[Indices]) -> Iterator[Tensor]:
        """All cores decode, then all run the model. Its threads keep in step, so taking one's core stalls them all."""
        with ThreadPoolExecutor(min(cores(), 32)) as pool:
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
            return np.zeros((1 if self.geometry.grey else 3, *self.geometry.size), np.uint8)


def unit_pixels(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images
