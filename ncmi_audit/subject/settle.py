"""Settle preprocessing and class mapping once, before scoring: by what is stated, else by evidence, else not at all."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ncmi_audit import limits
from ncmi_audit.contracts import Model, SavedOutputs, Split
from ncmi_audit.data.class_lists import read_class_list
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import Pixels, picture
from ncmi_audit.data.user_code import user_preprocessing
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.record import DETECTED, ClassMap, Finding, Preprocessing
from ncmi_audit.settings import ModelEntry, Preparation, Settings
from ncmi_audit.subject.class_maps import REMEDY, class_maps, informative, output_names
from ncmi_audit.subject.recipe import Recipe, as_flags, recipes
from ncmi_audit.subject.subject import ModelFailure, Subject
from ncmi_audit.subject.trials import FIRST, Entrant, Trials, balanced_accuracy, fit_permutation

BASELINE = "the first model"
_FAR_WORSE = 0.10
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
    layers += [(origin, preparation.given()) for origin, preparation in model.facts.stated.items()]
    stated: dict[str, Any] = {}
    origins = {}
    for origin, values in reversed(layers):
        stated |= values
        origins |= dict.fromkeys(values, origin)
    return stated, origins


def sample_pictures(split: Split, seed: int) -> list:
    """As many as the data's mean and std need, within a bound on memory."""
    pictures, pixels = [], 0
    for index in np.random.default_rng(seed).permutation(len(split))[:512]:
        pictures.append(opened := picture(split, int(index)))
        pixels += int(np.prod(opened.size))
        if pixels > 2e7 or (len(pictures) >= FIRST and pixels > 1e6):
            break
    return pictures


def _runnable(blank: Subject, candidates: list[Recipe], split: Split) -> list[Subject]:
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


def _read_outputs(subject: Subject, split: Split, stated: str | None) -> tuple[int, bool]:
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
    outputs, source = max(2, scores.shape[1]), subject.entry.source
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


def _refuse_permutation(trials: Trials, chosen: Entrant, rivals: list[Entrant], lost: bool) -> None:
    """A good model under the wrong class order looks like a bad one, and NCMI cannot tell."""
    if not lost and balanced_accuracy(*trials.outcomes(chosen, FIRST)) > 0.7:
        return
    classes = len(np.unique(trials.sample.labels))
    size = min(len(trials.sample), max(256, 4 * classes))
    # Under wrong labels the lowest cross-entropy goes to the flattest recipe, so each gets its chance.
    fits = [(*fit_permutation(*trials.outcomes(entrant, size)), entrant) for entrant in [chosen, *rivals]]
    mapping, fitted, entrant = max(fits, key=lambda fit: fit[1])
    actual = max(balanced_accuracy(*trials.outcomes(e, size)) for e in (chosen, entrant))
    if classes < 2 or fitted - actual < max(0.2, 1.5 / size**0.5):
        return
    names = {index: name for name, index in trials.maps[chosen.mapping].outputs.items()}
    moves = [f"{names[label]} → output {output}" for label, output in mapping.items() if label != output]
    raise AuditError(
        f"The classes seem to be in another order in {chosen.subject.entry.source}. With "
        f"{trials.maps[chosen.mapping].method}, {actual:.0%} of images are right, but the predictions follow a "
        f"permutation of the labels, under which {fitted:.0%} are: {listing(moves, 30)}.",
        REMEDY,
    )


def _refuse_unclear_map(trials: Trials, chosen: Entrant) -> None:
    size = trials.seen(chosen.subject)
    for rival in (Entrant(chosen.subject, index) for index in range(len(trials.maps))):
        if rival != chosen and not (trials.behind(rival, chosen, size) or trials.gains(chosen, rival, 0.0)):
            raise AuditError(
                f"Two class orders fit {chosen.subject.entry.source} about equally: "
                f"{trials.maps[chosen.mapping].method}, and {trials.maps[rival.mapping].method}.",
                REMEDY,
            )


def _better_usual_recipe(trials: Trials, chosen: Entrant, usual: list[Recipe]) -> Finding | None:
    if trials.correct(chosen, FIRST).mean() > 1 - _FAR_WORSE:
        return None
    rivals = [Entrant(replace(chosen.subject, recipe=recipe), chosen.mapping) for recipe in usual]
    best = max(rivals, key=lambda rival: trials.correct(rival, FIRST).mean())
    if not (lead := trials.gains(best, chosen, _FAR_WORSE)):
        return None
    return Finding(
        level="problem",
        title="The stated preprocessing does far worse than a usual one",
        detail=f"All figures here use the stated one. With {best.subject.recipe.describe()}, top-1 on a sample is "
        f"about {100 * lead:.0f} points higher.",
        action=f"Check what the model was trained with. The better recipe is: {as_flags(best.subject.recipe.settings())}",
    )


def _choose(trials: Trials, subjects: list[Subject], inherited: Subject | None, stated: bool, ordered: bool) -> Entrant:
    entrants = [Entrant(subject, index) for subject in subjects for index in range(len(trials.maps))]
    chosen = trials.race(entrants)
    if inherited:
        # A copy of the first model must be judged on the same inputs, unless they plainly are not its own.
        heir = trials.race([entrant for entrant in entrants if entrant.subject is inherited])
        size = trials.seen(inherited)
        better = (
            trials.behind(heir, chosen, size)
            and trials.correct(chosen, size).mean() > trials.correct(heir, size).mean()
        )
        if not better or trials.near_chance(chosen):
            chosen = heir
    lost = trials.near_chance(chosen)
    rivals = [Entrant(s, chosen.mapping) for s in subjects if s is not chosen.subject]
    if not lost:  # only recipes that have predicted no worse can hide a better order
        rivals = [r for r in rivals if trials.correct(r, FIRST).mean() >= trials.correct(chosen, FIRST).mean()]
    _refuse_permutation(trials, chosen, rivals, lost)
    if lost and not (stated or inherited):
        raise AuditError(
            f"{chosen.subject.entry.source} is near chance on this data under each of {len(subjects)} usual ways of "
            f"preprocessing (at best {1 - trials.trial(chosen).error:.0%} right), so its own is not among them, or "
            "the model or the data is the wrong one.",
            "State the preprocessing with --mean and --std (and --size, --color), or with --preprocess "
            "file.py:function. It is then audited however badly it does.",
        )
    if lost:
        return Entrant(chosen.subject, 0)
    if not ordered:
        _refuse_unclear_map(trials, chosen)
    return chosen


