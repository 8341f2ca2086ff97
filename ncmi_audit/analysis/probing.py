"""Running the probe plugins on one subset that all models share."""

from dataclasses import dataclass, field

import numpy as np
import torch

from ncmi_audit import registry
from ncmi_audit.contracts import USUAL_NEEDS, Need, Probe, ProbeContext, ProbeResult
from ncmi_audit.data.pixels import unit_pixels
from ncmi_audit.data.sampling import balanced_subset, proportional_subset
from ncmi_audit.errors import AuditError, Unsupported, brief
from ncmi_audit.options import ScoreGate, flag
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.record import Finding, ProbeRecord
from ncmi_audit.scoring.scorer import Scored
from ncmi_audit.settings import Settings
from ncmi_audit.subject.subject import Subject

_FEWEST, _MOST, _MAC_BUDGET = 50, 1000, 2.5e11
_PIXEL_BUDGET = 2**26  # the subset is held in memory, as floats and more than once


def chosen_probes(settings: Settings, plugins: PluginOptions) -> tuple[dict[str, Probe], list[Finding]]:
    """Those named, else all that are installed. A broken plugin stops the job only if it was named."""
    probes = dict[str, Probe]()
    findings = []
    for name in registry.installed("probes") if settings.probes is None else settings.probes:
        try:
            if name != "none":
                registry.load("probes", name)
        except AuditError as error:
            if settings.probes is not None or len(registry.installed("probes")[name]) > 1:
                raise
            findings.append(Finding(level="warning", title=f"The {name} probe did not run", detail=error.cause))
        else:
            probes |= {} if name == "none" else {name: plugins.build("probes", name)}
    return probes, findings


def score_gates(settings: Settings, plugins: PluginOptions, probes: dict[str, Probe]) -> list[tuple[str, ScoreGate]]:
    """Each with its probe's name. A gate on a probe that will not run must not pass in silence."""
    gates = []
    for (kind, name), declared in registry.all_options().items():
        if kind == "probes":
            gates += [(name, gate) for gate in plugins.parse(declared, use=name in probes).gates()]
    for bound in ("min_score", "max_score"):
        for address, limit in getattr(settings, bound).items():
            probe, _, score = address.partition(".")
            if not score:
                raise AuditError(
                    f"{flag(bound)} names {address}, which is no probe's score.", "Write it as PROBE.SCORE=X."
                )
            gates.append((probe, ScoreGate(bound, score, limit, f"The score {address}")))
    for probe, gate in gates:
        if probe not in probes:
            raise AuditError(f"{flag(gate.name)} needs the {probe} probe.", "Add it to --probes.")
    return gates


def probe_subset(subjects: list[Subject], labels: np.ndarray, settings: Settings, spread: bool) -> np.ndarray:
    """The budget follows from the costliest model's MACs and never from a clock, so a rerun probes the same images."""
    size = settings.probe_samples
    if size is None:
        values = max(subject.example[:1].numel() for subject in subjects) or 1
        macs = max(subject.macs or 0 for subject in subjects) or 20_000 * values
        size = int(min(_MOST, max(_FEWEST, _MAC_BUDGET / macs), max(2, _PIXEL_BUDGET / values)))
        size -= size % 10 if size > 10 else 0
    # Handfuls of a few classes give NCMI under each condition. A gate needs a fair sample of all classes.
    subset = proportional_subset if spread else balanced_subset
    return subset(labels, size, settings.seed)


@dataclass
class Probed:
    indices: np.ndarray
    results: dict[str, ProbeResult] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def column_names(self) -> list[str]:
        return [name for result in self.results.values() for name in (*result.columns, *result.split_columns)]

    def columns(self, samples: int) -> dict[str, np.ndarray]:
        """Each for the whole split, with NaN for the images that were not probed."""
        columns = {}
        for result in self.results.values():
            for name, values in result.columns.items():
                columns[name] = np.full(samples, np.nan)
                columns[name][self.indices] = values
            columns |= {name: np.asarray(values, float) for name, values in result.split_columns.items()}
        return columns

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


def _run(probe: Probe, needs: frozenset[Need], context: ProbeContext) -> ProbeResult:
    if "gradients" in needs:
        context.subject.differentiable(context.subject.device)
    result = probe.run(context)
    for columns, length in ((result.columns, len(context.labels)), (result.split_columns, len(context.scored.labels))):
        if wrong := [name for name, values in columns.items() if len(values) != length]:
            raise ValueError(f"its column {wrong[0]} does not have {length:,} values")
    return result


def run_probes(
    probes: dict[str, Probe], scored: Scored, indices: np.ndarray, baseline: Subject, settings: Settings
) -> Probed:
    probed = Probed(indices)
    subject = scored.subject
    needs = {name: frozenset(getattr(probe, "needs", USUAL_NEEDS)) for name, probe in probes.items()}
    need_images = {name for name in probes if needs[name] & {"inputs", "gradients"}}
    if need_images and not subject.takes_images:
        detail = "Saved logits cannot be run on new images."
        probed.findings.append(Finding(level="note", title="Robustness was not probed", detail=detail))
    alike = baseline is not subject and baseline.takes_images and baseline.recipe.geometry == subject.recipe.geometry
    for name, probe in probes.items():
        if name in need_images and not subject.takes_images:
            continue
        context = ProbeContext(
            subject=subject,
            images=unit_pixels(scored.pixels.batch(indices)) if name in need_images else torch.empty(0),
            labels=torch.from_numpy(scored.labels[indices]),
            logits=scored.store.take(indices),
            scored=scored,
            baseline=baseline if alike else None,
            settings=settings,
        )
        try:
            probed.results[name] = _run(probe, needs[name], context)
            probed.findings += probed.results[name].findings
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
