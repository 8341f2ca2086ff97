"""`finetune --harden` and `calibrate` on the CIFAR-100 ResNet-20. Name attack, corruptions or calibrate to run one.

The defaults were chosen on the first 40 test images of each class. Those serve as the selection split here, and only
the other 60 are reported on.
"""

import sys

import numpy as np
from common import CIFAR100, WORK, audit, rows, scores, shared, spread, table, write_folder

PROBES = {
    "attack": ("adversarial", ["robust_accuracy"]),
    "corruptions": ("corruptions", ["trained_kinds", "unseen_kinds"]),
}


def flags(seed):
    files, labels, names = rows("cifar100", "test")
    by_name = np.argsort(paths())
    groups = [by_name[labels[by_name] == label] for label in range(100)]
    for split, part in {"val": slice(40), "test": slice(40, None)}.items():
        chosen = np.concatenate([group[part] for group in groups])
        folder = write_folder(WORK / "data" / "hardening" / split, [files[i] for i in chosen], labels[chosen], names)
    return {"data": folder, "seed": seed, **CIFAR100}


def paths():
    import pyarrow.parquet as pq

    return pq.read_table(shared("data/cifar100/test-00000-of-00001.parquet")).flatten()["image.path"].to_pylist()


def harden(model, threat):
    probe, names = PROBES[threat]
    options = {
        "train": shared("data/cifar100"),
        "harden": threat,
        "control": True,
        "probes": probe,
    }
    records = [audit(f"hardening/{threat}-{seed}", "finetune", model, **options, **flags(seed)) for seed in range(3)]
    body = [
        [
            role,
            spread((1 - scores(record, place)["error"] for record in records), 1, 100),
            *(spread((r["models"][place]["probes"][probe]["scores"][name] for r in records), 1, 100) for name in names),
        ]
        for place, role in enumerate(("original", "CE control", "hardened"))
    ]
    table(f"--harden {threat}, top-1 %, mean ± s.d. of three seeds", ["Model", "Clean", *names], body)
    print(*(record["verdict"]["headline"] for record in records), sep="\n")


def calibrate(model):
    records = [audit(f"calibrate/{seed}", "calibrate", model, probes="none", **flags(seed)) for seed in range(3)]
    errors = (spread((scores(record, place)["calibration_error"] for record in records), 1, 100) for place in (0, 1))
    changed = sum(record["models"][1]["comparison"]["changed"] for record in records)
    table("Calibration error %, three seeds", ["Before", "After", "Predictions changed"], [[*errors, changed]])


if __name__ == "__main__":
    resnet = shared("models/cifar100_resnet20.onnx")
    for part in sys.argv[1:] or [*PROBES, "calibrate"]:
        calibrate(resnet) if part == "calibrate" else harden(resnet, part)
