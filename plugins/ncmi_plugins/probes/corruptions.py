"""Accuracy and NCMI under common corruptions."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts import ProbeContext, ProbeResult, Subject
from ncmi_audit.record import Chart, Exhibits, Finding, Measures, Series, Table
from ncmi_audit.toolkit import measure, unit_pixels
from ncmi_plugins.perturbations.corruptions import CORRUPTIONS, TRAINED_KINDS, corrupt

_SEVERITIES = ("mild", "moderate", "severe")
_CHUNK_VALUES = 2**21


def _logits(subject: Subject, images: Tensor, name: str, severity: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    for part in images.split(max(1, _CHUNK_VALUES // images[0].numel())):
        yield subject(corrupt(unit_pixels(part.to(subject.device)), name, severity, generator))


def _under(context: ProbeContext, name: str, severity: int) -> tuple[Measures | None, Tensor]:
    """The measures, unless the model gives NaN, and which images it gets wrong."""
    logits = torch.cat(list(_logits(context.subject, context.images, name, severity, context.settings.seed))).cpu()
    finite = logits.amax(1).isfinite()
    return measure(logits, context.labels) if finite.all() else None, (logits.argmax(1) != context.labels) | ~finite


class Corruptions:
    """Accuracy under noise, blur, JPEG, pixelation and changes of contrast and brightness."""

    def shifts(self, subject: Subject, images: Tensor, seed: int) -> Iterator[tuple[str, Tensor]]:
        for name in CORRUPTIONS:
            for severity in range(3):
                yield name, torch.cat(list(_logits(subject, images, name, severity, seed)))

    def run(self, context: ProbeContext) -> ProbeResult:
        clean = float((context.logits.argmax(1) == context.labels).double().mean())
        results = {(name, level): _under(context, name, level) for name in CORRUPTIONS for level in range(3)}
        curves = {
            name: [1 - float(results[name, level][1].double().mean()) for level in range(3)] for name in CORRUPTIONS
        }
        failed = torch.stack([wrong for _, wrong in results.values()]).double().mean(0).numpy()
        mean, worst = 1 - float(failed.mean()), min(curves, key=lambda name: float(np.mean(curves[name])))
        by_use = {
            "trained_kinds": float(np.mean([curve for name, curve in curves.items() if name in TRAINED_KINDS])),
            "unseen_kinds": float(np.mean([curve for name, curve in curves.items() if name not in TRAINED_KINDS])),
        }
        chart = Chart(
            title="Accuracy under corruption",
            x_label="severity (0 is clean)",
            y_label="top-1",
            y_format="percent",
            series=[Series(name=name, x=[0, 1, 2, 3], y=[clean, *curve]) for name, curve in curves.items()],
        )
        table = Table(
            title="Top-1 by corruption",
            columns={
                "Corruption": "text",
                "Hardening": "text",
                "Mild": "percent",
                "Moderate": "percent",
                "Severe": "percent",
            },
            rows=[
                [name, "trains on it" if name in TRAINED_KINDS else "never sees it", *curve]
                for name, curve in curves.items()
            ],
        )
        findings = []
        if fragile := [f"{name} ({curve[0]:.0%})" for name, curve in curves.items() if curve[0] < clean - 0.15]:
            findings.append(
                Finding(
                    level="warning",
                    title="Even mild corruption costs a lot of accuracy",
                    detail=f"From {clean:.0%} on the clean probe images, top-1 falls under mild {', '.join(fragile)}.",
                    action="If deployed images can look like that, harden it.",
                    topic="corruptions",
                )
            )
        return ProbeResult(
            title="Corruptions",
            summary=f"Common corruptions take top-1 from {clean:.1%} to {mean:.1%} on average over "
            f"{len(failed):,} probe images; {worst} hurts most.",
            exhibits=Exhibits(charts=[chart], tables=[table]),
            scores={"clean_accuracy": clean, "corrupted_accuracy": mean, **by_use},
            failures={"corrupted error": failed},
            conditions={f"{_SEVERITIES[level]} {name}": m for (name, level), (m, _) in results.items() if m},
            columns={"corrupted_error": failed},
            findings=findings,
        )
