"""Images with no labels as training images: the model that the job began with labels them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ncmi_audit.contracts import RawImage, Split
from ncmi_audit.data.pixels import LenientPixels
from ncmi_audit.data.sampling import proportional_subset
from ncmi_audit.jobs.job import Job
from ncmi_audit.progress import track
from ncmi_audit.subject.subject import Subject

_MOST = 100_000


def _labelled_by(model: Subject, split: Split) -> Split:
    """Each with the likeliest of the data's classes."""
    outputs = model.class_map.outputs
    batches = model.stream(LenientPixels(split, model.recipe.geometry), range(len(split)))
    count = -(-len(split) // model.batch_size)
    labels = [logits[:, list(outputs.values())].argmax(1) for logits in track(batches, "Labelling images", count)]
    return replace(split, labels=torch.cat(labels).cpu().numpy(), classes=list(outputs))


def _joined(first: Split, second: Split) -> Split:
    def read(index: int) -> RawImage:
        return first.read(index) if index < len(first) else second.read(index - len(first))

    classes = list(dict.fromkeys([*first.classes, *second.classes]))
    place = {name: label for label, name in enumerate(classes)}
    labels = [np.array([place[name] for name in split.classes])[split.labels] for split in (first, second)]
    ids = [*first.ids, *(f"{second.source}/{name}" for name in second.ids)]
    return Split(f"{first.source} and {second.source}", ids, np.concatenate(labels), classes, read)


def add_unlabelled(job: Job, path: Path, model: Subject) -> None:
    split = job.images.load_unlabelled(path)
    split = _labelled_by(model, split.take(proportional_subset(split.labels, _MOST, job.settings.seed)))
    images = job.images
    images.train = split if images.train is None else _joined(images.train, split)
    detail = f"{len(split):,} images of {path} serve as training images, labelled by {model.name}."
    images.note("Some training images are model-labelled", detail)
