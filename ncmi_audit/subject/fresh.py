"""A subject for a network that is yet to be trained. There is nothing to detect: the training images decide."""

from dataclasses import replace

import numpy as np

from ncmi_audit.contracts import Model, Split
from ncmi_audit.data.pixels import Pixels
from ncmi_audit.record import ClassMap
from ncmi_audit.settings import ModelEntry, Settings
from ncmi_audit.subject.recipe import own_normalisation, recipes
from ncmi_audit.subject.resolve import sample_pictures, stated_settings
from ncmi_audit.subject.subject import Subject


def fresh_subject(model: Model, entry: ModelEntry, train: Split, classes: list[str], settings: Settings) -> Subject:
    stated, _ = stated_settings(model, entry, train, settings)
    pictures = sample_pictures(train, settings.seed)
    recipe = recipes(model.facts, stated, pictures)[0]
    if "mean" not in stated:
        _, mean, std, _ = own_normalisation(recipe.geometry, pictures)
        step = -1 if recipe.bgr else 1
        recipe = replace(recipe, mean=mean[::step], std=std[::step], name="")
    class_map = ClassMap(method="as trained", outputs={name: index for index, name in enumerate(classes)})
    subject = Subject(model, recipe, entry, outputs=len(classes), output_names=classes, class_map=class_map)
    images = Pixels(train, recipe.geometry).batch(np.arange(4) % len(train))
    subject.scores(images)  # a network that cannot take these images says so now
    subject.example = subject.normalise(images)
    return subject
