"""The accumulator, the loss and `audit` as people call them from their own code."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

import ncmi_audit
from ncmi_audit import AuditError, CMICLoss, NCMIAccumulator
from ncmi_audit.distributed import backend_for
from tests.support.commands import Report
from tests.support.world import NAMES, Wrapped, as_inputs, logits_of, trained, truth


def test_accumulators_of_other_classes_merge(world):
    logits, labels = torch.from_numpy(logits_of(world.images)), torch.from_numpy(world.labels)
    total = NCMIAccumulator([0, 1])
    total.update(logits[labels < 2], labels[labels < 2])
    for classes in ([2, 3], None):
        own = (labels > 3) if classes is None else (labels == 2) | (labels == 3)
        (part := NCMIAccumulator(classes)).update(logits[own], labels[own])
        total.merge(part)
    assert total.compute().ncmi == pytest.approx(world.truth["ncmi"])
    (other := NCMIAccumulator()).update(logits[:, :5], labels % 5)
    with pytest.raises(AuditError, match="numbers of outputs"):
        total.merge(other)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probabilities_in_place_of_logits_are_an_error(dtype):
    probabilities, labels = torch.randn(20, 4).softmax(1).to(dtype), torch.arange(20) % 4
    (sums := NCMIAccumulator()).update(probabilities, labels)
    for call in (sums.compute, lambda: CMICLoss(4)(probabilities, labels)):
        with pytest.raises(AuditError, match="Pass their log"):
            call()


LOGITS, LABELS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 4


def primed(**weights):
    loss = CMICLoss(4, **{"lam": 0.7, "beta": 0.4} | weights)
    loss.observe(LOGITS.flip(0), LABELS)
    return loss


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        (LOGITS, LABELS.int()),
        (LOGITS, LABELS[:, None]),
        (LOGITS, nn.functional.one_hot(LABELS)),
        (LOGITS, nn.functional.one_hot(LABELS).float()),
        (torch.cat([LOGITS, 9 * LOGITS[:5]]), torch.cat([LABELS, torch.full((5,), -100)])),
        (LOGITS.view(3, 4, 4).transpose(1, 2), LABELS.view(3, 4)),
    ],
)
def test_the_loss_takes_every_form_of_the_same_labels(logits, labels):
    plain, other = primed(), primed().half()
    assert float(other(logits, labels)) == pytest.approx(float(plain(LOGITS, LABELS)), rel=1e-5)
    assert torch.allclose(other.centroids.sums, plain.centroids.sums)


def test_soft_labels_give_cross_entropy_and_bad_ones_a_clear_error():
    soft = LOGITS.flip(1).softmax(1)
    assert torch.allclose(primed(lam=0, beta=0)(LOGITS, soft), nn.functional.cross_entropy(LOGITS, soft))
    assert primed()(LOGITS, torch.full((12,), -100)) == 0
    for logits, labels in (
        (LOGITS, LABELS + 1),
        (LOGITS, LABELS.float()),
        (LOGITS[:, :3], LABELS),
        (LOGITS, LABELS[:5]),
    ):
        with pytest.raises(AuditError):
            primed()(logits, labels)


class Stream(IterableDataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __iter__(self):
        return iter(self.pairs)


FORMS = {
    "loader": lambda pairs: DataLoader(pairs, 32, shuffle=True, drop_last=True),
    "sampled": lambda pairs: DataLoader(pairs + pairs[:9], 7, sampler=SubsetRandomSampler(range(len(pairs)))),
    "streamed": lambda pairs: DataLoader(Stream(pairs), 16),
    "dicts": lambda pairs: [{"id": 3, "pixel_values": image, "labels": label} for image, label in pairs],
    "names": lambda pairs: [(image, NAMES[label]) for image, label in pairs],
    "one-hot": lambda pairs: [(image, torch.eye(6)[label]) for image, label in pairs],
}


def audited(model, data):
    return Report(ncmi_audit.audit(model, data, probes="none", device="cpu").folder)


@pytest.fixture
def pairs(world):
    return list(zip(as_inputs(world.images), world.labels.tolist(), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_audit_takes_data_as_it_comes(world, pairs, form):
    audited(world.model if form == "dicts" else trained(), FORMS[form](pairs)).matches(world.truth)


def test_bfloat16_images(world, pairs):
    rounded = as_inputs(world.images).bfloat16()
    expected = truth(((rounded.float() + 1) * 127.5).permute(0, 2, 3, 1).numpy(), world.labels)
    audited(trained(), list(zip(rounded, world.labels, strict=True))).matches(expected)


def precision():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]


@pytest.mark.parametrize("loosen", ["new", "old"])
def test_audit_is_exact_whatever_the_caller_has_set_and_leaves_that_alone(world, pairs, loosen):
    from ncmi_audit.devices import exact_arithmetic

    with exact_arithmetic():  # to put everything back for the other tests
        if loosen == "old":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        before, during = precision(), set()
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            audited(Wrapped(lambda x: during.update(precision()) or x), pairs).matches(world.truth, 1e-5)
        assert during == {"ieee"} and precision() == before != ["ieee"] * 3


def test_within_a_users_torchrun_script_it_works_alone(world, pairs, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for name in ("init_process_group", "all_reduce", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *_, **__: pytest.fail("it called on the other ranks"))
    audited(trained(), pairs).matches(world.truth)
    assert ncmi_audit.finetune(trained(), pairs, holdout=0.5, epochs=1, probes="none").audit.training


@pytest.mark.parametrize(
    ("gpus", "nccl", "backend"), [(2, True, "cpu:gloo,cuda:nccl"), (1, True, "gloo"), (2, False, "gloo")]
)
def test_nccl_only_where_it_can_work(monkeypatch, gpus, nccl, backend):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)
    assert backend_for(torch.device("cuda")) == backend
