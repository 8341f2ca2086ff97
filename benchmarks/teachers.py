"""Does the authors' MCMI step make a better teacher? The CIFAR-100 ResNet-20 teaches the small CNN on 5,000 images."""

from common import CIFAR100, CIFAR100_TEST, audit, cifar100_part, scores, shared, spread, table

FLAGS = {"data": shared(CIFAR100_TEST), "probes": "none", **CIFAR100}


def teachers():
    """The control is tuned alike, with cross-entropy alone."""
    original = shared("models/cifar100_resnet20.onnx")
    recipe = {"train": shared("data/cifar100"), "lr": 2e-4, "distil_weight": 0, "max_class_drop": 100, **FLAGS}
    for name, loss in {"CE control": {"loss": "ce"}, "MCMI": {"loss": "mcmi", "lam": 0.25}}.items():
        yield name, audit(f"teachers/{loss['loss']}", "finetune", original, **loss, **recipe)


def main():
    body = []
    for name, teacher in teachers():
        recipe = {"arch": "small-cnn", "train": cifar100_part("train-5000", 0, 50), "teacher": teacher["output"]}
        students = [audit(f"teachers/{name}-{seed}", "train", seed=seed, **recipe, **FLAGS) for seed in range(3)]
        top1 = spread((1 - scores(student)["error"] for student in students), scale=100)
        body.append([name, f"{100 - 100 * scores(teacher)['error']:.2f}", f"{scores(teacher)['cmi']:.3f}", top1])
    table("Teachers", ["Teacher", "Its top-1 %", "Its CMI", "The student's top-1 %"], body)


if __name__ == "__main__":
    main()
