"""`finetune --lam 0.1 --beta 0.05 --lr 0.0002` on the CIFAR-100 ResNet-20, beside its control and its rescaled self."""

from common import CIFAR100, audit, scores, shared, spread, table


def main():
    model, data = shared("models/cifar100_resnet20.onnx"), shared("data/cifar100")
    flags = {"data": data, "lam": 0.1, "beta": 0.05, "lr": 2e-4, "control": True, "probes": "none", **CIFAR100}
    records = [audit(f"finetune/seed{seed}", "finetune", model, seed=seed, **flags) for seed in range(3)]
    first = scores(records[0], 0)
    top1, fitted = f"{100 - 100 * first['error']:.2f}", f"{first['ncmi_fitted']:.4f}"
    rows = [
        ["original", top1, f"{first['ncmi']:.4f}", fitted, f"{100 * first['calibration_error']:.1f}"],
        [
            f"original, logits ÷ {first['temperature']:.2f}",
            top1,
            fitted,
            fitted,
            f"{100 * first['calibration_error_fitted']:.1f}",
        ],
    ]
    for name, place in (("CE control", 1), ("CMIC", 2)):
        results = [scores(record, place) for record in records]
        rows.append(
            [
                name,
                spread((1 - each["error"] for each in results), scale=100),
                *(spread((each[field] for each in results), 4) for field in ("ncmi", "ncmi_fitted")),
                spread((each["calibration_error"] for each in results), 1, 100),
            ]
        )
    table(
        "Fine-tuning, mean ± s.d. of three seeds",
        ["Model", "Top-1 %", "NCMI", "NCMI at best temperature", "Calibration error %"],
        rows,
    )
    print("\nVerdicts:", *(record["verdict"]["headline"] for record in records), sep="\n  ")


if __name__ == "__main__":
    main()
