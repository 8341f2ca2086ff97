"""Saving images again, and searching lists of files for copies."""

import io

import numpy as np

from ncmi_audit.contracts import Split
from ncmi_audit.data.copies import find_copies, fingerprints
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import LenientPixels


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


CHANGES = {
    "JPEG": lambda image: saved(image, "JPEG", quality=75),
    "WebP": lambda image: saved(image, "WEBP", quality=75),
    "halved": lambda image: saved(image.resize((image.width // 2, image.height // 2))),
}


def called_copies(audited_files, training_files, side, audited=False):
    """Which training files, or which audited ones, the other list also holds."""
    splits = (Split("", [""] * len(f), np.zeros(len(f)), [""], f.__getitem__) for f in (audited_files, training_files))
    geometry = Geometry((side, side), False, "crop", 0.875)
    return find_copies(*(fingerprints(LenientPixels(split, geometry)) for split in splits))[0 if audited else 1]
