"""The few lines that a finished job prints."""

from pathlib import Path

from ncmi_audit.progress import printable
from ncmi_audit.record import Audit

_FINDINGS = 5


def summarise(audit: Audit, folder: Path) -> str:
    lines = [audit.verdict.headline] if audit.verdict else []
    if audit.verdict and (audit.focus.drift or audit.recommendation or audit.settings.get("target_accuracy")):
        lines += [f"  {line}" for line in audit.verdict.detail]
    width = max(len(model.name) for model in audit.models)
    for model in audit.models:
        for name, scores in model.splits.items():
            ncmi = "undefined" if scores.ncmi is None else f"{scores.ncmi:.4f}"
            lines.append(
                f"  {model.name:<{width}}  {name}: top-1 error {scores.error:.2%}, NCMI {ncmi}, "
                f"{scores.samples:,} images"
            )
    lines += [f"{'Passed' if gate.passed else 'FAILED'}: {gate.model}: {gate.text}" for gate in audit.gates]
    lines += dict.fromkeys(f"  {gate.advice}" for gate in audit.gates if gate.advice)
    pressing = [(model, finding) for model, finding in audit.attention() if finding.level != "note"]
    lines += [f"! {model + ': ' if model else ''}{finding.title}" for model, finding in pressing[:_FINDINGS]]
    if len(pressing) > _FINDINGS:
        lines.append(f"! and {len(pressing) - _FINDINGS} more in the report")
    for model in audit.models:
        if model.preprocessing.worked_out:
            lines.append(f"Preprocessing of {model.name} was worked out. Pin it with: {model.preprocessing.flags}")
    if audit.output:
        lines.append(
            f"Model: {audit.output}" + ("" if audit.passed else " (kept beside the report, since a gate failed)")
        )
    return printable("\n".join([*lines, f"Report: {folder / 'report.html'}"]))
