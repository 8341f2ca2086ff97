"""Seeded subsets of a split."""

import numpy as np

from ncmi_audit.contracts import Split
from ncmi_audit.errors import AuditError, brief

_HANDFUL = 10  # images of a class


def members_by_value(values: np.ndarray) -> dict:
    """The indices at which each distinct value stands."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=True))


def balanced_subset(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Whole handfuls of fewer classes, never one image from every class: CMI is biased low on small classes."""
    if size >= len(labels):
        return np.arange(len(labels))
    random = np.random.default_rng(seed)
    groups = [random.permutation(members) for members in members_by_value(labels).values()]
    groups = [groups[i] for i in random.permutation(len(groups))]
    per_class = max(2, min(_HANDFUL, size // 10))  # a small budget still spans some classes
    groups.sort(key=lambda members: len(members) < 2)
    filled = np.cumsum([min(len(members), per_class) for members in groups])
    groups = groups[: max(2, int(np.searchsorted(filled, size)) + 1)]
    turns = np.concatenate([np.arange(len(members)) for members in groups])
    return np.sort(np.concatenate(groups)[np.argsort(turns, kind="stable")[:size]])


def proportional_subset(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Each class keeps its share, so that error on the subset estimates error on the whole."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    size = min(size, len(labels))
    return np.sort(by_class[((np.arange(size) + 0.5) * len(labels) / size).astype(int)])


def covering_subset(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """A few images of every class that there is room for, however rare, and the rest at random."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    groups = members_by_value(labels[shuffled]).values()
    few = int(np.clip(size // (2 * len(groups)), 1, 8))
    turn = np.empty(len(labels), int)
    for members in groups:
        turn[members] = np.arange(len(members)).clip(max=few)
    return np.sort(shuffled[np.argsort(turn, kind="stable")[:size]])


def spare_subset(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """As `covering_subset`, but each class gives up only a fifth of its images, and never its last."""
    random = np.random.default_rng(seed)
    groups = members_by_value(labels).values()
    spare = np.concatenate(
        [random.permutation(members)[: min(len(members) - 1, -(-len(members) // 5))] for members in groups]
    )
    return np.sort(spare[covering_subset(labels[spare], size, seed)]) if len(spare) else spare


def limited(split: Split, size: int | None, seed: int) -> Split:
    """With too little room for every class, fewer classes with several images each."""
    if size is None or size >= len(split):
        return split
    if 2 * size >= _HANDFUL * len(np.unique(split.labels)):
        return split.take(proportional_subset(split.labels, size, seed))
    return split.take(balanced_subset(split.labels, size, seed))


def hold_out(split: Split, fraction: float, group_by: str | None, seed: int) -> tuple[Split, Split]:
    """The rest and the held-out part: stratified, or with each group wholly on one side."""
    from sklearn.model_selection import GroupShuffleSplit, StratifiedShuffleSplit

    splitter = (GroupShuffleSplit if group_by else StratifiedShuffleSplit)(1, test_size=fraction, random_state=seed)
    try:
        rest, held = next(splitter.split(split.labels, split.labels, split.columns[group_by] if group_by else None))
    except ValueError as error:
        raise AuditError(
            f"{split.source} cannot be divided that way: {brief(error)}", "Change --holdout, or give --train."
        ) from None
    return split.take(np.sort(rest)), split.take(np.sort(held))
