"""RandomResizedCrop from the whole picture, as opposed to from the centre crop that a model is scored on."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from ncmi_audit.data.geometry import size_of
from ncmi_audit.data.pixels import Pixels, cache_bytes, picture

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
        self._picture_room = cache_bytes()

    def _reduced(self, whole: Image.Image | np.ndarray) -> Image.Image | np.ndarray:
        """Scaled down to what the smallest crop needs."""
        side = math.ceil(max(self.geometry.size) / math.sqrt(SMALLEST_AREA))
        if isinstance(whole, np.ndarray) or (scale := side / min(whole.size)) >= 1:
            return whole
        return whole.resize((round(whole.width * scale), round(whole.height * scale)), Image.Resampling.BICUBIC)

    def one(self, index: int) -> np.ndarray:
        file = index % len(self.split)
        if (whole := self._pictures.get(file)) is None:
            whole = self._reduced(picture(self.split, file))
            if self._picture_room > 0 and isinstance(whole, Image.Image):
                self._picture_room -= 4 * whole.width * whole.height
                self._pictures[file] = whole
        return self.shown(index, whole)

    def shown(self, index: int, whole: Image.Image | np.ndarray) -> np.ndarray:
        whole = self._reduced(whole)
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
