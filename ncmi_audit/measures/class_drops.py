"""Whether any class's recall fell from one model to another, by more than a limit and more than chance."""

from dataclasses import dataclass

import numpy as np

_LEVEL, _FEWEST_TESTS = 0.05, 20
_MOST_OF_A_CLASS = 0.5


@dataclass
class ClassDrops:
    """Arrays with an entry for each class that has images, the largest drop first."""

    labels: np.ndarray
    samples: np.ndarray
    before: np.ndarray  # recall
    after: np.ndarray
    broken: np.ndarray  # the images that were right before, and are wrong now
    p_values: np.ndarray  # McNemar's exact test, one-sided
    tests: int  # how many classes the level is shared among

    @property
    def drops(self) -> np.ndarray:
        return self.before - self.after

    def past(self, limit: float) -> np.ndarray:
        return self.drops > limit + 1e-9

    def _stands_out(self, limit: float) -> np.ndarray:
        """A small loss that all classes share leaves a few of them unlucky. One as large as the limit excuses none."""
        from scipy.special import bdtrc

        right = np.rint(self.before * self.samples).astype(int)
        others = (self.broken.sum() - self.broken) / np.maximum(1, right.sum() - right)
        return bdtrc(self.broken - 1, right, np.minimum(others, limit)) <= _LEVEL / len(self.labels)

    def lost(self, limit: float) -> np.ndarray:
        """Past the limit and beyond chance, allowing for the number of classes."""
        return self.past(limit) & (self.p_values <= _LEVEL / self.tests) & self._stands_out(limit)

    def doubtful(self, limit: float) -> np.ndarray:
        """Past the limit, and such that more images might well show the class to be lost."""
        return self.past(limit) & ((self.p_values <= _LEVEL) | (self.drops >= _MOST_OF_A_CLASS))


def _tests(changed: np.ndarray) -> int:
    """Tarone's form of Bonferroni's correction: a class in which too few answers changed cannot fail, and is not
    counted. The floor keeps a handful of unlucky images from failing a model with many classes."""
    counts = np.arange(min(len(changed), _FEWEST_TESTS), len(changed) + 1)
    could_fail = np.searchsorted(np.sort(0.5**changed), _LEVEL / counts, side="right")
    return int(counts[could_fail <= counts][0])


def class_drops(labels: np.ndarray, right_before: np.ndarray, right_after: np.ndarray) -> ClassDrops:
    from scipy.special import bdtr

    present, rows, samples = np.unique(labels, return_inverse=True, return_counts=True)
    kept, broken, fixed = (
        np.bincount(rows[outcome], minlength=len(present))
        for outcome in (right_before & right_after, right_before & ~right_after, ~right_before & right_after)
    )
    before = (kept + broken) / samples
    after = (kept + fixed) / samples
    p_values = bdtr(fixed, broken + fixed, 0.5)
    order = np.argsort(after - before, kind="stable")
    return ClassDrops(
        present[order],
        samples[order],
        before[order],
        after[order],
        broken[order],
        p_values[order],
        _tests(broken + fixed),
    )
