"""New classes, the search among settings, hardening, calibration and students."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

import ncmi_audit
from ncmi_audit.contracts import Split, TrainConfig
from ncmi_audit.data.crops import RandomCrops
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import Pixels
from ncmi_audit.jobs import train as training_job
from ncmi_plugins.perturbations import corruptions
from ncmi_plugins.stages import harden, learn
from tests.support.commands import Report, job, refusal, run
from tests.support.families import build
from tests.support.world import NAMES, STATED, Wrapped, as_inputs, draw, export, trained, truth, write_folder

NEW = ["gnu", "hen", "ibis", "jay"]


def others(per_class, seed):
    """Four classes that the trained network has never seen."""
    images, labels = draw(per_class, seed, classes=10)
    return images[labels >= 6], labels[labels >= 6] - 6


@pytest.fixture
def new_classes():
    write_folder(Path("data/train"), *others(70, 1), NEW)
    write_folder(Path("data/val"), *others(40, 2), NEW)
    return {"data": "data/val", "augment": "none"}


@pytest.fixture
def tasks(monkeypatch):
    """What each training run was given."""
    given = []
    real = training_job.train
    monkeypatch.setattr(training_job, "train", lambda *args: given.append(args[-1]) or real(*args))
    return given


def plain_scores(path, images):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"images": image[None].numpy()})[0] for image in as_inputs(images)])


@pytest.mark.parametrize("form", ["onnx", "weights", "named"])
def test_other_classes_get_a_new_head_and_are_held_against_it(world, new_classes, form):
    named = export(Wrapped(after=lambda z: z.softmax(1)), "named.onnx", free=False, metadata={"names": str(NAMES)})
    model = {"onnx": world.model, "weights": world.weights, "named": named}[form]
    report = job("finetune", model, arch=world.arch, **new_classes, **STATED)
    assert "new head" in report.output and [each["role"] for each in report.models] == ["original", "result"]
    assert [c["name"] for c in report.scores["classes"]] == NEW and report.model["outputs"] == 4
    features = [trained()[:-1](as_inputs(others(n, seed)[0])).detach() for n, seed in ((70, 1), (40, 2))]
    peer = LogisticRegression(max_iter=500).fit(features[0], others(70, 1)[1]).score(features[1], others(40, 2)[1])
    assert 1 - report.scores["error"] >= peer - 0.03 > 0.6
    run(report.json["output"], data="data/val").matches(report.scores)
    if form != "weights":
        onnx.checker.check_model(report.json["output"], full_check=True)
        wrong = plain_scores(report.json["output"], others(40, 2)[0]).argmax(1) != others(40, 2)[1]
        assert wrong.mean() == pytest.approx(report.scores["error"])


def test_two_numbered_classes_on_a_model_with_many_and_no_stated_recipe():
    for split, (images, labels) in {"train": others(30, 1), "val": others(30, 2)}.items():
        write_folder(Path(split), images[labels < 2], labels[labels < 2], "01")
    torch.manual_seed(0)
    wide = Wrapped(lambda x: x.clamp(min=10) / 127.5 - 1, nn.Linear(6, 50))
    wide.after.bias.data[:2] = -100
    report = job("finetune", export(wide, "model.onnx"), data="val", epochs=1, status=None)
    assert report.model["outputs"] == 2 and report.scores_of(0)["error"] < 0.35
    assert report.model["preprocessing"]["settings"]["std"][0] == pytest.approx(1 / 255)


def test_a_live_module_comes_back_with_the_new_classes(new_classes):
    outcome = ncmi_audit.finetune(trained(), "data/val", epochs=1, probes="none", **STATED)
    Report(outcome.folder).matches(truth(*others(40, 2), outcome.model), 1e-3)


def test_a_transformer_gets_new_classes_under_adamw(new_classes):
    model = export(build("vit"), "vit.onnx", torch.zeros(1, 3, 64, 64))
    report = job("finetune", model, epochs=0.5, lr=1e-6, lam=0, beta=0, **new_classes, **STATED)
    assert report.json["training"][0]["settings"]["optimizer"] == "adamw" and report.scores["error"] < 0.5


def test_the_models_own_classes_in_a_wrong_order_are_refused_unless_a_new_head_is_forced(world):
    for split, (images, labels) in {"train": draw(30, 1), "val": draw(25)}.items():
        write_folder(Path(split), images, (labels + 1) % 6)
    message = refusal("finetune", world.model, data="val", **STATED)
    assert "another order" in message and "--new-head" in message
    assert job("finetune", world.model, data="val", new_head=True, epochs=1, **STATED).scores["error"] < 0.3


def test_trials_never_see_the_selection_images_and_the_final_run_sees_all(world, new_classes, tasks):
    report = job("finetune", world.model, **new_classes, **STATED)
    *trials, final = tasks
    assert {len(task.pixels.split) for task in trials} == {224} and len(final.pixels.split) == 280
    assert {(task.config.lr, task.loss_options.lam) for task in trials} >= {(1e-4, None), (1e-4 * 3, None)}
    assert 0 in [task.loss_options.lam for task in trials] and len(report.json["training"]) == 1
    rows = report.json["tuning"][1]["tables"][0]["rows"]
    (chosen,) = (row for row in rows if row[1] == "chosen")
    assert len(rows) == 6 and f"lr {final.config.lr:.3g}," in chosen[0] and "cmic loss" in report.page
    assert report.scores["samples"] == 160


def test_all_trials_share_one_choice_of_augmentations(world, new_classes, tasks, monkeypatch):
    judged = []
    monkeypatch.setattr(
        "ncmi_audit.training.augment._harmless", lambda _, images, *__: judged.append(len(images)) or []
    )
    job("finetune", world.model, data=new_classes["data"], epochs=1, **STATED)
    assert len(tasks) > 4 and judged == [224, 280]


def test_the_head_alone_is_delivered_where_every_trial_does_harm(world, new_classes, monkeypatch):
    monkeypatch.setattr("ncmi_plugins.stages.learn._TRANSFER", TrainConfig(lr=3, epochs=3, optimizer="adamw"))
    report = job("finetune", world.model, **new_classes, **STATED)
    assert "the choice was: no tuning" in report.page and report.model["comparison"]["changed"] == 0


def test_the_search_leaves_what_was_stated_and_finds_a_rate_that_is_plainly_better(tasks):
    write_folder(Path("data/train"), *draw(60, 1))
    write_folder(Path("data/val"), *draw(100, 2))
    weak = export(trained(steps=4), "weak.onnx")
    report = job("finetune", weak, data="data", lam=0.1, beta=0.05, augment="none", distil_weight=0, **STATED)
    assert len(tasks) == 4 and report.json["training"][0]["settings"]["lr"] == pytest.approx(6e-4)
    assert report.scores["samples"] == 480 and "set aside for selection" in report.findings
    assert job("finetune", weak, data="data", lam=0, beta=0, lr=0.01, epochs=1, **STATED).scores["samples"] == 600


@pytest.mark.parametrize(
    ("gap", "harmful", "flattened"), [(False, False, False), (True, False, True), (True, True, False)]
)
def test_only_an_overfitted_model_that_gains_in_a_trial_takes_sharpness_aware_steps(
    monkeypatch, gap, harmful, flattened
):
    weak = trained()
    weak[-1].bias.data[0] += 5  # which batch norm and a few steps can undo
    images, labels = draw(150, 1)
    known = weak(as_inputs(images)).argmax(1).numpy() == labels
    write_folder(Path("data/train"), images[known], labels[known])
    images, labels = draw(60, 2)
    known = (weak(as_inputs(images)).argmax(1).numpy() == labels) | gap
    write_folder(Path("data/val"), images[known], labels[known])
    write_folder(Path("data/test"), *draw(30, 3))
    flattening = replace(learn._FLATTENING, steps=60, sharpness=0.05, lr=100 if harmful else 0.005)
    monkeypatch.setattr(learn, "_FLATTENING", flattening)
    monkeypatch.setattr(learn, "GENTLE", replace(learn.GENTLE, steps=6))
    report = job("finetune", export(weak, "weak.onnx"), data="data/test", loss="ce", status=None, **STATED)
    assert bool(report.json["training"][0]["settings"]["sharpness"]) == flattened == ("by heart" in report.page)
    assert not flattened or report.scores["error"] < report.scores_of(0)["error"]
    assert {node.op_type for node in onnx.load(report.json["output"]).graph.node} <= {
        node.op_type for node in onnx.load("weak.onnx").graph.node
    }


def test_random_crops_reach_what_the_centre_crop_leaves_out():
    picture = np.zeros((100, 300, 3), np.uint8)
    picture[:, :60] = 255
    split = Split("", ["a"], np.zeros(1), ["a"], lambda _: Image.fromarray(picture))
    pixels = Pixels(split, Geometry((32, 32), False, "crop", 0.875))
    crops = RandomCrops(pixels, seed=0).batch(range(40))
    assert not pixels.batch([0]).any() and 0.1 < crops.flatten(1).any(1).float().mean() < 0.9
    assert torch.equal(crops[7], RandomCrops(pixels, seed=0).batch([7])[0])


def test_photos_are_trained_on_through_random_crops(world, monkeypatch):
    for split, (images, labels) in {"train": draw(4, 1), "val": draw(10)}.items():
        write_folder(Path(split), images.repeat(10, 1).repeat(10, 2), labels)
    drawn = []
    real = RandomCrops.one
    monkeypatch.setattr(RandomCrops, "one", lambda self, index: drawn.append(index) or real(self, index))
    job("finetune", world.model, data="val", epochs=2, augment="zoom", resize="stretch", **STATED)
    assert sorted(drawn) == list(range(48))


@pytest.fixture
def overconfident():
    write_folder(Path("data/val"), *draw(250, 3))
    return lambda after=None: export(Wrapped(after=after or (lambda z: 5 * z)), "model.onnx")


@pytest.mark.parametrize("form", ["head", "scaled", "softmax", "int8"])
def test_calibrate_mends_confidence_and_changes_no_prediction(world, overconfident, form):
    model = overconfident((lambda z: (5 * z).softmax(1)) if form == "softmax" else None)
    if form == "head":
        network = trained()
        network[-1].weight.data *= 5
        network[-1].bias.data *= 5
        export(network, model)
    if form == "int8":
        model = job("compress", model, data=world.root, max_drop=20, **STATED).json["output"]
    report = job("calibrate", model, data="data/val", output="calibrated.onnx", **STATED)
    assert report.scores["calibration_error"] < 0.05 < 0.1 < report.scores_of(0)["calibration_error"]
    assert report.scores["samples"] == 1200 and "with the same predictions" in report.json["verdict"]["headline"]
    before, after = (plain_scores(path, world.images) for path in (model, "calibrated.onnx"))
    assert (before.argmax(1) == after.argmax(1)).all() and after.max(1).mean() < 0.97 * before.max(1).mean()


def test_a_finding_ends_with_a_command_that_mends_it(world, overconfident):
    report = run(overconfident(), data="data/val", train=world.root / "train", **STATED)
    (action,) = (finding["action"] for finding in report.model["findings"] if "over-confident" in finding["title"])
    mended = job(*shlex.split(action.partition("Run: ncmi-audit ")[2]))
    assert not any("confident" in finding["title"] for finding in mended.model["findings"])
    shutil.copytree(world.root / "train", "data/train")
    small = job("compress", "model.onnx", data="data/val", method="fp16", **STATED)
    assert any(finding["action"].endswith("--calibrate") for finding in small.model["findings"])
    small = job("compress", "model.onnx", data="data/val", method="fp16", calibrate=True, **STATED)
    assert small.scores["calibration_error"] < 0.05 and "Calibration error goes from" in small.page


def test_no_clear_gain_points_to_what_would_gain(world):
    verdict = job("finetune", world.model, data=world.root, epochs=1, **STATED).json["verdict"]
    assert "no clear gain" in verdict["headline"] and "--harden" in " ".join(verdict["detail"])


@pytest.fixture
def brittle():
    """The classes also differ by a faint pattern, which is all that this model looks at."""
    patterns = np.random.default_rng(0).choice([-1, 1], (6, 8, 8, 3))
    for split, (images, labels) in {"train": draw(100, 1), "val": draw(100, 2)}.items():
        smooth = images.reshape(-1, 2, 4, 2, 4, 3).mean((2, 4)).repeat(4, 1).repeat(4, 2)
        write_folder(Path(split), (smooth + patterns[labels]).round().clip(0, 255).astype(np.uint8), labels)
    detail = patterns - patterns.reshape(6, 2, 4, 2, 4, 3).mean((2, 4)).repeat(4, 1).repeat(4, 2)
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 6))
    network[1].weight.data = torch.from_numpy(detail).float().permute(0, 3, 1, 2).flatten(1) * 3
    network[1].bias.data.zero_()
    return {"data": "val", "augment": "none", "lr": 0.1, "distil_weight": 0, "probe_samples": 120, **STATED}, network


def test_hardening_against_an_attack_gains_and_is_judged_by_a_stronger_one(brittle):
    flags, network = brittle
    report = job("finetune", export(network, "model.onnx"), harden="attack", probes="adversarial", max_drop=20, **flags)
    before, after = (model["probes"]["adversarial"]["scores"]["robust_accuracy"] for model in report.models)
    assert after > before + 0.15 and report.json["verdict"]["headline"].startswith("It gains") and "APGD" in report.page


def test_hardening_against_corruptions_gains_and_keeps_the_unseen_kinds_apart(brittle):
    flags, network = brittle
    network[1].weight.data += torch.linspace(-0.3, 0.3, 6)[:, None]  # it now minds the brightness too
    model = export(network, "model.onnx")
    report = job("finetune", model, harden="corruptions", probes="corruptions", max_drop=20, **flags)
    before, after = (model["probes"]["corruptions"]["scores"]["trained_kinds"] for model in report.models)
    assert after > before + 0.08 and "trained on goes from" in report.page and "never saw goes from" in report.page


def test_max_drop_steers_the_hardening(world):
    write_folder(Path("data/val"), *draw(150, 2))
    images, labels = draw(60, 1)
    write_folder(Path("data/train"), images, np.where(labels < 2, 1 - labels, labels))
    flags = {"data": "data", "harden": "attack", "lr": 0.003, "epochs": 10, "distil_weight": 0, **STATED}
    loose, tight = (job("finetune", world.model, max_drop=limit, max_class_drop=100, **flags) for limit in (60, 5))
    assert loose.json["tuning"][0]["scores"]["strength"] == 0.9 > tight.json["tuning"][0]["scores"]["strength"]
    assert loose.model["comparison"]["change"] < -0.1 < -0.05 <= tight.model["comparison"]["change"]
    assert "clean points" in loose.json["verdict"]["headline"] and "not measured" in loose.output


def test_hardening_never_trains_on_the_unseen_kinds(world, monkeypatch):
    kinds = set()
    monkeypatch.setattr(harden, "corrupt", lambda images, kind, *_: kinds.add(kind) or images)
    job("finetune", world.model, data=world.root, harden="corruptions", epochs=2, **STATED)
    assert kinds == set(corruptions.TRAINED_KINDS) < set(corruptions.CORRUPTIONS)
    assert "corruptions, attack or both" in refusal("finetune", world.model, data=world.root, harden="rain")


def test_a_student_is_reported_and_gated_against_its_teacher(world):
    flags = {"arch": world.arch, "data": world.root, "teacher": world.model, "augment": "none", "lr": 0.005}
    report = job("train", epochs=20, **flags)
    assert "its teacher, model" in report.json["verdict"]["headline"] and report.model["parent"] is None
    short = job("train", epochs=0.6, max_drop=1, output="student.pt", status=3, **flags)
    assert short.json["gates"][0]["name"] == "max_drop" and not Path("student.pt").exists()


def test_train_says_that_it_ignores_pretrained_weights(world):
    flags = {"data": world.root, "size": 32, "epochs": 0.2, "status": None}
    assert (
        "ncmi-audit finetune timm:test_resnet.r160_in1k" in job("train", arch="test_resnet.r160_in1k", **flags).findings
    )


def test_a_hub_transformer_is_built_for_the_size_given_and_reloads(new_classes, monkeypatch):
    real = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **options: real(name, **options))
    stated = {"lr": 1e-4, "lam": 0, "beta": 0, "epochs": 1}
    report = job("finetune", "timm:test_vit", size=32, status=None, **stated, **new_classes)
    run(report.json["output"], data="data/val").matches(report.scores)
