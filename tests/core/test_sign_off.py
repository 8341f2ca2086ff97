"""No model that should not ship is passed or delivered."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.commands import job, refusal, run
from tests.support.world import NAMES, STATED, Wrapped, draw, export, trained, write_folder


def failed(report):
    """The names of the gates that failed, once the headline is seen to agree with them."""
    names, verdict = [gate["name"] for gate in report.json["gates"] if not gate["passed"]], report.json["verdict"]
    assert bool(names) == (verdict["tone"] == "bad") == verdict["headline"].startswith("Do not ship")
    return names


def without(label, classes=6):
    """The trained network, never naming one class."""
    return export(Wrapped(after=lambda z: z - 1000 * torch.eye(classes)[label], classes=classes), "lacking.onnx")


def test_a_lost_class_fails_though_top1_is_within_the_limit(world):
    report = run(world.model, without(2), data=world.val, max_drop=20, status=3, **STATED)
    assert failed(report) == ["max_class_drop"] and "cat (" in report.output and "lost much of a class" in report.page
    assert not failed(run(world.model, without(2), data=world.val, max_drop=20, max_class_drop=100, **STATED))
    assert "one model" in refusal("run", world.model, data=world.val, max_class_drop=5)


def test_a_candidate_that_always_says_no_fails_every_gate():
    write_folder(Path("val"), *(part[:406] for part in draw(400, classes=2)))
    gates = {"max_drop": 2, "min_accuracy": 90, "max_size_mb": 10}
    report = run(export(trained(2), "model.onnx"), without(1, 2), data="val", status=3, **gates, **STATED)
    assert failed(report) == ["max_drop", "max_class_drop", "min_accuracy", "max_size_mb"]
    assert "it has collapsed" in report.json["verdict"]["headline"]


def test_a_model_at_chance_is_not_delivered(world):
    dead = export(Wrapped(after=lambda z: z * 1e-4 + torch.eye(6)[0]), "dead.onnx")
    small = job("compress", dead, data=world.root, output="small.onnx", status=3, **STATED)
    fresh = job("train", arch=world.arch, data=world.root, epochs=0.2, lr=1e-9, output="fresh.pt", status=3)
    for report, name in ((small, "small.onnx"), (fresh, "fresh.pt")):
        assert "not_collapsed" in failed(report) and not Path(name).exists() and (report.folder / name).exists()


def test_a_worse_fine_tune_does_not_replace_the_released_model(world):
    job("finetune", world.model, data=world.root, epochs=1, output="released.onnx", **STATED)
    released, (images, labels) = Path("released.onnx").read_bytes(), draw(60, seed=1)
    write_folder(Path("mislabelled"), images, np.where(labels < 2, 1 - labels, labels))
    flags = {"train": "mislabelled", "lr": 0.03, "epochs": 10, "distil_weight": 0, "output": "released.onnx"}
    report = job("finetune", world.model, data=world.val, status=3, **flags, **STATED)
    assert "not_worse" in failed(report) and (report.folder / "released.onnx").exists()
    assert Path("released.onnx").read_bytes() == released


def test_only_the_result_is_gated_and_not_its_control(world):
    report = job("finetune", world.model, data=world.root, epochs=1, control=True, max_ncmi=5, **STATED)
    assert {gate["model"] for gate in report.json["gates"]} == {"model-finetuned"}


def test_min_accuracy(world):
    accuracy = 100 * (1 - world.truth["error"])
    assert "Every gate passed" in run(world.model, data=world.val, min_accuracy=accuracy, **STATED).output
    assert failed(run(world.model, data=world.val, min_accuracy=accuracy + 0.1, status=3, **STATED)) == ["min_accuracy"]
    assert "write 90" in refusal("run", world.model, data=world.val, min_accuracy=0.9)


def test_the_advice_fits_the_gate_that_failed(world):
    report = job(
        "compress", world.model, data=world.root, max_drop=5, max_size_mb=0.001, method="int8", status=3, **STATED
    )
    assert failed(report) == ["max_size_mb"]
    assert "Leave --method out" in report.output and "--max-drop" not in report.output


@pytest.fixture
def many_classes():
    """Saved logits for 100 classes of 40 images, and their NCMI."""
    random, labels = np.random.default_rng(0), np.arange(4000) % 100
    logits = 4 * (random.normal(size=(4000, 100)) + 3 * np.eye(100)[labels])
    np.savez("val.npz", images=np.zeros((4000, 2, 2), np.uint8), labels=labels)
    np.savez("few.npz", images=np.zeros((500, 2, 2), np.uint8), labels=labels[:500])
    np.savez("saved.npz", files=np.arange(4000).astype(str), logits=logits)
    return run("saved.npz", data="val.npz").scores["ncmi"]


@pytest.mark.parametrize("fewer", [{"data": "val.npz", "limit": 500}, {"data": "few.npz"}])
def test_fewer_images_do_not_pass_an_ncmi_gate_that_all_of_them_fail(many_classes, fewer):
    report = run("saved.npz", max_ncmi=0.85 * many_classes, status=3, **fewer)
    assert report.scores["ncmi"] < 0.85 * many_classes < many_classes < report.scores["ncmi_interval"][1]


def test_a_sample_passes_only_what_it_is_sure_of(world):
    accuracy = 100 * (1 - run(world.model, data=world.val, limit=60, **STATED).scores["error"])
    report = run(world.model, data=world.val, limit=60, min_accuracy=accuracy - 1, status=3, **STATED)
    assert "90 images were left out" in report.output and "60 of the 150" in report.findings
    assert not failed(run(world.model, data=world.val, limit=60, min_accuracy=30, **STATED))


def test_a_limit_that_leaves_classes_out_says_so_and_passes_no_gate_on_images(many_classes):
    report = run("saved.npz", data="val.npz", limit=200, min_class_recall=1, min_accuracy=1, status=3)
    assert failed(report) == ["min_accuracy", "min_class_recall"] and "80 of 100 classes were left out" in report.output
    assert len(report.json["data"]["val"]["classes_left_out"]) == 80


@pytest.mark.parametrize("folder", ["empty", "gone"])
def test_a_class_with_no_images_passes_no_gate_on_classes(world, val, folder):
    shutil.rmtree(val / "cat")
    if folder == "empty":
        (val / "cat").mkdir()
    model = export(trained(), "model.onnx", metadata={"classes": str(NAMES)})
    report = run(model, data=val, min_class_recall=1, min_accuracy=1, status=3, **STATED)
    assert failed(report) == ["min_class_recall"] and "no image of cat" in report.output


def test_a_gated_attack_is_spread_over_the_classes():
    pixels, labels = torch.eye(200).repeat(10, 1), torch.arange(200).repeat(10)
    np.savez("val.npz", images=pixels.view(-1, 10, 20).numpy(), labels=labels.numpy())
    model = export(nn.Flatten(), "model.onnx", torch.zeros(1, 1, 10, 20))
    flags = {"data": "val.npz", "probes": "adversarial", "probe_samples": 60, "mean": 0, "std": 0.1, "pgd_steps": 1}
    rows = run(model, min_robust_accuracy=1, **flags).rows
    assert len({row["label"] for row in rows if row["breaking_epsilon"]}) == 60
    assert "come from 10 of the 200 classes" in run(model, **flags).page
