"""Choosing among recipes and class maps by their trials, and refusing where the evidence does not decide."""

from dataclasses import replace

import numpy as np

from ncmi_audit.errors import AuditError, ClassMismatch, listing
from ncmi_audit.record import Finding
from ncmi_audit.subject.class_maps import REMEDY
from ncmi_audit.subject.neighbours import better_order
from ncmi_audit.subject.recipe import Recipe, as_flags
from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.trials import FIRST, RecipeCandidate, Trials, balanced_accuracy, fit_permutation

_FAR_WORSE, _ORDER_LEAD = 0.10, 0.02


def _refuse_permutation(
    trials: Trials, chosen: RecipeCandidate, rivals: list[RecipeCandidate], lost: bool, stated: bool
) -> None:
    """A good model under the wrong class order looks like a bad one, and NCMI cannot tell."""
    if not lost and balanced_accuracy(*trials.outcomes(chosen, FIRST)) > 0.7:
        return
    if not lost:  # only recipes that have predicted no worse can hide a better order
        rivals = [r for r in rivals if trials.correct(r, FIRST).mean() >= trials.correct(chosen, FIRST).mean()]
    classes = len(np.unique(trials.sample.labels))
    size = min(len(trials.sample), max(256, 4 * classes))
    # Under wrong labels the lowest cross-entropy goes to the flattest recipe, so each gets its chance.
    fits = [(*fit_permutation(*trials.outcomes(candidate, size)), candidate) for candidate in [chosen, *rivals]]
    mapping, fitted, candidate = max(fits, key=lambda fit: fit[1])
    actual = max(balanced_accuracy(*trials.outcomes(e, size)) for e in (chosen, candidate))
    if classes < 2 or fitted - actual < max(0.2, 1.5 / size**0.5):
        return
    if stated and fitted < 0.45 + 0.55 / classes:  # a model that is simply bad also follows some permutation a little
        return
    names = {index: name for name, index in trials.maps[chosen.mapping].outputs.items()}
    moves = [f"{names[label]} → output {output}" for label, output in mapping.items() if label != output]
    raise ClassMismatch(
        f"The classes seem to be in another order in {chosen.subject.entry.source}. With "
        f"{trials.maps[chosen.mapping].method}, {actual:.0%} of images are right, but the predictions follow a "
        f"permutation of the labels, under which {fitted:.0%} are: {listing(moves, 30)}.",
        REMEDY,
        unrelated=2 * classes <= chosen.subject.outputs,
    )


def _refuse_unclear_map(trials: Trials, chosen: RecipeCandidate) -> None:
    size = trials.seen(chosen.subject)
    for rival in (RecipeCandidate(chosen.subject, index) for index in range(len(trials.maps))):
        if rival != chosen and not (trials.behind(rival, chosen, size) or trials.gains(chosen, rival, 0.0)):
            raise AuditError(
                f"Two class orders fit {chosen.subject.entry.source} about equally: "
                f"{trials.maps[chosen.mapping].method}, and {trials.maps[rival.mapping].method}.",
                REMEDY,
            )


def better_usual_recipe(trials: Trials, chosen: RecipeCandidate, usual: list[Recipe]) -> Finding | None:
    if trials.correct(chosen, FIRST).mean() > 1 - _FAR_WORSE:
        return None
    others = [recipe for recipe in usual if recipe.settings() != chosen.subject.recipe.settings()]
    rivals = [RecipeCandidate(replace(chosen.subject, recipe=recipe), chosen.mapping) for recipe in others]
    if not rivals:
        return None
    mended = {rival: trials.mends(rival.subject, chosen) for rival in rivals}
    best = max(rivals, key=mended.__getitem__)
    if mended[best] < _FAR_WORSE / 2 * min(FIRST, len(trials.sample)):
        return None
    if not (lead := trials.gains(best, chosen, _FAR_WORSE)):
        return None
    return Finding(
        level="problem",
        title="The stated preprocessing does far worse than a usual one",
        detail=f"All figures here use the stated one. With {best.subject.recipe.describe()}, top-1 on a sample is "
        f"about {100 * lead:.0f} points higher.",
        action="Check what the model was trained with. The better recipe is: "
        f"{as_flags(best.subject.recipe.settings())}",
    )


def better_in_other_order(trials: Trials, chosen: RecipeCandidate) -> Finding | None:
    """For a stated mean and std that leave the channel order unsaid. The serving code most likely feeds RGB."""
    best = better_order(trials, chosen, [])
    if best == chosen or not (lead := trials.gains(best, chosen, _ORDER_LEAD)):
        return None
    return Finding(
        level="problem",
        title="The model does better with its channels in BGR order",
        detail=f"All figures here are for RGB. In BGR, top-1 on a sample is about {100 * lead:.0f} points higher.",
        action=f"If it was trained on images from OpenCV, feed it so, with: {as_flags(best.subject.recipe.settings())}",
    )


def confirm(
    trials: Trials, chosen: RecipeCandidate, subjects: list[Subject], stated: bool, ordered: bool
) -> RecipeCandidate:
    """The winner of the trials, unless they leave doubt. `stated` says that no recipe had to be guessed."""
    lost = trials.near_chance(chosen)
    rivals = [RecipeCandidate(s, chosen.mapping) for s in subjects if s is not chosen.subject]
    _refuse_permutation(trials, chosen, rivals, lost, stated)
    if lost and not stated:
        raise ClassMismatch(
            f"{chosen.subject.entry.source} is near chance on this data under each of {len(subjects)} usual ways of "
            f"preprocessing (at best {1 - trials.trial(chosen).error:.0%} right), so its own is not among them, or "
            "the model or the data is the wrong one.",
            "State the preprocessing with --mean and --std (and --size, --color), or with --preprocess "
            "file.py:function. It is then audited however badly it does.",
            unrelated=2 * len(np.unique(trials.sample.labels)) <= chosen.subject.outputs,
        )
    if lost:
        return RecipeCandidate(chosen.subject, 0)
    if not ordered:
        _refuse_unclear_map(trials, chosen)
    return chosen
