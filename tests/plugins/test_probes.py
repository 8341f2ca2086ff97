import io
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from ncmi_audit import audit, registry
from ncmi_audit.subject.subject import Subject
from ncmi_audit.testing import check_probe
from ncmi_plugins.perturbations import attacks, corruptions
from ncmi_plugins.perturbations.jpeg import jpeg
from ncmi_plugins.probes.attribution import heat_maps
from tests.support.commands import Report, run
from tests.support.world import STATED, Wrapped, as_inputs, export, trained


def attacked(*models, **flags):
    report = run(*models, probes="adversarial", **flags)
    return report, report.model["probes"]["adversarial"]


def curve(probe):
    series = probe["charts"][0]["series"][-1]
    return dict(zip(series["x"], series["y"], strict=True))


@pytest.mark.parametrize("name", registry.installed("probes"))
def test_probes_keep_their_contract_on_each_device(name, device):
    check_probe(name, "auto" if device == "cuda" else "cpu")


def test_breaking_epsilons_are_those_of_a_linear_model(world):
    """For two classes the answer is known: the margin over the L1 norm of the weights."""
    pixels = (as_inputs(world.images) + 1) / 2
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    with torch.no_grad():
        direction = torch.randn(192, generator=torch.Generator().manual_seed(0))
        margins = pixels.flatten(1) @ direction
        network[1].weight.copy_(torch.stack([0 * direction, direction]))
        network[1].bias.copy_(torch.tensor([0, -margins.mean()]))
    margins -= margins.mean()
    report = Report(
        audit(network, torch.utils.data.TensorDataset(pixels, (margins > 0).long()), probes="adversarial").folder
    )
    levels = np.array([0.25, 0.5, 1, 2, 4, 8, np.inf]) / 255
    expected = levels[np.searchsorted(levels, (margins.abs() / direction.abs().sum()).numpy())]
    assert len(set(expected)) > 3
    assert [float(row["breaking_epsilon"]) for row in report.rows] == pytest.approx(expected, rel=1e-4)


def test_curves_start_at_clean_accuracy_and_pgd_is_no_weaker_than_fgsm(world):
    report, probe = attacked(world.model, data=world.val, **STATED)
    fgsm, pgd = (series["y"] for series in probe["charts"][0]["series"])
    assert fgsm[0] == pgd[0] == pytest.approx(1 - world.truth["error"])
    assert pgd == sorted(pgd, reverse=True) and pgd[-1] < pgd[0] - 0.15 and all(np.less_equal(pgd, fgsm))
    assert [c["across"] for c in report.model["correlations"]] == ["classes", "classes", "samples"]


def test_no_perturbation_exceeds_its_budget(world, device):
    network, images = Wrapped(lambda x: 2 * x - 1).to(device), (as_inputs(world.images[::5]) * 2).clamp(0, 1).to(device)
    labels = network(images).argmax(1)
    with torch.no_grad():
        by_gradient = attacks.pgd(network, images, labels, 0.02, 10, lambda x, y: network(x).argmax(1) != y, 7)
        by_search = attacks.square_search(network, images, labels, 0.02, 30, torch.Generator().manual_seed(0))
    for found in (by_gradient, by_search):
        assert (found - images).abs().max().item() == pytest.approx(
            0.02, abs=1e-6
        ) and 0 <= found.min() <= found.max() <= 1


@pytest.mark.parametrize("runtime", ["onnx", "torch", "uint8"])
def test_rounding_in_front_does_not_raise_robust_accuracy(world, runtime):
    plain = curve(attacked(world.model, data=world.val, **STATED)[1])
    network = Wrapped(lambda x: ((x + 1) * 127.5).round() / 127.5 - 1)
    if runtime == "torch":
        from torchvision.datasets import ImageFolder

        probe = Report(audit(network, ImageFolder(world.val), probes="adversarial", **STATED).folder).model["probes"][
            "adversarial"
        ]
    elif runtime == "uint8":
        probe = attacked(
            export(Wrapped(lambda x: x.float() / 127.5 - 1), "m.onnx", torch.zeros(1, 3, 8, 8).byte()), data=world.val
        )[1]
    else:
        probe = attacked(export(network, "model.onnx"), data=world.val, **STATED)[1]
    assert list(curve(probe)) == [0, 1, 2, 4, 8] and probe["scores"]["robust_accuracy"] is not None
    assert all(accuracy <= plain[level] + 0.007 for level, accuracy in curve(probe).items())


@pytest.mark.parametrize("mask", [lambda x: x.detach() + 0 * x, lambda x: 2 * x.detach() - x], ids=["zero", "reversed"])
def test_masked_gradients_do_not_pass_for_robustness(world, mask):
    dataset = torch.utils.data.TensorDataset(as_inputs(world.images), torch.from_numpy(world.labels))
    outcome = audit(Wrapped(mask), dataset, probes="adversarial", min_robust_accuracy=1, **STATED)
    probe = Report(outcome.folder).model["probes"]["adversarial"]
    assert probe["scores"]["robust_accuracy"] is None and not outcome.audit.passed
    assert curve(probe)[8] < curve(probe)[0] - 0.15 and "black-box search" in probe["summary"]


