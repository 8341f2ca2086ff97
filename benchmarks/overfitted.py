"""Plain `finetune` on the converged CIFAR-100 ResNet-56, against the gentle recipe with cross-entropy.

The defaults were chosen on the selection images of hardening.py, and only the other 6,000 are reported on. The control
takes twice the steps, which is the same work. Name seeds to run only some.
"""

import json
import sys

import hardening
from common import audit, scores, shared, spread, table

MODEL = "models/cifar100_resnet56.pt"
CONTROL = {"loss": "ce", "lr": 2e-4, "epochs": 2400 / 781}


def flags(seed):
    stated = json.loads(shared("expected.json").read_text())["cifar100_resnet56.pt"]
    options = hardening.flags(seed) | {key: ",".join(map(str, stated[key])) for key in ("mean", "std")}
    return options | {"arch": "resnet56", "train": shared("data/cifar100"), "probes": "none"}


def control(seed):
    return audit(f"overfitted/control-{seed}", "finetune", shared(MODEL), **CONTROL, **flags(seed))


def runs(seed):
    tuned = audit(f"overfitted/{seed}", "finetune", shared(MODEL), **flags(seed))
    print(tuned["tuning"][-1]["summary"], tuned["verdict"]["headline"], file=sys.stderr)
    return scores(tuned, 0), scores(control(seed)), scores(tuned)


def main(seeds):
    body = [
        [
            name,
            spread((1 - each["error"] for each in results), scale=100),
            spread((each["ncmi_fitted"] for each in results), 4),
            spread((each["calibration_error"] for each in results), 1, 100),
        ]
        for name, results in zip(
            ("Original", "Control", "`finetune`"), zip(*map(runs, seeds), strict=True), strict=True
        )
    ]
    table("The ResNet-56", ["Model", "Top-1 %", "NCMI at best temperature", "Calibration error %"], body)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or range(3))
