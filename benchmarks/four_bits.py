"""`compress --method int4`, left to itself and held to a size. Give model names to run only some.

Photos: a ninth calibrates, another selects, and the other 420 are scored. CIFAR-100: the product draws 256 training
images and sets aside 1,000 of the test set. There are three draws.
"""

import sys

import numpy as np
from common import CIFAR100_TEST, audit, cifar100_resnet56, divergences, exported, photo_splits, shared, speedups, table

# Times smaller, where a size is given.
MODELS = {
    "cifar100_resnet56": 6,
    "resnet18.tv_in1k": 6,
    "efficientnet_b0.ra_in1k": 6,
    "mobilenetv3_small_100.lamb_in1k": 5,
}


def one_draw(name, draw, sized):
    photos = not name.startswith("cifar")
    model, data = (exported(name), photo_splits(draw)) if photos else (cifar100_resnet56(), shared(CIFAR100_TEST))
    flags = {"max_size_mb": model.stat().st_size // MODELS[name] / 1e6} if sized else {}
    folder = f"four-bits/{name}-{draw}" + "-sized" * sized
    record = audit(folder, "compress", model, method="int4", data=data, probes="none", seed=draw, **flags)
    before, after = record["models"]
    (kl,) = divergences(model, [record["output"]], data=data, limit=2000)
    paired = 100 * np.array([after["comparison"]["change"], *after["comparison"]["change_interval"]])
    return *paired, kl, before["size_bytes"] / after["size_bytes"], *speedups(model, [record["output"]])


def row(name, sized):
    change, low, high, kl, smaller, faster = np.mean([one_draw(name, draw, sized) for draw in range(3)], 0)
    paired = f"{change:+.2f} ({low:+.1f} to {high:+.1f})"
    return [name, "--max-size-mb" if sized else "none", paired, f"{kl:.3f}", f"{smaller:.2f}", f"{faster:.2f}"]


if __name__ == "__main__":
    headings = ["Model", "Flag", "Top-1 change (paired 95 %)", "KL", "Times smaller", "Times faster"]
    table("int4", headings, [row(name, sized) for name in sys.argv[1:] or MODELS for sized in (False, True)])
