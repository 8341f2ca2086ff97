"""Turning a file into the picture that a viewer shows."""

import base64
import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from ncmi_audit import limits
from ncmi_audit.errors import AuditError

# Raster formats only: Pillow hands some others, such as EPS, to outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_ORIENTATION = 0x0112

# Our own limit is lower, and names the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode(raw: bytes | Image.Image, name: str) -> Image.Image:
    """An upright 8-bit RGB or grey image, on white where it was transparent. Raises OSError and the like if broken."""
    try:
        image = Image.open(io.BytesIO(raw), formats=FORMATS) if isinstance(raw, bytes) else raw
        too_large = image.width * image.height > limits.IMAGE_PIXELS
    except Image.DecompressionBombError:
        too_large = True
    if too_large:
        raise AuditError(f"{name} is past the limit of {limits.IMAGE_PIXELS:,} pixels.", "Scale it down or remove it.")
    if "transparency" in image.info and image.format == "PNG" and isinstance(raw, bytes):
        _scale_colour_key(image, bit_depth=raw[24])
    image.load()
    if (image.format != "PNG" or "exif" in image.info) and image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _scale_colour_key(image: Image.Image, bit_depth: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits but can leave its transparent colour at the file's depth."""
    key = image.info["transparency"]
    if image.mode == "L" and key < 2**bit_depth:
        image.info["transparency"] = key * 255 // (2**bit_depth - 1)
    elif image.mode == "RGB" and bit_depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images to white."""
    values = np.asarray(image, dtype=np.float32)
    white = 65535 if image.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
    values = np.where(values == image.info.get("transparency", np.nan), white, values)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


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
    kind = "png" if max(image.size) <= 48 else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
