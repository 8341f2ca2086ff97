"""A second look at each sample, once the centroids are known: its distance, and its pull on NCMI."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.measures.accumulator import LOG_FLOOR, NCMIAccumulator
from ncmi_audit.measures.statistics import Z95, standard_error
from ncmi_audit.record import Interval, Measures


@dataclass
class PerSample:
    outputs: int
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    cross_entropy: np.ndarray
    distance: np.ndarray  # KL(P_j ‖ Q_y)
    held_out_distance: np.ndarray  # the same to the centroid of the class's other samples and one uniform sample
    jackknife: np.ndarray  # what n·CMI loses when the sample is left out; the mean is CMI less its bias
    outgoing: np.ndarray  # Σ H(P_j, P_k) over the samples k of other classes
    incoming: np.ndarray  # Σ H(P_k, P_j) over the same
    margin: np.ndarray  # the second output's logit less the first's, for ROC AUC

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels


def examine(chunks: Iterable[tuple[Tensor, Tensor]], accumulator: NCMIAccumulator, samples: int) -> PerSample:
    """Go over the logits that `accumulator` has summed."""
    sums, floored, counts = accumulator.sums["p"], accumulator.sums["floored"], accumulator.counts
    all_sums = sums.sum(0)
    all_floored = floored.sum(0)
    spread = torch.xlogy(counts, counts) - torch.xlogy(sums[:-1], sums[:-1]).sum(1)  # n_c·H(Q_c)
    values = np.empty((10, samples))
    start = 0
    for logits, labels in chunks:
        rows = accumulator.rows(labels)
        log_p = logits.double().log_softmax(1)
        p = log_p.exp()
        own = sums[rows]
        n = counts[rows]
        negentropy = torch.linalg.vecdot(p, log_p.clamp(min=-1e4))
        rest = (own - p).clamp_(min=1e-300)
        spread_without = torch.xlogy(n - 1, n - 1) - torch.linalg.vecdot(rest, rest.log())
        columns = [
            labels,
            logits.argmax(1),
            p.amax(1),
            -log_p.gather(1, labels[:, None])[:, 0],
            (negentropy - torch.linalg.vecdot(p, own.clamp(min=1e-300).log_()) + n.log()).clamp(min=0),
            negentropy - torch.linalg.vecdot(p, (rest + 1 / p.shape[1]).log_()) + n.log(),
            negentropy + spread[rows] - spread_without,
            torch.linalg.vecdot(p, floored[rows] - all_floored),
            torch.linalg.vecdot(own - all_sums, log_p.clamp(min=LOG_FLOOR)),
            (log_p[:, 1] - log_p[:, 0]).nan_to_num(),
        ]
        values[:, start : start + len(labels)] = torch.stack(columns).cpu().numpy()
        start += len(labels)
    return PerSample(sums.shape[1], values[0].astype(np.int64), values[1].astype(np.int64), *values[2:])


def _bracket(measures: Measures, samples: PerSample, members: np.ndarray, pull_on_gamma: np.ndarray) -> Interval:
    """An interval for NCMI on unlimited images.

    The plain CMI reads low, since each sample draws its centroid towards itself. The distance to a centroid that
    leaves the sample out reads high. Each end then moves outward by its own sampling error.
    """
    assert measures.ncmi is not None and measures.gamma is not None
    low_error = standard_error(samples.jackknife[members] - measures.ncmi * pull_on_gamma)
    # A few images often hold none of the rare, confident mistakes that make up much of CMI. So one is added: the
    # largest distance that a sample can have.
    class_size = len(members) / len(np.unique(samples.labels[members]))
    distances = np.append(samples.held_out_distance[members], math.log(class_size * samples.outputs))
    high = float(distances.mean()) / measures.gamma
    high_error = standard_error(distances - high * np.append(pull_on_gamma, pull_on_gamma.mean()))
    return max(0.0, measures.ncmi - Z95 * low_error / measures.gamma), high + Z95 * high_error / measures.gamma


def _pull_on_gamma(samples: PerSample) -> np.ndarray:
    return (samples.outgoing + samples.incoming) / len(samples.labels)


def ncmi_interval(measures: Measures, samples: PerSample) -> Interval:
    if measures.ncmi is None:
        return None
    return _bracket(measures, samples, np.arange(measures.samples), _pull_on_gamma(samples))


def class_ncmi_interval(measures: Measures, samples: PerSample, members: np.ndarray) -> Interval:
    """The other classes' samples are held fixed."""
    if measures.ncmi is None:
        return None
    return _bracket(measures, samples, members, samples.outgoing[members] / (len(samples.labels) - len(members)))


def _influence(measures: Measures, samples: PerSample) -> np.ndarray:
    """Each sample's pull on NCMI."""
    return (samples.jackknife - (measures.ncmi or 0) * _pull_on_gamma(samples)) / measures.gamma


def paired_ncmi_margin(first: Measures, its: PerSample, second: Measures, theirs: PerSample) -> float:
    """Half the 95 % interval on the difference in NCMI between two models that saw the same samples."""
    return Z95 * standard_error(_influence(first, its) - _influence(second, theirs))
