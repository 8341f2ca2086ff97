"""Resolving several models, so that no model's score depends on the order in which they were listed."""

from dataclasses import replace

from ncmi_audit.contracts import Model, Split
from ncmi_audit.errors import AuditError
from ncmi_audit.settings import ModelEntry, Settings
from ncmi_audit.subject.class_maps import informative
from ncmi_audit.subject.resolve import resolve, stated_settings
from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.trials import RecipeCandidate, Trials


def resolve_all(
    models: list[Model], entries: list[ModelEntry], splits: list[Split], settings: Settings
) -> list[Subject]:
    """Those that state most go first, and then the largest, so that an original comes before its compressed copies."""

    def precedence(place: int) -> tuple[bool, bool, int, str]:
        facts = models[place].facts
        stated, _ = stated_settings(models[place], entries[place], splits[0], settings)
        size = sum(path.stat().st_size for path in facts.files) or facts.size_bytes or 0
        named = bool(entries[place].classes) or informative(stated.get("classes"))
        return "mean" not in stated, not named, -size, entries[place].source

    resolved: dict[int, Subject] = {}
    refused: dict[int, tuple[AuditError, int]] = {}
    for place in sorted(range(len(models)), key=precedence):
        try:
            resolved[place] = resolve(models[place], entries[place], splits, settings, list(resolved.values()))
        except AuditError as error:
            refused[place] = error, len(resolved)
    # A model that cannot be resolved alone, such as a broken copy, may yet be fed as a later one is.
    for place, (refusal, known) in sorted(refused.items()):
        if known == len(resolved):
            raise refusal
        resolved[place] = resolve(models[place], entries[place], splits, settings, list(resolved.values()))
    return [resolved[place] for place in range(len(models))]


def needs_other_inputs(subject: Subject, other: Subject, split: Split, seed: int) -> bool:
    """Whether `subject`, whose normalisation was worked out, does clearly worse with that of `other`."""
    if not (subject.preprocessing and subject.preprocessing.worked_out and other.takes_images):
        return False
    own = subject.recipe
    theirs = other.recipe
    if own.geometry.grey != theirs.geometry.grey or subject.model.facts.input_range or other.model.facts.input_range:
        return False  # the graph itself declares the difference
    alike = replace(own, mean=theirs.mean, std=theirs.std, bgr=theirs.bgr)
    if alike == own:
        return False
    trials = Trials(split, [subject.class_map], seed)
    rival = RecipeCandidate(replace(subject, recipe=alike), 0)
    return any(trials.behind(rival, RecipeCandidate(subject, 0), size) for size in trials.sizes(512))
