"""A subject for a trained model that is about to get other classes. Its outputs say nothing of them yet."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ncmi_audit.contracts import Model, Split
from ncmi_audit.data.geometry import size_of
from ncmi_audit.data.pixels import Pixels
from ncmi_audit.data.sampling import balanced_subset
from ncmi_audit.measures.statistics import standard_error
from ncmi_audit.record import ClassMap, Finding
from ncmi_audit.settings import ModelEntry, Settings
from ncmi_audit.subject.recipe import recipes
from ncmi_audit.subject.resolve import read_outputs, runnable, sample_pictures, stated_settings
from ncmi_audit.subject.subject import Subject

_SAMPLES = 200


def knows_none_of(subject: Subject, split: Split) -> bool:
    """Numbered classes fit any model with enough outputs. Those that it gets no better than chance are others."""
    return subject.near_chance and 2 * len(np.unique(split.labels)) <= subject.outputs


def _nearest_centroid_hits(subject: Subject, pixels: Pixels) -> np.ndarray:
    """For each image, whether its outputs lie nearest to those of the rest of its class."""
    outputs = torch.cat(list(subject.stream(pixels, range(len(pixels.split))))).cpu().nan_to_num(0, 1e4, -1e4)
    outputs = functional.normalize(outputs - outputs.mean(0))
    members = functional.one_hot(torch.from_numpy(pixels.split.labels).unique(return_inverse=True)[1]).float()
    likeness = (outputs @ outputs.T).fill_diagonal_(0) @ members / (members.sum(0) - members).clamp(min=1)
    return (likeness.argmax(1) == members.argmax(1)).float().numpy()


def _best_separating(subjects: list[Subject], train: Split, seed: int) -> Subject:
    """The most usual recipe, unless another tells the new classes apart clearly better."""
    first = subjects[0]
    rivals = [subject for subject in subjects[1:] if subject.recipe.geometry == first.recipe.geometry]
    if not rivals:
        return first
    pixels = Pixels(train.take(balanced_subset(train.labels, _SAMPLES, seed)), first.recipe.geometry, keep=True)
    usual = _nearest_centroid_hits(first, pixels)
    leads = {rival: _nearest_centroid_hits(rival, pixels) - usual for rival in rivals}
    best = max(leads, key=lambda rival: leads[rival].mean())
    return best if leads[best].mean() > 2 * standard_error(leads[best]) else first


def _without_needless_crop(stated: dict[str, Any], entry: ModelEntry, pictures: list) -> dict[str, Any]:
    """A crop that was meant for large photos only throws away part of an image that must be enlarged anyway."""
    size = stated.get("size")
    sizes = set(map(size_of, pictures))
    if entry.resize or entry.crop or not size:
        return stated
    if all(height <= size[0] and height * size[1] == width * size[0] for height, width in sizes):
        return stated | {"resize": "stretch"}
    return stated


def backbone_subject(model: Model, entry: ModelEntry, train: Split, classes: list[str], settings: Settings) -> Subject:
    stated, _ = stated_settings(model, entry, train, settings)
    pictures = sample_pictures(train, settings.seed)
    stated = _without_needless_crop(
        {"size": model.facts.size} | stated if model.facts.size else stated, entry, pictures
    )
    candidates = recipes(model.facts, stated, pictures)
    subjects = runnable(Subject(model, candidates[0], entry), candidates, train)
    _, probabilities = read_outputs(subjects[0], train, stated.get("outputs"))
    subject = _best_separating([replace(each, probabilities=probabilities) for each in subjects], train, settings.seed)
    subject.outputs = len(classes)
    subject.output_names = classes
    subject.class_map = ClassMap(method="as trained", outputs={name: index for index, name in enumerate(classes)})
    subject.example = subject.normalise(Pixels(train, subject.recipe.geometry).batch(np.arange(4) % len(train)))
    if "mean" not in stated:
        detail = f"The new model takes {subject.recipe.describe()}, and its metadata says so."
        action = "If the model was trained with another, pass --mean and --std: it may then do better."
        subject.findings = [Finding(level="note", title="Preprocessing was not stated", detail=detail, action=action)]
    return subject
