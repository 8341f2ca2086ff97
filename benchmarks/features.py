"""Every feature, by the command line and by the Python API, on a small and a large input, beside peers.py.

Name inputs or features to run only some. A command is a whole process. A call is made in this one, after all imports.
"""

import itertools
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peers
import timm
import torch
from common import WORK, command, export, process_seconds, rows, seconds, shared, table, write_folder

import ncmi_audit

# With the images of each class that go to train and val; up to `most` are tested on.
INPUTS = {
    "small": {"data": "cifar10", "cuts": (20, 30), "most": 40, "arch": "resnet20", "student": "small-cnn", "size": 32},
    "large": {"data": "photos", "cuts": (1, 2), "most": 5, "arch": "resnet34", "student": "resnet18", "size": 224},
}
TRAINING = {"epochs": peers.EPOCHS, "train_batch_size": peers.TRAIN_BATCH}
# The command, the form of the model that it is given, and its flags.
FEATURES = {
    "score": ("run", "onnx", {}),
    "audit": ("run", "weights", {"probes": None}),
    "calibrate": ("calibrate", "onnx", {}),
    "finetune": ("finetune", "weights", TRAINING | {"lr": 2e-4, "lam": 0.1, "beta": 0.05, "distil_weight": 0}),
    "harden": ("finetune", "weights", TRAINING | {"harden": "attack"}),
    "int8": ("compress", "onnx", {"recover": "never"}),
    "fp16": ("compress", "onnx", {"method": "fp16"}),
    "int4": ("compress", "onnx", {"method": "int4"}),
    "prune": ("compress", "onnx", TRAINING | {"method": "prune"}),
    "distil": ("compress", "onnx", TRAINING | {"method": "distil"}),
    "monitor": ("monitor", "onnx", {}),
}
MAKERS = ("finetune", "compress")
CALLS = {
    "run": ncmi_audit.audit,
    "calibrate": partial(ncmi_audit.audit, stages=["calibrate"]),
    "finetune": ncmi_audit.finetune,
    "compress": ncmi_audit.compress,
}


def pretrained(data, arch, names):
    """The weights, the names of their outputs, and the mean and std."""
    if data != "photos":
        stated = json.loads(shared("expected.json").read_text())[f"{data}_{arch}.pt"]
        return torch.load(shared(f"models/{data}_{arch}.pt")), names, stated["mean"], stated["std"]
    made = timm.create_model(f"{arch}.tv_in1k", pretrained=True)
    stated = made.pretrained_cfg
    return made.state_dict(), timm.data.ImageNetInfo().label_names(), stated["mean"], stated["std"]


def prepared(name, data, cuts, most, arch, student, size):
    """A task as peers.py takes it, which is also in task.json."""
    root = WORK / "features" / name
    if not (path := root / "task.json").exists():
        files, labels, names = rows(data, "test")
        members = [np.split(np.flatnonzero(labels == label)[:most], cuts) for label in np.unique(labels)]
        for split, parts in zip(("train", "val", "test"), zip(*members, strict=True), strict=True):
            if len(chosen := np.concatenate(parts)):
                write_folder(root / split, [files[i] for i in chosen], labels[chosen], names)
        weights, classes, mean, std = pretrained(data, arch, names)
        task = {"root": str(root), "arch": arch, "student": student, "size": size, "batch": 64 if size < 100 else 8}
        task |= {"classes": classes, "mean": mean, "std": std}
        task |= {"weights": str(root / "model.pt"), "onnx": str(root / "model.onnx")}
        torch.save(weights, task["weights"])
        task["student_weights"] = str(root / "student.pt") if data == "photos" else None  # as `distil` begins with
        if task["student_weights"]:
            torch.save(timm.create_model(student, pretrained=True).state_dict(), task["student_weights"])
        export(peers.network(SimpleNamespace(**task))[1], size, task["onnx"])
        path.write_text(json.dumps(task))
    return SimpleNamespace(**json.loads(path.read_text()))


def job(feature, task):
    """The command's name, its model, and its flags."""
    name, form, own = FEATURES[feature]
    flags = {"data": Path(task.root, "test"), "probes": "none", "device": "cpu", "out": Path(task.root, "out")}
    flags |= {key: ",".join(map(str, getattr(task, key))) for key in ("mean", "std")}
    flags |= {"size": task.size, "resize": "crop", "crop": 0.875} if task.size == 224 else {}
    flags |= {"arch": task.arch} if form == "weights" else {}
    flags |= {"student": task.student} if feature == "distil" else {}
    flags |= {"reference": Path(task.root, "val"), "probes": None} if feature == "monitor" else {}
    return name, getattr(task, form), {key: value for key, value in (flags | own).items() if value is not None}


def whole_processes(feature, task):
    """Our seconds, and the peer's if there is one. It probes as many images as we did."""
    name, model, flags = job(feature, task)
    shutil.rmtree(flags["out"], ignore_errors=True)
    ours = process_seconds(command(name, model, **flags))
    probes = json.loads((flags["out"] / "audit.json").read_text())["models"][0]["probes"]
    task.probed = max((probe["samples"] for probe in probes.values()), default=0)
    (path := Path(task.root, "task.json")).write_text(json.dumps(vars(task)))
    return ours, hasattr(peers, feature) and process_seconds([sys.executable, peers.__file__, feature, path])


def calls(feature, task):
    """Our seconds and the peer's; and where a model is made, its top-1 and the peer's."""
    name, model, flags = job(feature, task)
    data = flags.pop("data")
    shutil.rmtree(flags["out"], ignore_errors=True)
    results = []
    ours = seconds(lambda: results.append(CALLS[name](model, data, **flags).audit))
    theirs = hasattr(peers, feature) and seconds(lambda: results.append(getattr(peers, feature)(task)))
    audit, *peer = results
    top1 = [1 - audit.models[-1].splits[audit.sign_off].error, *(after for _, after in peer)] if name in MAKERS else []
    return (ours, theirs), top1


def cells(ours, theirs):
    return [f"{ours:.1f}", f"{theirs / ours:.2f}" if theirs else ""]


def row(feature, size, warm):
    task = prepared(size, **INPUTS[size])
    by_command = cells(*whole_processes(feature, task))
    if FEATURES[feature][0] not in CALLS:
        return [feature, size, *by_command, "", "", ""]
    if not warm:
        calls(feature, task)
    times, top1 = calls(feature, task)
    return [feature, size, *by_command, *cells(*times), " and ".join(f"{100 * each:.0f}" for each in top1)]


def main(names):
    body = []
    inputs, features = ([name for name in known if name in names] or known for known in (INPUTS, FEATURES))
    for size, feature in itertools.product(inputs, features):
        body.append(row(feature, size, warm=size != next(iter(inputs))))
        print(*body[-1], file=sys.stderr)
    times = ["Command, seconds", "Times as fast", "Call, seconds", "Times as fast"]
    table("Every feature beside its peer", ["Feature", "Input", *times, "Top-1 %: ours and the peer's"], body)


if __name__ == "__main__":
    main(sys.argv[1:])
