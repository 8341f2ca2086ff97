"""Each loss against values worked out here, sample by sample, from its definition."""

import itertools

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn

from ncmi_audit import CMICLoss, registry
from ncmi_audit.config import combine
from ncmi_audit.contracts import LossContext
from ncmi_audit.options import TrainOptions
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.testing import check_loss
from ncmi_audit.training.objective import distillation
from tests.support.commands import refusal
from tests.support.world import STATED

RANDOM = np.random.default_rng(0)
Z, F, Y = RANDOM.normal(size=(7, 4)), RANDOM.normal(size=(7, 5)), np.array([0, 1, 1, 3, 0, 1, 3])
P = softmax(Z, 1)
CE = -np.log(P[range(7), Y]).mean()
PAIRS = [(j, k) for j, k in itertools.product(range(7), repeat=2) if j != k]
# The centroids start as one uniform sample, which the first pass all but forgets.
SUMS = {y: 0.25 * 0.99 ** (y == Y).sum() + P[y == Y].sum(0) for y in Y}


def tensors(device="cpu"):
    return (
        torch.tensor(Z, device=device).float().requires_grad_(),
        torch.tensor(Y, device=device),
        torch.tensor(F, device=device).float().requires_grad_(),
    )


def build(name, **settings):
    torch.manual_seed(0)
    logits, labels, _ = tensors()
    plugins = PluginOptions(combine({}, settings | {"loss": name}))
    first_pass = [(logits.detach(), labels)]
    context = LossContext(
        plugins.parse(TrainOptions), 4, nn.Linear(5, 4), lambda: first_pass, plugins.of("losses", name)
    )
    return registry.load("losses", name)(context)


def value(loss):
    return loss(*tensors()).item()


def kl(p, q):
    return (p * np.log(p / (q / q.sum()))).sum()


def test_cross_entropy_and_focal():
    true = P[range(7), Y]
    assert value(build("ce")) == pytest.approx(CE)
    assert value(build("ce", loss_options="smoothing=0.1")) == pytest.approx(0.9 * CE - 0.1 * np.log(P).mean())
    assert value(build("focal", loss_options="gamma=3")) == pytest.approx(np.mean(-((1 - true) ** 3) * np.log(true)))


def test_cmic_and_mcmi():
    cmi = np.mean([kl(p, SUMS[y]) for p, y in zip(P, Y, strict=True)])
    gamma = sum(-P[j] @ np.log(P[k]) for j, k in PAIRS if Y[j] != Y[k]) / 49
    assert value(build("cmic", lam=0.7, beta=0.4)) == pytest.approx(CE + 0.7 * cmi - 0.4 * gamma, rel=1e-5)
    mcmi = build("mcmi")
    frozen = np.mean([kl(p, 0.25 + P[y == Y].sum(0)) for p, y in zip(P, Y, strict=True)])
    assert value(mcmi) == value(mcmi) == pytest.approx(CE - 0.25 * frozen, rel=1e-5)


def test_no_gradient_passes_through_the_other_samples_log_probabilities():
    logits, labels, _ = tensors()
    (CMICLoss(4, lam=0, beta=1)(logits, labels) - nn.functional.cross_entropy(logits, labels)).backward()
    for j in range(7):
        pull = np.log(P[Y[j] != Y]).sum(0) / 49
        assert logits.grad[j].numpy() == pytest.approx(P[j] * (pull - P[j] @ pull), abs=1e-6)


def test_centroids_move_only_in_training_mode():
    loss, (logits, labels, _) = CMICLoss(4), tensors()
    loss.eval()(logits, labels)
    assert (loss.centroids.sums == 0.25).all()
    loss.train()(logits, labels)
    assert loss.centroids.sums[1].numpy() == pytest.approx(SUMS[1]) and not loss.centroids.sums.requires_grad


def test_center():
    loss = build("center", loss_options="weight=0.2")
    centres = loss.centres.data.normal_().numpy()
    assert value(loss) == pytest.approx(
        CE + 0.1 * np.mean([((f - centres[y]) ** 2).sum() for f, y in zip(F, Y, strict=True)])
    )


def test_lgm_and_its_folding_into_the_head():
    loss = build("lgm", loss_options="alpha=0.3")
    distances = np.array([[((f - mean) ** 2).sum() / 2 for mean in loss.head.weight.detach().numpy()] for f in F])
    nll = -np.log(softmax(-distances * (1 + 0.3 * np.eye(4)[Y]), 1)[range(7), Y])
    assert value(loss) == pytest.approx(nll.mean() + 0.1 * distances[range(7), Y].mean(), rel=1e-5)
    loss.finish()
    assert loss.head(tensors()[2]).softmax(1).detach().numpy() == pytest.approx(softmax(-distances, 1), abs=1e-6)


def test_opl():
    cosine = {(j, k): F[j] @ F[k] / np.linalg.norm(F[j]) / np.linalg.norm(F[k]) for j, k in PAIRS}
    within = np.mean([c for (j, k), c in cosine.items() if Y[j] == Y[k]])
    between = np.mean([abs(c) for (j, k), c in cosine.items() if Y[j] != Y[k]])
    assert value(build("opl")) == pytest.approx(CE + 1 - within + 0.5 * between)


@pytest.mark.parametrize(("teacher_only", "factor", "temperature"), [(False, 16, 4), (True, 1, 1)])
def test_distillation(teacher_only, factor, temperature):
    expected = factor * np.mean(
        [kl(softmax(t / 4), softmax(s / temperature)) for s, t in zip(Z, F[:, :4], strict=True)]
    )
    assert distillation(torch.tensor(Z), torch.tensor(F[:, :4]), 4, teacher_only).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", registry.installed("losses"))
def test_losses_keep_their_contract_on_each_device(name, device):
    check_loss(name, device)


def test_an_unknown_loss_option_is_refused(world):
    assert "gamma" in refusal("finetune", world.model, data=world.root, loss="focal", loss_options="gama=1", **STATED)
