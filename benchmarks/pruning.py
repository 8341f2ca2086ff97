"""The CIFAR-100 ResNet-20 at half its MACs: what the ranking, distillation and CMIC each add, at equal steps."""

from common import CIFAR100, audit, scores, shared, speedups, spread, table

EPOCHS = 0.5  # 388 steps
RECIPES = {
    "magnitude, CE": {"importance": "magnitude", "loss": "ce", "distil_weight": 0},
    "Taylor, CE": {"loss": "ce", "distil_weight": 0},
    "Taylor, CE + distillation": {"loss": "ce"},
    "Taylor, CMIC + distillation (default)": {},
}


def main():
    model, rows = shared("models/cifar100_resnet20.onnx"), []
    flags = {
        "data": shared("data/cifar100"),
        "method": "prune",
        "epochs": EPOCHS,
        "precision": "mixed",
        "probes": "none",
        **CIFAR100,
    }
    for place, (name, recipe) in enumerate(RECIPES.items()):
        records = [
            audit(f"pruning/{place}-seed{seed}", "compress", model, seed=seed, **flags, **recipe) for seed in range(3)
        ]
        rows.append(
            [
                name,
                spread((1 - scores(record)["error"] for record in records), scale=100),
                spread((scores(record)["ncmi"] for record in records), 4),
                spread((record["models"][1]["macs"] / record["models"][0]["macs"] for record in records), 1, 100),
                spread(speedups(model, [record["output"] for record in records])),
            ]
        )
    table(
        "Pruning, mean ± s.d. of three seeds", ["Ranking, recovery", "Top-1 %", "NCMI", "MACs %", "Times faster"], rows
    )


if __name__ == "__main__":
    main()
