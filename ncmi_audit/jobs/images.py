"""A job's images: the audited splits, and the training images, which are kept apart from them."""

from pathlib import Path

import numpy as np

from ncmi_audit.contracts import Split
from ncmi_audit.data import splits as finder
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import Pixels, UnreadableImage, unreadable
from ncmi_audit.data.sampling import hold_out, limited, proportional_subset
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.progress import say
from ncmi_audit.record import DataRecord, Finding
from ncmi_audit.scoring.describe import check_slices
from ncmi_audit.settings import Settings


class Images:
    def __init__(self, splits: dict[str, Split], settings: Settings) -> None:
        self.settings, self.sign_off = settings, finder.choose_sign_off(splits, settings.split)
        self.splits = {self.sign_off: splits[self.sign_off]} | splits
        self.train: Split | None = None
        self.findings = [finding for split in splits.values() for finding in split.findings]
        self.keep = False  # whether decoded images will be wanted again
        self._pixels: dict[tuple[str, Geometry], Pixels] = {}
        self._skipped: dict[str, list[str]] = {}
        self._also_in_train: int | None = None
        finder.require_columns(self.audited, settings.slice_by)
        for column in settings.slice_by:
            check_slices(column, list(self.audited.columns[column]))

    @property
    def audited(self) -> Split:
        return self.splits[self.sign_off]

    def note(self, title: str, detail: str) -> None:
        say(detail)
        self.findings.append(Finding(level="note", title=title, detail=detail))

    def find_training(self) -> None:
        """--train, else a holdout, else the train split in or beside --data. It is then not among those audited."""
        settings, name = self.settings, finder.train_name(self.splits)
        own = self.splits.pop(name) if name and name != self.sign_off else None
        if settings.train and settings.holdout:
            raise AuditError("--train and --holdout both say where the training images are.", "Give one of them.")
        if settings.group_by and not settings.holdout:
            raise AuditError("--group-by says how --holdout divides the data.", "Give --holdout too, or leave it out.")
        if settings.train:
            self.train = finder.load_training(settings.train, settings)
        elif settings.holdout:
            finder.require_columns(self.audited, list(filter(None, [settings.group_by])))
            self.train, self.splits[self.sign_off] = hold_out(
                self.audited, settings.holdout, settings.group_by, settings.seed
            )
            self.note(
                "Only a held-out part was audited",
                f"{len(self.audited):,} images were held out for the audit, and the other {len(self.train):,} "
                "trained on. "
                "If the original model was trained on them, its figures flatter it.",
            )
        elif own is not None:
            self.train = own
        elif settings.data and (beside := finder.training_beside(settings.data)):
            self.train = finder.load_training(beside, settings)
            say(f"Training images: {self.train.source}, found beside the audited split.")

    def set_aside(self, most: int) -> Split:
        """Images for a search, taken out of the sign-off split."""
        whole = self.audited
        chosen = proportional_subset(whole.labels, min(most, len(whole) // 5), self.settings.seed)
        if len(chosen) < 4:
            raise AuditError(f"{len(whole)} images are too few to calibrate on and to sign off.", "Give --train too.")
        self.splits[self.sign_off] = whole.take(np.setdiff1d(np.arange(len(whole)), chosen))
        self.note(
            "Some images were set aside for calibration",
            f"With no training images, {len(chosen):,} of {len(whole):,} guided the search and were left out "
            "of the sign-off.",
        )
        return whole.take(chosen)

    def readable(self, name: str, split: Split) -> Split:
        if not (self.settings.skip_unreadable and (bad := unreadable(split))):
            return split
        names = self._skipped[name] = [split.ids[index] for index in bad]
        if len(bad) == len(split):
            raise AuditError(f"No image in {split.source} can be decoded.", "Check the files.")
        title = f"{len(bad):,} unreadable image(s) were left out of {name}"
        self.findings.append(Finding(level="warning", title=title, detail=f"{listing(names)}."))
        return split.take(np.setdiff1d(np.arange(len(split)), bad))

    def fix(self) -> None:
        """Settle which images are audited, the same for every model."""
        for name, split in self.splits.items():
            self.splits[name] = self.readable(name, limited(split, self.settings.limit, self.settings.seed))

    def all_unreadable(self, first: UnreadableImage) -> UnreadableImage:
        """One broken file was met: name them all, so that the user mends them in one go."""
        splits = [
            *self.splits.values(),
            *([self.train] if self.train and first.split_source == self.train.source else []),
        ]
        names = [str(Path(s.source, s.ids[i])) if len(splits) > 1 else s.ids[i] for s in splits for i in unreadable(s)]
        return UnreadableImage(names) if names else first

    def pixels(self, name: str, geometry: Geometry) -> Pixels:
        return self._pixels.setdefault((name, geometry), Pixels(self.splits[name], geometry, self.keep))

    def unseen(self, source: Split, geometry: Geometry, most: int | None = None) -> Pixels:
        """Up to `most` of `source`, without any image that is also audited."""
        pixels = Pixels(
            self.readable("the training images", limited(source, most, self.settings.seed, per_class=3)),
            geometry,
            keep=True,
        )
        digests, audited = pixels.digests(), {name: self.pixels(name, geometry).digests() for name in self.splits}
        repeated = np.isin(digests, np.concatenate(list(audited.values())))
        if repeated.all():
            raise AuditError(
                f"Every image of {source.source} is also audited, and nothing may be trained on what signs it off.",
                "Give other images with --train, or divide --data with --holdout FRACTION.",
            )
        self._count_overlap(np.isin(audited[self.sign_off], digests), " Their copies were not used in this job.")
        return pixels.take(np.flatnonzero(~repeated))

    def check_overlap(self, geometry: Geometry) -> None:
        """Where a train split is audited beside the sign-off split."""
        if (name := finder.train_name(self.splits)) and name != self.sign_off:
            audited, trained = (self.pixels(each, geometry).digests() for each in (self.sign_off, name))
            self._count_overlap(np.isin(audited, trained))

    def _count_overlap(self, repeated: np.ndarray, handling: str = "") -> None:
        self._also_in_train = max(self._also_in_train or 0, int(repeated.sum()))
        if not repeated.any() or repeated.sum() < self._also_in_train:
            return
        tail = "audited image(s) are also among the training images"
        self.findings = [finding for finding in self.findings if not finding.title.endswith(tail)]
        self.findings.append(
            Finding(
                level="warning" if repeated.mean() > 0.005 else "note",
                title=f"{repeated.sum():,} {tail}",
                detail=f"{listing((self.audited.ids[i] for i in np.flatnonzero(repeated).tolist()), 4)}.{handling} "
                "A model that has trained on them looks better than it is.",
                action="Remove them from one of the two splits.",
            )
        )

    def records(self) -> dict[str, DataRecord]:
        return {
            name: DataRecord(
                source=split.source,
                samples=len(split),
                classes=len(np.unique(split.labels)),
                skipped=self._skipped.get(name, []),
                also_in_train=self._also_in_train if name == self.sign_off else None,
            )
            for name, split in self.splits.items()
        }
