"""Stages from the config, plugins' own options, and the choice among candidates."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ncmi_audit import registry
from ncmi_audit.analysis.candidates import Evaluated, cheapest, front, most_accurate
from ncmi_audit.contracts import Batch, Candidate, Degradation, TrainConfig, TrainOptions
from ncmi_audit.testing import check_probe, check_stage
from ncmi_audit.training.loop import Run, fit
from tests.support.commands import ROOT, job, refusal, run
from tests.support.world import STATED, draw, logits_of, write_folder


@pytest.mark.parametrize("name", registry.installed("stages"))
def test_stages_keep_their_contract(name):
    check_stage(name)


def test_the_core_names_no_stage_probe_or_loss_and_holds_none_of_their_options():
    own = (
        set(registry.plugin_fields()) - set(TrainOptions.model_fields) - {"lam", "beta", "target_ncmi"}
    )  # CMICLoss's arguments
    own -= {"method", "control", "macs", "calibrate", "weights", "bytes", "latency", "target", "student"}  # plain words
    plugins = {name for kind in registry.KINDS for name in registry.installed(kind)} - {"train", "finetune"}
    plugins -= {"logits", "onnx", "npz", "center", "auto"}  # also an output, a library, a suffix and plain words
    pattern = re.compile(
        rf"[\"'`]({'|'.join(plugins)})[\"'`]|\b({'|'.join(own)})\b|--({'|'.join(own).replace('_', '-')})"
    )
    paths = [path for path in (ROOT / "ncmi_audit").rglob("*") if path.suffix in (".py", ".html")]
    assert {path.name: found[0] for path in paths if (found := pattern.search(path.read_text()))} == {}


def test_each_stage_of_the_config_has_its_own_options(world):
    Path("ncmi-audit.toml").write_text(
        "epochs = 1\nlam = 0.3\n[[stages]]\nname = 'prune'\nmacs = 0.6\nlr = 0.005\n"
        "[[stages]]\nname = 'finetune'\nlr = 0.0001\nlam = 0.2\n[[stages]]\nname = 'fp16'"
    )
    report = run(world.model, data=world.root, max_drop=20, output="small.onnx", **STATED)
    assert [(each["settings"]["lr"], each["reached"]["lam"]) for each in report.json["training"]] == [
        (0.005, 0.3),
        (0.0001, 0.2),
    ]
    assert report.model["macs"] <= 0.6 * report.models[0]["macs"] and Path("small.onnx").exists()
    assert [stage["place"] for stage in report.json["compression"] + report.json["tuning"]] == [0, 2, 1]
    tuned = job("finetune", world.model, data=world.root, lam=0.5, **STATED).json["training"][0]
    assert (tuned["settings"]["lr"], tuned["reached"]["lam"]) == (0.0001, 0.5)
    assert not run(world.model, data=world.val, stages="none", **STATED).json["output"]
    assert "--stages none" in refusal("run", world.model, world.model, data=world.root)


def test_a_model_from_fresh_weights_is_the_baseline_for_its_compression(world):
    report = job("run", stages="train,fp16", arch=world.arch, data=world.root, epochs=10, lr=0.02, augment="none")
    assert [model["role"] for model in report.models] == ["original", "result"]
    assert report.json["gates"][0]["name"] == "max_drop" and report.json["output"] == report.model["source"]


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ("compress --macs 0.5", "", "--macs is an option of prune"),
        ("finetune --loss ce --lam 1", "", "--lam is an option of cmic, mcmi"),
        ("run --pgd-steps 3", "", "--pgd-steps is an option of adversarial"),
        ("run --output a.onnx", "", "no model is made"),
        ("run --stages int8,train", "", "Put it last"),
        ("run --stages finetune,train", "", "Put it first"),
        ("compress --method prune --macs 2", "", "less than 1"),
        ("run", "min_robust_accuracy = 5", "needs the adversarial probe"),
        ("run", "lamb = 5", "no such setting"),
        ("run", "[[stages]]\nname = 'int8'\nmacs = 0.5", "int8 has no option macs"),
        ("run", "[[stages]]\nmacs = 0.5", "name"),
        ("run --min-score corruptions.corrupted_accuracy=0.5", "", "needs the corruptions probe"),
    ],
)
def test_options_that_cannot_take_effect_are_refused_before_the_model_is_opened(world, words, config, message):
    Path("ncmi-audit.toml").write_text(config)
    assert message in refusal(*words.split(), "absent.onnx", data=world.root)


def test_a_config_may_hold_the_options_of_other_commands(world):
    Path("ncmi-audit.toml").write_text("lam = 0.1\nmacs = 0.3\nmethod = 'prune'\npgd-steps = 3\noutput = 'a.onnx'")
    run(world.model, data=world.val, **STATED).matches(world.truth)


def test_a_gate_can_address_any_probes_score(world):
    flags = {"data": world.val, "probes": "corruptions", "probe_samples": 30, **STATED}
    name = "corruptions.corrupted_accuracy"
    report = run(world.model, min_score=f"{name}=0.2", max_score=f"{name}=0.3", status=3, **flags)
    assert [gate["passed"] for gate in report.json["gates"]] == [True, False]
    assert "corrupted_accuracy" in run(world.model, min_score="corruptions.typo=0", status=3, **flags).output


SCALING = """
    import torch
    from ncmi_audit.contracts import Candidate, Stage

    class Biases(Stage):
        '''Offers biases for the first class.'''
        needs_selection = True

        def apply(self, model, context):
            torch.save(context.selection().images, "selection.pt")
            for bias in (-50, 0, 50):
                copy = model.trainable()
                copy.head.bias.data[0] += bias
                yield Candidate(f"bias {bias}", copy, scores={"bias": bias})
