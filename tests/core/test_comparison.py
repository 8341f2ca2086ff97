"""Several models, correlations and gates."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from ncmi_audit.analysis.correlations import relate
from ncmi_audit.data.sampling import balanced_subset
from tests.support.commands import run
from tests.support.world import STATED, Wrapped, export, logits_of, trained


@pytest.fixture
def weak():
    return export(trained(steps=4), "weak.onnx")


def test_the_comparison_is_paired(world, weak):
    first, second = (logits_of(world.images, network).argmax(1) for network in (trained(), trained(steps=4)))
    broken, fixed = (
        int(((a == world.labels) & (b != world.labels)).sum()) for a, b in ((first, second), (second, first))
    )
    report = run(world.model, weak, data=world.val, **STATED)
    paired = report.model["comparison"]
    assert (paired["broken"], paired["fixed"], paired["changed"]) == (broken, fixed, (first != second).sum())
    assert paired["mcnemar_p"] == pytest.approx(stats.binomtest(fixed, fixed + broken).pvalue)
    assert paired["change_interval"][0] < paired["change"] == pytest.approx((fixed - broken) / 150)
    assert paired["flips"]["pictures"] and paired["hit_hardest"]["rows"][0][-1] < 0
    assert "less accurate" in report.json["verdict"]["headline"] and report.model["latency_ms"] > 0
    assert "Too few models" in report.page and report.json["correlations"][0]["ncmi"] is None


def test_max_drop_compares_the_estimate_and_says_when_it_cannot_tell(world, weak):
    flags = {"data": world.val, "max_class_drop": 100, **STATED}
    drop = -100 * run(world.model, weak, **flags).model["comparison"]["change"]
    assert "too few to tell" in run(world.model, weak, max_drop=drop, **flags).output
    assert "FAILED" in run(world.model, weak, max_drop=drop - 0.1, status=3, **flags).output


@pytest.mark.parametrize(
    ("gate", "loose", "tight"),
    [
        ("min_class_recall", 10, 99),
        ("max_ncmi", 5, 0.001),
        ("min_robust_accuracy", 10, 99),
        ("max_size_mb", 1, 0.001),
        ("max_latency_ms", 1e6, 1e-6),
    ],
)
def test_gates_in_the_config(world, gate, loose, tight):
    for limit, status in ((loose, 0), (tight, 3)):
        Path("ncmi-audit.toml").write_text(f"{gate} = {limit:f}")
        report = run(
            world.model,
            data=world.val,
            probes="adversarial" if "robust" in gate else "none",
            probe_samples=30,
            status=status,
            **STATED,
        )
        assert [(each["name"], each["passed"]) for each in report.json["gates"]] == [(gate, not status)]


def test_models_are_correlated_on_one_subset_with_the_collapsed_marked_and_not_counted(world):
    models = [export(trained(steps=steps), f"{steps}.onnx") for steps in (150, 40, 20, 10, 6)]
    collapsed = export(Wrapped(after=lambda z: z * 1e-4 + z.new_tensor([1, 0, 0, 0, 0, 0])), "dead.onnx")
    report = run(
        *models, collapsed, data=world.val, probes="corruptions", probe_samples=30, max_ncmi=5, status=3, **STATED
    )
    error, corrupted = report.json["correlations"]
    ncmi, errors, losses = (
        [report.scores_of(i)[name] for i in range(5)] for name in ("ncmi", "error", "cross_entropy")
    )
    assert (error["n"], corrupted["n"], corrupted["outcome"]) == (5, 5, "corrupted accuracy")
    assert (error["ncmi"]["pearson"], error["rival"]["pearson"]) == pytest.approx(
        [stats.pearsonr(x, errors)[0] for x in (ncmi, losses)]
    )
    assert [series["labels"] for series in error["chart"]["series"] if "collapsed" in series["name"]] == [["dead"]]
    assert [gate["model"] for gate in report.json["gates"] if not gate["passed"]] == ["dead"]
    assert (
        len(
            {
                tuple(row["file"] for row in report.rows if row["model"] == m["name"] and row["corrupted_error"])
                for m in report.models
            }
        )
        == 1
    )


def test_a_config_may_hold_a_max_drop_for_other_commands(world):
    Path("ncmi-audit.toml").write_text("max_drop = 1")
    assert "max_drop was not applied" in run(world.model, data=world.val, **STATED).output


def test_no_variance_gives_a_sentence_and_no_coefficient():
    found = relate("classes", "error", [0.0] * 8, range(8), range(8))
    assert found.ncmi is None and "does not vary" in found.reading


def test_a_few_points_on_a_line_are_not_called_unrelated():
    x = [0.019, 0.026, 0.035, 0.046, 0.06]
    assert "goes strongly" in relate("models", "error", [0.03, 0.05, 0.09, 0.16, 0.24], x, x).reading
    assert "no clear link" in relate("models", "error", [0.1, 0.2, 0.05, 0.2, 0.1], x, x).reading


def test_independent_skewed_points_are_called_linked_one_time_in_twenty():
    random, linked = np.random.default_rng(0), []
    for points in (5, 6, 8, 12, 30, 100):
        draws = random.lognormal(0, 1.2, (500, 2, points))
        linked += [" goes " in relate("classes", "error", y, x, x).reading for x, y in draws]
    assert np.mean(linked) <= 0.05


def test_a_small_subset_takes_handfuls_of_fewer_classes():
    labels = np.arange(50_000) % 1000
    assert set(np.bincount(labels[balanced_subset(labels, 200, 0)])) == {0, 10}
