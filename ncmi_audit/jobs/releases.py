"""Earlier reports as baselines. Their per-image answers stand in for models that may no longer exist."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ncmi_audit.analysis.comparison import Answers, class_of_outputs
from ncmi_audit.errors import AuditError, brief, listing
from ncmi_audit.jobs.images import Images
from ncmi_audit.jobs.samples_csv import as_text
from ncmi_audit.jobs.stored import read_audit
from ncmi_audit.jobs.workspace import RECORD, SAMPLES
from ncmi_audit.record import Audit, ModelRecord, Release

_SAME_IMAGES = "Give the images that it was scored on, or audit the earlier model on these."


def is_report(source: str) -> bool:
    return Path(source, RECORD).is_file()


def release_of(model: ModelRecord, split: str, created: str, folder: str = "") -> Release:
    scores = model.splits[split]
    return Release(
        name=model.name,
        folder=folder,
        created=created,
        error=scores.error,
        ncmi=scores.ncmi,
        calibration_error=scores.calibration_error,
        size_bytes=model.size_bytes,
    )


@dataclass
class Earlier:
    """The last model of an earlier report."""

    folder: Path
    audit: Audit
    rows: dict[str, dict[str, str]]  # by image

    @classmethod
    def read(cls, folder: Path) -> "Earlier":
        audit = read_audit(folder)
        wanted = as_text(audit.models[-1].name), as_text(audit.sign_off)
        try:
            with (folder / SAMPLES).open(encoding="utf-8-sig", newline="") as file:
                rows = {row["file"]: row for row in csv.DictReader(file) if (row["model"], row["split"]) == wanted}
        except (OSError, UnicodeDecodeError, csv.Error, KeyError) as error:
            raise _damaged(folder, brief(error)) from None
        if len(rows) != audit.data[audit.sign_off].samples:
            raise _damaged(folder, f"it has {len(rows):,} of {audit.data[audit.sign_off].samples:,} rows")
        return cls(folder, audit, rows)

    @property
    def release(self) -> Release:
        return release_of(self.audit.models[-1], self.audit.sign_off, self.audit.created, str(self.folder))

    def _refuse(self, fault: str, names: list[str]) -> None:
        if names:
            cause = f"{self.folder} is of other images: {len(names):,} {fault}, such as {listing(names, 3)}."
            raise AuditError(cause, _SAME_IMAGES)

    def check_names(self, images: Images) -> np.ndarray:
        """The audited images that it has. It may lack some only if it made a model, and so set them aside."""
        names = list(map(as_text, images.audited.ids))
        self._refuse(f"of its images are not in {images.audited.source}", sorted(self.rows.keys() - names))
        self._refuse("images are new", [name for name in names if name not in self.rows and not self.audit.stages])
        return np.flatnonzero([name in self.rows for name in names])

    def check_contents(self, images: Images) -> None:
        """Once the images have been read. Reports of the first release have no checksums."""
        pairs = (
            (name, self.rows.get(as_text(name), {}).get("checksum"), images.checksum(index))
            for index, name in enumerate(images.audited.ids)
        )
        self._refuse("have changed", [name for name, stored, own in pairs if stored and own and stored != own])

    def answers(self, images: Images) -> Answers:
        split = images.audited
        model = self.audit.models[-1]
        class_of = class_of_outputs(split.classes, model.class_map, model.outputs)
        named = {as_text(each.name): class_of[each.output] for each in model.splits[self.audit.sign_off].classes}
        rows = [self.rows[as_text(name)] for name in split.ids]
        relabelled = (named.get(row["label"]) != label for row, label in zip(rows, split.labels, strict=True))
        self._refuse(
            "have another label", [row["file"] for row, differs in zip(rows, relabelled, strict=True) if differs]
        )
        try:
            figures = np.array(
                [[float(row[name]) for name in ("correct", "confidence", "cross_entropy")] for row in rows]
            )
        except (ValueError, TypeError, KeyError) as error:
            raise _damaged(self.folder, brief(error)) from None
        predicted = np.array([named.get(row["predicted"], -1) for row in rows])
        return Answers(predicted, figures[:, 0] == 1, figures[:, 1], figures[:, 2])

    def as_baseline(self, sign_off: str, taken: list[str]) -> ModelRecord:
        """Its latency was measured at another time, and its findings were for that report."""
        model = self.audit.models[-1]
        scores = model.splits[self.audit.sign_off].model_copy(update={"examples": []})
        name = f"{model.name} ({self.audit.created[:10]})"
        fresh: dict[str, object] = {
            "parent": None,
            "comparison": None,
            "drift": None,
            "latency_ms": None,
            "findings": [],
        }
        own = {"name": name + " (earlier)" * (name in taken), "role": "original", "splits": {sign_off: scores}}
        return model.model_copy(update=fresh | own)


def _damaged(folder: Path, reason: str) -> AuditError:
    cause = f"{folder / SAMPLES} is missing, or is not as it was written: {reason}."
    return AuditError(cause, "Keep a report's folder whole, or audit the earlier model again.")


def align(earlier: list[Earlier], images: Images) -> None:
    """The latest is the baseline, and decides which images are audited."""
    *_, shared = (each.check_names(images) for each in earlier)
    if len(shared) < len(images.audited):
        detail = f"{earlier[-1].folder} was signed off on {len(shared):,} of the {len(images.audited):,} images."
        images.note("Only the baseline's images were audited", detail)
        images.audit_only(images.audited.take(shared))
    earlier[-1].answers(images)
