"""Suspect labels, thresholds, earlier reports as baselines, and summary.md."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ncmi_audit import progress
from ncmi_audit.measures.thresholds import accuracy_threshold, recall_threshold
from tests.support.commands import blocks, job, refusal, run
from tests.support.compressing import oversized
from tests.support.world import STATED, Wrapped, export, trained


def saved(logits, labels, **flags):
    np.savez("val.npz", images=np.zeros((len(labels), 2, 2), np.uint8), labels=labels)
    np.savez("logits.npz", files=np.arange(len(labels)).astype(str), logits=logits)
    return run("logits.npz", data="val.npz", **flags)


def calibrated(classes=10, count=2000, lead=4.0, seed=0):
    """The logits of a Bayes classifier, and the true labels."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    return lead * (random.normal(size=(count, classes)) + lead * np.eye(classes)[labels]), labels


@pytest.mark.parametrize("scale", [0.1, 1, 5])
def test_flipped_labels_are_found_blamed_and_still_scored(scale):
    logits, labels = calibrated()
    flipped = np.arange(len(labels)) % 12 == 0
    noisy = np.where(flipped, (labels + np.random.default_rng(1).integers(1, 10, len(labels))) % 10, labels)
    report = saved(scale * logits, noisy, min_accuracy=95, status=3)
    marked = np.array([row["suspect_label"] != "" for row in report.rows])
    assert (marked & flipped).sum() > 0.85 * max(marked.sum(), flipped.sum())
    assert all(row["suspect_label"] in ("", row["predicted"]) for row in report.rows)
    assert report.scores["error"] == np.mean(logits.argmax(1) != noisy)
    suspects = report.scores["suspects"]
    assert suspects["count"] == marked.sum() and suspects["error_without"] < 0.03 and suspects["gallery"]
    assert "of the labels look wrong" in report.findings and "Mend the labels first" in report.output
    assert ("-confident" in report.findings) == (scale == 0.1)


def test_neither_honest_mistakes_nor_a_lost_class_are_blamed_on_the_labels():
    assert saved(*calibrated(lead=2)).scores["suspects"]["count"] < 10
    logits, labels = calibrated()
    logits[labels == 3, 5] += 40
    assert "labels look wrong" not in saved(logits, labels).findings


@pytest.mark.parametrize(("size", "target"), [(200, 0.9), (2000, 0.9), (2000, 0.97)])
def test_thresholds_keep_their_promise_and_waste_little(size, target):
    """Confidence is uniform on [0.5, 1] and calibrated, so accuracy above t is (1 + t) / 2."""
    random = np.random.default_rng(0)
    samples = random.uniform(0.5, 1, (400, size))
    points = [accuracy_threshold(each, random.random(size) < each, target) for each in samples]
    found = np.array([point.threshold for point in points if point])
    assert np.sum((1 + found) / 2 < target) <= 0.05 * len(samples)
    assert size < 1000 or target > 0.9 or (len(found) > 390 and np.median(found) < 2 * target - 1 + 0.06)
    recalls = np.array([2 * (1 - (recall_threshold(each, target) or 0.5)) for each in samples])
    assert np.mean(recalls >= target) >= 0.93 and np.median(recalls) < target + 0.05


def test_the_reported_thresholds_do_what_they_say_on_the_rows():
    report = saved(*calibrated(2, lead=1.6), target_accuracy=95, target_recall=99)
    deferral = report.scores["deferral"]
    kept = [row for row in report.rows if float(row["confidence"]) >= deferral["threshold"]["threshold"]]
    assert len(kept) / 2000 == pytest.approx(deferral["threshold"]["coverage"], abs=1e-3)
    assert np.mean([row["correct"] == "1" for row in kept]) > 0.95 and "of images to review" in report.output
    assert all(0.99 < each["recall"] < 1 and 0.5 < each["precision"] < 0.8 for each in deferral["recalls"])
    assert "no confidence threshold can promise 99.9%" in saved(*calibrated(lead=1.6), target_accuracy=99.9).output


@pytest.fixture
def release(world, val):
    shutil.copy(world.model, "old.onnx")
    run("old.onnx", data=val, out="v1", **STATED)
    Path("old.onnx").unlink()
    return export(Wrapped(after=lambda z: z + torch.tensor([3.0, 0, 0, 0, 0, 0])), "new.onnx")


