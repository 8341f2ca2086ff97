"""Functions that the user names as file.py:function."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ncmi_audit.data.images import as_image
from ncmi_audit.errors import AuditError, brief

_TRIAL_SIZE = (251, 251)  # no model's


def import_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"ncmi_user_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise AuditError(f"{reference} does not name a function in a Python file.", "Write it as file.py:function.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # for the file's own imports
    try:
        spec.loader.exec_module(module)
        return getattr(module, name)
    except Exception as error:
        raise AuditError(f"{reference} cannot be loaded: {brief(error)}", "Check the file and the name.") from error
    finally:
        sys.path.remove(str(path.parent))


class UserPreprocessing:
    """A function from a PIL image to pixels (uint8), or to the model's finished input (floats).

    Probes and thumbnails need pixels. So the normalisation in a finished input is read off a black and a white image
    and undone here; the subject applies it again, which gives the model the function's own values.
    """

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._function = import_function(reference)
        with np.errstate(all="ignore"):
            black, white, red = (self._call(Image.new("RGB", _TRIAL_SIZE, c)) for c in ("black", "white", "red"))
        self.size = (black.shape[0], black.shape[1])
        self.channels = black.shape[2]
        self.resizes = self.size != _TRIAL_SIZE
        self.finished = black.dtype != np.uint8
        centre = (self.size[0] // 2, self.size[1] // 2)
        low = black[centre].astype(float)
        span = white[centre].astype(float) - black[centre]
        if not (np.abs(span) > 1e-6).all():  # each image is normalised by its own statistics
            low = np.zeros(self.channels)
            span = np.ones(self.channels)
        self.mean = (-low / np.abs(span)).tolist()
        self.std = (1 / np.abs(span)).tolist()
        redness = (red[centre] - low) / span
        self.bgr = bool(redness[-1] > redness[0] + 0.5)

    def _call(self, image: Image.Image) -> np.ndarray:
        try:
            values = np.asarray(self._function(image))
        except Exception as error:
            raise AuditError(f"{self._reference} failed: {brief(error)}", "It is given one RGB PIL image.") from error
        values = np.atleast_3d(values[0] if values.ndim == 4 else values)
        if values.ndim != 3 or not {values.shape[0], values.shape[2]} & {1, 3}:
            raise AuditError(
                f"{self._reference} returned shape {values.shape}.", "Return one image, as H×W, H×W×C or C×H×W."
            )
        return values if values.shape[2] in (1, 3) else values.transpose(1, 2, 0)

    def __call__(self, picture: Image.Image | np.ndarray) -> Image.Image | np.ndarray:
        image = as_image(picture).convert("RGB")
        if isinstance(picture, np.ndarray):  # Pillow has no colour mode that is deep enough
            image.info["pixels"] = picture
        values = self._call(image)
        if self.finished:
            values = (values * self.std + self.mean).astype(np.float32)
        if self.bgr:
            values = values[:, :, ::-1]
        return values if self.finished else Image.fromarray(values[:, :, 0] if self.channels == 1 else values)


user_preprocessing = cache(UserPreprocessing)
