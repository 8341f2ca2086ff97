"""A job's images: the audited splits, what was left out of them, and the training split beside them."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from ncmi_audit.contracts import RawImage, Split
from ncmi_audit.data import splits as finder
from ncmi_audit.data.copies import find_copies, fingerprints
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixel_range import PixelRange
from ncmi_audit.data.pixels import Pixels, UnreadableImage, decoded_bytes, unreadable
from ncmi_audit.data.sampling import limited
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.progress import say
from ncmi_audit.record import DataRecord, Finding
from ncmi_audit.scoring.describe import check_slices
from ncmi_audit.settings import Settings

_ROOM = 2**27  # bytes. An audited image is decoded only a few times, and a training image in every epoch.
_UNREAD = -1


def _present(split: Split) -> list[str]:
    return [split.classes[label] for label in np.unique(split.labels)]


def _noting_checksums(split: Split, checksums: np.ndarray) -> Split:
    def read(index: int) -> RawImage:
        raw = split.read(index)
        if checksums[index] == _UNREAD:
            checksums[index] = zlib.crc32(raw if isinstance(raw, bytes) else raw.tobytes())
        return raw

    return replace(split, read=read, places=np.arange(len(split)))


class Images:
    def __init__(self, splits: dict[str, Split], settings: Settings, build: finder.Build) -> None:
        self.settings = settings
        self.range = PixelRange(settings.bit_depth, self.note)
        self.sign_off = finder.choose_sign_off(splits, settings.split)
        self._checksums = np.full(len(splits[self.sign_off]), _UNREAD, np.int64)
        splits = splits | {self.sign_off: _noting_checksums(splits[self.sign_off], self._checksums)}
        splits = {name: self.range.applied_to(split) for name, split in splits.items()}
        audited = splits[self.sign_off]
        self.splits = {self.sign_off: audited} | {name: finder.in_step_with(audited, s) for name, s in splits.items()}
        self.train: Split | None = None
        self._build = build
        self.findings = [finding for split in splits.values() for finding in split.findings]
        self.keep = False  # whether decoded images will be wanted again
        self._classes_given = {name: _present(split) for name, split in self.splits.items()}
        self._pixels: dict[tuple[str, Geometry], Pixels] = {}
        self._skipped: dict[str, list[str]] = {}
        self._left_out: dict[str, int] = {}
        self._also_in_train: int | None = None
        finder.require_columns(self.audited, settings.slice_by)
        for column in settings.slice_by:
            check_slices(column, list(self.audited.columns[column]))

    @property
    def audited(self) -> Split:
        return self.splits[self.sign_off]

    def checksum(self, index: int) -> str:
        """Of an audited image, if it has been read."""
        assert self.audited.places is not None
        value = int(self._checksums[self.audited.places[index]])
        return "" if value == _UNREAD else f"x{value:08x}"

    def note(self, title: str, detail: str) -> None:
        say(detail)
        self.findings.append(Finding(level="note", title=title, detail=detail))

    def load_beside(self, path: Path, names: tuple[str, ...]) -> Split:
        """Another split of the same data, by one of these names if `path` holds several."""
        split = finder.load_named(path, names, self.settings, self._build)
        return finder.in_step_with(self.audited, self.range.applied_to(split))

    def load_unlabelled(self, path: Path) -> Split:
        return self.range.applied_to(finder.load_unlabelled(path, self.settings, self._build))

    def audit_only(self, part: Split) -> None:
        self.splits[self.sign_off] = part
        self._pixels = {key: pixels for key, pixels in self._pixels.items() if key[0] != self.sign_off}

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
        """Settle which images are audited, the same for every model, and say which are not."""
        for name, whole in self.splits.items():
            sample = limited(whole, self.settings.limit, self.settings.seed)
            self.splits[name] = self.readable(name, sample)
            self._left_out[name] = len(whole) - len(self.splits[name])
            if len(sample) < len(whole):
                detail = f"--limit took {len(sample):,} of the {len(whole):,} images of {name}."
                self.note(f"Only a sample of {name} was scored", detail)
        record = self.records()[self.sign_off]
        for classes, title in (
            (record.classes_left_out, f"of {len(self._classes_given[self.sign_off]):,} classes were left out of"),
            (record.classes_without_images, "class(es) have no image in"),
        ):
            if classes:
                detail = f"{listing(classes)}. No figure here says anything about them."
                self.findings.append(
                    Finding(level="warning", title=f"{len(classes):,} {title} {self.sign_off}", detail=detail)
                )

    def all_unreadable(self, first: UnreadableImage) -> UnreadableImage:
        """One broken file was met: name them all, so that the user mends them in one go."""
        splits = [
            *self.splits.values(),
            *([self.train] if self.train and first.split_source == self.train.source else []),
        ]
        names = [str(Path(s.source, s.ids[i])) if len(splits) > 1 else s.ids[i] for s in splits for i in unreadable(s)]
        return UnreadableImage(names) if names else first

    def pixels(self, name: str, geometry: Geometry) -> Pixels:
        split = self.splits[name]
        keep = self.keep and decoded_bytes(split, geometry) <= 2 * _ROOM  # a smaller share would save little
        return self._pixels.setdefault((name, geometry), Pixels(split, geometry, keep, _ROOM))

    def check_overlap(self, geometry: Geometry) -> None:
        """Where a train split is audited beside the sign-off split."""
        if (name := finder.train_name(self.splits)) and name != self.sign_off:
            audited, training = (fingerprints(self.pixels(each, geometry)) for each in (self.sign_off, name))
            scope = " Only the sample of the training images was searched." if self._left_out[name] else ""
            self.count_overlap(find_copies(audited, training)[0], scope)

    def count_overlap(self, repeated: np.ndarray, handling: str) -> None:
        counted = self._also_in_train is not None
        self._also_in_train = int(repeated.sum())
        if repeated.any() and not counted:
            names = (self.audited.ids[index] for index in np.flatnonzero(repeated).tolist())
            finding = Finding(
                level="warning" if repeated.mean() > 0.005 else "note",
                title=f"{repeated.sum():,} audited image(s) are also among the training images",
                detail=f"Exactly, or saved again: {listing(names, 4)}.{handling} A model that has trained on them "
                "looks better than it is.",
                action="Remove them from one of the two splits.",
            )
            self.findings.append(finding)

    def records(self) -> dict[str, DataRecord]:
        return {
            name: DataRecord(
                source=split.source,
                samples=len(split),
                classes=len(_present(split)),
                skipped=self._skipped.get(name, []),
                left_out=self._left_out.get(name, 0),
                classes_left_out=sorted({*self._classes_given[name]} - {*_present(split)}),
                classes_without_images=sorted({*split.classes} - {*self._classes_given[name]}),
                also_in_train=self._also_in_train if name == self.sign_off else None,
            )
            for name, split in self.splits.items()
        }
