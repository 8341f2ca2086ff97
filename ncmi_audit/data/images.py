"""Turning a file into the picture that a viewer shows."""

import base64
import io
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ncmi_audit import limits
from ncmi_audit.errors import AuditError

# Raster formats only: Pillow hands some others, such as EPS, to outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
BROKEN = (OSError, ValueError, SyntaxError, EOFError)  # the ways in which Pillow reports a broken file
_ORIENTATION = 0x0112
_DEEP_COLOUR = [f"{bands};16{order}" for bands in ("RGB", "RGBA") for order in "BLN"]

# Our own limit is lower, and names the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass
class Levels:
    """A picture that is finer than 8 bits. Only its dataset can say which value is white."""

    values: np.ndarray  # H×W×C
    opacity: np.ndarray | None = None

    @property
    def integer(self) -> bool:
        return self.values.dtype.kind != "f"

    def scaled(self, white: float) -> np.ndarray:
        pixels = (self.values / white).astype(np.float32)
        return pixels if self.opacity is None else (1 + (pixels - 1) * self.opacity).astype(np.float32)


def _open(raw: bytes | Image.Image, name: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(raw), formats=FORMATS) if isinstance(raw, bytes) else raw
        too_large = image.width * image.height > limits.IMAGE_PIXELS
    except Image.DecompressionBombError:
        too_large = True
    if too_large:
        raise AuditError(f"{name} is past the limit of {limits.IMAGE_PIXELS:,} pixels.", "Scale it down or remove it.")
    return image


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if (image.format != "PNG" or "exif" in image.info) and image.getexif().get(_ORIENTATION, 1) != 1:
        return ImageOps.exif_transpose(image)
    return image


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) else tile.args


def _sixteen_bit_colour(raw: bytes, name: str) -> np.ndarray:
    """Pillow keeps only each value's high byte. Told the opposite byte order, it gives the low one."""
    high = _open(raw, name)
    low: Any = _open(raw, name)
    for place, tile in enumerate(low.tile):
        mode = _raw_mode(tile)[:-1] + ("L" if _raw_mode(tile).endswith("B") else "B")
        low.tile[place] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
    return np.asarray(_upright(high), np.uint16) << 8 | np.asarray(_upright(low))


def _levels(values: np.ndarray, key: Any) -> Levels:
    """`key` is a value or colour that stands for transparency."""
    values = np.atleast_3d(values)
    if values.shape[2] == 4:
        return Levels(values[:, :, :3], values[:, :, 3:] / max(1, values[:, :, 3].max()))
    return Levels(values, None if key is None else (values != key).any(2, keepdims=True))


def decode(raw: bytes | Image.Image, name: str) -> Image.Image | Levels:
    """Upright, RGB or grey, and on white where it was transparent. Raises OSError and the like if it is broken."""
    image = _open(raw, name)
    key = image.info.get("transparency")
    if isinstance(raw, bytes) and any(_raw_mode(tile) in _DEEP_COLOUR for tile in getattr(image, "tile", ())[:1]):
        return _levels(_sixteen_bit_colour(raw, name), key)
    if key is not None and image.format == "PNG" and isinstance(raw, bytes):
        _scale_colour_key(image, bit_depth=raw[24])
    image = _upright(image)
    if image.mode.startswith(("I", "F")):
        return _levels(np.asarray(image), key)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def surely_eight_bit(raw: bytes) -> bool:
    """From the header alone: a JPEG, a WebP, or a PNG of no more than 8 bits."""
    return raw[:2] == b"\xff\xd8" or raw[8:12] == b"WEBP" or (raw[1:4] == b"PNG" and raw[24:25] <= b"\x08")


def _scale_colour_key(image: Image.Image, bit_depth: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits but can leave its transparent colour at the file's depth."""
    key = image.info["transparency"]
    if image.mode == "L" and key < 2**bit_depth:
        image.info["transparency"] = key * 255 // (2**bit_depth - 1)


def as_image(picture: Image.Image | np.ndarray) -> Image.Image:
    """An H×W×C array of floats in [0, 1] becomes 8 bits."""
    if isinstance(picture, Image.Image):
        return picture
    pixels = (picture.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels[:, :, :3])


def thumbnail(pixels: np.ndarray, side: int = 112) -> str:
    """A data URI of C×H×W pixels, uint8 or in [0, 1]."""
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    image.thumbnail((side, side))
    kind = "png" if 2 * max(image.size) < side else "jpeg"  # JPEG's blocks would show in one that is enlarged
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
