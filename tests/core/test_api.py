import numpy as np
import onnx
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

from ncmi_audit import AuditError, audit, compress, finetune
from tests.support.commands import Report
from tests.support.world import NAMES, STATED, Wrapped, as_inputs, trained, truth

NORMALISED = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


@pytest.mark.parametrize(
    ("transform", "options"), [(NORMALISED, {}), (NORMALISED, STATED), (transforms.ToTensor(), STATED), (None, {})]
)
def test_a_live_module_on_a_dataset(world, transform, options, device):
    network = trained().train()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    outcome = audit(network, datasets.ImageFolder(world.val, transform), probe_samples=12, device=device, **options)
    if transform:
        Report(outcome.folder).matches(world.truth)
    scores = outcome.audit.models[0].splits["data"]
    assert scores.error == pytest.approx(world.truth["error"], abs=0.04)
    assert [c.name for c in scores.classes] == NAMES and len(outcome.audit.models[0].probes) == 3
    assert network.training and network[1].training
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())
    assert all(weight.grad is None for weight in network.parameters())


def test_tensors_reach_the_model_as_they_are(world):
    dataset = TensorDataset((as_inputs(world.images) + 1) / 2, torch.from_numpy(world.labels))
    Report(audit(Wrapped(lambda x: 2 * x - 1), dataset, probes="none").folder).matches(world.truth)


def test_labels_are_output_indices_even_where_classes_are_absent(world):
    kept = np.flatnonzero(np.isin(world.labels, [1, 4]))
    dataset = Subset(TensorDataset(as_inputs(world.images), torch.from_numpy(world.labels)), kept)
    Report(audit(trained(), dataset, probes="none").folder).matches(truth(world.images[kept], world.labels[kept]))


def test_bad_calls_raise_audit_error(world):
    dataset = datasets.ImageFolder(world.val, NORMALISED)
    with pytest.raises(AuditError, match="neither indexed nor iterated"):
        audit(trained(), 3)
    with pytest.raises(AuditError, match="no option lamb"):
        audit(trained(), dataset, lamb=1)
    with pytest.raises(AuditError, match="--lam is an option of cmic"):
        audit(trained(), dataset, lam=1)
    with pytest.raises(AuditError, match="no training images"):
        finetune(trained(), dataset)
    with pytest.raises(AuditError, match="object of type int"):
        compress(3, dataset)


def test_finetune_returns_a_better_copy_of_a_live_module(world):
    network = trained(steps=4).train()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    val, train = (datasets.ImageFolder(world.root / split, NORMALISED) for split in ("val", "train"))
    outcome = finetune(network, val, train, lr=0.03, epochs=10, distil_weight=0, augment="none", probes="none")
    assert network.training and all(torch.equal(value, before[name]) for name, value in network.state_dict().items())
    assert type(outcome.model) is type(network) and outcome.audit.passed
    Report(outcome.folder).matches(truth(world.images, world.labels, outcome.model), 1e-3)
    assert outcome.audit.models[-1].comparison.change > 0.15
    trained().load_state_dict(torch.load(outcome.audit.output)["state_dict"])


def test_a_live_module_that_could_not_be_loaded_back_is_refused_before_training(world):
    with pytest.raises(AuditError, match="arch="):
        finetune(Wrapped(lambda x: (x / 4).asin().sin() * 4), world.root, lr=1e9, probes="none", **STATED)


@pytest.mark.parametrize("job", [finetune, compress])
def test_paths_give_the_graph_that_was_written(world, job):
    outcome = job(
        world.model, world.val, world.root / "train", epochs=1, max_drop=5, probes="none", output="new.onnx", **STATED
    )
    assert outcome.audit.passed and outcome.model == onnx.load("new.onnx")
    assert [(model.role, model.parent) for model in outcome.audit.models] == [("original", None), ("result", "model")]


def test_compress_takes_a_live_module_and_sets_images_aside(world):
    outcome = compress(trained(), datasets.ImageFolder(world.val, NORMALISED), max_drop=5, probes="none")
    original, result = outcome.audit.models
    assert outcome.model.ByteSize() == result.size_bytes < original.size_bytes / 3
    assert result.splits["data"].samples == 120 and result.comparison.changed <= 3
