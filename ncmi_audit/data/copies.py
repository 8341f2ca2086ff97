"""Finding the images that two splits share, exactly or re-saved, in time about linear in the images.

Each image is read once, for a hash and a 4×4 thumbnail. A k-d tree of thumbnails proposes a few pairs, and only those
are opened again and compared closely.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch.nn import functional

from ncmi_audit.contracts import Split
from ncmi_audit.data.images import as_image
from ncmi_audit.data.likeness import same_picture
from ncmi_audit.data.pixels import Pixels, UnreadableImage, batched, picture, unit_pixels
from ncmi_audit.distributed import Ranks
from ncmi_audit.progress import track

_SIDE = 4
_RADIUS = 6 / 255 * _SIDE  # six grey levels in each cell
_CROWD = 4  # the distance to this neighbour says how close distinct images come
_STANDS_OUT = 0.6
_QUERIES = 4096  # at a time


@dataclass
class Fingerprints:
    split: Split
    digests: np.ndarray  # of each image as the model sees it
    thumbnails: np.ndarray


def fingerprints(pixels: Pixels, ranks: Ranks | None = None) -> Fingerprints:
    """With `ranks`, each decodes only its own share."""
    ranks = ranks or Ranks()
    shard = ranks.shard(len(pixels.split))
    digests, thumbnails = np.empty(len(shard), np.uint64), np.empty((len(shard), _SIDE**2), np.float32)
    parts = batched(np.array(shard), 64)
    batches = track(pixels.decoded(parts), "Looking for repeated images", len(parts))
    for indices, images in zip(parts, batches, strict=True):
        places = np.subtract(indices, shard.start)
        hashes = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images.numpy())
        digests[places] = np.frombuffer(hashes, np.uint64)
        thumbnails[places] = functional.adaptive_avg_pool2d(unit_pixels(images), _SIDE).mean(1).flatten(1).nan_to_num()
    return Fingerprints(pixels.split, np.concatenate(ranks.gather(digests)), np.concatenate(ranks.gather(thumbnails)))


def _likely_pairs(audited: Fingerprints, training: Fingerprints) -> list[tuple[int, int, float]]:
    """An audited image, a training image, and their distance over that of the crowd around them."""
    from scipy.spatial import KDTree

    owners = np.unique(audited.thumbnails, axis=0, return_index=True)[1]
    tree = KDTree(audited.thumbnails[owners])
    pairs: list[tuple[int, int, float]] = []
    for start in range(0, len(training.thumbnails), _QUERIES):
        # An approximate search stays quick among look-alikes, and still finds a neighbour that stands out from them.
        distances, neighbours = tree.query(training.thumbnails[start : start + _QUERIES], _CROWD, eps=2)
        isolation = distances[:, :-1] / distances[:, -1:]
        rows, places = np.nonzero((distances[:, :-1] <= _RADIUS) & (isolation <= _STANDS_OUT))
        pairs += zip(owners[neighbours[rows, places]], start + rows, isolation[rows, places], strict=True)
    return pairs


def find_copies(audited: Fingerprints, training: Fingerprints) -> tuple[np.ndarray, np.ndarray]:
    """For each of the two splits, which of its images the other also holds."""
    in_training = np.isin(audited.digests, training.digests)
    in_audited = np.isin(training.digests, audited.digests)
    for one, other, isolation in track(_likely_pairs(audited, training), "Comparing similar images"):
        if in_training[one] and in_audited[other]:
            continue
        with suppress(UnreadableImage):
            if same_picture(as_image(picture(audited.split, one)), as_image(picture(training.split, other)), isolation):
                in_training[one] = in_audited[other] = True
    return np.isin(audited.digests, audited.digests[in_training]), in_audited
