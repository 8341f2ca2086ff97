"""Seven losses on the small CNN, from scratch on 5,000 CIFAR-100 images. Stop it and start it again at will.

Each loss tries three settings at seed 0 and keeps the one that is most accurate on 5,000 other training images.
Two more seeds follow, and only then are the three models shown the test set.
"""

import sys

from common import audit, cifar100_part, scores, shared, spread, table
from scipy import stats

SETTINGS = {
    "ce": [{"lr": 0.1}, {"lr": 0.05}, {"lr": 0.2}],  # it has no constant of its own
    "cmic": [{"lam": 0.7, "beta": 0.4}, {"lam": 1.4, "beta": 0.4}, {"lam": 1.4, "beta": 0.8}],
    "smoothing": [{"loss": "ce", "loss_options": f"smoothing={share}"} for share in (0.05, 0.1, 0.2)],
    "center": [{"loss_options": f"weight={weight}"} for weight in (0.003, 0.02, 0.1)],
    "focal": [{"loss_options": f"gamma={gamma}"} for gamma in (0.5, 1, 2)],
    "lgm": [
        {"loss_options": f"alpha={alpha},weight={weight}"} for alpha, weight in ((0.1, 0.1), (0.3, 0.1), (0.1, 0.01))
    ],
    "opl": [{"loss_options": f"weight={weight}"} for weight in (0.5, 1, 2)],
}


def train(loss, place, seed):
    data = {"train": cifar100_part("train-5000", 0, 50), "data": cifar100_part("held-out-5000", 450, 500)}
    flags = {"arch": "small-cnn", "epochs": 60, "probes": "none", "loss": loss, "seed": seed}
    return audit(f"losses/{loss}-{place}-seed{seed}", "train", **data, **flags | SETTINGS[loss][place])


def tested(loss, place):
    models = [train(loss, place, seed)["output"] for seed in range(3)]
    test = shared("data/cifar100/test-00000-of-00001.parquet")
    return audit(f"losses/{loss}-{place}-test", "run", *models, data=test, probes="adversarial", probe_samples=500)


def row(loss, place):
    record = tested(loss, place)
    results = [scores(record, model) for model in range(3)]
    return [
        loss,
        ", ".join(
            str(value) if name == "loss_options" else f"{name}={value}" for name, value in SETTINGS[loss][place].items()
        ),
        spread((1 - each["error"] for each in results), scale=100),
        spread((each["ncmi"] for each in results), 3),
        spread((each["ncmi_fitted"] for each in results), 3),
        spread((each["calibration_error"] for each in results), 1, 100),
        spread((model["probes"]["adversarial"]["scores"]["robust_accuracy"] for model in record["models"]), 1, 100),
    ]


def chosen(loss):
    best = min(range(3), key=lambda place: scores(train(loss, place, 0))["error"])
    return sorted({best, 0}) if loss == "ce" else [best]  # also at the others' learning rate, as their control


def main(losses):
    runs = []
    for loss in losses:
        for place in chosen(loss):
            runs.append((loss, place))
            for seed in (1, 2):
                train(loss, place, seed)
    headings = [
        "Loss",
        "Setting",
        "Top-1 %",
        "NCMI",
        "NCMI at best temperature",
        "Calibration error %",
        "Top-1 % under PGD",
    ]
    table("Losses, mean ± s.d. of three seeds", headings, [row(*run) for run in runs])
    accuracies = {run: [100 - 100 * scores(tested(*run), seed)["error"] for seed in range(3)] for run in runs}
    for own in (run for run in runs if run[0] == "cmic"):
        tests = {run: stats.ttest_ind(accuracies[own], accuracies[run], equal_var=False) for run in runs if run != own}
        leads = [
            [f"{loss} {SETTINGS[loss][place]}", "{:+.1f} to {:+.1f}".format(*test.confidence_interval())]
            for (loss, place), test in tests.items()
        ]
        table("CMIC's lead in top-1, in points", ["Over", "95 % interval (Welch)"], leads)


if __name__ == "__main__":
    main(sys.argv[1:] or SETTINGS)
