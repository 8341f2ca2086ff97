"""Each command from end to end on a GPU, held to what it gives on the CPU."""

import pytest
import torch

from tests.support.commands import job, run
from tests.support.world import STATED

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


@pytest.fixture(params=["onnx", "torch"])
def model(request, world):
    return [world.model] if request.param == "onnx" else [world.weights, "--arch", world.arch]


def on_both(*arguments, **flags):
    cpu, cuda = (job(*arguments, device=device, status=None, **STATED, **flags) for device in ("cpu", "cuda"))
    assert "without a CUDA graph" not in cuda.output
    return cpu, cuda


def test_run_gives_the_same_figures_and_probes(world, model):
    cpu, cuda = on_both("run", *model, data=world.val, probes=None, apgd_restarts=1)
    cuda.matches(cpu.scores)
    assert cuda.model["device"].startswith("cuda") and cuda.json["verdict"] == cpu.json["verdict"]
    assert [row["predicted"] for row in cuda.rows] == [row["predicted"] for row in cpu.rows]
    assert cuda.model["probes"].keys() == {"adversarial", "attribution", "corruptions"}
    for name, probe in cpu.model["probes"].items():
        assert cuda.model["probes"][name]["scores"] == pytest.approx(probe["scores"], abs=0.02)


def test_monitor_gives_the_same_estimate(world, model):
    cpu, cuda = on_both("monitor", *model, data=world.root / "train", reference=world.val, probes=None)
    assert cuda.model["drift"]["estimated_error"] == pytest.approx(cpu.model["drift"]["estimated_error"], abs=0.005)


@pytest.mark.parametrize(
    "command",
    [
        "calibrate",
        "finetune --lam 0.1 --beta 0.05 --lr 0.001 --epochs 5",
        "finetune --harden corruptions,attack --epochs 5",
        "finetune --new-head --lr 0.001",
        *(f"compress --max-drop 10 --method {method}" for method in ("int8", "int4", "fp16")),
        "compress --max-drop 10 --method prune,int8 --epochs 10",
    ],
)
def test_a_model_made_on_the_gpu_is_as_good_and_scores_the_same_on_the_cpu(world, model, command):
    cpu, cuda = on_both(*command.split(), *model, data=world.root)
    assert cuda.scores["error"] == pytest.approx(cpu.scores["error"], abs=0.08)
    written = cuda.model["files"][0]["path"]
    again, there = (run(written, data=world.val, device=device) for device in ("cpu", "auto"))
    signed_off, scored_again = ({row["file"]: row["predicted"] for row in each.rows} for each in (cuda, again))
    assert signed_off.items() <= scored_again.items()  # the result's rows come last
    there.matches(again.scores, 0.03 if "compress" in command else 1e-3)


def test_train_learns_as_much_from_a_teacher(world):
    flags = {"arch": "small-cnn", "size": 8, "data": world.root, "epochs": 20, "teacher": world.model}
    cpu, cuda = on_both("train", **flags)
    assert cuda.scores["error"] == pytest.approx(cpu.scores["error"], abs=0.08)


def test_a_compiled_run_learns_what_the_cpu_does(world, model, monkeypatch):
    monkeypatch.setattr("ncmi_audit.training.loop._WORTH_COMPILING", 1)
    cpu, cuda = on_both("finetune", *model, data=world.root, loss="center", lr=0.003, epochs=10, augment="none")
    assert "Compiling" in cuda.output and "without torch.compile" not in cuda.output
    assert cuda.scores["cross_entropy"] == pytest.approx(cpu.scores["cross_entropy"], rel=0.05)