@pytest.mark.parametrize("first_release", [False, True])
def test_an_earlier_report_is_as_good_a_baseline_as_its_model(world, release, first_release):
    if first_release:
        lines = Path("v1/samples.csv").read_text().splitlines()
        Path("v1/samples.csv").write_text("\n".join(line.rsplit(",", 2)[0] for line in lines))
    flags = {"data": "val", "max_drop": 1, "status": 3, **STATED}
    stored, live = run("v1", release, **flags), run(world.model, release, **flags)
    for name in ("change", "change_interval", "mcnemar_p", "broken", "fixed", "changed", "hit_hardest"):
        assert stored.model["comparison"][name] == live.model["comparison"][name]
    assert stored.json["gates"] == live.json["gates"] and stored.json["recommendation"]["text"].startswith("Keep old")
    assert "would overwrite" in refusal("run", "v1", release, data="val", out="v1")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: path.unlink(), "are not in"),
        (lambda path: shutil.copy(path, path.with_name("new.png")), "images are new"),
        (lambda path: Image.open(path).rotate(90).save(path), "1 have changed"),
        (lambda _: Path("v1/samples.csv").write_text("model,split,file"), "not as it was written"),
    ],
)
def test_other_images_are_refused(release, change, words):
    change(Path("val/ant/0003.png"))
    assert words in refusal("run", "v1", release, data="val", **STATED)


def test_an_image_keeps_its_checksum_when_others_are_left_out(world):
    whole, part = (run(world.model, data=world.val, **flags, **STATED).rows for flags in ({}, {"limit": 40}))
    known = {row["file"]: row["checksum"] for row in whole}
    assert len(set(known.values())) == 150 and len(part) == 40
    assert all(row["checksum"] == known[row["file"]] for row in part)


def test_several_reports_give_a_trend_and_the_latest_is_the_baseline(world, release):
    job("compress", release, data="val", out="v2", max_drop=10, **STATED)
    report = run("v2", "v1", world.model, data="val", max_drop=1, max_class_drop=100, **STATED)
    assert [each["name"] for each in report.json["releases"]] == ["old", "new-int8", "model"]
    assert report.scores["samples"] == 120 and "Top-1 by release" in report.page
    assert re.search(r"The gain in top-1 is \d.*the limit on a drop is 1 point", report.json["gates"][0]["text"])
    assert job("compress", method="fp16").models[0]["name"] == "model"


def test_the_summary_is_fit_for_a_pull_request_and_names_stay_text(world):
    shutil.copy(world.model, awkward := "@org | [a](b) <img> #12 *x*.onnx")
    worse = export(trained(steps=8), "worse.onnx")
    report = run(world.model, awkward, worse, data=world.val, max_drop=1, status=3, **STATED)
    text = (report.folder / "summary.md").read_text(encoding="utf-8")
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("|")]
    assert {len(row) for row in rows} == {8} and [row[1].strip() for row in rows[2:]] == ["baseline", "pass", "fail"]
    assert "Do not ship worse" in text and "The drop in top-1" in text
    assert not re.search(r"@org|#12|(?<!\\)(<img|\[a|\*x)", text)


def test_a_baseline_over_the_size_limit_is_not_recommended(world):
    small = export(trained(steps=8), "small.onnx")
    report = run(export(oversized(), "large.onnx"), small, data=world.val, max_size_mb=0.2, **STATED)
    assert report.json["recommendation"]["model"] == "small"


def test_the_manuals_workflow_runs(world, release):
    (workflow,) = blocks("docs/gating.md", "yaml")
    shutil.move("v1", "released")
    shutil.copy(world.model, "model.onnx")
    words = re.search(r"ncmi-audit (run .*)", workflow)[1].split()
    job(*words, out="audit", **STATED)
    assert Path(re.search(r"--body-file (\S+)", workflow)[1]).is_file()


def test_long_work_prints_plain_lines_to_a_log(monkeypatch, capsys):
    ticks = iter(range(0, 10_000, 10))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(ticks))
    monkeypatch.setattr(progress, "_last_line", 0)
    assert list(progress.track(range(9), "Scoring")) == list(range(9))
    monkeypatch.undo()
    assert capsys.readouterr().err == "Scoring: 4 of 9, about 50 s left.\nScoring: 8 of 9, about 10 s left.\n"
