"""finetune and train, through the command line."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from PIL import Image

from ncmi_audit.jobs import train as training_job
from ncmi_audit.training import augment
from ncmi_audit.training.monitor import Monitor
from ncmi_audit.training.muon import orthogonalised
from ncmi_audit.training.objective import Teacher
from tests.support.commands import invoke, job, refusal, run, words
from tests.support.world import NAMES, STATED, Wrapped, as_inputs, draw, export, logits_of, trained, write_folder


def plain_error(path, world):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    scores = np.concatenate(
        [session.run(None, {"images": image[None].numpy()})[0] for image in as_inputs(world.images)]
    )
    return np.mean(scores.argmax(1) != world.labels)


@pytest.fixture
def seen(monkeypatch):
    """The ids of the images that any run trains on."""
    ids = set()
    real = training_job.train
    monkeypatch.setattr(training_job, "train", lambda *args: ids.update(args[-1].pixels.split.ids) or real(*args))
    return ids


def test_the_bare_command_follows_a_run_and_writes_the_users_graph_with_new_weights(world, device):
    shutil.copytree(world.root, ".", dirs_exist_ok=True)
    before = onnx.load(export(Wrapped(after=lambda z: z.softmax(1)), "model.onnx", free=False))
    run("model.onnx", data="val/", out=None, **STATED)
    report = job("finetune", lam=0.1, beta=0.05, out=None, device="auto" if device == "cuda" else "cpu")
    assert "from the latest run" in report.output
    assert "model.onnx --data val --mean 0.5 --std 0.5" in report.json["command"]
    report.matches(world.truth, model=0)
    after = onnx.load(report.json["output"])
    assert (after.graph.input, after.graph.output, after.graph.node) == (
        before.graph.input,
        before.graph.output,
        before.graph.node,
    )
    assert onnx.load("model.onnx") == before
    old, new = ({t.name: numpy_helper.to_array(t) for t in model.graph.initializer} for model in (before, after))
    assert all(1e-5 < np.linalg.norm(new[name] - old[name]) / np.linalg.norm(old[name]) < 0.2 for name in old)
    assert json.loads(after.metadata_props[0].value)["classes"] == NAMES
    assert plain_error(report.json["output"], world) == pytest.approx(report.scores["error"])
    assert report.json["training"][0]["reached"] == {"lam": 0.1, "beta": 0.05}
    run(report.json["output"], data="val").matches(report.scores, 1e-3)
    assert not list(Path().rglob(".checkpoints"))


def test_the_model_and_data_can_come_from_the_config(world):
    assert "no earlier run" in refusal("finetune")
    Path("ncmi-audit.toml").write_text(
        f"data = '{world.root / 'val'}'\nepochs = 1\n[[models]]\nsource = '{world.model}'\nmean = 0.5\nstd = 0.5"
    )
    report = job("finetune")
    assert "from ncmi-audit.toml" in report.output
    report.matches(world.truth, model=0)


@pytest.mark.parametrize("output", ["tuned.pt", "tuned.safetensors", "tuned.onnx"])
def test_pytorch_results_reload_with_no_flags(world, output):
    report = job("finetune", world.weights, arch=world.arch, data=world.root, epochs=1, output=output, **STATED)
    run(output, data=world.val).matches(report.scores)


def test_with_no_training_images_it_offers_a_holdout_and_never_trains_on_it(world, seen):
    assert "--holdout" in refusal("finetune", world.model, data=world.val)
    report = job("finetune", world.model, data=world.val, holdout=0.4, epochs=1, **STATED)
    assert [c["samples"] for c in report.scores["classes"]] == [10] * 6
    assert seen == set(world.paths) - {row["file"] for row in report.rows}


def test_a_grouped_holdout_keeps_each_patient_on_one_side(world, seen):
    np.savez("scans.npz", images=world.images, labels=world.labels, patient=np.arange(150) % 10)
    report = job("finetune", world.model, data="scans.npz", holdout=0.3, group_by="patient", epochs=1, **STATED)
    audited, taught = ({int(name) % 10 for name in names} for names in ([row["file"] for row in report.rows], seen))
    assert (len(audited), len(taught), audited & taught) == (3, 7, set())


def test_copies_of_audited_images_are_never_trained_on(world, seen):
    shutil.copytree(world.root, "data")
    Image.open(world.val / world.paths[0]).save("data/train/ant/copy.bmp")
    report = job("finetune", world.model, data="data/val", epochs=1, **STATED)
    assert len(seen) == 360 and "ant/copy.bmp" not in seen and report.json["data"]["val"]["also_in_train"] == 1
    assert "is also audited" in refusal("finetune", world.model, data=world.val, train=world.val, **STATED)


def test_resaved_copies_are_dropped_and_counted_over_the_whole_training_split(world, seen):
    shutil.copytree(world.root, "data")
    for path in world.paths[::10]:
        Image.open(world.val / path).save(Path("data/train", path).with_suffix(".jpg"), quality=90)
    tuned = job("finetune", world.model, data="data/val", epochs=1, **STATED)
    assert len(seen) == 360 and not any(name.endswith(".jpg") for name in seen)
    small = job("compress", world.model, data="data/val", method="fp16", calibration_samples=12, **STATED)
    assert tuned.json["data"]["val"]["also_in_train"] == small.json["data"]["val"]["also_in_train"] == 15


def test_unsafe_outputs_are_refused_before_training(world, seen):
    shutil.copy(world.model, "model.onnx")
    Path("link.onnx").symlink_to("model.onnx")
    for output, message in {
        "model.onnx": "is an input",
        "link.onnx": "is an input",
        "a.pt": ".onnx",
        "model.onnx/a.onnx": "cannot be written",
    }.items():
        assert message in refusal("finetune", "model.onnx", data=world.root, output=output, **STATED)
    assert not seen


def test_verdicts_say_better_and_worse(world):
    weak = export(trained(steps=4), "weak.onnx")
    better = job(
        "finetune", weak, data=world.root, lr=0.03, epochs=10, distil_weight=0, augment="none", control=True, **STATED
    )
    assert "is better" in better.json["verdict"]["headline"] and "equal budget and seed" in better.page
    assert [model["name"] for model in better.models] == ["weak", "weak-finetuned-control", "weak-finetuned"]
    assert [(each["loss"], each["steps"]) for each in better.json["training"]] == [("ce", 50), ("cmic", 50)]
    images, labels = draw(60, seed=1)
    write_folder(Path("mislabelled"), images, np.where(labels < 2, 1 - labels, labels))
    flags = {"train": "mislabelled", "lr": 0.03, "epochs": 10, "distil_weight": 0, "max_drop": 1, "output": "bad.onnx"}
    worse = job("finetune", world.model, data=world.val, status=3, **flags, **STATED)
    assert "is worse" in worse.json["verdict"]["headline"]
    assert not Path("bad.onnx").exists() and (worse.folder / "bad.onnx").exists()


def test_the_verdict_does_not_credit_rescaled_logits(world, monkeypatch):
    def rescale(network, head, task):
        record = real(network, head, task)
        for weight in head.parameters():
            weight.data /= 4
        return record

    real = training_job.train
    monkeypatch.setattr(training_job, "train", rescale)
    report = job("finetune", world.model, data=world.root, lr=1e-12, epochs=1, **STATED)
    assert report.scores["ncmi"] < 0.8 * report.scores_of(0)["ncmi"]
    assert "no clear gain" in report.json["verdict"]["headline"]


def test_training_from_scratch_learns_and_can_meet_an_ncmi_target(world, device):
    flags = {
        "arch": world.arch,
        "data": world.root,
        "augment": "none",
        "lr": 0.02,
        "train_batch_size": 30,
        "epochs": 40,
        "weight_decay": 0.05,  # so that it cannot simply memorise its way to the target
        "device": device,
    }
    reached = [job("train", target_ncmi=target, **flags) for target in (0.015, 0.5)]
    tight, slack = (report.json["training"][0]["reached"] for report in reached)
    assert tight["ncmi"] == pytest.approx(0.015, rel=0.3) and slack["ncmi"] > 0.05 and tight["lam"] > slack["lam"] == 0
    assert all(report.scores["error"] < 0.45 for report in reached)


@pytest.mark.parametrize("distil", ["classic", "ttm"])
def test_a_teacher_with_its_own_preprocessing_and_class_order_teaches(world, distil):
    metadata = {"classes": str(NAMES[::-1]), "mean": "0", "std": "1"}
    export(
        Wrapped(lambda x: 2 * x[:, :, ::2, ::2] - 1, lambda z: z.flip(1)),
        "teacher.onnx",
        torch.zeros(1, 3, 16, 16),
        metadata=metadata,
    )
    images, labels = draw(60, seed=1)
    write_folder(Path("train"), images, labels)
    flags = {
        "arch": world.arch,
        "train": "train",
        "data": world.val,
        "augment": "none",
        "epochs": 20,
        "lr": 0.002,
        "loss": "ce",
    }
    reports = [
        job("train", **flags, **more)
        for more in ({}, {"teacher": "teacher.onnx", "distil": distil, "distil_weight": 5})
    ]
    assert reports[1].json["training"][0]["settings"]["teacher"] == "teacher"
    assert reports[1].scores["error"] < world.truth["error"] + 0.1
    answers = np.array(NAMES)[logits_of(world.images).argmax(1)]
    alone, taught = (np.mean([row["predicted"] for row in report.rows[-150:]] != answers) for report in reports)
    assert taught < 0.7 * alone, "the student must come to agree with its teacher"


@pytest.mark.parametrize("precision", ["fp32", "mixed"])
def test_an_onnx_teacher_works_in_the_precision_of_training(world, precision, monkeypatch):
    lessons = []
    teach = Teacher.__call__

    def watched(teacher, images):
        lessons.append((teach(teacher, images), teacher.subject(images)))
        return lessons[-1][0]

    monkeypatch.setattr(Teacher, "__call__", watched)
    job("train", arch=world.arch, data=world.root, teacher=world.model, epochs=1, precision=precision, device="cpu")
    taught, exact = lessons[0]
    assert (taught - exact).norm() < 0.03 * exact.norm() and not taught.requires_grad
    assert torch.equal(taught, exact) == (precision == "fp32")


@pytest.mark.parametrize(("between", "watched"), [(100, 120), (2400, 300), (50_000, 500)])
def test_watching_a_run_costs_little_beside_it(between, watched):
    labels = np.arange(1000) % 10
    pixels = Mock(batch=lambda indices: torch.eye(10)[labels[indices]])
    predict = Mock(side_effect=lambda images: images)
    monitor = Monitor(pixels, labels, predict, 0, between)
    assert monitor.observe(0).error == 0 and len(monitor.labels) == watched
    assert sum(len(call.args[0]) for call in predict.call_args_list) < 1.3 * watched


def test_divergence_stops_with_its_cause(world):
    message = refusal("finetune", world.model, data=world.root, lr=1e6, **STATED)
    assert "diverged" in message and "--lr" in message


def test_digits_are_not_flipped(world):
    images = torch.from_numpy(world.images).permute(0, 3, 1, 2)
    choose = partial(augment.choose, None, images, torch.from_numpy(world.labels))
    assert choose(NAMES, None) == ["shift", "flip"]
    assert choose(list("0123"), None) == choose(["turn_left", "stop"], None) == ["shift"]


def test_an_augmentation_that_costs_accuracy_is_left_out_on_few_images():
    labels = torch.arange(500) % 2
    images = torch.zeros(500, 3, 16, 16, dtype=torch.uint8)
    images[labels == 0, 0, :, :8] = images[labels == 1, 0, :, 8:] = 255
    seen = []

    def brighter_side(batch):
        seen.extend(batch)
        return torch.stack([half.sum((1, 2, 3)) for half in batch.split(8, 3)], 1)

    assert augment.choose(None, images, labels, NAMES, brighter_side) == ["shift"]
    assert len(seen) < len(images)


@pytest.mark.parametrize("shape", [(16, 72), (72, 16)])
def test_muon_keeps_a_matrixs_directions_and_evens_their_sizes(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    found = left.T @ orthogonalised(left * torch.logspace(0, -2, 16) @ right) @ right.T
    assert torch.allclose(found, torch.eye(16), atol=0.35) and (found - found.diag().diag()).abs().max() < 1e-3


def test_a_killed_run_resumes_to_the_same_weights(world):
    flags = {"arch": "small-cnn", "size": 8, "data": world.root, "epochs": 12, "probes": "none", "device": "cpu"}
    flags["optimizer"] = "muon"  # which has AdamW within it
    job("train", output="whole.pt", **flags)
    eager = "import ncmi_audit.training.loop as loop, ncmi_audit.cli as cli; loop._SAVE_EVERY = 0; cli.launch()"
    child = subprocess.Popen([sys.executable, "-c", eager, *words("train", output="resumed.pt", **flags)])
    while child.poll() is None and not list(Path("reports").glob(".checkpoints/*.pt")):
        time.sleep(0.01)
    child.kill()
    assert child.wait() < 0 and not Path("resumed.pt").exists()
    assert "Resuming" in invoke("train", output="resumed.pt", resume=True, **flags).output
    whole, resumed = (torch.load(name)["state_dict"] for name in ("whole.pt", "resumed.pt"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


@pytest.fixture
def interrupted(world, monkeypatch):
    """The flags of a fine-tune that has stopped and left its checkpoint."""
    flags = {"data": shutil.copytree(world.root, "data"), "epochs": 2, "probes": "none", "out": "out", **STATED}
    with monkeypatch.context() as patch:
        patch.setattr("ncmi_audit.jobs.publish.render", Mock(side_effect=KeyboardInterrupt))
        assert invoke("finetune", world.model, **flags).exit_code == 130
    return flags


def test_resume_starts_again_when_the_pixels_changed_under_the_same_names(world, interrupted):
    path = next(Path("data/train/ant").iterdir())
    Image.open(path).rotate(90).save(path)
    output = job("finetune", world.model, resume=True, **interrupted).output
    assert "images or their labels have changed" in output and "Resuming" not in output


def test_resume_starts_again_from_a_damaged_checkpoint(world, interrupted):
    (checkpoint,) = Path(".checkpoints").iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    assert "is damaged" in job("finetune", world.model, resume=True, **interrupted).output


def test_mixed_precision_follows_float32_even_within_the_callers_autocast(world, device):
    """A cast of the weights that outlives its step would leave only batch norm learning."""
    flags = {"arch": "small-cnn", "size": 8, "data": world.root, "epochs": 3, "augment": "none", "device": device}
    exact = job("train", precision="fp32", **flags)
    with torch.autocast(device):
        mixed = job("train", precision="mixed", **flags)
    assert mixed.json["training"][0]["settings"]["precision"] == "bfloat16"
    assert mixed.scores["cross_entropy"] == pytest.approx(exact.scores["cross_entropy"], rel=0.15)
