"""What compensated rounding gives `int8`: the KL with every layer in integers, on images that calibrated nothing."""

import sys

from common import CIFAR100, CIFAR100_TEST, exported, int8_search, opened, photo_splits, shared, table

MODELS = ("cifar100_resnet20", "resnet18.tv_in1k", "mobilenetv3_small_100.lamb_in1k")


def row(name):
    if name.startswith("cifar"):
        model = shared(f"models/{name}.onnx")
        flags = {"data": shared(CIFAR100_TEST), "train": shared("data/cifar100"), **CIFAR100}
    else:
        model = exported(name)
        flags = {"data": photo_splits(0), "train": photo_splits(0).with_name("train")}
    with opened(model, **flags) as (job, subject):
        search = int8_search(job, subject)
        graphs = [quantiser.build(search.all_integer) for quantiser in (search.quantiser, search.compensating())]
        evaluator = search.context.evaluator(on_selection=True)
        return [name, *(f"{evaluator.degradation(job.derive(subject, graph)).kl:.4f}" for graph in graphs)]


if __name__ == "__main__":
    table("KL of int8", ["Model", "Nearest", "Compensated"], list(map(row, sys.argv[1:] or MODELS)))
