import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

from ncmi_audit import AuditError, audit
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
    with pytest.raises(AuditError, match="DataLoader"):
        audit(trained(), DataLoader(dataset))
    with pytest.raises(AuditError, match="no option lam"):
        audit(trained(), dataset, lam=1)
