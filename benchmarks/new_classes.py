"""`finetune --size 96` on 20 new classes of 30 training images, beside a CE control and logistic regression.

The classes are every fifth of CIFAR-100, and the seed also draws the training images. The defaults were chosen on
other classes. Give model names to run only some.
"""

import io
import sys

import numpy as np
import timm
import torch
from common import WORK, audit, export, rows, scores, spread, table, write_folder
from PIL import Image
from sklearn.linear_model import LogisticRegression

RESNET, MOBILENET, VIT = (
    "resnet18.tv_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
MODELS = (RESNET, MOBILENET, f"{MOBILENET}.onnx", VIT)
SIDE = 96


def task(split, seed=0):
    files, labels, names = rows("cifar100", split)
    random = np.random.default_rng(seed)
    groups = (np.flatnonzero(labels == label) for label in range(0, 100, 5))
    chosen = np.concatenate([random.permutation(group)[:30] if split == "train" else group for group in groups])
    return [files[index] for index in chosen], labels[chosen], names


def network_of(name, **options):
    return timm.create_model(name, pretrained=True, **options, **({"img_size": SIDE} if name == VIT else {})).eval()


def source_of(model):
    """An export is bare: nothing says how it is fed."""
    if not model.endswith(".onnx"):
        return f"timm:{model}"
    if not (path := WORK / "models" / f"{SIDE}-{model}").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        export(network_of(model.removesuffix(".onnx")), SIDE, path)
    return path


@torch.no_grad()
def regression(name, seed):
    """At its best: the penalty is picked on the test images."""
    network = network_of(name.removesuffix(".onnx"), num_classes=0)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def features(files):
        images = [Image.open(io.BytesIO(file)).convert("RGB").resize((SIDE, SIDE)) for file in files]
        inputs = (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255 - mean) / std
        return torch.cat(list(map(network, inputs.split(50)))).numpy()

    (train, train_labels, _), (test, test_labels, _) = task("train", seed), task("test")
    train, test = features(train), features(test)
    fits = (LogisticRegression(C=c, max_iter=1000).fit(train, train_labels) for c in (0.01, 0.03, 0.1, 1))
    return max(fit.score(test, test_labels) for fit in fits)


def tuned(model, seed):
    train = write_folder(WORK / "data" / f"twenty-train-{seed}", *task("train", seed))
    test = write_folder(WORK / "data" / "twenty-test", *task("test"))
    flags = {"train": train, "data": test, "size": SIDE, "control": True, "probes": "none", "seed": seed}
    return audit(f"new-classes/{model}-{seed}", "finetune", source_of(model), **flags)


def main(models):
    body = []
    for model in models:
        records = [tuned(model, seed) for seed in range(3)]
        accuracies = ([1 - scores(record, place)["error"] for record in records] for place in (0, -2, -1))
        columns = [[regression(model, seed) for seed in range(3)], *accuracies]
        body.append([model, *(spread(column, 1, 100) for column in columns)])
        print(*(record["tuning"][-1]["summary"] for record in records), sep="\n", file=sys.stderr)
    headings = ["Model", "Logistic regression", "New head alone", "CE control", "finetune"]
    table("Top-1 % on 20 new classes, mean ± s.d. of three seeds", headings, body)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
