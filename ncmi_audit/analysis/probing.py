"""Running the probe plugins on one subset that all models share."""

from dataclasses import dataclass, field

import numpy as np
import torch

from ncmi_audit import registry
from ncmi_audit.contracts import Probe, ProbeContext, ProbeResult
from ncmi_audit.data.pixels import unit_pixels
from ncmi_audit.data.sampling import balanced_subset, proportional_subset
from ncmi_audit.errors import AuditError, Unsupported, brief
from ncmi_audit.record import Finding, ProbeRecord
from ncmi_audit.scoring.scorer import Scored
from ncmi_audit.settings import Settings
from ncmi_audit.subject.subject import Subject

_FEWEST, _MOST, _MAC_BUDGET = 50, 1000, 2.5e11
_PIXEL_BUDGET = 2**26  # the subset is held in memory, as floats and more than once


def chosen_probes(settings: Settings) -> tuple[dict[str, Probe], list[Finding]]:
    """Those named, else all that are installed. A broken plugin stops the job only if it was named."""
    probes, findings = dict[str, Probe](), []
    for name in registry.installed("probes") if settings.probes is None else settings.probes:
        try:
            probes |= {} if name == "none" else {name: registry.load("probes", name)()}
        except AuditError as error:
            if settings.probes is not None or len(registry.installed("probes")[name]) > 1:
                raise
            findings.append(Finding(level="warning", title=f"The {name} probe did not run", detail=error.cause))
    return probes, findings


def probe_subset(subjects: list[Subject], labels: np.ndarray, settings: Settings) -> np.ndarray:
    """The budget follows from the costliest model's MACs and never from a clock, so a rerun probes the same images."""
    size = settings.probe_samples
    if size is None:
        values = max(subject.example[:1].numel() for subject in subjects) or 1
        macs = max(subject.macs or 0 for subject in subjects) or 20_000 * values
        size = int(max(_FEWEST, min(_MOST, _MAC_BUDGET / macs, _PIXEL_BUDGET / values))) // 10 * 10
    # Handfuls of a few classes give NCMI under each condition. A gate needs a fair sample of all classes.
    subset = balanced_subset if settings.min_robust_accuracy is None else proportional_subset
    return subset(labels, size, settings.seed)


@dataclass
class Probed:
    indices: np.ndarray
    results: dict[str, ProbeResult] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def records(self, labels: np.ndarray) -> dict[str, ProbeRecord]:
        return {
            name: ProbeRecord(
                **dict(result.exhibits),
                title=result.title,
                summary=result.summary,
                samples=len(self.indices),
                classes=len(np.unique(labels[self.indices])),
                scores=result.scores,
            )
            for name, result in self.results.items()
        }


def run_probes(
    probes: dict[str, Probe], scored: Scored, indices: np.ndarray, baseline: Subject, settings: Settings
) -> Probed:
    probed, subject = Probed(indices), scored.subject
    if not probes:
        return probed
    if not subject.takes_images:
        detail = "Saved logits cannot be run on new images."
        return Probed(indices, findings=[Finding(level="note", title="Robustness was not probed", detail=detail)])
    alike = baseline is not subject and baseline.takes_images and baseline.recipe.geometry == subject.recipe.geometry
    for name, probe in probes.items():
        context = ProbeContext(
            subject=subject,
            images=unit_pixels(scored.pixels.batch(indices)),
            labels=torch.from_numpy(scored.labels[indices]),
            logits=scored.store.take(indices),
            scored=scored,
            baseline=baseline if alike else None,
            settings=settings,
        )
        try:
            result = probed.results[name] = probe.run(context)
            probed.findings += result.findings
        except Unsupported as reason:
            detail = f"It needs what this model cannot give: {reason.cause}."
            probed.findings.append(Finding(level="note", title=f"The {name} probe did not run", detail=detail))
        except AuditError:
            raise
        except Exception as error:
            raise AuditError(
                f"The {name} probe failed on {subject.name}: {type(error).__name__}: {brief(error)}",
                "Leave it out with --probes, or lower --probe-samples if memory ran out.",
            ) from error
    return probed
