"""Resolve preprocessing and classes once, before scoring: by what is stated, else by evidence, else not at all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ncmi_audit import limits
from ncmi_audit.contracts import Model, SavedOutputs, Split
from ncmi_audit.data.class_lists import read_class_list
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.names import distinct
from ncmi_audit.data.pixels import Pixels, picture
from ncmi_audit.data.user_code import user_preprocessing
from ncmi_audit.errors import AuditError
from ncmi_audit.options import Preparation
from ncmi_audit.record import DETECTED, ClassMap, Finding, Preprocessing
from ncmi_audit.settings import ModelEntry, Settings
from ncmi_audit.subject.class_maps import class_maps, informative, output_names
from ncmi_audit.subject.evidence import better_in_other_order, better_usual_recipe, confirm
from ncmi_audit.subject.neighbours import better_order, better_size
from ncmi_audit.subject.recipe import Recipe, as_flags, recipes
from ncmi_audit.subject.subject import ModelFailure, Subject
from ncmi_audit.subject.trials import FIRST, RecipeCandidate, Trials

_THUMBNAILS = Recipe(Geometry((48, 48)))


def stated_settings(model: Model, entry: ModelEntry, split: Split, settings: Settings) -> tuple[dict, dict[str, str]]:
    """Each setting from the most trusted source that gives it, and that source's name."""
    own = {name: value for name, value in entry.given().items() if name in Preparation.model_fields}
    layers = [(settings.origin(name), {name: value}) for name, value in own.items()]
    if entry.preprocess:
        function = user_preprocessing(entry.preprocess)
        values: dict[str, Any] = {"preprocess": entry.preprocess}
        if function.resizes:
            values |= {"size": function.size, "resize": "stretch"}
        values["color"] = "grey" if function.channels == 1 else "bgr" if function.bgr else own.get("color", "rgb")
        if function.finished:
            values |= {"mean": function.mean, "std": function.std}
        layers.insert(0, (entry.preprocess, values))
    elif split.normalisation:
        layers.insert(0, ("the data, which is already normalised", split.normalisation.given()))
    for origin, preparation in model.facts.stated.items():
        values = preparation.given()
        guessed = {name: value for name, value in values.items() if preparation.worked_out and name in ("mean", "std")}
        layers += [(DETECTED, guessed), (origin, values)]
    stated: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, values in reversed(layers):
        stated |= values
        origins |= dict.fromkeys(values, origin)
    return stated, origins


def sample_pictures(split: Split, seed: int) -> list:
    """As many as the data's mean and std need, within a bound on memory."""
    pictures = []
    pixels = 0
    for index in np.random.default_rng(seed).permutation(len(split))[:512]:
        pictures.append(opened := picture(split, int(index)))
        pixels += int(np.prod(opened.size))
        if pixels > 2e7 or (len(pictures) >= FIRST and pixels > 1e6):
            break
    return pictures


def runnable(blank: Subject, candidates: list[Recipe], split: Split) -> list[Subject]:
    """A subject for each recipe whose shape the model takes."""
    works: dict[tuple, bool] = {}
    failures = []
    subjects = [replace(blank, recipe=recipe) for recipe in candidates]
    for subject in subjects:
        geometry = subject.recipe.geometry
        if (shape := (geometry.size, geometry.grey, subject.recipe.layout)) not in works:
            try:
                subject.scores(Pixels(split, geometry).batch(range(min(2, len(split)))))
                works[shape] = True
            except ModelFailure as failure:
                works[shape] = False
                failures.append(failure)
    if not any(works.values()):
        raise failures[0]
    return [s for s in subjects if works[s.recipe.geometry.size, s.recipe.geometry.grey, s.recipe.layout]]


