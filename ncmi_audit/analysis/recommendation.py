"""Which of several models to take."""

import numpy as np

from ncmi_audit.measures.statistics import mcnemar
from ncmi_audit.record import Audit, ModelRecord, Recommendation

_CLOSE = 0.01  # in top-1
_MUCH_SMALLER = 1.5


def _as_good(own: np.ndarray, best: np.ndarray) -> bool:
    return best.mean() - own.mean() <= _CLOSE and mcnemar(int((own & ~best).sum()), int((best & ~own).sum())) >= 0.05


def _too_costly(model: ModelRecord, audit: Audit) -> bool:
    """A baseline is not gated, but is no choice if it breaks a limit on size or latency."""
    costs = {"max_size_mb": (model.size_bytes or 0) / 1e6, "max_latency_ms": model.latency_ms or 0}
    return any(costs[gate.name] > (gate.limit or 0) for gate in audit.gates if gate.name in costs)


def recommend(audit: Audit, correct: dict[str, np.ndarray]) -> Recommendation | None:
    """The most accurate that passes, unless a much smaller one is as good. `correct` is by model, for each image."""
    sound = (model for model in audit.ranked() if not model.splits[audit.sign_off].collapsed)
    passing = [model for model in sound if not (audit.failed(model) or _too_costly(model, audit))]
    if len(audit.models) < 2 or audit.stages or not passing:
        return None
    best = passing[0]

    def shrinks(model: ModelRecord) -> float:
        return best.size_bytes / model.size_bytes if best.size_bytes and model.size_bytes else 1

    smallest = max((model for model in passing if _as_good(correct[model.name], correct[best.name])), key=shrinks)
    if shrinks(smallest) >= _MUCH_SMALLER:
        reason = f"it is not measurably less accurate than {best.name}, and is {shrinks(smallest):.1f} times smaller"
        return Recommendation(model=smallest.name, text=f"Take {smallest.name}: {reason}.")
    verb = "Keep" if best.role == "original" else "Take"
    among = " of those that pass" if len(passing) < len(audit.models) else ""
    reason = "no other passes its gates" if len(passing) == 1 and among else f"it is the most accurate{among}"
    return Recommendation(model=best.name, text=f"{verb} {best.name}: {reason}.")
