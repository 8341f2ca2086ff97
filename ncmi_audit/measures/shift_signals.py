"""Signs of error that need no labels, each from one sample of probabilities."""

from collections.abc import Callable

import torch
from torch import Tensor

from ncmi_audit.measures.accumulator import measure

NCMI, CONFIDENCE = "NCMI on predicted labels", "mean confidence"
Signal = Callable[[Tensor], float]


def _ncmi(log_p: Tensor) -> float:
    return measure(log_p, log_p.argmax(1)).ncmi or 0.0


def _nuclear_norm(log_p: Tensor) -> float:
    """High where the answers are both sure and varied."""
    p = log_p.exp()
    gram = p.T @ p if p.shape[1] < len(p) else p @ p.T
    return float(torch.linalg.eigvalsh(gram).clamp(min=0).sqrt().sum()) / (len(p) * min(p.shape)) ** 0.5


def signals(reference: Tensor, error: float) -> dict[str, Signal]:
    """Each takes log-probabilities. The threshold is that below which the reference has its share of errors."""
    threshold = float(reference.amax(1).quantile(min(max(error, 0.02), 0.98)))
    return {
        NCMI: _ncmi,
        CONFIDENCE: lambda log_p: float(log_p.amax(1).exp().mean()),
        "the share below a confidence threshold": lambda log_p: float((log_p.amax(1) < threshold).double().mean()),
        "the nuclear norm of the probabilities": _nuclear_norm,
    }


def class_mix(probabilities: Tensor, shares: Tensor) -> Tensor:
    """The classes' likeliest shares among new images, if nothing but those has changed (Saerens et al., 2002)."""
    mix = shares
    for _ in range(100):
        weighted = probabilities * (mix / shares)
        mix = (weighted / weighted.sum(1, keepdim=True).clamp(min=1e-300)).mean(0)
    return mix
