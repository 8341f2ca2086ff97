"""The recorded training step. On a CPU, a stand-in records by keeping a copy of the step's Python state."""

import copy
import random
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from ncmi_audit.contracts import Batch, TrainConfig
from ncmi_audit.training import loop
from ncmi_audit.training.loop import Run, fit
from ncmi_audit.training.replay import Replay
from ncmi_audit.training.update import CompiledUpdate


class Objective(nn.Module):
    def __init__(self, weight=lambda calls, logits: 1):
        super().__init__()
        self.weight = weight
        self.calls = 0

    def forward(self, logits, batch):
        self.calls += 1
        return self.weight(self.calls, logits) * nn.functional.cross_entropy(logits, batch.labels)


class StandIn:
    def __init__(self, objective):
        self.objective = objective

    def noting_waits(self):
        return nullcontext([])

    def same_draws(self):
        state = torch.get_rng_state()
        return lambda: torch.set_rng_state(state)

    def record(self, work):
        recorded = self.objective.calls

        def replay():
            calls, self.objective.calls = self.objective.calls, recorded
            loss = work()
            self.objective.calls = calls
            return loss

        self.objective.calls += 1
        return replay


def trained(device, objective, replayable, dropout=0.0, **config):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(dropout)
    module = nn.Sequential(*layers, nn.Linear(32, 4))
    images, labels = torch.randn(30, 16, 3, 4, 4), torch.randint(4, (30, 16))
    batches = [Batch(*pair, pair[0]) for pair in zip(images, labels, strict=True)]
    batches[20] = Batch(images[20, :9], labels[20, :9], images[20, :9])
    run = Run(device=torch.device(device), replayable=replayable)
    start = copy.deepcopy(module.state_dict())
    fit(module, lambda first: batches[first:], objective, TrainConfig(lr=0.01, steps=30, **config), run)
    return torch.cat([(value - start[name]).flatten().float() for name, value in module.state_dict().items()])


@pytest.fixture
def both_ways(device, monkeypatch):
    """The objective of a run that may be replayed, once that run has been held to an eager one."""

    def compare(weight=lambda *_: 1, **options):
        random.seed(0)
        eager = trained(device, Objective(weight), replayable=False, **options)
        objective = Objective(weight)
        if device == "cpu":
            stand_in = StandIn(objective)
            monkeypatch.setattr(loop._Trainer, "fastest_update", lambda s: Replay(s.update, s.update.state, stand_in))
        random.seed(0)
        return objective, (trained(device, objective, replayable=True, **options) - eager).abs().max()

    return compare


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": "adamw"}, {"optimizer": "muon"}, {"sharpness": 0.05, "average_weights": True}],
    ids=str,
)
def test_a_replayed_run_ends_with_the_eager_runs_weights(both_ways, device, options, capsys):
    objective, gap = both_ways(dropout=0.3 * (device == "cuda"), **options)
    assert gap < 2e-3 and objective.calls < 16 and "without a CUDA graph" not in capsys.readouterr().err


def test_a_step_that_draws_on_the_host_is_not_recorded(both_ways, capsys):
    objective, gap = both_ways(lambda *_: random.random())
    assert gap < 2e-3 and objective.calls == 30 and "random numbers on the host" in capsys.readouterr().err


def test_a_recording_that_differs_gives_way_to_the_eager_step(both_ways, capsys):
    objective, _ = both_ways(lambda calls, _: calls % 2)
    assert objective.calls > 30 and "differs from the eager one" in capsys.readouterr().err


def test_a_step_that_reads_values_back_trains_as_it_would_have(both_ways, device, capsys):
    _, gap = both_ways(lambda _, logits: 1 / (1 + logits.abs().mean().item()))
    assert gap < 2e-3 and ("reads values back" in capsys.readouterr().err) == (device == "cuda")


def test_training_goes_on_when_the_network_cannot_be_compiled(monkeypatch, capsys):
    eager = trained("cpu", Objective(), replayable=False)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: Mock(side_effect=RuntimeError("No C compiler.")))
    monkeypatch.setattr(loop._Trainer, "fastest_update", lambda s: CompiledUpdate(s.update, s.whole))
    assert torch.equal(trained("cpu", Objective(), replayable=True), eager)
    assert "without torch.compile: No C compiler" in capsys.readouterr().err
