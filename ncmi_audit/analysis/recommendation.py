"""Which of several models to take."""

import numpy as np

from ncmi_audit.measures.statistics import mcnemar
from ncmi_audit.record import Audit, ModelRecord, Recommendation

_CLOSE = 0.01  # in top-1
_MUCH_SMALLER = 1.5


def _as_good(own: np.ndarray, best: np.ndarray) -> bool:
    return best.mean() - own.mean() <= _CLOSE and mcnemar(int((own & ~best).sum()), int((best & ~own).sum())) >= 0.05


def recommend(audit: Audit, correct: dict[str, np.ndarray]) -> Recommendation | None:
    """The most accurate that passes, unless a much smaller one is as good. `correct` is by model, for each image."""
    passing = [model for model in audit.ranked() if not (audit.failed(model) or model.splits[audit.sign_off].collapsed)]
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
    among = " of those that pass" if not audit.passed else ""
    reason = "no other passes its gates" if len(passing) == 1 and among else f"it is the most accurate{among}"
    return Recommendation(model=best.name, text=f"{verb} {best.name}: {reason}.")
