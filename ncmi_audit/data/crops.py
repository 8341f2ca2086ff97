"""RandomResizedCrop from the whole picture, as opposed to from the centre crop that a model is scored on."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from ncmi_audit.data.geometry import size_of
from ncmi_audit.data.pixels import CACHE_BYTES, Pixels, picture

SMALLEST_AREA = 0.35
_WIDEST = 4 / 3
_SMALLEST_PHOTO = 64


def larger_than_input(pixels: Pixels) -> bool:
    """Whether a few of the files are photos with more in them than the model is shown."""
    places = np.linspace(0, len(pixels.split) - 1, 9).astype(int).tolist()
    side = np.median([min(size_of(picture(pixels.split, place))) for place in places])
    return bool(side > max(_SMALLEST_PHOTO, 1.1 * min(pixels.geometry.size))) and not pixels.geometry.preprocess


class RandomCrops(Pixels):
    """Index `draw × images + i` gives that draw's crop of image i, the same in any thread and after resuming."""

    def __init__(self, pixels: Pixels, seed: int) -> None:
        super().__init__(pixels.split, replace(pixels.geometry, resize="stretch"))
        self._seed = seed
        self._pictures: dict[int, Image.Image | np.ndarray] = {}
        self._room = CACHE_BYTES

    def _picture(self, index: int) -> Image.Image | np.ndarray:
        """Scaled down to what the smallest crop needs, and kept while there is room."""
        if (whole := self._pictures.get(index)) is not None:
            return whole
        whole = picture(self.split, index)
        if isinstance(whole, np.ndarray):
            return whole
        scale = max(self.geometry.size) / math.sqrt(SMALLEST_AREA) / min(whole.size)
        if scale < 1:
            whole = whole.resize((round(whole.width * scale), round(whole.height * scale)), Image.Resampling.BICUBIC)
        if self._room > 0:
            self._room -= 4 * whole.width * whole.height
            self._pictures[index] = whole
        return whole

    def one(self, index: int) -> np.ndarray:
        whole = self._picture(index % len(self.split))
        height, width = size_of(whole)
        random = np.random.default_rng([self._seed, index])
        area = random.uniform(SMALLEST_AREA, 1) * height * width
        aspect = _WIDEST ** random.uniform(-1, 1) * self.geometry.size[1] / self.geometry.size[0]
        wide = int(np.clip(round(math.sqrt(area * aspect)), 1, width))
        tall = int(np.clip(round(math.sqrt(area / aspect)), 1, height))
        left, top = int(random.integers(width - wide + 1)), int(random.integers(height - tall + 1))
        if isinstance(whole, np.ndarray):
            return self.geometry.apply(whole[top : top + tall, left : left + wide])
        return self.geometry.apply(whole.crop((left, top, left + wide, top + tall)))
