"""Bringing a picture to a model's size, exactly as torchvision, timm and transformers do."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ncmi_audit.contracts import RawImage
from ncmi_audit.data.images import Levels, decode
from ncmi_audit.data.user_code import user_preprocessing


def unscaled(raw: RawImage, name: str) -> Image.Image | Levels:
    if not isinstance(raw, np.ndarray):
        return decode(raw, name)
    if raw.dtype != np.uint8:
        return Levels(np.atleast_3d(raw)[:, :, :3])
    return decode(Image.fromarray(raw[:, :, 0] if raw.shape[2:] == (1,) else raw), name)


def open_picture(raw: RawImage, name: str) -> Image.Image | np.ndarray:
    """A PIL image, or for finer data an H×W×C array of floats. In a job, `PixelRange` has scaled those already."""
    picture = unscaled(raw, name)
    return picture.scaled(65535 if picture.integer else 1) if isinstance(picture, Levels) else picture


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
    crop_offset: str = "nearest"
    border: tuple[int, ...] = (0, 0, 0)  # the colour around a picture that does not fill the input

    @property
    def shape(self) -> tuple[int, int, int]:
        return (1 if self.grey else 3, *self.size)

    def apply(self, picture: Image.Image | np.ndarray) -> np.ndarray:
        """C×H×W pixels: uint8, or float32 in [0, 1] where the source was finer than that."""
        if self.preprocess:
            picture = user_preprocessing(self.preprocess)(picture)
        if isinstance(picture, np.ndarray):
            if self.grey and picture.shape[2] == 3:
                picture = picture @ np.array([[0.299], [0.587], [0.114]], np.float32)
            planes = zip(picture.transpose(2, 0, 1), self.border, strict=False)
            pixels = np.stack([self._fit(Image.fromarray(plane), border / 255) for plane, border in planes])
        else:
            picture = picture.convert("L") if self.grey else picture.convert("RGB") if any(self.border) else picture
            fitted = self._fit(picture, self.border if picture.mode == "RGB" else self.border[0])
            pixels = fitted[None] if fitted.ndim == 2 else fitted.transpose(2, 0, 1)
        return pixels.repeat(3, 0) if len(pixels) == 1 and not self.grey else pixels

    def _scaled_size(self, image: Image.Image) -> tuple[int, int]:
        """The width and height before the crop."""
        tall, wide = (int(side / self.crop + 1e-6) for side in self.size)
        if self.resize == "squash":
            return wide, tall
        if self.resize == "crop" and tall == wide:
            return int(wide * image.width / min(image.size)), int(tall * image.height / min(image.size))
        ratio = (max if self.resize == "border" else min)(image.height / tall, image.width / wide)
        return max(1, round(image.width / ratio)), max(1, round(image.height / ratio))

    def _fit(self, image: Image.Image, border: float | tuple[int, ...]) -> np.ndarray:
        whole = self.size[::-1]
        resample = Image.Resampling[self.interpolation.upper()]
        if self.resize == "stretch":
            return np.asarray(image if image.size == whole else image.resize(whole, resample))
        wide, tall = self._scaled_size(image)
        width, height = min(wide, whole[0]), min(tall, whole[1])
        halve = round if self.crop_offset == "nearest" else int
        left, top = halve((wide - width) / 2), halve((tall - height) / 2)
        if tall * wide > 16 * height * width:  # a sliver: scaling all of it could take gigabytes
            x, y = image.width / wide, image.height / tall
            part = image.resize((width, height), resample, (left * x, top * y, (left + width) * x, (top + height) * y))
        else:
            part = image.resize((wide, tall), resample).crop((left, top, left + width, top + height))
        if part.size == whole:
            return np.asarray(part)
        canvas = Image.new(image.mode, whole, border)
        canvas.paste(part, ((whole[0] - width) // 2, (whole[1] - height) // 2))
        return np.asarray(canvas)