"""


def selected(images):
    """Which of `images` the stage was given."""
    given = {each.numpy().tobytes() for each in torch.load("selection.pt").permute(0, 2, 3, 1)}
    return np.array([image.tobytes() in given for image in images])


def test_candidates_are_chosen_on_images_that_the_sign_off_never_sees(world, register):
    register("stages", "biases = strange:Biases", SCALING)
    report = run(world.model, data=world.root, stages="biases", **STATED)
    assert report.json["tuning"][0]["scores"] == {"bias": 0}
    assert {row["file"] for row in report.rows} == set(np.array(world.paths)[~selected(world.images)])
    assert report.scores["samples"] == 120 and "set aside for selection" in report.findings


@pytest.mark.parametrize("data", [{"data": "data", "split": "test"}, {"data": "data/test"}])
def test_val_selects_when_test_signs_off(world, register, data):
    register("stages", "biases = strange:Biases", SCALING)
    shutil.copytree(world.root, "data")
    write_folder(Path("data/test"), *draw(20, seed=2))
    report = run(world.model, stages="biases", **data, **STATED)
    assert selected(world.images).all() and report.scores["samples"] == 120


def test_fresh_weights_select_on_training_images_that_they_never_see(world, register):
    register("stages", "biases = strange:Biases", SCALING)
    report = job("run", stages="train,biases", arch=world.arch, data=world.root, epochs=10, lr=0.02, augment="none")
    assert selected(draw(60, seed=1)[0]).sum() == 72 and report.json["training"][0]["samples"] == 288
    assert report.scores["samples"] == 150


FAULTY = """
    from ncmi_audit.contracts import Candidate, Stage

    class Faulty(Stage):
        def apply(self, model, context):
            yield from [Candidate("same", model.trainable())] * {count}
            raise ZeroDivisionError("oops")
