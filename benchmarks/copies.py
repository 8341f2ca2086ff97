"""The search for copies between splits: what it finds, what it wrongly finds, and how its time grows."""

import io

import numpy as np
from common import rows, seconds, table
from PIL import Image

from ncmi_audit.contracts import Split
from ncmi_audit.data.copies import find_copies, fingerprints
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import Pixels

PHOTOS, SMALL, DIGITS = Geometry((224, 224), False, "crop", 0.875), Geometry((32, 32)), Geometry((28, 28), True)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def halved(image, resample=Image.Resampling.BICUBIC):
    return image.resize((image.width // 2, image.height // 2), resample)


CHANGES = {
    "JPEG 75": lambda image: saved(image, "JPEG", quality=75),
    "JPEG 40": lambda image: saved(image, "JPEG", quality=40),
    "WebP 75": lambda image: saved(image, "WEBP", quality=75),
    "Halved": lambda image: saved(halved(image)),
    "Halved, JPEG 75": lambda image: saved(halved(image, Image.Resampling.BILINEAR), "JPEG", quality=75),
}


def copies(audited, training, geometry):
    """Which training images are called copies."""
    splits = (
        Split("", [""] * len(files), np.zeros(len(files)), [""], files.__getitem__) for files in (audited, training)
    )
    return find_copies(*(fingerprints(Pixels(split, geometry)) for split in splits))[1]


def shots(scene, count, noise, jitter, **options):
    """One part under one fixed camera: only sensor noise and its position differ."""
    random, scene = np.random.default_rng(0), scene.convert("L").resize((128, 128))
    for across, down in random.normal(0, jitter, (count, 2)):
        moved = scene.transform(scene.size, Image.AFFINE, (1, 0, across, 0, 1, down), Image.BICUBIC, fillcolor=100)
        pixels = np.asarray(moved) + random.normal(0, noise, scene.size)
        yield saved(Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8)), **options)


def main():
    photos, small, digits = (rows(name, "test")[0] for name in ("photos", "cifar100", "mnist"))
    small = [saved(Image.open(io.BytesIO(file))) for file in small]  # as PNG, the form in which CIFAR is usually met
    sets = {"Photos": (photos, PHOTOS), "CIFAR-100": (small, SMALL), "Digits": (digits, DIGITS)}
    found = []
    for name, (files, geometry) in sets.items():
        images = [Image.open(io.BytesIO(file)) for file in files[:: max(1, len(files) // 500)]]
        shares = (copies(files, list(map(change, images)), geometry).mean() for change in CHANGES.values())
        found.append([name, *(f"{100 * share:.1f}" for share in shares)])
    table("Copies found, in %", ["Images", *CHANGES], found)

    scene, camera = Image.open(io.BytesIO(photos[0])), Geometry((96, 96))
    sets |= {
        "One part, held still": (list(shots(scene, 2000, 2, 0)), camera),
        "One part, moving by a pixel": (list(shots(scene, 2000, 2, 1)), camera),
        "One part, moving by a pixel, as JPEG": (list(shots(scene, 2000, 2, 1, kind="JPEG", quality=85)), camera),
        "One part on a conveyor": (list(shots(scene, 2000, 1, (8, 0))), camera),
    }
    table(
        "Distinct images called copies, with every fourth audited",
        ["Images", "Called copies", "Of"],
        [
            [name, (wrong := copies(files[::4], [f for i, f in enumerate(files) if i % 4], shape)).sum(), len(wrong)]
            for name, (files, shape) in sets.items()
        ],
    )
    train = rows("cifar100", "train")[0]
    times = {n: seconds(lambda n=n: copies(small[: n // 5], train[:n], SMALL)) for n in (5000, 50_000)}
    table("CIFAR-100", ["Training images", "Audited", "Seconds"], [[n, n // 5, f"{t:.1f}"] for n, t in times.items()])
    print("Training images that CIFAR-100's test set also holds:", copies(small, train, SMALL).sum())


if __name__ == "__main__":
    main()
