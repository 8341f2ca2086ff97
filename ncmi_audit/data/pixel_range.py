"""Which value is white, for images that are not 8-bit. It is decided once, for all of a job's images."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ncmi_audit.contracts import RawImage, Split
from ncmi_audit.data.geometry import unscaled
from ncmi_audit.data.images import BROKEN, Levels, surely_eight_bit
from ncmi_audit.errors import AuditError

_DEPTHS = (1, 8, 10, 12, 14, 16, 24, 32)
_SCANNED = 1000  # images of each split
_OVERSHOOT = 1.25  # resampling takes floats a little past black and white
_UNIT = 2.0  # floats that go no higher are in [0, 1]


def depth_of(peak: float, integer: bool) -> int:
    """The fewest usual bits that hold this value. Floats in [0, 1] count as one."""
    if not integer and peak <= _UNIT:
        return 1
    return next((bits for bits in _DEPTHS if peak <= (2**bits - 1) * (1 if integer else _OVERSHOOT)), _DEPTHS[-1])


def undershoots(low: float, high: float) -> bool:
    """Whether values go too far below zero to be pixels."""
    return low < (1 - _OVERSHOOT) / 2 * high


class PixelRange:
    """The images are scanned only when the first such one is met, so ordinary data costs nothing."""

    def __init__(self, stated: int | None, note: Callable[[str, str], None]) -> None:
        self.stated = stated
        self._note = note
        self._splits: list[Split] = []
        self._depths: dict[bool, int] = {}  # for integers, and for floats
        self._lock = threading.Lock()

    @property
    def bit_depth(self) -> int | None:
        """None while only 8-bit images and floats in [0, 1] have been met."""
        return max((depth for depth in self._depths.values() if depth > 1), default=None)

    def applied_to(self, split: Split) -> Split:
        if split.normalisation:  # its reader has given it a range
            return split
        self._splits.append(split)
        return replace(split, read=lambda index: self._picture(split, index))

    def _peaks(self, integer: bool) -> Iterator[float]:
        for split in self._splits:
            for index in np.unique(np.linspace(0, len(split) - 1, _SCANNED).astype(int)).tolist():
                with suppress(*BROKEN):
                    picture = unscaled(split.read(index), split.ids[index])
                    if isinstance(picture, Levels) and picture.integer == integer:
                        yield float(np.nan_to_num(picture.values, posinf=0).max())

    def _depth(self, first: Levels) -> int:
        integer = first.integer
        with self._lock:
            if integer not in self._depths:
                peak = max(float(first.values.max()), max(self._peaks(integer), default=0))
                found = depth_of(peak, integer)
                depth = self._depths[integer] = (self.stated or found) if integer or found > 1 else 1
                if depth > 1:
                    detail = f"The images use {depth} bits: {2**depth - 1:,} is white, and the brightest seen is "
                    detail += f"{peak:,.0f}. " + ("That was stated." if self.stated else "--bit-depth states another.")
                    self._note(f"The images were read as {depth}-bit", detail)
            return self._depths[integer]

    def _picture(self, split: Split, index: int) -> RawImage:
        raw = split.read(index)
        if isinstance(raw, bytes) and surely_eight_bit(raw):
            return raw  # for whichever thread or process is free to decode it
        picture = unscaled(raw, split.ids[index])
        if not isinstance(picture, Levels):
            return picture
        name = f"{split.ids[index]} of {split.source}"
        low, high = float(picture.values.min()), float(picture.values.max())
        if not np.isfinite([low, high]).all():
            raise AuditError(f"The image {name} holds NaN or infinite values.", "Check how it was saved.")
        depth = self._depth(picture)
        if undershoots(low, 2**depth - 1):
            raise AuditError(f"The image {name} has values down to {low:g}.", "Shift or window them to start at 0.")
        if (needed := depth_of(high, picture.integer)) > depth:
            raise AuditError(
                f"The image {name} has values up to {high:g}, where white was taken to be {2**depth - 1:,}.",
                f"If the images have {needed} bits, pass --bit-depth {needed}. Else save it as the others are.",
            )
        return picture.scaled(2**depth - 1)