"""


def test_a_stage_that_fails_is_named_and_keeps_what_it_had_made(world, register):
    register("stages", "faulty = strange:Faulty", FAULTY.format(count=1))
    assert "faulty failed: ZeroDivisionError" in run(world.model, data=world.val, stages="faulty", **STATED).findings


def test_a_later_stage_that_fails_leaves_the_earlier_result_beside_the_report(world, register):
    register("stages", "faulty = strange:Faulty", FAULTY.format(count=0))
    assert "faulty failed" in refusal("run", world.model, data=world.val, stages="faulty", **STATED)
    report = run(world.model, data=world.root, stages="finetune,faulty", epochs=1, output="a.onnx", status=3, **STATED)
    assert "a stage did not finish" in report.output and (report.folder / "a.onnx").exists()
    assert not Path("a.onnx").exists()


def test_a_probe_that_needs_only_logits_runs_on_saved_ones_with_an_option_of_its_own(world, register):
    code = """
        import torch
        from ncmi_audit.contracts import ProbeResult
        from ncmi_audit.options import Options, option

        class Rank(Options):
            rank: int = option("Which logit.", "N", 1)

        class Ranked:
            '''Gives each image's nth logit.'''
            needs = {"logits"}

            def __init__(self, options):
                self.rank = options.rank

            def run(self, context):
                logits = torch.cat([logits for logits, _ in context.scored.chunks()])
                nth = logits.topk(self.rank).values[:, -1].numpy()
                return ProbeResult("Ranked", "Done.", split_columns={"nth": nth})
    """
    register("probes", "ranked = strange:Ranked", code)
    register("options", "probes.ranked = strange:Rank")
    np.savez("saved.npz", files=world.paths, logits=logits_of(world.images))
    report = run("saved.npz", data=world.val, probes="ranked,corruptions", rank=2, probe_samples=12)
    assert [float(row["nth"]) for row in report.rows] == pytest.approx(
        np.sort(logits_of(world.images))[:, -2], rel=1e-4
    )
    assert list(report.model["probes"]) == ["ranked"] and report.json["settings"]["rank"] == 2
    with pytest.raises(AssertionError, match="without torch"):
        check_probe("ranked")


def test_the_contract_check_fails_a_stage_that_spoils_the_model(register):
    code = """
        from ncmi_audit.contracts import Candidate, Stage

        class Wipe(Stage):
            '''Forgets everything.'''
            def apply(self, model, context):
                copy = model.trainable()
                copy.head.weight.data.zero_()
                yield Candidate("wiped", copy)
    """
    register("stages", "wipe = strange:Wipe", code)
    with pytest.raises(AssertionError, match="better than chance"):
        check_stage("wipe")


def row(name, size, latency, kl=0.001, passes=True, favoured=False):
    return Evaluated(
        Candidate(name, None, favoured=favoured),
        Degradation(kl, 0, kl, 1, 0, 0, 0, kl / 2, kl / 6, passes),
        size,
        latency,
    )


@pytest.mark.parametrize(
    ("goal", "rows", "chosen"),
    [
        ("size", [row("small", 100, 2), row("fast", 200, 1), row("lossy", 10, 0.1, passes=False)], "small"),
        ("latency", [row("small", 100, 2), row("fast", 200, 1), row("lossy", 10, 0.1, passes=False)], "fast"),
        ("size", [row("smallest", 100, 2), row("as small, faster", 105, 1)], "as small, faster"),
        ("size", [row("truer", 100, 1), row("favoured", 100, 1, kl=0.002, favoured=True)], "favoured"),
        ("size", [row("far", 10, 1, 0.9, False), row("near", 99, 9, 0.2, False)], "near"),
    ],
)
def test_the_chooser(goal, rows, chosen):
    assert cheapest(rows, goal, 0.01).name == chosen


def test_within_a_budget_speed_only_breaks_ties_in_accuracy_and_the_front_has_each_trade_off():
    rows = [row("truest", 100, 9, 0.001), row("as true, fast", 100, 2, 0.003), row("fastest", 100, 1, 0.012)]
    rows += [row("small", 50, 9, 0.013), row("outdone", 100, 2, 0.0125)]
    assert most_accurate(rows, 0.01).name == "as true, fast"
    assert [each.name for each in front(rows)] == ["truest", "as true, fast", "fastest", "small"]


def test_a_sharpness_aware_step_takes_its_gradient_from_uphill():
    """For the loss w² at w = 1, the gradient ρ uphill is 2(1 + ρ). Nesterov's first step is 1.9 times the rate."""
    batch = Batch(torch.ones(2, 1), torch.zeros(2), torch.ones(2, 1))
    for radius in (0, 0.5):
        module = nn.Linear(1, 1, bias=False)
        nn.init.ones_(module.weight)
        fit(module, lambda _: [batch], SquaredError(), TrainConfig(lr=0.01, steps=1, sharpness=radius), Run())
        assert module.weight.item() == pytest.approx(1 - 1.9 * 0.01 * 2 * (1 + radius))


class SquaredError(nn.Module):
    def forward(self, outputs, batch):
        return (outputs[:, 0] - batch.labels).square().mean()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fit_needs_only_a_module_batches_and_an_objective_and_a_transform_sees_the_module(optimizer):
    x = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    module = nn.Linear(1, 1)
    given = set()

    def doubled(batch, network, generator):
        given.add(network)
        return Batch(2 * batch.images, batch.labels, batch.clean)

    config = TrainConfig(lr=0.05, steps=200, optimizer=optimizer, transforms=[doubled])
    fit(module, lambda first: [Batch(x, 3 * x[:, 0], x)] * (200 - first), SquaredError(), config, Run())
    assert module.weight.item() == pytest.approx(1.5, abs=0.01) and given == {module}
