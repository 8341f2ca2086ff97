"""NumPy archives, and images that arrive as arrays and may already be scaled or normalised."""

import itertools
import mmap
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ncmi_audit.data.pixel_range import depth_of, undershoots
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import Preparation

_RESIDENT, _LEAST_READ = 2**24, 2**16  # bytes; the system maps the pages around one that is read


def read_archive(path: Path) -> dict[str, np.ndarray]:
    """Every array, mapped from a temporary file, so that an archive larger than memory still opens."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > shutil.disk_usage(tempfile.gettempdir()).free:
                raise ValueError("unpacked, it is larger than the free space in the temporary folder")
            for member in archive.namelist():
                with archive.open(member) as source, tempfile.TemporaryFile() as spool:
                    wide = np.lib.format.read_magic(source) != (1, 0)
                    read_header = np.lib.format.read_array_header_2_0 if wide else np.lib.format.read_array_header_1_0
                    shape, fortran, dtype = read_header(source)
                    if dtype.hasobject:
                        raise ValueError(f"{member} holds pickled objects, which could run code")
                    shutil.copyfileobj(source, spool)
                    spool.write(b"\0")  # an empty file cannot be mapped
                    spool.flush()
                    mapped = mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ)
                    array = np.ndarray(shape, dtype, mapped, order="F" if fortran else "C")
                    arrays[member.removesuffix(".npy")] = array
    except (zipfile.BadZipFile, ValueError, TypeError, EOFError) as error:
        raise AuditError(f"{path} cannot be read: {brief(error)}", "Save plain arrays with numpy.savez.") from None
    return arrays


def archive_rows(array: np.ndarray) -> Callable[[int], np.ndarray]:
    """The rows of an array from `read_archive`. Pages that were read count as memory in use, so it gives them back."""
    mapped = array.base
    if not (isinstance(mapped, mmap.mmap) and hasattr(mapped, "madvise") and array.flags.c_contiguous):
        return array.__getitem__
    reads = itertools.count()
    every = max(1, _RESIDENT // max(array[:1].nbytes, _LEAST_READ))

    def row(index: int) -> np.ndarray:
        if next(reads) % every == 0:
            mapped.madvise(mmap.MADV_DONTNEED)
        return array[index].copy()

    return row


def _channels_last(image: np.ndarray) -> np.ndarray:
    if image.ndim == 1 and (side := round(len(image) ** 0.5)) ** 2 == len(image):
        image = image.reshape(side, side)
    if image.ndim not in (2, 3) or (image.ndim == 3 and not {image.shape[0], image.shape[2]} & {1, 3, 4}):
        raise AuditError(f"An array of shape {image.shape} is not an image.", "Use H×W, H×W×C or C×H×W.")
    image = np.atleast_3d(image)
    first = image.shape[2] not in (1, 3) and image.shape[0] in (1, 3, 4) and image.shape[0] <= image.shape[2]
    return image.transpose(1, 2, 0) if first else image


def array_reader(
    get: Callable[[int], np.ndarray], count: int, stated: Preparation, as_given: bool = False
) -> tuple[Callable[[int], np.ndarray], Preparation | None]:
    """A `Split.read` that gives pixels, and the normalisation it had to undo, decided once from a sample.

    `as_given` says that the arrays are the model's own input, unless a mean and std are stated.
    """
    places = np.unique(np.linspace(0, count - 1, 256).astype(int))
    extremes = [(image.min((0, 1)), image.max((0, 1))) for image in (_channels_last(get(int(i))) for i in places)]
    low = np.min([least for least, _ in extremes], 0).astype(float)
    high = np.max([most for _, most in extremes], 0).astype(float)
    if not np.isfinite([low, high]).all():
        raise AuditError("The images hold NaN or infinite values.", "Check how they were saved.")
    if undershoots(low.min(), high.max()):
        if stated.mean and stated.std:
            mean, std = map(np.array, unit_scale(stated.mean, stated.std))
        else:  # exact whenever the sample holds a black and a white pixel
            std = 1 / np.maximum(high - low, 1e-6)
            mean = -low * std
    elif as_given and not stated.mean:
        mean = np.zeros(1)
        std = np.array([1 / (2 ** depth_of(high.max(), integer=False) - 1)])
    else:
        return lambda i: _channels_last(get(i)), None
    undone = Preparation(mean=mean.tolist(), std=std.tolist())
    return lambda i: (_channels_last(get(i)) * std + mean).astype(np.float32), undone


def unit_scale(mean: list[float], std: list[float]) -> tuple[list[float], list[float]]:
    """A mean and std for pixels in [0, 1], whichever scale they were written on."""
    scale = 255 if max(mean) > 2 or max(std) > 10 else 1
    return [value / scale for value in mean], [value / scale for value in std]