def read_outputs(subject: Subject, split: Split, stated: str | None) -> tuple[int, bool]:
    """How many classes the model scores, and whether as probabilities: decided once, not batch by batch."""
    if isinstance(subject.model, SavedOutputs):
        scores = subject.model.lookup(split.ids[:512])
    else:
        images = Pixels(split, subject.recipe.geometry).batch(range(min(4, len(split))))
        # Wild inputs drive logits out of [0, 1], and cannot drive probabilities out.
        wild = 30 * torch.randn(4, *images.shape[1:], generator=torch.Generator().manual_seed(0))
        scores = subject.scores(images)
        if scores.min() >= 0:
            scores = torch.cat([scores, subject.scores(wild + 30 * torch.tensor([-1.0, 0, 0, 1]).view(4, 1, 1, 1))])
    outputs = max(2, scores.shape[1])
    source = subject.entry.source
    if outputs > limits.OUTPUTS:
        raise AuditError(f"{source} has {outputs:,} outputs; the limit is {limits.OUTPUTS:,}.", "Is it a classifier?")
    scores = scores[~scores.isnan().any(1)].float()
    if not len(scores):
        raise AuditError(f"{source} gives NaN for every image tried.", "Check its weights and its export.")
    bounded = bool(scores.min() >= 0 and scores.max() <= 1.001)
    if stated == "probabilities" and not bounded:
        raise AuditError(f"The outputs of {source} are not all between 0 and 1.", "Leave --outputs out.")
    if stated or not bounded:
        return outputs, stated == "probabilities"
    sums = scores.sum(1)
    if scores.shape[1] == 1 or (sums.median() > 0.8 and sums.max() < 1.1):
        return outputs, True
    if (scores == scores[0]).all():
        return outputs, False
    raise AuditError(
        f"The outputs of {source} lie between 0 and 1 but do not sum to 1, so their meaning is unclear.",
        "Pass --outputs probabilities to rescale each row to 1, or --outputs logits.",
    )


def _inherited(baseline: Subject, model: Model, stated: dict[str, Any], candidates: list[Recipe]) -> Recipe | None:
    """Another model's recipe, as far as this model can take it."""
    shape = baseline.recipe.geometry
    fitting = [recipe for recipe in candidates if recipe.geometry.grey == shape.grey]
    if not (fitting and baseline.takes_images) or "mean" in stated or model.facts.input_range:
        return None
    same_size = stated.get("size", model.facts.size) in (None, shape.size) and "preprocess" not in stated
    return replace(baseline.recipe, geometry=shape if same_size else fitting[0].geometry, layout=fitting[0].layout)


def _parent(trials: Trials, fed_as: dict[Subject, Subject], own: list[Subject]) -> Subject | None:
    """The model that this one is a copy of. One that works under no recipe is taken for a broken copy."""
    if copied := next((other for other, subject in fed_as.items() if trials.copies(subject, other)), None):
        return copied
    if fed_as and trials.near_chance(trials.race(trials.candidates(own))):
        return min(fed_as, key=lambda other: trials.losses(RecipeCandidate(fed_as[other], 0), FIRST).mean())
    return None


def _refined(
    trials: Trials, chosen: RecipeCandidate, subjects: list[Subject], stated: dict[str, Any], pictures: list
) -> RecipeCandidate:
    """Whatever else nobody has stated. `subjects` gains those that were tried."""
    winner = chosen.subject
    facts = replace(winner.model.facts, channels=1 if winner.recipe.geometry.grey else 3)

    @cache
    def at_side(side: int) -> list[Subject]:
        own = stated | {"size": (side, side), "layout": winner.recipe.layout}
        try:
            return runnable(replace(winner, batch_size=0), recipes(facts, own, pictures[:FIRST]), trials.sample)
        except ModelFailure:
            return []

    if not (facts.size or "size" in stated):
        chosen = better_size(trials, chosen, at_side, subjects)
    return chosen if {"mean", "color"} & stated.keys() else better_order(trials, chosen, subjects)


def _class_maps(
    splits: list[Split], outputs: int, names: list[str] | Path | None, origin: str, others: Sequence[Subject]
) -> tuple[list[ClassMap], list[str] | None]:
    """The candidates, and the model's names for its outputs."""
    split = splits[0]
    classes = list(dict.fromkeys(name for each in splits for name in each.classes))
    present = [split.classes[label] for label in np.unique(split.labels)]
    limits.check_table(len(present), outputs)
    if isinstance(names, Path):
        names, origin = read_class_list(names, outputs, classes), str(names)
    names = names and distinct(names)
    alike = next((other for other in others if other.outputs == outputs), None)
    if not alike or informative(names):
        return class_maps(classes, present, split.ordered, outputs, names, origin), names
    maps = [ClassMap(method=f"as for {alike.entry.source}", outputs=alike.class_map.outputs)]
    with suppress(AuditError):  # the other model's map then stands alone
        maps += [
            m for m in class_maps(classes, present, split.ordered, outputs, None, "") if m.outputs != maps[0].outputs
        ]
    return maps, alike.output_names


