"""Intervals, paired tests and correlation coefficients. SciPy's versions would cost a second to import."""

import math

import numpy as np

from ncmi_audit.record import Coefficients

Z95 = 1.959964
FEWEST_POINTS = 5


def wilson_interval(hits: float, trials: float) -> tuple[float, float]:
    centre = (hits + Z95**2 / 2) / (trials + Z95**2)
    half = Z95 * math.sqrt(hits * (trials - hits) / trials + Z95**2 / 4) / (trials + Z95**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_interval(gained: int, lost: int, samples: int) -> tuple[float, float]:
    """For (gained − lost) / samples, by Bonett and Price's adjustment, which stays honest when few samples flip."""
    up, down = (gained + 1) / (samples + 2), (lost + 1) / (samples + 2)
    half = Z95 * math.sqrt((up + down - (up - down) ** 2) / (samples + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))) if gained + lost else 1.0


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else math.inf


def ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def varies(values: np.ndarray) -> bool:
    return bool(np.ptp(values) > 1e-9 * max(1.0, np.abs(values).max()))


def correlate(predictor: str, x: np.ndarray, y: np.ndarray) -> Coefficients | None:
    """Pearson and Spearman with Fisher intervals; None with too few points or no variance."""
    if len(x) < FEWEST_POINTS or not (np.isfinite(x).all() and varies(x) and varies(y)):
        return None
    pearson = float(np.corrcoef(x, y)[0, 1])
    spearman = float(np.corrcoef(ranks(x), ranks(y))[0, 1])

    def interval(r: float, variance: float) -> tuple[float, float]:
        # A perfect coefficient from n points is held halfway to the next best ranking, or its interval would vanish.
        most = 1 - 6 / (len(x) ** 3 - len(x))
        z = math.atanh(math.copysign(most, r) if abs(r) > 1 - 1e-12 else r)
        half = Z95 * math.sqrt(variance / (len(x) - 3))
        return min(r, math.tanh(z - half)), max(r, math.tanh(z + half))

    return Coefficients(
        predictor=predictor,
        pearson=pearson,
        pearson_interval=interval(pearson, 1),
        spearman=spearman,
        spearman_interval=interval(spearman, 1 + spearman**2 / 2),  # Bonett and Wright's variance
    )
