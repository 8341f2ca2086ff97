"""Estimating error with no labels."""

import csv
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from tests.support.commands import job, refusal
from tests.support.world import NAMES, STATED, draw, logits_of, write_folder

IMAGES, LABELS = draw(200, 21)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    images, labels = draw(200, 20)
    np.savez(path := tmp_path_factory.mktemp("reference") / "val.npz", images=images, labels=labels, classes=NAMES)
    return path


@pytest.fixture
def monitor(world, reference):
    def call(images, labels, **flags):
        np.savez("new.npz", images=images)
        report = job("monitor", world.model, data="new.npz", reference=reference, probes=None, **STATED | flags)
        return report, report.model["drift"], np.mean(logits_of(images).argmax(1) != labels)

    return call


def test_unshifted_images_raise_no_alarm(monitor, device):
    report, drift, error = monitor(IMAGES, LABELS, min_accuracy=75, device=device)
    assert drift["change"] == "none" and abs(drift["estimated_error"] - error) < 0.04 and not drift["drifted_classes"]
    with (report.folder / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert [row["predicted"] for row in csv.DictReader(file)] == [NAMES[k] for k in logits_of(IMAGES).argmax(1)]


def test_a_new_mix_of_classes_is_told_from_a_loss_of_accuracy(monitor):
    report, drift, error = monitor(IMAGES[LABELS < 2], LABELS[LABELS < 2], min_accuracy=70)
    assert drift["change"] == "mix" and abs(drift["estimated_error"] - error) < 0.05
    assert set(drift["drifted_classes"]) == set(NAMES) and "only the mix of classes" in report.output


def test_a_loss_of_accuracy_is_estimated_and_fails_the_gate(monitor):
    dim = (128 + 0.3 * (IMAGES - 128.0) + np.random.default_rng(0).uniform(-25, 25, IMAGES.shape)).astype(np.uint8)
    report, drift, error = monitor(dim, LABELS, min_accuracy=75, status=3)
    assert (
        error > 0.25
        and drift["change"] == "accuracy"
        and drift["error_interval"][0] < error < drift["error_interval"][1]
    )
    assert "Estimated top-1" in report.output and "NCMI on predicted labels" in report.page


def test_the_strangest_images_come_first(world, reference):
    images = IMAGES[::4]
    write_folder(Path("new"), images, 0 * LABELS[::4], ["."])
    report = job("monitor", world.model, data="new", reference=reference, probes=None, probe_samples=100, **STATED)
    known, labels = draw(200, 20)
    p, q = (softmax(logits_of(each), 1) for each in (images, known))
    distances = np.min([entropy(p, q[labels == label].mean(0), axis=1) for label in range(6)], 0)
    shown = [picture["caption"][-1] for picture in report.model["drift"]["galleries"][0]["pictures"]]
    assert shown[:5] == [f"{index:04}.png" for index in np.argsort(-distances)[:5]]
    Path("new/0009.png").write_text("broken")
    assert "new/0009.png" in refusal("monitor", world.model, data="new", reference=reference, probes=None, **STATED)


def test_what_cannot_be_monitored_is_refused(world, reference):
    np.savez("few.npz", images=IMAGES[:5])
    assert "--reference" in refusal("monitor", world.model, data=world.val, probes=None)
    assert "few.npz has only 5" in refusal("monitor", world.model, data="few.npz", reference=reference, probes=None)
