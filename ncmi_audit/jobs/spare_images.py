"""The images that a job may learn from or choose on. None of them, and no copy of one, is in the sign-off split."""

import hashlib
import math
from collections.abc import Collection
from functools import cached_property

import numpy as np

from ncmi_audit.contracts import Split
from ncmi_audit.data import splits as finder
from ncmi_audit.data.copies import find_copies, fingerprints
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import LenientPixels, Pixels
from ncmi_audit.data.sampling import covering_subset, hold_out, spare_subset
from ncmi_audit.distributed import Ranks
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.images import Images
from ncmi_audit.progress import say

_SELECTION = 1000  # images, at most
_FEWEST_FOR_A_SEARCH = 50
_HELD_VALUES = 2**28  # a stage gets these images as one tensor, which it may turn to floats


def _held(wanted: int, geometry: Geometry) -> int:
    return min(wanted, max(4, _HELD_VALUES // (3 * math.prod(geometry.size))))


class SpareImages:
    def __init__(self, images: Images, ranks: Ranks) -> None:
        self._images = images
        self._ranks = ranks
        self._settings = images.settings
        self._calibration: Split | None = None
        self._selection: Split | None = None
        self._clean: dict[Split, Pixels] = {}
        self._held_back: set[str] = set()  # the training images that serve for selection
        self.selection_reserved = False  # a stage will need it after training is over
        self.weights_saw_training = True
        self.training_digest = ""  # of the training pixels

    def find_training(self) -> None:
        """--train, else a holdout, else the train split in or beside --data. It is then not among those audited."""
        images = self._images
        settings = self._settings
        name = finder.train_name(images.splits)
        own = images.splits.pop(name) if name and name != images.sign_off else None
        if settings.train and settings.holdout:
            raise AuditError("--train and --holdout both say where the training images are.", "Give one of them.")
        if settings.group_by and not settings.holdout:
            raise AuditError("--group-by says how --holdout divides the data.", "Give --holdout too, or leave it out.")
        if settings.train:
            images.train = images.load_beside(settings.train, finder.TRAIN_NAMES)
        elif settings.holdout:
            finder.require_columns(images.audited, list(filter(None, [settings.group_by])))
            images.train, held = hold_out(images.audited, settings.holdout, settings.group_by, settings.seed)
            images.audit_only(held)
            images.note(
                "Only a held-out part was audited",
                f"{len(held):,} images were held out for the audit, and the other {len(images.train):,} trained on. "
                "If the original model was trained on them, its figures flatter it.",
            )
        elif own is not None:
            images.train = own
        elif settings.data and (beside := finder.split_beside(settings.data, finder.TRAIN_NAMES)):
            images.train = images.load_beside(beside, finder.TRAIN_NAMES)
            say(f"Training images: {images.train.source}, found beside the audited split.")

    def training_source(self) -> Split:
        if self._images.train is None:
            raise AuditError(
                "There are no training images: no --train was given, and no train split lies beside "
                f"{self._images.audited.source}.",
                "Pass --train PATH, or --holdout FRACTION to audit that share of --data and train on the rest "
                "(with --group-by COLUMN to keep, say, each patient on one side).",
            )
        return self._images.train

    def _divide(self, whole: Split, most: int, purpose: str, remedy: str) -> tuple[Split, Split]:
        """At most a fifth, and the rest."""
        chosen = spare_subset(whole.labels, min(most, len(whole) // 5), self._settings.seed)
        if len(chosen) < 4:
            raise AuditError(f"{len(whole)} images are too few to spare some for {purpose}.", remedy)
        return whole.take(chosen), whole.take(np.setdiff1d(np.arange(len(whole)), chosen))

    def _set_aside(self, most: int, purpose: str, remedy: str) -> Split:
        whole = self._images.audited
        part, rest = self._divide(whole, most, purpose, remedy)
        self._images.audit_only(rest)
        detail = f"{len(part):,} of {len(whole):,} images served for {purpose}, and were left out of the sign-off."
        self._images.note(f"Some images were set aside for {purpose}", detail)
        return part

    def calibration_source(self) -> Split:
        if self._images.train is not None:
            return self._images.train
        if self._calibration is None:
            self._calibration = self._set_aside(self._settings.calibration_samples, "calibration", "Give --train too.")
        return self._calibration

    @cached_property
    def _validation_split(self) -> Split | None:
        """Where the sign-off is on a test split."""
        images = self._images
        if images.sign_off.lower() not in finder.TEST_NAMES:
            return None
        if name := next((name for name in images.splits if name.lower() in finder.VALIDATION_NAMES), None):
            return images.splits[name]
        beside = self._settings.data and finder.split_beside(self._settings.data, finder.VALIDATION_NAMES)
        return images.load_beside(beside, finder.VALIDATION_NAMES) if beside else None

    def selection_source(self) -> Split:
        """A validation split; else training images that the weights have never seen; else a part of --data."""
        images = self._images
        if self._selection is None:
            self._selection = self._validation_split
        if self._selection is None and images.train is not None and not self.weights_saw_training:
            self._selection, _ = self._divide(images.train, _SELECTION, "selection", "Add training images.")
            self._held_back = set(self._selection.ids)
        if self._selection is None:
            self._selection = self._set_aside(_SELECTION, "selection", "Sign off on a test split, with val beside it.")
        return self._selection

    def can_select(self) -> bool:
        """A search is worth its images only if they can tell settings apart. The sign-off's are the dearest."""
        images = self._images
        if (known := self._selection or self._validation_split) is not None:
            return len(known) >= _FEWEST_FOR_A_SEARCH
        if images.train is not None and not self.weights_saw_training:
            return len(images.train) // 5 >= _FEWEST_FOR_A_SEARCH
        return len(images.audited) // 5 >= 2 * _FEWEST_FOR_A_SEARCH

    def training(self, geometry: Geometry, most: int | None, trial: bool) -> Pixels:
        """Once the settings are chosen, training images that served for selection are trained on again."""
        hold_back = trial or self.selection_reserved
        if trial:
            self.selection_source()
        held_back = self._held_back if hold_back else set()
        return self._unseen(self.training_source(), "the training images", geometry, most, held_back)

    def mark_trained(self) -> None:
        self.weights_saw_training = True
        if self._held_back and not self.selection_reserved:
            self._selection = None
            self._held_back = set()

    def calibration(self, geometry: Geometry) -> Pixels:
        return self._unseen(
            self.calibration_source(),
            "the training images",
            geometry,
            _held(self._settings.calibration_samples, geometry),
        )

    def selection(self, geometry: Geometry) -> Pixels:
        return self._unseen(self.selection_source(), "the selection images", geometry, _held(_SELECTION, geometry))

    def _unseen(
        self, source: Split, name: str, geometry: Geometry, most: int | None, but: Collection[str] = ()
    ) -> Pixels:
        """Up to `most` of `source`, from every class that there is room for, and none a copy of an audited image."""
        if source not in self._clean:
            keep = most is None or len(source) <= 2 * most
            self._clean[source] = self._without_copies(LenientPixels(source, geometry, keep))
        pixels = self._clean[source]
        if but:
            pixels = pixels.take(np.flatnonzero([image not in but for image in pixels.split.ids]))
        if most is not None and most < len(pixels.split):
            pixels = pixels.take(covering_subset(pixels.split.labels, most, self._settings.seed))
        split = self._images.readable(name, pixels.split)
        return pixels if split is pixels.split else Pixels(split, geometry, keep=True)

    def _without_copies(self, pixels: Pixels) -> Pixels:
        images = self._images
        is_training = pixels.split is images.train
        own = fingerprints(pixels, self._ranks if is_training else None)
        repeated = np.zeros(len(pixels.split), bool)
        for name in images.splits if is_training else [images.sign_off]:
            audited, copies = find_copies(fingerprints(images.pixels(name, pixels.geometry)), own)
            repeated |= copies
            if is_training and name == images.sign_off:
                images.count_overlap(audited, " Their copies were not used in this job.")
        if is_training:
            self.training_digest = hashlib.sha256(own.digests.tobytes()).hexdigest()
        if repeated.all():
            raise AuditError(
                f"Every image of {pixels.split.source} is also audited, and no model may learn from its sign-off.",
                "Give other images with --train, or divide --data with --holdout FRACTION.",
            )
        return pixels.take(np.flatnonzero(~repeated))
