"""The main job, and what it promises of its output."""

import errno
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ncmi_audit.jobs import publish
from ncmi_audit.subject.subject import Subject
from ncmi_plugins.models.torch_model import TorchModel
from tests.support.commands import invoke, process, refusal, run
from tests.support.oracle import oracle
from tests.support.world import NAMES, STATED, Wrapped, draw, export, logits_of, write_folder


def test_both_runtimes_give_the_oracles_measures(world, device):
    report = run(
        world.model,
        world.weights,
        arch=world.arch,
        data=world.val,
        device="auto" if device == "cuda" else "cpu",
        **STATED,
    )
    for place, model in enumerate(report.models):
        report.matches(world.truth, model=place)
        assert model["device"].startswith(device)
    assert report.models[0]["files"][0]["sha256"] == hashlib.sha256(world.model.read_bytes()).hexdigest()
    assert {model["macs"] for model in report.models} == {16 * 32 * 27 + 4 * 48 * 288 + 192 * 6}


def test_classes_samples_and_the_fitted_temperature(world):
    report, logits = run(world.model, data=world.val, **STATED), logits_of(world.images)
    for label, found in enumerate(report.scores["classes"]):
        assert (found["name"], found["ncmi"]) == (
            NAMES[label],
            pytest.approx(oracle(logits, world.labels, label)["ncmi"], rel=1e-4),
        )
    assert report.scores["ncmi_fitted"] == pytest.approx(
        oracle(logits / report.scores["temperature"], world.labels)["ncmi"], rel=1e-4
    )
    assert report.scores["cmi_bias"] < 0
    assert [(row["file"], row["predicted"]) for row in report.rows] == [
        (p, NAMES[z.argmax()]) for p, z in zip(world.paths, logits, strict=True)
    ]
    assert sum(c["count"] for c in report.scores["confusions"]) == round(150 * world.truth["error"])


def test_a_root_scores_each_split_and_counts_images_in_both(world):
    root = Path(shutil.copytree(world.root, "data"))
    for path in world.paths[:3]:
        shutil.copy(root / "val" / path, root / "train" / "ant" / f"copy-{Path(path).name}")
    report = run(world.model, data=root, **STATED)
    report.matches(world.truth)
    assert report.model["splits"]["train"]["samples"] == 363
    assert report.json["data"]["val"]["also_in_train"] == 3
    assert "also among the training images" in report.page
    assert run(world.model, data=root, split="train", **STATED).json["sign_off"] == "train"


def test_a_limit_is_seeded_and_keeps_each_class_share(world):
    one, same, other = (run(world.model, data=world.val, limit=60, seed=seed, **STATED) for seed in (1, 1, 2))
    assert one.rows == same.rows != other.rows
    assert [c["samples"] for c in one.scores["classes"]] == [10] * 6


def test_the_default_folder_is_named_for_the_model_and_never_reused(world):
    first, second = (run(world.model, data=world.val, out=None, **STATED).folder for _ in range(2))
    assert first != second and first.parent == Path("reports") and first.name.startswith("model-")
    assert sorted(path.name for path in first.iterdir()) == ["audit.json", "report.html", "samples.csv", "summary.md"]


def test_help_prints_on_a_console_with_no_greek():
    result = process("finetune", "--help", env={"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0 and "\\u03bb" in result.stdout


def test_a_real_process_ends_with_the_status_and_all_of_its_output(world):
    gated = process("run", world.model, data=world.val, probes="none", max_ncmi=0, **STATED)
    assert gated.returncode == 3 and gated.stdout.endswith("report.html\n")
    refused = process("report", "nowhere")
    assert refused.returncode == 2 and refused.stderr.startswith("Error: ")


def test_help_does_not_import_torch():
    code = "import sys; from ncmi_audit.cli import main; main(['finetune', '--help'], standalone_mode=False)"
    code += "; print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--lam" in output and output.endswith("False\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data": "nowhere"}, "nothing at nowhere"),
        ({"data": None}, "No data"),
        ({"mean": "0.5"}, "go together"),
        ({"mean": "a,b", "std": "1"}, "mean"),
        ({"mean": "0", "std": "0"}, "greater than 0"),
        ({"limit": 0}, "limit"),
        ({"probes": "telepathy"}, "adversarial"),
        ({"split": "test"}, "no split named"),
        ({"max_drop": 1}, "one model"),
        ({"min_robust_accuracy": 10}, "adversarial probe"),
        ({"slice_by": "site"}, "no column site"),
        ({"config": "absent.toml"}, "absent.toml"),
        ({"size": 16}, "takes 8×8"),
    ],
)
def test_bad_options_are_refused(world, flags, message):
    assert message in refusal("run", world.model, **{"data": world.val} | flags)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_is_not_silently_replaced_by_the_cpu(world):
    assert "no usable GPU" in refusal("run", world.model, data=world.val, device="cuda")


