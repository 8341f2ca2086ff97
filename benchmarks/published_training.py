"""Cross-entropy and CMIC on the published CIFAR-100 schedule for ResNet-32, on a GPU. Name seeds to run only some.

The settings are those of the config, fixed beforehand, and each run's last weights are scored on the test set.
"""

import sys
from pathlib import Path

from common import audit, scores, shared, spread, table

CONFIG = Path(__file__).parents[1] / "configs" / "cifar100-resnet32.toml"
PUBLISHED = {"ce": "70.90 (0.057)", "cmic": "72.24 (0.051)"}
COLUMNS = {  # each with its digits and its scale
    "ncmi_exact": ("Exact NCMI", 4, 1),
    "ncmi_fitted": ("NCMI at best temperature", 4, 1),
    "calibration_error": ("Calibration error %", 1, 100),
}


def trained(loss, seed):
    flags = {"config": CONFIG, "data": shared("data/cifar100"), "loss": loss, "seed": seed, "probes": "none"}
    return scores(audit(f"published-training/{loss}-{seed}", "train", **flags))


def row(loss, seeds):
    results = [trained(loss, seed) for seed in seeds]
    rest = (spread((each[field] for each in results), *form) for field, (_, *form) in COLUMNS.items())
    return [loss, spread((1 - each["error"] for each in results), scale=100), *rest, PUBLISHED[loss]]


if __name__ == "__main__":
    headings = ["Loss", "Top-1 %", *(heading for heading, *_ in COLUMNS.values()), "Published top-1 (NCMI)"]
    table("ResNet-32, 240 epochs", headings, [row(loss, sys.argv[1:] or range(3)) for loss in PUBLISHED])
