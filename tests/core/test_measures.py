import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from ncmi_audit import AuditError, NCMIAccumulator
from ncmi_audit.measures import statistics
from ncmi_audit.measures.accumulator import measure
from ncmi_audit.measures.calibration import calibration_error, fit_temperature
from ncmi_audit.measures.class_drops import class_drops
from ncmi_audit.measures.per_sample import examine, ncmi_interval
from tests.support.oracle import oracle
from tests.support.properties import seeded


@st.composite
def outputs(draw):
    """With extreme logits, exact zeros and absent classes."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    samples, classes = draw(st.integers(4, 40)), draw(st.integers(2, 9))
    labels = random.choice(random.permutation(classes)[: draw(st.integers(2, classes))], samples)
    logits = random.normal(size=(samples, classes)) * draw(st.sampled_from([0.01, 1, 10, 100]))
    logits[
        (random.random(logits.shape) < draw(st.sampled_from([0, 0, 0.3]))) & (logits < logits.max(1, keepdims=True))
    ] = -np.inf
    return torch.from_numpy(logits).float(), torch.from_numpy(labels)


def agree(measures, expected):
    for name, value in expected.items():
        found = getattr(measures, name)
        if measures.cmi is None and "cmi" in name:
            continue
        if found is None:
            assert not np.isfinite(value) or value < 1e-9 or expected["gamma"] < 1e-9, name
        else:
            assert found == pytest.approx(value, rel=1e-6, abs=1e-8), name


@seeded
@given(outputs(), st.integers(1, 17), st.integers(1, 4), st.randoms())
def test_one_pass_equals_the_pairwise_oracle_in_any_batches_order_and_shards(data, batch, shards, random):
    logits, labels = data
    order, total = torch.tensor(random.sample(range(len(labels)), len(labels))), NCMIAccumulator()
    for shard in order.tensor_split(shards):
        part = NCMIAccumulator()
        for indices in shard.split(batch):
            part.update(logits[indices], labels[indices])
        total.merge(part)
    agree(total.compute(), oracle(logits, labels))
    for label, measures in total.per_class().items():
        agree(measures, oracle(logits, labels, label))


def simulated(random, labels, classes, lead=2.5):
    return torch.from_numpy(1.5 * (random.normal(size=(len(labels), classes)) + lead * np.eye(classes)[labels]))


def test_sums_stay_on_the_device(device):
    labels = torch.arange(60) % 3
    logits, sums = simulated(np.random.default_rng(0), labels, 3), NCMIAccumulator()
    sums.update(logits.to(device), labels)
    assert {table.device.type for table in sums.sums.values()} == {device}
    agree(sums.compute(), oracle(logits, labels))


def test_equally_good_classes_get_the_same_ncmi_whatever_their_share():
    labels, sums = np.repeat([0, 1, 2], [90_000, 7000, 3000]), NCMIAccumulator()
    sums.update(simulated(np.random.default_rng(0), labels, 3), labels)
    values = [measures.ncmi for measures in sums.per_class().values()]
    assert max(values) < 1.1 * min(values)


def test_top5_and_the_bounds():
    random = np.random.default_rng(0)
    labels = random.integers(12, size=500)
    logits = simulated(random, labels, 12, lead=1)
    found = measure(logits, torch.from_numpy(labels))
    assert found.top5_error == pytest.approx(
        np.mean([y not in np.argsort(-z)[:5] for z, y in zip(logits.numpy(), labels, strict=True)])
    )
    assert found.expected_error <= found.cross_entropy
    assert found.error <= found.error_bound == pytest.approx(12 * found.cross_entropy)


def looked_at(logits, labels):
    sums = NCMIAccumulator()
    sums.update(logits, labels)
    return sums.compute(), examine([(logits, torch.as_tensor(labels))], sums, len(labels))


@pytest.mark.parametrize(("classes", "size"), [(2, 5), (2, 100), (10, 5), (10, 25), (100, 5), (100, 25)])
def test_the_ncmi_interval_covers_the_value_on_unlimited_images(classes, size):
    random, everyone = np.random.default_rng(0), np.arange(100_000) % classes
    true = measure(simulated(random, everyone, classes), torch.from_numpy(everyone)).ncmi
    labels, trials = everyone[: classes * size], 150 if classes < 100 else 30
    low, high = np.transpose(
        [ncmi_interval(*looked_at(simulated(random, labels, classes), labels)) for _ in range(trials)]
    )
    assert np.mean((low <= true) & (true <= high)) >= 0.93
    assert size < 25 or np.median(high - low) < 1.5 * true


def flipping(classes, size, broken, fixed, seed):
    """Labels, and which images each of two models gets right."""
    labels = np.repeat(np.arange(classes), size)
    outcome = np.random.default_rng(seed).choice(4, len(labels), p=[0.9 - broken, broken, fixed, 0.1 - fixed])
    return labels, outcome < 2, outcome % 2 == 0


@pytest.mark.parametrize(("broken", "fixed"), [(0.1, 0.1), (0.015, 0.005), (0.06, 0.03)])
@pytest.mark.parametrize(("classes", "size"), [(10, 12), (10, 100), (100, 60), (1000, 12), (1000, 50)])
def test_the_class_gate_seldom_fails_a_harmless_candidate(classes, size, broken, fixed):
    failed = [class_drops(*flipping(classes, size, broken, fixed, seed)).lost(0.1).any() for seed in range(200)]
    assert np.mean(failed) <= 0.05


def test_the_class_gate_fails_a_large_loss_that_every_class_shares():
    assert class_drops(*flipping(10, 100, 0.3, 0.01, 0)).lost(0.1).all()


@pytest.mark.parametrize("classes", [10, 1000])
def test_the_class_gate_catches_a_lost_class_of_12_images(classes):
    caught = []
    for seed in range(100):
        labels, before, after = flipping(classes, 12, 0.01, 0.01, seed)
        drops = class_drops(labels, before, after & (labels != 3))
        caught.append(drops.labels[drops.lost(0.1)].tolist() == [3])
    assert np.mean(caught) >= 0.95


def test_the_jackknife_is_what_leaving_each_sample_out_gives():
    labels = np.arange(15) % 3
    logits = simulated(np.random.default_rng(0), labels, 3, lead=1).numpy()
    measures, samples = looked_at(torch.from_numpy(logits), labels)
    without = np.array([oracle(np.delete(logits, j, 0), np.delete(labels, j))["cmi"] for j in range(15)])
    assert samples.jackknife == pytest.approx(15 * measures.cmi - 14 * without)
    assert samples.distance.mean() == pytest.approx(measures.cmi)


@pytest.mark.parametrize("scale", [0.02, 1, 60])
def test_the_temperature_minimises_cross_entropy(scale):
    labels = np.arange(300) % 5
    logits = simulated(np.random.default_rng(0), labels, 5) * scale

    def loss(log_t):
        return -special.log_softmax(logits.numpy() / np.exp(log_t), 1)[np.arange(300), labels].mean()

    best = np.exp(optimize.minimize_scalar(loss, bounds=(-6, 6), method="bounded").x)
    assert fit_temperature(lambda: [(logits.float(), torch.from_numpy(labels))]) == pytest.approx(best, rel=1e-3)


def test_calibration_error_weighs_each_bin_by_its_samples():
    confidence, correct = np.array([0.9, 0.9, 0.9, 0.3]), np.array([1, 1, 0, 1], bool)
    assert calibration_error(confidence, correct) == pytest.approx(0.75 * (0.9 - 2 / 3) + 0.25 * 0.7)


def test_statistics_agree_with_scipy():
    random = np.random.default_rng(0)
    x = random.integers(9, size=30).astype(float)
    y = x + random.normal(0, 4, 30)
    found, pearson = statistics.correlate("x", x, y), stats.pearsonr(x, y)
    assert (found.pearson, found.spearman) == pytest.approx((pearson.statistic, stats.spearmanr(x, y).statistic))
    assert found.pearson_interval == pytest.approx(tuple(pearson.confidence_interval()))
    assert statistics.wilson_interval(7, 40) == pytest.approx(
        tuple(stats.binomtest(7, 40).proportion_ci(method="wilson"))
    )
    assert statistics.mcnemar(4, 15) == pytest.approx(stats.binomtest(4, 19).pvalue)
    assert statistics.correlate("x", x[:4], y[:4]) is statistics.correlate("x", x, np.ones(30)) is None


def test_the_paired_interval_covers_a_true_change():
    draws = np.random.default_rng(0).multinomial(400, [0.02, 0.04, 0.94], 1000)
    intervals = np.array([statistics.paired_interval(gained, lost, 400) for gained, lost, _ in draws])
    assert 0.93 <= np.mean((intervals[:, 0] <= -0.02) & (intervals[:, 1] >= -0.02)) <= 0.98


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ([[0.0, 1.0]], [2], "not among"),
        ([[0.0, 1.0]], [-100], "not among"),
        ([[np.nan, 1.0]], [0], "NaN"),
        ([0.0, 1.0], [0, 1], "shape"),
    ],
)
def test_the_accumulator_refuses_what_it_cannot_score(logits, labels, message):
    sums = NCMIAccumulator()
    with pytest.raises(AuditError, match=message):
        sums.update(torch.tensor(logits), torch.tensor(labels))
        sums.compute()