def _account(
    trials: Trials, chosen: RecipeCandidate, subjects: list[Subject], origins: dict[str, str], otherwise: str
) -> Preprocessing:
    """The choice, where each part of it came from, and the runners-up."""
    subject = chosen.subject
    pinned = subject.recipe.settings() if subject.takes_images else {}
    pinned["outputs"] = "probabilities" if subject.probabilities else "logits"
    tried = [
        RecipeCandidate(s, i) for s in subjects for i in range(len(trials.maps)) if s is subject or i == chosen.mapping
    ]
    tried = [candidate for candidate in tried if trials.seen(candidate.subject)]
    tried.sort(
        key=lambda candidate: (candidate != chosen, -trials.seen(candidate.subject), trials.trial(candidate).error)
    )
    return Preprocessing(
        settings=pinned,
        origins={name: origins.get(name, otherwise) for name in pinned},
        description=subject.recipe.describe() if subject.takes_images else "none: the logits were saved elsewhere",
        flags=as_flags(pinned),
        trials=[trials.trial(candidate) for candidate in tried] if len(tried) > 1 else [],
    )


def resolve(
    model: Model,
    entry: ModelEntry,
    splits: list[Split],
    settings: Settings,
    others: Sequence[Subject] = (),
    ours: bool = False,
) -> Subject:
    """`splits[0]` gives the evidence, and the rest add their class names. A copy of one of the `others` is fed as
    that one is. A model that is `ours` is not doubted."""
    split = splits[0]
    stated, origins = stated_settings(model, entry, split, settings)
    blank = Subject(model, _THUMBNAILS, entry)
    subjects = [blank]
    candidates = [blank.recipe]
    pictures = []
    inherited: dict[Subject, Recipe] = {}
    if blank.takes_images:
        pictures = sample_pictures(split, settings.seed)
        candidates = recipes(model.facts, stated, pictures)
        inherited = {other: recipe for other in others if (recipe := _inherited(other, model, stated, candidates))}
        subjects = runnable(blank, list(dict.fromkeys([*candidates, *inherited.values()])), split)
    outputs, probabilities = read_outputs(subjects[0], split, stated.get("outputs"))
    subjects = [
        replace(s, outputs=outputs, probabilities=probabilities, batch_size=settings.batch_size or 0) for s in subjects
    ]
    maps, names = _class_maps(splits, outputs, stated.get("classes"), origins.get("classes", ""), others)

    trials = Trials(split, maps, settings.seed)
    fed_as = {other: s for other, recipe in inherited.items() for s in subjects if s.recipe == recipe}
    own = [subject for subject in subjects if subject.recipe in candidates] or subjects
    parent = _parent(trials, fed_as, own)
    subjects = [fed_as[parent]] if parent else own
    known = "mean" in stated or not blank.takes_images or bool(model.facts.input_range) or bool(parent)
    chosen = RecipeCandidate(subjects[0], 0) if ours else trials.race(trials.candidates(subjects))
    if not (ours or parent) and blank.takes_images:
        chosen = _refined(trials, chosen, subjects, stated, pictures)
    if not ours:
        chosen = confirm(trials, chosen, subjects, known, split.ordered or bool(others))
        chosen.subject.near_chance = trials.near_chance(chosen)
    subject = chosen.subject
    subject.class_map = maps[chosen.mapping]
    subject.findings = list(model.facts.findings)
    subject.output_names = output_names(subject.class_map, outputs, names)
    subject.preprocessing = _account(
        trials, chosen, subjects, origins, f"as for {parent.entry.source}" if parent else DETECTED
    )
    if not subject.takes_images:
        return subject
    geometry = subject.recipe.geometry
    subject.example = subject.normalise(Pixels(trials.sample, geometry).batch(np.arange(4) % len(trials.sample)))
    if "mean" in stated and not ours:
        free = {
            name: value for name, value in subject.recipe.settings().items() if name not in ("mean", "std", "color")
        }
        facts = replace(model.facts, channels=1 if geometry.grey else 3)
        usual = recipes(facts, free | {"size": geometry.size}, pictures[:FIRST])
        order = None if "color" in stated else better_in_other_order(trials, chosen)
        subject.findings += filter(None, [order or better_usual_recipe(trials, chosen, usual)])
    if not known or (origins.get("mean") == DETECTED and not ours):
        subject.findings.append(_detected(subject))
    subject.tried = trials.tried(subject)
    return subject


def _detected(subject: Subject) -> Finding:
    assert subject.preprocessing
    return Finding(
        level="note",
        title="Preprocessing was worked out, not stated",
        detail=f"Of the usual recipes, {subject.recipe.describe()} gave the lowest cross-entropy on a sample of "
        "labelled images. The best recipe may not be the deployed one.",
        action=f"Check it against your serving code, and pin it with: {subject.preprocessing.flags}",
    )