def settle(
    model: Model, entry: ModelEntry, splits: list[Split], settings: Settings, baseline: Subject | None = None
) -> Subject:
    """`splits[0]` is the sign-off split, which gives the evidence; the others add their class names."""
    split = splits[0]
    stated, origins = stated_settings(model, entry, split, settings)
    blank = Subject(model, _THUMBNAILS, entry)
    subjects, inherited, pictures = [blank], None, []
    if blank.takes_images:
        pictures = sample_pictures(split, settings.seed)
        candidates = recipes(model.facts, stated, pictures)
        if baseline and baseline.takes_images and "mean" not in stated and not model.facts.input_range:
            shape = baseline.recipe.geometry
            fitting = [recipe for recipe in candidates if recipe.geometry.grey == shape.grey]
            same_size = stated.get("size", model.facts.size) in (None, shape.size) and "preprocess" not in stated
            if fitting:
                geometry = shape if same_size else fitting[0].geometry
                first = replace(baseline.recipe, geometry=geometry, layout=fitting[0].layout)
                candidates, inherited = list(dict.fromkeys([first, *candidates])), first
        subjects = _runnable(blank, candidates, split)
    outputs, probabilities = _read_outputs(subjects[0], split, stated.get("outputs"))
    subjects = [
        replace(s, outputs=outputs, probabilities=probabilities, batch_size=settings.batch_size or 0) for s in subjects
    ]

    classes = list(dict.fromkeys(name for each in splits for name in each.classes))
    present = [split.classes[label] for label in np.unique(split.labels)]
    limits.check_table(len(present), outputs)
    names, origin = stated.get("classes"), origins.get("classes", "")
    if isinstance(names, Path):
        names, origin = read_class_list(names, outputs, classes), str(names)
    if baseline and baseline.outputs == outputs and not informative(names):
        maps, names = (
            [ClassMap(method="as for the first model", outputs=baseline.class_map.outputs)],
            baseline.output_names,
        )
        maps += [m for m in _other_maps(classes, present, split.ordered, outputs) if m.outputs != maps[0].outputs]
    else:
        maps = class_maps(classes, present, split.ordered, outputs, names, origin)

    trials = Trials(split, maps, settings.seed)
    heir = next((subject for subject in subjects if subject.recipe == inherited), None)
    known = "mean" in stated or not blank.takes_images or bool(model.facts.input_range)
    chosen = _choose(trials, subjects, heir, known, split.ordered or baseline is not None)
    subject = chosen.subject
    subject.class_map, subject.findings = maps[chosen.mapping], list(model.facts.findings)
    subject.output_names = output_names(subject.class_map, outputs, names)
    pinned = subject.recipe.settings() if subject.takes_images else {}
    pinned["outputs"] = "probabilities" if probabilities else "logits"
    worked_out = BASELINE if subject is heir else DETECTED
    tried = [
        Entrant(s, index) for s in subjects for index in range(len(maps)) if s is subject or index == chosen.mapping
    ]
    tried.sort(key=lambda entrant: (entrant != chosen, -trials.seen(entrant.subject), trials.trial(entrant).error))
    subject.preprocessing = Preprocessing(
        settings=pinned,
        origins={name: origins.get(name, worked_out) for name in pinned},
        description=subject.recipe.describe() if subject.takes_images else "none: the logits were saved elsewhere",
        flags=as_flags(pinned),
        trials=[trials.trial(entrant) for entrant in tried] if len(tried) > 1 else [],
    )
    if subject.takes_images:
        subject.example = subject.normalise(
            Pixels(trials.sample, subject.recipe.geometry).batch(np.arange(4) % len(trials.sample))
        )
        if "mean" in stated:
            geometry = subject.recipe.geometry
            free = {k: v for k, v in pinned.items() if k not in ("mean", "std", "color")} | {"size": geometry.size}
            usual = recipes(replace(model.facts, channels=1 if geometry.grey else 3), free, pictures[:FIRST])
            subject.findings += filter(None, [_better_usual_recipe(trials, chosen, usual)])
        elif subject is not heir and not known:
            subject.findings.append(_detected(subject, differs=heir is not None))
    return subject


def _other_maps(classes: list[str], present: list[str], ordered: bool, outputs: int) -> list[ClassMap]:
    try:
        return class_maps(classes, present, ordered, outputs, None, "")
    except AuditError:  # the first model's map then stands alone
        return []


def _detected(subject: Subject, differs: bool) -> Finding:
    assert subject.preprocessing
    return Finding(
        level="warning" if differs else "note",
        title="Preprocessing differs from the first model's" if differs else "Preprocessing was worked out, not stated",
        detail=f"Of the usual recipes, {subject.recipe.describe()} gave the lowest cross-entropy on a sample of the "
        "audited images. The best recipe may not be the deployed one.",
        action=f"Check it against your serving code, and pin it with: {subject.preprocessing.flags}",
    )
