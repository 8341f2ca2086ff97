"""What the race leaves out, tried on its winner alone: the channel order, and other sizes."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.trials import FIRST, RecipeCandidate, Trials

_SIDES = (28, 32, 48, 64, 96, 128, 160, 224, 299, 384)
_LANDMARKS = (32, 64, 128, 224)
_LEAD = 0.03  # many networks gain a little above the size that they were trained at


def in_other_order(subject: Subject) -> list[Subject]:
    """With each channel's mean following it, and with the numbers left where they were."""
    recipe = subject.recipe
    if recipe.geometry.grey or not subject.takes_images:
        return []
    name = "" if "BGR" in recipe.name else recipe.name
    followed = replace(recipe, bgr=not recipe.bgr, mean=recipe.mean[::-1], std=recipe.std[::-1], name=name)
    left = replace(recipe, bgr=not recipe.bgr, name=name and f"{name} in RGB's order")
    return [replace(subject, recipe=each) for each in dict.fromkeys([followed, left])]


def better_order(trials: Trials, holder: RecipeCandidate, tried: list[Subject]) -> RecipeCandidate:
    """RGB stands unless the other order is clearly better. `tried` gains the subjects that were run."""
    if not (others := in_other_order(holder.subject)):
        return holder
    tried.append(others[0])
    if not trials.beats(RecipeCandidate(others[0], holder.mapping), holder):
        return holder
    # In the wrong order the flattest recipe wins, so the race is run again.
    recipe = holder.subject.recipe
    losers = [each for each in tried if each.recipe.geometry == recipe.geometry and each.recipe.bgr == recipe.bgr]
    others += [other for loser in losers if loser is not holder.subject for other in in_other_order(loser)]
    tried += others[1:]
    return trials.race([RecipeCandidate(other, holder.mapping) for other in others])


def _adjacent(side: int) -> Iterator[int]:
    yield from [other for other in _SIDES if other < side][-1:]
    yield from [other for other in _SIDES if other > side][:1]


def better_size(
    trials: Trials, holder: RecipeCandidate, at_side: Callable[[int], list[Subject]], tried: list[Subject]
) -> RecipeCandidate:
    """Step through the usual sizes for as long as that clearly gains. `at_side` gives the recipes that run at one."""
    seen = {subject.recipe.geometry.size[0] for subject in tried}
    if trials.near_chance(holder):  # no neighbour can be trusted to point the way
        fresh = [subject for side in _LANDMARKS if side not in seen for subject in at_side(side)]
        tried += fresh
        seen |= set(_LANDMARKS)
        sensible = [each for each in trials.candidates(fresh) if not trials.near_chance(each, FIRST)]
        if not sensible:
            return holder
        holder = trials.race(sensible)
    while trials.correct(holder, FIRST).mean() < 1 - _LEAD:
        recipe = holder.subject.recipe
        sides = [side for side in _adjacent(min(recipe.geometry.size)) if side not in seen]
        seen.update(sides)
        resized = (replace(recipe, geometry=each.recipe.geometry) for side in sides for each in at_side(side)[:1])
        rivals = [replace(holder.subject, recipe=each) for each in resized]
        tried += rivals
        winners = [each for each in rivals if trials.gains(RecipeCandidate(each, holder.mapping), holder, _LEAD)]
        if not winners:
            break
        finalists = [*winners, *(each for winner in winners for each in at_side(winner.recipe.geometry.size[0]))]
        tried += finalists[len(winners) :]
        holder = trials.race([RecipeCandidate(each, holder.mapping) for each in finalists])
    return holder
