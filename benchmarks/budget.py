"""`compress --max-size-mb`, at a twentieth of an oversized model's size, with no other flag.

The model is a pretrained network tuned at 64 px on all training images of every fifth CIFAR-100 class. The planner
sets aside a fifth of their 2,000 test images to select on, and the rest sign off. Name tasks to run only some.
"""

import sys
import time
from pathlib import Path

import numpy as np
from common import WORK, audit, rows, speedups, spread, table, write_folder

# The backbone, the first of its classes, and the seeds. The defaults were chosen on the last.
TASKS = {
    "resnet18": ("resnet18.tv_in1k", 0, range(3)),
    "resnet34": ("resnet34.tv_in1k", 3, range(1)),
    "development": ("resnet18.tv_in1k", 2, range(1)),
}


def folders(first):
    for split in ("train", "test"):
        files, labels, names = rows("cifar100", split)
        chosen = np.flatnonzero(labels % 5 == first)
        write_folder(WORK / "data" / f"fifth-{first}" / split, [files[i] for i in chosen], labels[chosen], names)
    return WORK / "data" / f"fifth-{first}" / "test"


def oversized(task):
    backbone, first, _ = TASKS[task]
    recipe = {"size": 64, "epochs": 3, "lr": 5e-4, "loss": "ce", "train_batch_size": 64}
    flags = {"data": folders(first), "probes": "none", "output": WORK / "models" / f"oversized-{task}.onnx"}
    return Path(audit(f"budget/{task}", "finetune", f"timm:{backbone}", **recipe, **flags)["output"])


def planned(task, seed):
    model = oversized(task)
    flags = {"data": folders(TASKS[task][1]), "max_size_mb": model.stat().st_size // 20 / 1e6, "seed": seed}
    began = time.time()
    record = audit(f"budget/{task}-{seed}", "compress", model, **flags)
    if not (clock := WORK / "budget" / f"{task}-{seed}.minutes").exists():
        clock.write_text(str((time.time() - began) / 60))
    before, after = record["models"]
    print(record["compression"][0]["summary"], file=sys.stderr)
    smaller = before["size_bytes"] / after["size_bytes"]
    return 100 * after["comparison"]["change"], smaller, *speedups(model, [record["output"]]), float(clock.read_text())


def main(tasks):
    body = [[task, *map(spread, zip(*(planned(task, seed) for seed in TASKS[task][2]), strict=True))] for task in tasks]
    table("The planner", ["Task", "Top-1 change", "Times smaller", "Times faster", "Minutes"], body)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS)[:2])
