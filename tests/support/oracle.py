"""The measures exactly as defined, pair by pair, sharing no code with the product."""

import numpy as np
from scipy.special import log_softmax


def _weighted(p, logs):
    """Σ p·logs, where 0·ln 0 = 0."""
    with np.errstate(invalid="ignore"):
        return np.where(p > 0, p * logs, 0).sum(-1)


def oracle(logits, labels, only=None):
    """For all the samples, or for the class `only`."""
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels)
    with np.errstate(divide="ignore"):
        log_p = log_softmax(logits, 1)
        p = np.exp(log_p)
        log_q = np.log([p[labels == label].mean(0) for label in labels])
    own = np.ones(len(labels), bool) if only is None else labels == only
    apart = labels[own, None] != labels
    pairs = len(labels) ** 2 if only is None else apart.sum()
    true = log_p[np.arange(len(labels)), labels][own]
    values = {
        "error": (logits.argmax(1) != labels)[own].mean(),
        "expected_error": 1 - np.exp(true).mean(),
        "cross_entropy": -true.mean(),
        "cmi": (_weighted(p, log_p) - _weighted(p, np.maximum(log_q, -1e9)))[own].mean(),
    }
    for suffix, logs in (("", np.maximum(log_p, -10)), ("_exact", log_p)):
        gamma = -_weighted(p[own, None], logs[None])[apart].sum() / max(pairs, 1)
        values[f"gamma{suffix}"] = gamma
        values[f"ncmi{suffix}"] = values["cmi"] / gamma if 0 < gamma < np.inf else np.nan
    return values