def test_a_graph_that_torch_cannot_run_is_scored_and_attacked_by_transfer(world):
    export(Wrapped(lambda x: (x / 4).asin().sin().atan().tan() * 4), "odd.onnx")
    assert {"Asin", "Atan", "Tan"} <= {node.op_type for node in onnx.load("odd.onnx").graph.node}
    report = run(world.model, "odd.onnx", data=world.val, probes=None, probe_samples=60, **STATED)
    report.matches(world.truth, 1e-3)
    assert "Asin, Atan, Tan" in report.findings and "no heat maps" in report.findings
    baseline, probe = (model["probes"]["adversarial"] for model in report.models)
    assert "transfer" in probe["summary"] and curve(probe)[8] <= curve(baseline)[8] + 0.02


def test_success_is_judged_on_the_real_runtime(world, monkeypatch):
    """With a stand-in that is wrong about everything, only real breaks may count."""
    honest = curve(attacked(world.model, data=world.val, **STATED)[1])
    real = Subject.differentiable

    def rolled(*arguments):
        network = real(*arguments)
        return lambda x: network(x).roll(1, 1)

    monkeypatch.setattr(Subject, "differentiable", rolled)
    assert curve(attacked(world.model, data=world.val, **STATED)[1])[1] >= honest[1]


@pytest.mark.parametrize("name", corruptions.CORRUPTIONS)
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 45, 70)])
def test_corruptions_grow_with_severity_and_stay_images(name, shape, device):
    images = torch.nn.functional.interpolate(
        torch.rand(4, shape[0], 9, 9, generator=torch.Generator().manual_seed(0)), shape[1:], mode="bilinear"
    )
    found = [
        corruptions.corrupt(images.to(device), name, level, torch.Generator().manual_seed(0)).cpu()
        for level in range(3)
    ]
    errors = [float((each - images).square().mean()) for each in found]
    assert 1e-5 < errors[0] < errors[1] < errors[2]
    assert all(each.shape == images.shape and 0 <= each.min() <= each.max() <= 1 for each in found)


def test_the_batched_jpeg_is_close_to_a_real_one(world):
    image = Image.fromarray(world.images[0]).resize((48, 32), Image.Resampling.BICUBIC)
    image.save(file := io.BytesIO(), "JPEG", quality=15)
    clean, real = (torch.from_numpy(np.array(each)).permute(2, 0, 1)[None] / 255 for each in (image, Image.open(file)))
    assert (jpeg(clean, 15) - real).abs().mean() < 0.3 * (clean - real).abs().mean()


def test_heat_falls_where_the_model_looks(world):
    corner = torch.zeros(8, 8)
    corner[:4, :4] = 1
    heat = heat_maps(Wrapped(lambda x: x * corner), as_inputs(world.images[:3]), torch.tensor([0, 1, 2]), 8)
    assert (heat * (1 - corner)).max() == 0 and (heat.amax((1, 2, 3)) == 1).all()


def test_attribution_shows_the_most_diffuse_classes(world):
    torch.save(trained().state_dict(), "w.pt")
    report = run(Path("w.pt"), arch=world.arch, data=world.val, probes="attribution", **STATED)
    gallery, diffuse = (
        report.model["probes"]["attribution"]["galleries"][0],
        max(report.scores["classes"], key=lambda c: c["ncmi"]),
    )
    members = sorted(
        (row for row in report.rows if row["label"] == diffuse["name"]), key=lambda row: float(row["distance"])
    )
    assert gallery["title"].startswith(diffuse["name"]) and diffuse["leans_to"][0][0] in gallery["note"]
    assert [picture["caption"][-1] for picture in gallery["pictures"]] == [
        row["file"] for row in members[:2] + members[-2:]
    ]


def test_apgd_keeps_its_budget_and_breaks_what_one_step_does_not(world, device):
    network = Wrapped(lambda x: 2 * x - 1).to(device)
    images = ((as_inputs(world.images) + 1) / 2).to(device)
    labels = network(images).argmax(1)
    found = attacks.apgd(network, images, labels, 0.03, 20, torch.Generator().manual_seed(0))
    one_step = attacks.within(images + 0.03 * attacks.ascent(network, images, labels)[1], images, 0.03)
    assert (found - images).abs().max() <= 0.03 + 1e-6 and 0 <= found.min() <= found.max() <= 1
    margins = [attacks.margin(network(each), labels).mean().item() for each in (one_step, found)]
    assert margins[1] > margins[0] + 0.005


def test_restarts_only_lower_robust_accuracy(world):
    weak, strong = (attacked(world.model, data=world.val, pgd_steps=1, apgd_restarts=n, **STATED)[1] for n in (0, 2))
    assert strong["scores"]["robust_accuracy"] <= weak["scores"]["robust_accuracy"] and "APGD" in strong["summary"]