def test_an_unwritable_output_is_found_before_the_model_is_opened(world):
    Path("file").write_text("mine")
    assert "cannot be written" in refusal("run", "absent.onnx", data=world.val, out="file/report")


def test_the_output_overwrites_only_an_earlier_audit(world, val):
    assert "inside the data" in refusal("run", world.model, data=val, out=val / "report")
    Path("report.html").write_text("mine")
    assert "not from an earlier audit" in refusal("run", world.model, data=val, out=".")
    assert Path("report.html").read_text() == "mine"
    first = run(world.model, data=val, out="out", **STATED)
    assert "which is an input" in refusal("run", world.model, data=val, labels=first.folder / "samples.csv", out="out")
    assert run(world.model, data=val, out="out", limit=60, **STATED).scores["samples"] == 60


@pytest.mark.parametrize(
    ("trouble", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left on device"), 2)]
)
def test_an_interrupted_or_full_disk_run_keeps_the_earlier_report(world, monkeypatch, trouble, status):
    run(world.model, data=world.val, out="out", **STATED)
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def fail(_):
        raise trouble

    monkeypatch.setattr(publish, "render", fail)
    for out in ("out", "new/deep"):
        assert (
            invoke("run", world.model, data=world.val, out=out, limit=30, probes="none", **STATED).exit_code == status
        )
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_the_batch_halves_when_memory_runs_out(world, monkeypatch, device):
    real = TorchModel.__call__

    def cramped(self, inputs):
        if len(inputs) > 9:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, inputs)

    monkeypatch.setattr(TorchModel, "__call__", cramped)
    run(world.weights, arch=world.arch, data=world.val, device=device, **STATED).matches(world.truth)


def test_tf32_is_off_while_scoring_and_restored_after(world, monkeypatch):
    seen, real = set(), Subject.scores
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(Subject, "scores", lambda *args: seen.add(torch.backends.cudnn.allow_tf32) or real(*args))
    run(world.model, data=world.val, **STATED)
    assert seen == {False} and torch.backends.cudnn.allow_tf32


def test_two_classes_from_one_sigmoid_with_a_rare_class():
    from sklearn import metrics

    images, labels = (part[:220] for part in draw(200, classes=2))
    write_folder(Path("val"), images, labels)
    network = Wrapped(after=lambda z: (z[:, 1:] - z[:, :1]).sigmoid(), classes=2)
    report, logits = run(export(network, "model.onnx"), data="val", **STATED), logits_of(images, network.network)
    report.matches(oracle(logits, labels))
    rare = report.scores["classes"][1]
    assert report.scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(labels, logits[:, 1] - logits[:, 0]))
    assert report.scores["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, logits.argmax(1))
    )
    assert (rare["precision"], rare["recall"]) == pytest.approx(
        [f(labels, logits.argmax(1)) for f in (metrics.precision_score, metrics.recall_score)]
    )
    assert "imbalanced" in report.findings and "0.165" in report.findings and "ROC AUC" in report.page


@pytest.mark.parametrize(
    ("kept", "reason"), [(np.arange(25, 50), "only one class"), (np.arange(0, 150, 25), "one image")]
)
def test_ncmi_is_null_with_its_reason(world, kept, reason):
    write_folder(Path("val"), world.images[kept], world.labels[kept])
    Path("classes.txt").write_text("\n".join(NAMES))
    report = run(world.model, data="val", classes="classes.txt", probes=None, **STATED)
    assert report.scores["error"] == np.mean(logits_of(world.images[kept]).argmax(1) != world.labels[kept])
    assert report.scores["ncmi"] is None and reason in report.findings


def test_a_page_is_redrawn_from_the_record_alone(world, val):
    report = run(world.model, data=val, probes=None, probe_samples=30, **STATED)
    page = report.page
    shutil.rmtree(val)
    (report.folder / "report.html").unlink()
    assert invoke("report", report.folder).exit_code == 0
    assert report.page == page
    (report.folder / "audit.json").write_text(json.dumps(report.json | {"schema_version": 99}))
    assert "Upgrade" in refusal("report", report.folder, probes=None)
    (report.folder / "audit.json").write_text("[1")
    assert "damaged" in refusal("report", report.folder, probes=None)
    assert report.page == page
