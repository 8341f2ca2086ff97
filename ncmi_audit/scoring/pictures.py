"""The images that the page shows of a scored split."""

from itertools import chain

import numpy as np

from ncmi_audit.data.images import thumbnail
from ncmi_audit.data.sampling import members_by_value
from ncmi_audit.record import Example, Gallery, Picture
from ncmi_audit.scoring.scorer import Scored

_WORST = 24
_PER_CLASS, _PER_CONFUSION, _CONFUSIONS = 6, 8, 10
_SMALL_SIDE = 64
_EXAMPLE_BYTES = 4_000_000  # on the page, over all models


def picture_of(scored: Scored, index: int, *caption: str, side: int = 112) -> Picture:
    return Picture(
        images=[thumbnail(scored.pixels.one(index), side)], caption=[*caption, scored.pixels.split.ids[index]]
    )


def _answered(scored: Scored, index: int, side: int = 112) -> Picture:
    samples = scored.samples
    names = scored.subject.output_names
    answer = f"model: {names[samples.predicted[index]]} ({samples.confidence[index]:.0%})"
    return picture_of(scored, index, f"label: {names[samples.labels[index]]}", answer, side=side)


def _worst_first(scored: Scored) -> np.ndarray:
    return np.lexsort((-scored.samples.cross_entropy, scored.samples.correct))


def worst(scored: Scored) -> Gallery | None:
    wrong = _worst_first(scored)[: min(_WORST, (~scored.samples.correct).sum())]
    pictures = [_answered(scored, index) for index in wrong.tolist()]
    note = "The mistakes that gave the label the least probability."
    return Gallery(title="Worst samples", note=note, pictures=pictures) if pictures else None


def examples(scored: Scored, models: int) -> list[Example]:
    """Images of the most frequent confusions, then each class's worst in turns, until this model's share is spent."""
    samples = scored.samples
    names = scored.subject.output_names
    order = _worst_first(scored)
    mistakes = order[~samples.correct[order]]
    pairs = members_by_value((samples.labels * len(names) + samples.predicted)[mistakes]) if len(mistakes) else {}
    frequent = sorted(pairs.values(), key=len, reverse=True)[:_CONFUSIONS]
    classes = [order[members] for members in members_by_value(samples.labels[order]).values()]
    classes.sort(key=lambda members: samples.correct[members].mean())
    turns = (members[turn] for turn in range(_PER_CLASS) for members in classes if turn < len(members))
    room = _EXAMPLE_BYTES // models
    found = []
    for index in dict.fromkeys(map(int, chain(*(mistakes[pair[:_PER_CONFUSION]] for pair in frequent), turns))):
        picture = _answered(scored, index, _SMALL_SIDE)
        if (room := room - len(picture.images[0]) - 3 * sum(map(len, picture.caption)) - 150) < 0:
            break
        found.append(
            Example(label=names[samples.labels[index]], predicted=names[samples.predicted[index]], picture=picture)
        )
    return found
