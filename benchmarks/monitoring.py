"""`monitor`'s estimator on shifts that it never learns from, and on clean images of a part of the classes.

Half of the test set is the reference, and 1,500 of the other half are shifted. With `development`, it runs on the
model and the kinds that its constants were chosen on.
"""

import sys

import numpy as np
import torch
from common import WORK, opened, rows, shared, table, write_folder
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as T

from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_audit.jobs.monitor import estimator_for
from ncmi_audit.measures.shift_signals import CONFIDENCE, NCMI
from ncmi_audit.scoring.scorer import score
from ncmi_audit.toolkit import fit_temperature

CIFAR10 = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.201)}
MODELS = {
    "cifar100_resnet20.onnx": {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)},
    "cifar10_resnet32.onnx": CIFAR10,
    "cifar10_resnet8.onnx": CIFAR10 | {"std": (0.247, 0.2435, 0.2615)},
}
DEVELOPMENT = {"cifar10_resnet20.pt": CIFAR10 | {"arch": "resnet20"}}


def smeared(x, level):
    length = 1 + 2 * level
    return F.avg_pool2d(F.pad(x, (level, level, 0, 0), "replicate"), (1, length), 1)


def foggy(x, level):
    cloud = F.interpolate(torch.rand(len(x), 1, 4, 4), 32, mode="bicubic").clamp(0, 1)
    return x.lerp(torch.full_like(x, 0.85), 0.25 * level * cloud)


def covered(x, level):
    x = x.clone()
    x[:, :, 8 : 8 + 5 * level, 8 : 8 + 5 * level] = 0.5
    return x


SHIFTS = {
    "motion blur": smeared,
    "fog": foggy,
    "shot noise": lambda x, level: torch.poisson(x * 600 / level**2) * level**2 / 600,
    "colour cast": lambda x, level: T.adjust_hue(x, 0.06 * level),
    "rotation": lambda x, level: T.rotate(x, 8 * level, T.InterpolationMode.BILINEAR),
    "posterising": lambda x, level: T.posterize(x, 5 - level),
}
DEVELOPMENT_SHIFTS = {
    "gamma": lambda x, level: x ** (1 + 0.7 * level),
    "occlusion": covered,
    "sharpening": lambda x, level: T.adjust_sharpness(x, 1 + 3 * level),
    "stripes": lambda x, level: x + 0.03 * level * torch.randn(len(x), 1, 32, 1),
}


def measured(name, flags, shifts):
    """The estimator, and the true error and logits of each set of images."""
    dataset = name.partition("_")[0]
    files, labels, names = rows(dataset, "test")
    first, rest = np.array_split(np.random.default_rng(0).permutation(len(files)), 2)
    reference = write_folder(WORK / "data" / f"{dataset}-reference", [files[i] for i in first], labels[first], names)
    images = torch.from_numpy(np.stack([Geometry((32, 32)).apply(open_picture(files[i], "")) for i in rest])) / 255
    truth = torch.from_numpy(labels[rest])
    torch.manual_seed(0)
    with opened(shared(f"models/{name}"), data=reference, **flags) as (job, model):
        scored = score(
            model, job.images.pixels(job.images.sign_off, model.recipe.geometry), job.workspace.scratch, job.ranks
        )
        temperature = fit_temperature(scored.chunks)
        clean = model(images) / temperature
        sets = {("clean", 0): (clean[:1500], truth[:1500])}
        for draw in range(5):
            kept = torch.isin(truth, torch.randperm(len(names))[: round(0.3 * len(names))])
            sets["30 % of the classes", draw] = clean[kept], truth[kept]
        for kind, shift in shifts.items():
            for level in (1, 2, 3):
                sets[kind, level] = model(shift(images[:1500], level).clamp(0, 1)) / temperature, truth[:1500]
        return estimator_for(job, scored, temperature, min(len(labels) for _, labels in sets.values())), sets


def summary(name, estimator, sets):
    errors = {key: float((logits.argmax(1) != labels).double().mean()) for key, (logits, labels) in sets.items()}
    estimates = {key: estimator.estimate(logits) for key, (logits, _) in sets.items()}
    unshifted = [key for key in sets if key[0].startswith(("clean", "30"))]
    shifted = [key for key in sets if key not in unshifted]
    told = [key for key in shifted if estimates[key].error is not None]

    def gap(signal):
        return 100 * np.mean(
            [abs(estimator.links[signal].error_at(estimates[k].values[signal]) - errors[k]) for k in told]
        )

    covered = sum(estimates[key].interval[0] <= errors[key] <= estimates[key].interval[1] for key in shifted)
    calm = [abs(estimates[key].error - errors[key]) for key in unshifted if estimates[key].error is not None]
    return [
        name,
        f"{100 * np.mean([abs(estimates[key].error - errors[key]) for key in told]):.1f}",
        *(f"{gap(signal):.1f}" for signal in (NCMI, CONFIDENCE)),
        f"{len(told)} of {len(shifted)}",
        f"{covered} of {len(shifted)}",
        f"{100 * max(calm, default=0):.1f} ({len(calm)} of {len(unshifted)} told)",
        sum(estimates[key].change == "accuracy" for key in unshifted),
    ]


if __name__ == "__main__":
    models, shifts = (DEVELOPMENT, DEVELOPMENT_SHIFTS) if sys.argv[1:] == ["development"] else (MODELS, SHIFTS)
    headings = [
        "Model",
        "monitor",
        "NCMI alone",
        "Mean confidence",
        "Told",
        "In the interval",
        "Unshifted, worst",
        "Alarms",
    ]
    table(
        "Mean gap to the true error, in points", headings, [summary(n, *measured(n, models[n], shifts)) for n in models]
    )
