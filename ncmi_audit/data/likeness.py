"""Whether two pictures are one picture saved twice, and not two shots of things that look alike."""

import io

import numpy as np
from PIL import Image, JpegImagePlugin

# How much nearer the two must be to each other than to other images. Shots from one fixed camera share a size and a
# format, and can differ by less than JPEG's noise; so the less has changed, the more a pair must stand alone.
_IF_RESIZED, _IF_CONVERTED, _IF_UNCHANGED = 0.3, 0.1, 0.01
_COLOUR_LEVELS = 6


def _mean_gap(first: Image.Image, second: Image.Image) -> float:
    return float(np.abs(np.asarray(first, np.int16) - np.asarray(second)).mean())


def _is_jpeg_of(source: Image.Image, saved: Image.Image) -> bool:
    """Compressing `source` with the tables in `saved` gives `saved` again, sensor noise and all."""
    if not isinstance(saved, JpegImagePlugin.JpegImageFile):
        return False
    source = source.convert(saved.mode)
    file = io.BytesIO()
    source.save(file, "JPEG", qtables=saved.quantization, subsampling=JpegImagePlugin.get_sampling(saved))
    return _mean_gap(Image.open(file), saved) <= 0.25 * _mean_gap(source, saved)


def _slopes(plane: np.ndarray) -> np.ndarray:
    """A row for each inner pixel: its slope down and across."""
    return np.stack([plane[2:, 1:-1] - plane[:-2, 1:-1], plane[1:-1, 2:] - plane[1:-1, :-2]], 2).reshape(-1, 2) / 2


def _same_detail(first: Image.Image, second: Image.Image) -> bool:
    """Compared at a scale coarse enough to hide the noise of compression and resampling."""
    resized = first.size != second.size
    width, height = np.minimum(first.size, second.size)
    side = min(width, height)
    if side < 4:
        return False
    step = max(np.clip(side / 8, 1, 4), side / 32 if resized else 1)
    size = round(width / step), round(height / step)
    one, other = (np.asarray(image.convert("F").resize(size, Image.Resampling.BILINEAR)) for image in (first, second))
    gap = one - other
    slopes = _slopes(one)
    other_slopes = _slopes(other)
    contrast = np.sqrt(np.mean(slopes**2))
    # A defect is a large gap in one place.
    if np.abs(gap).max() > (4 + contrast if resized else 8):
        return False
    # Faint detail must agree too: on a plain background it is the sensor's noise, new in each shot.
    strength = np.abs(slopes) + np.abs(other_slopes)
    detailed = strength > 0.5
    if not detailed.any() or np.median(np.abs(slopes - other_slopes)[detailed] / strength[detailed]) > 0.2:
        return False
    # Between two shots the object moves by a part of a pixel. Compression moves nothing, though resizing may.
    inner = gap[1:-1, 1:-1].ravel()
    moved = slopes @ np.linalg.lstsq(slopes, inner, rcond=None)[0]
    return resized or bool(np.sum(moved**2) <= 0.3 * np.sum(inner**2))


def _same_colours(first: Image.Image, second: Image.Image) -> bool:
    if "L" in (first.mode, second.mode):
        return True
    one, other = (image.resize((4, 4), Image.Resampling.BILINEAR).convert("YCbCr") for image in (first, second))
    return bool(np.abs(np.asarray(one, np.int16) - np.asarray(other))[:, :, 1:].max() <= _COLOUR_LEVELS)


def same_picture(first: Image.Image, second: Image.Image, isolation: float) -> bool:
    """`isolation` is the distance between the two, over the distance to other images of the same set."""
    equal_size = first.size == second.size
    if equal_size and (_is_jpeg_of(first, second) or _is_jpeg_of(second, first)):
        return True
    most = _IF_RESIZED if not equal_size else _IF_CONVERTED if first.format != second.format else _IF_UNCHANGED
    return isolation <= most and _same_colours(first, second) and _same_detail(first, second)
