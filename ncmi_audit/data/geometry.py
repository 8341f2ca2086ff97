"""Bringing a picture to a model's size, exactly as torchvision's Resize and CenterCrop do."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ncmi_audit.contracts import RawImage
from ncmi_audit.data.images import decode
from ncmi_audit.data.user_code import user_preprocessing


def open_picture(raw: RawImage, name: str) -> Image.Image | np.ndarray:
    """A PIL image, or for float data an H×W×C array, which keeps its precision."""
    if not isinstance(raw, np.ndarray):
        return decode(raw, name)
    if raw.dtype.kind == "f":
        return np.atleast_3d(raw).astype(np.float32)
    return decode(Image.fromarray(raw[:, :, 0] if raw.shape[2:] == (1,) else raw), name)


def size_of(picture: Image.Image | np.ndarray) -> tuple[int, int]:
    return (picture.shape[0], picture.shape[1]) if isinstance(picture, np.ndarray) else picture.size[::-1]


@dataclass(frozen=True)
class Geometry:
    """All of preprocessing that comes before the batch. Models that share one can share decoded images."""

    size: tuple[int, int]
    grey: bool = False
    resize: str = "stretch"
    crop: float = 1.0
    interpolation: str = "bilinear"
    preprocess: str | None = None

    def apply(self, picture: Image.Image | np.ndarray) -> np.ndarray:
        """C×H×W pixels: uint8, or float32 in [0, 1] where the source was finer than that."""
        if self.preprocess:
            picture = user_preprocessing(self.preprocess)(picture)
        if isinstance(picture, np.ndarray):
            if self.grey and picture.shape[2] == 3:
                picture = picture @ np.array([[0.299], [0.587], [0.114]], np.float32)
            pixels = np.stack([self._fit(Image.fromarray(plane)) for plane in picture.transpose(2, 0, 1)[:3]])
        else:
            fitted = self._fit(picture.convert("L") if self.grey else picture)
            pixels = fitted[None] if fitted.ndim == 2 else fitted.transpose(2, 0, 1)
        return pixels.repeat(3, 0) if len(pixels) == 1 and not self.grey else pixels

    def _fit(self, image: Image.Image) -> np.ndarray:
        height, width = self.size
        resample = Image.Resampling[self.interpolation.upper()]
        if image.size == (width, height):
            return np.asarray(image)
        if self.resize == "stretch":
            return np.asarray(image.resize((width, height), resample))
        tall, wide = int(height / self.crop + 1e-6), int(width / self.crop + 1e-6)
        if tall * image.width >= wide * image.height:
            wide = int(tall * image.width / image.height)
        else:
            tall = int(wide * image.height / image.width)
        left, top = round((wide - width) / 2), round((tall - height) / 2)
        if tall * wide > 16 * height * width:  # a sliver: scaling all of it could take gigabytes
            x, y = image.width / wide, image.height / tall
            box = (left * x, top * y, (left + width) * x, (top + height) * y)
            return np.asarray(image.resize((width, height), resample, box))
        return np.asarray(image.resize((wide, tall), resample).crop((left, top, left + width, top + height)))
