"""Compressing to a limit on size or latency."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ncmi_audit.analysis.candidate_exhibits import Choice
from ncmi_audit.contracts import Budget
from ncmi_audit.jobs import publish, sign_off
from ncmi_plugins.stages import planner
from tests.support.commands import invoke, run
from tests.support.compressing import candidates, compress, oversized, time_by, weights_in
from tests.support.world import STATED, draw, export, write_folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("three")
    for seed, (split, count) in enumerate({"train": 60, "val": 50, "test": 50}.items()):
        write_folder(root / split, *draw(count, 10 + seed))
    return root / "test"


@pytest.fixture
def plan(data, monkeypatch):
    """Latency follows the number of weights."""
    time_by(monkeypatch, lambda graph: weights_in(graph) / 1e5)
    monkeypatch.setattr(sign_off, "latencies", lambda calls: [call() for call in calls])
    model = export(oversized(), "model.onnx")
    return lambda **flags: compress(model, data=data, **{"epochs": None, "augment": "none"} | flags)


def chosen(report):
    return next(name for name, row in candidates(report).items() if row["Status"] == "chosen")


@pytest.mark.parametrize(("megabytes", "method"), [(0.3, "int8"), (0.08, "int4")])
def test_it_does_not_train_when_fewer_bits_will_do(plan, megabytes, method):
    report = plan(max_size_mb=megabytes)
    assert chosen(report).startswith(method) and not report.json["training"]
    assert any("int4" in name for name in candidates(report)) == (method == "int4")
    assert report.model["size_bytes"] == candidates(report)[chosen(report)]["Size"] <= 1e6 * megabytes


def test_a_tight_size_is_met_by_a_chain_and_only_its_result_is_signed_off(plan, data, device):
    report = plan(max_size_mb=0.02, output="small.onnx", device=device)
    assert re.match(r"pruned to \d+%, round \d, int4", chosen(report)) and Path("small.onnx").stat().st_size <= 20_000
    assert [model["role"] for model in report.models] == ["original", "result"] and report.scores["samples"] == 300
    assert "Accuracy and size" in report.page and "Accuracy and latency" in report.page
    rows = [row for name, row in candidates(report).items() if name != "as given"]
    kept = {row["Front's file"]: row for row in rows if row["Front's file"]}
    assert 1 < len(kept) < len(rows) and set(kept) == {path.name for path in report.folder.glob("*.onnx")}
    assert max(row["Likely change, points"] for row in rows) in [row["Likely change, points"] for row in kept.values()]
    for name, row in kept.items():
        assert (report.folder / name).stat().st_size == row["Size"]
    assert run(report.folder / name, data=data.with_name("val")).scores["error"] == pytest.approx(row["Error"])


def test_a_latency_limit_is_met_without_giving_up_more_than_needed(plan):
    report = plan(max_latency_ms=0.3, calibrate=True, status=None)
    assert chosen(report).startswith("pruned") and 0.2 < report.model["latency_ms"] <= 0.3
    assert report.json["tuning"][0]["method"] == "calibrate" and all(gate["passed"] for gate in report.json["gates"])


@pytest.mark.parametrize(
    ("passed", "plans"),
    [
        ([], []),
        ([(0.0, 9)], []),
        ([(0.0, 9), (0.9, 1)], [planner.usual_plan]),
        ([(1.0, 0), (0.9, 1)], [planner.usual_plan, planner.whole_plan]),
    ],
)
def test_pruning_counts_on_no_speed_that_would_cost_the_accuracy(passed, plans):
    scores = [{"integer_mac_share": share, "protected_layers": protected} for share, protected in passed]
    assert planner.bearable_plans([SimpleNamespace(scores=each) for each in scores]) == plans


def test_auto_goes_on_halving_while_accuracy_holds(plan):
    report = plan(method="auto", epochs=3, status=None)
    rows = candidates(report)
    assert rows[chosen(report)]["Size"] <= 1.1 * min(r["Size"] for r in rows.values() if r["Status"] == "passes")
    assert report.model["size_bytes"] < report.models[0]["size_bytes"] / 14


def test_when_nothing_fits_it_gives_both_sides_and_its_advice_works(plan):
    flags = {"max_size_mb": 0.02, "recover": "never"}
    Path("out").mkdir()
    Path("out/front-1.onnx").write_text("mine")
    report = plan(status=3, out="out", **flags)
    advice = next(gate["advice"] for gate in report.json["gates"] if not gate["passed"])
    name, needs = re.search(r"(\S+\.onnx) has .*? keeps its accuracy: it needs (.*?)\. ", advice).groups()
    assert (report.folder / name).stat().st_size < 75_000 and "training images" in advice
    assert Path("out/front-1.onnx").read_text() == "mine"
    plan(**flags | {"max_size_mb": shlex.split(needs)[1]})


def test_hopeless_training_stops_early_and_the_advice_has_the_other_side(plan):
    images, labels = draw(60, 1)
    write_folder(Path("mislabelled"), images, (labels + 1) % 6)
    report = plan(max_size_mb=0.02, train="mislabelled", distil_weight=0, train_batch_size=16, status=3)
    assert len(report.json["training"]) == 1 and report.model["size_bytes"] <= 20_000
    assert re.search(r"keeps its accuracy.*loses about .* it needs --max-drop \d+.*stopped gaining", report.output)


@pytest.mark.parametrize(
    ("drops", "verdict"),
    [([0.05], False), ([0.4], True), ([0.05, 0.03], False), ([0.02, 0.014], False), ([0.1, 0.09], True)],
)
def test_a_near_miss_goes_on_and_a_hopeless_run_does_not(drops, verdict):
    assert planner.hopeless([SimpleNamespace(likely_drop=drop, margin=0.005) for drop in drops], 0.01) == verdict


@pytest.mark.parametrize(
    ("drops", "best"), [([0.02, 0.01], 1), ([0.01, 0.014], 1), ([0.03, 0.01, 0.02], 1), ([0.01, 0.02], 0)]
)
def test_the_longest_round_is_taken_unless_it_is_surely_worse(drops, best):
    assert planner.best_round([SimpleNamespace(likely_drop=drop, margin=0.005) for drop in drops]) == best


@pytest.mark.parametrize(
    ("drop", "size", "status"),
    [(0.002, 1, "passes"), (0.008, 1, "not sure to pass"), (0.008, 3, "too large"), (0.02, 3, "too lossy")],
)
def test_a_candidate_that_only_its_margin_fails_is_not_called_lossy(drop, size, status):
    found = SimpleNamespace(likely_drop=drop, margin=0.005, passes=drop + 0.005 <= 0.01)
    row = SimpleNamespace(degradation=found, size=size, latency=1)
    assert Choice(None, [row], None, [], "", 0.01, Budget(size=2)).status(row) == status


def test_training_keeps_to_the_minutes(plan, monkeypatch):
    """Each look at the clock in training takes a second, and nothing else takes any time."""
    clock = SimpleNamespace(now=0.0)

    def tick():
        clock.now += 1
        return clock.now

    monkeypatch.setattr(planner, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("ncmi_audit.training.loop.time", SimpleNamespace(monotonic=tick))
    monkeypatch.setattr(planner, "hopeless", lambda *_: False)
    report = plan(max_size_mb=0.02, max_drop=0, minutes=2, epochs=1000, status=None)
    steps = [each["steps"] for each in report.json["training"]]
    assert len(steps) > 1 and steps == sorted(steps) and 100 < clock.now < 130


def test_an_interrupted_plan_resumes_without_training_again(plan, data, monkeypatch):
    flags = {"max_latency_ms": 0.3, "max_drop": 5, "augment": "none", "probes": "none", "device": "cpu", **STATED}
    with monkeypatch.context() as patch:
        patch.setattr(publish, "render", Mock(side_effect=KeyboardInterrupt))
        assert invoke("compress", "model.onnx", data=data, out="out", **flags).exit_code == 130
    time_by(monkeypatch, lambda graph: weights_in(graph) / 0.7e5)  # the machine is busier now
    monkeypatch.setattr("ncmi_audit.training.loop._Trainer.step", lambda *_: pytest.fail("trained again"))
    assert "Resuming" in plan(resume=True, out="out", status=None, **flags).output
    assert not Path(".checkpoints").exists()


def test_a_named_method_never_passes_over_a_candidate_that_meets_the_limit(world, monkeypatch):
    time_by(monkeypatch, lambda graph: 1 + any("Quant" in node.op_type for node in graph.node))
    flags = {"data": world.root, "method": "int8", "goal": "latency", "recover": "never"}
    sizes = {name: row["Size"] for name, row in candidates(compress(world.model, **flags)).items()}
    time_by(monkeypatch, lambda graph: 2 - any("Quant" in node.op_type for node in graph.node))
    limit = min(sizes.values())
    assert compress(world.model, **flags).model["size_bytes"] > limit
    assert compress(world.model, max_size_mb=(limit + 1) / 1e6, **flags).model["size_bytes"] == limit
